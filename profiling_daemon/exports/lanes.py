"""Arranges executions so that those on one lane nest properly, which a trace viewer requires.

A viewer draws a lane as a stack: whatever begins inside a slice must end inside it. The executions
of asyncio tasks overlap on one thread without nesting, so a thread may need several lanes:

    thread 7                     [ request A   [ decode ]  ]        [ request C ]
    thread 7 (overlapping, 1)           [ request B   [ decode ]  ]

Children finish first, so they wait until their outermost execution has come. That one takes the
first lane of its thread that is free when it starts, and its children go inside it. A child that
does not fit there is placed as if it had no parent. That is one on another thread, one that
overlaps a sibling, or one that outlasts its parent.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from profiling_daemon.analysis.model import NONE, Attribute, Entity, Executions, Kind, Subject

# Past this many, waiting children are drawn without their parents.
_MAX_WAITING = 200_000


@dataclass(slots=True)
class Slice:
    """One execution, as it is drawn."""

    subject: Subject
    id: int
    thread: int
    start: int
    end: int
    turn: int
    attributes: list[tuple[Attribute, int | str]] | None = None


Home = int | Entity  # a thread, or a backend's entity, which has lanes of its own


class Lane(NamedTuple):
    home: Home
    number: int  # 0 is the home's first lane


# A slice's beginning (True) or end (False). There are millions, so it is a bare tuple.
Step = tuple[Lane, Slice, bool]


class Lanes:
    """Places one runtime's executions.

    `busy_until` has the time from which each lane of each home is free. It outlives the runtime,
    so that the next one in its process can go on with the same lanes.
    """

    def __init__(self, busy_until: defaultdict[Home, list[int]]) -> None:
        self._busy_until = busy_until
        self._children: defaultdict[int, list[Slice]] = defaultdict(list)  # by the parent's id
        self._waiting = 0

    def add(self, batch: Executions) -> Iterator[Step]:
        """Places the batch's outermost executions, with all that is inside them."""
        roots = []
        for item, parent in zip(_slices(batch), batch.parent.tolist(), strict=True):
            if parent == NONE or _is_instant(item.subject):
                roots.append(item)
            else:
                self._children[parent].append(item)
                self._waiting += 1
        yield from self._place(roots)
        if self._waiting > _MAX_WAITING:
            yield from self.drain()

    def drain(self) -> Iterator[Step]:
        """Places the executions whose parents have not come."""
        while self._children:
            waiting = {item.id for items in self._children.values() for item in items}
            absent = [parent for parent in self._children if parent not in waiting]
            if not absent:  # in a damaged timeline, parents may form a circle
                absent = list(self._children)
            orphans = [item for parent in absent for item in self._children.pop(parent)]
            yield from self._place(orphans)
        self._waiting = 0

    def _place(self, roots: list[Slice]) -> Iterator[Step]:
        """Gives each root a lane, in the order reported. Any other would depend on the batches."""
        for root in sorted(roots, key=attrgetter("turn")):
            unplaced = deque([root])
            while unplaced:
                item = unplaced.popleft()
                yield from self._descend(self._take_lane(item), item, unplaced)

    def _descend(self, lane: Lane, root: Slice, misfits: deque[Slice]) -> Iterator[Step]:
        """Draws a root and what fits inside it. The other children go to `misfits`."""
        yield lane, root, True
        stack = [(root, self._take_children(root))]
        drawn_until = root.start
        while stack:
            parent, children = stack[-1]
            if not children:
                stack.pop()
                drawn_until = parent.end
                yield lane, parent, False
                continue
            child = children.pop()
            fits = drawn_until <= child.start and child.end <= parent.end
            if fits and child.thread == root.thread:
                stack.append((child, self._take_children(child)))
                drawn_until = child.start
                yield lane, child, True
            else:
                misfits.append(child)

    def _take_children(self, parent: Slice) -> list[Slice]:
        """A slice's waiting children, the earliest last."""
        if parent.id not in self._children or _is_instant(parent.subject):
            return []
        children = self._children.pop(parent.id)
        self._waiting -= len(children)
        return sorted(children, key=attrgetter("start", "end", "id"), reverse=True)

    def _take_lane(self, root: Slice) -> Lane:
        home = root.subject if isinstance(root.subject, Entity) else root.thread
        busy_until = self._busy_until[home]
        for number, until in enumerate(busy_until):
            if until <= root.start:
                busy_until[number] = root.end
                return Lane(home, number)
        busy_until.append(root.end)
        return Lane(home, len(busy_until) - 1)


def _is_instant(subject: Subject) -> bool:
    return isinstance(subject, Entity) and subject.kind is Kind.INSTANT


def _slices(batch: Executions) -> list[Slice]:
    subjects = [subject for subject, part in batch.groups() for _ in range(part.start, part.stop)]
    ids = batch.id.tolist()
    threads = batch.thread.tolist()
    starts = batch.start.tolist()
    ends = (batch.start + batch.duration).tolist()
    turns = batch.turn.tolist()
    slices = list(map(Slice, subjects, ids, threads, starts, ends, turns))
    for column in batch.attributes:
        for index, value in column.items():
            item = slices[index]
            if item.attributes is None:
                item.attributes = []
            item.attributes.append((column.attribute, value))
    return slices
