"""Arranges executions so that those on one lane nest properly, which a trace viewer requires.

A viewer draws a lane as a stack: whatever begins inside a slice must end inside it. The executions
of asyncio tasks overlap on one thread without nesting, so a thread may need several lanes:

    thread 7                     [ request A   [ decode ]  ]        [ request C ]
    thread 7 (overlapping, 1)           [ request B   [ decode ]  ]

Children finish first, so they wait until their outermost execution has come. That one takes the
first lane of its thread that is free when it starts, and its children go inside it. A child that
does not fit there is placed as if it had no parent. That is one on another thread, one that
overlaps a sibling, or one that outlasts its parent.

Short-lived threads share their lanes. `threads.py` decides which those are.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from typing import NamedTuple

from profiling_daemon.analysis.model import NONE, Attribute, Entity, Executions, Kind, Subject
from profiling_daemon.exports.free_lanes import FreeLanes
from profiling_daemon.exports.threads import Threads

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
    attributes: list[tuple[Attribute, int | str]] | None = None  # with its evidence


class Shared(Enum):
    THREADS = "short-lived threads"


Home = int | Entity | Shared  # what has lanes: a thread, a backend's entity, or all that share


class Lane(NamedTuple):
    home: Home
    number: int  # 0 is the home's first lane


# A slice's beginning (True) or end (False). There are millions, so it is a bare tuple.
Step = tuple[Slice, bool]


class Stack(NamedTuple):
    """A slice with all that is drawn inside it."""

    root: Slice
    steps: list[Step]


Placed = tuple[Lane, Stack]


class Stacker:
    """Puts one runtime's executions inside their parents."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[Slice]] = defaultdict(list)  # by the parent's id
        self._waiting = 0

    def add(self, batch: Executions) -> Iterator[Stack]:
        """The stacks of the batch's outermost executions."""
        roots = []
        for item, parent in zip(_slices(batch), batch.parent.tolist(), strict=True):
            if parent == NONE or _is_instant(item.subject):
                roots.append(item)
            else:
                self._children[parent].append(item)
                self._waiting += 1
        yield from self._stacks(roots)
        if self._waiting > _MAX_WAITING:
            yield from self.drain()

    def drain(self) -> Iterator[Stack]:
        """The stacks of the executions whose parents have not come."""
        while self._children:
            waiting = {item.id for items in self._children.values() for item in items}
            absent = [parent for parent in self._children if parent not in waiting]
            if not absent:  # in a damaged timeline, parents may form a circle
                absent = list(self._children)
            orphans = [item for parent in absent for item in self._children.pop(parent)]
            yield from self._stacks(orphans)
        self._waiting = 0

    def _stacks(self, roots: list[Slice]) -> Iterator[Stack]:
        """In the order reported. Any other would make lanes depend on the batches."""
        for root in sorted(roots, key=attrgetter("turn")):
            unplaced = deque([root])
            while unplaced:
                item = unplaced.popleft()
                yield Stack(item, list(self._descend(item, unplaced)))

    def _descend(self, root: Slice, misfits: deque[Slice]) -> Iterator[Step]:
        """Draws a root and what fits inside it. The other children go to `misfits`."""
        yield root, True
        path = [(root, self._take_children(root))]
        drawn_until = root.start
        while path:
            parent, children = path[-1]
            if not children:
                path.pop()
                drawn_until = parent.end
                yield parent, False
                continue
            child = children.pop()
            fits = drawn_until <= child.start and child.end <= parent.end
            if fits and child.thread == root.thread:
                path.append((child, self._take_children(child)))
                drawn_until = child.start
                yield child, True
            else:
                misfits.append(child)

    def _take_children(self, parent: Slice) -> list[Slice]:
        """A slice's waiting children, the earliest last."""
        if parent.id not in self._children or _is_instant(parent.subject):
            return []
        children = self._children.pop(parent.id)
        self._waiting -= len(children)
        return sorted(children, key=attrgetter("start", "end", "id"), reverse=True)


class Lanes:
    """Gives stacks their lanes. It outlives a runtime, so the next in its process can go on."""

    def __init__(self, main_thread: int) -> None:
        self._free: defaultdict[Home, FreeLanes] = defaultdict(FreeLanes)
        self._threads: Threads[Stack] = Threads(main_thread)

    @property
    def held_slices(self) -> int:
        return self._threads.held_slices

    def place(self, stacks: Iterable[Stack]) -> Iterator[Placed]:
        """Places stacks, or holds them back if their threads may have to share."""
        for stack in stacks:
            root = stack.root
            if isinstance(root.subject, Entity):
                yield self._take(root.subject, root.start, root.end), stack
            elif self._threads.has_own_track(root.thread, root.start, root.end):
                yield self._take(root.thread, root.start, root.end), stack
            else:
                slices = len(stack.steps) // 2
                self._threads.hold(root.thread, root.start, root.end, stack, slices)
                if self._threads.is_full:
                    yield from self.release()

    def release(self) -> Iterator[Placed]:
        """Places all that was held back."""
        sharing: list[list[Stack]] = []
        for verdict in self._threads.judge():
            if verdict.keeps_own_track:
                for stack in verdict.work:
                    root = stack.root
                    yield self._take(root.thread, root.start, root.end), stack
            else:
                sharing += _rows(verdict.work)
        # A row stays together, so that what one request did reads from left to right.
        for row in sorted(sharing, key=lambda row: row[0].root.start):
            lane = self._take(Shared.THREADS, row[0].root.start, row[-1].root.end)
            for stack in row:
                yield lane, stack

    def _take(self, home: Home, start: int, end: int) -> Lane:
        return Lane(home, self._free[home].take(start, end))


def _rows(stacks: list[Stack]) -> Iterable[list[Stack]]:
    """One thread's stacks, as they would lie on lanes of its own."""
    free = FreeLanes()
    rows = defaultdict(list)
    for stack in stacks:
        rows[free.take(stack.root.start, stack.root.end)].append(stack)
    return rows.values()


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
    for column in (*batch.attributes, *batch.evidence):
        for index, value in column.items():
            item = slices[index]
            if item.attributes is None:
                item.attributes = []
            item.attributes.append((column.attribute, value))
    return slices
