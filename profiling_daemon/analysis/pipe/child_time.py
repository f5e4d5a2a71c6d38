"""Works out for how long at least one child of an execution ran, which its own time leaves out.

    parent   |-------------------- 100 --------------------|
    child    |------ 40 ------|
    child    |-------- 50 --------|                             covered: 50, not 90

Children overlap, and finish in different batches, so a sum for each batch will not do. Each child's
interval is kept until its parent is asked about.
"""

from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints
from profiling_daemon.analysis.pipe.tables import Mask, Rows, group_starts, positions_in

_MAX_CHILDREN = 1 << 17


@dataclass
class _Children(Rows):
    parent: Ints
    start: Ints
    end: Ints


class ChildTime:
    def __init__(self) -> None:
        self._children = _Children.empty()

    def add(self, parent: Ints, start: Ints, end: Ints) -> None:
        """Takes finished executions, and keeps those that have a parent."""
        self._children = self._children.followed_by(_Children(parent, start, end)[parent != NONE])

    def take(self, guid: Ints, start: Ints, end: Ints) -> tuple[Ints, Mask]:
        """How much of each of these executions its children cover, and whether it had any.

        The children are then forgotten.
        """
        position = positions_in(guid, self._children.parent)
        asked = position != NONE
        children = self._children[asked]
        position = position[asked]
        self._children = self._children[~asked]
        if len(self._children) > _MAX_CHILDREN:
            self._children = _shortened(self._children)

        clipped = _Children(
            parent=position,
            start=children.start.clip(start[position], end[position]),
            end=children.end.clip(start[position], end[position]),
        )
        packed = _packed(_disjoint(clipped))
        covered = np.zeros(len(guid), np.int64)
        covered[packed.parent] = packed.end - packed.start
        has_children = np.zeros(len(guid), np.bool_)
        has_children[position] = True
        return covered, has_children


def _disjoint(children: _Children) -> _Children:
    """The same time, in intervals that do not overlap, ordered by parent and then by time."""
    children = children[children.start < children.end]
    children = children[np.argsort(children.parent, kind="stable")]
    siblings = children.parent[1:] == children.parent[:-1]
    if not (siblings & (children.start[1:] < children.end[:-1])).any():
        return children
    # Go through each parent's starts and ends in order, and count the children that are running.
    times = np.concatenate([children.start, children.end])
    parents = np.tile(children.parent, 2)
    order = np.lexsort([times, parents])
    steps = np.repeat([1, -1], len(children))[order]
    running = np.cumsum(steps)
    openings = order[(running == 1) & (steps == 1)]
    closings = order[running == 0]
    return _Children(parents[openings], times[openings], times[closings])


def _packed(disjoint: _Children) -> _Children:
    """One interval for each parent, as long as all of its together, and ending with its last."""
    firsts = group_starts(disjoint.parent)
    length = np.add.reduceat(disjoint.end - disjoint.start, firsts)
    end = np.maximum.reduceat(disjoint.end, firsts)
    return _Children(disjoint.parent[firsts], end - length, end)


def _shortened(children: _Children) -> _Children:
    """Makes room, by packing each parent's older children into one.

    That changes nothing, unless a child that is still running began among them. If there are still
    too many, the parents that have been quiet for longest go, since their ends were probably lost.
    """
    children = _disjoint(children)
    if len(children) <= _MAX_CHILDREN // 2:
        return children
    is_older = np.zeros(len(children), np.bool_)
    is_older[np.argsort(children.end, kind="stable")[: -_MAX_CHILDREN // 4]] = True
    packed = _packed(children[is_older])
    latest = np.argsort(packed.end, kind="stable")[-_MAX_CHILDREN // 2 :]
    return packed[latest].followed_by(children[~is_older])
