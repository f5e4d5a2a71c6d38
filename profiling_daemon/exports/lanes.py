"""Arranges spans so that those on one lane nest properly, which a trace viewer requires.

Spans of asyncio tasks overlap on one thread without nesting, so a thread may need several lanes.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from profiling_daemon.analysis.findings import Kind, Row, Spans
from profiling_daemon.analysis.pipe.columns import NONE

_MAX_WAITING = (
    200_000  # children of spans that have not ended; past it they are drawn without their parents
)


@dataclass(slots=True)
class Slice:
    row: Row
    guid: int
    thread: int
    start: int
    end: int
    turn: int
    measurements: list[tuple[str, int]] | None = None


Lane = tuple[Hashable, int]  # a thread or a backend entity's row, and which of its lanes
Step = tuple[Lane, Slice, bool]  # True where the slice begins, False where it ends


class Lanes:
    """For one runtime."""

    def __init__(self, busy_until: defaultdict[Hashable, list[int]]) -> None:
        self._busy_until = busy_until  # handed on from a runtime to the next of its process
        self._children: defaultdict[int, list[Slice]] = defaultdict(list)
        self._waiting = 0

    def add(self, spans: Spans) -> Iterator[Step]:
        rows = [row for row, part in spans.groups() for _ in range(part.start, part.stop)]
        columns = (spans.guid, spans.thread, spans.start, spans.start + spans.duration, spans.turn)
        slices = list(map(Slice, rows, *(column.tolist() for column in columns)))
        for measured in spans.measured:
            for index, value in zip(
                measured.span.tolist(), measured.nanoseconds.tolist(), strict=True
            ):
                slices[index].measurements = measurements = slices[index].measurements or []
                measurements.append((measured.name, value))
        roots = []
        for item, parent in zip(slices, spans.parent.tolist(), strict=True):
            if parent == NONE or item.row.kind is Kind.INSTANT:
                roots.append(item)
            else:
                self._children[parent].append(item)
                self._waiting += 1
        yield from self._place(roots)
        if self._waiting > _MAX_WAITING:
            yield from self.drain()

    def drain(self) -> Iterator[Step]:
        """Places the spans whose parents have not come."""
        while self._children:
            waiting = {item.guid for items in self._children.values() for item in items}
            absent = [parent for parent in self._children if parent not in waiting] or list(
                self._children
            )
            yield from self._place(
                [item for parent in absent for item in self._children.pop(parent)]
            )
        self._waiting = 0

    def _place(self, roots: list[Slice]) -> Iterator[Step]:
        """Takes them in the stream's order, since any other would depend on which of them share a batch."""
        for root in sorted(roots, key=lambda item: item.turn):
            unplaced = deque([root])
            while unplaced:
                item = unplaced.popleft()
                yield from self._descend(self._free_lane(item), item, unplaced)

    def _descend(self, lane: Lane, root: Slice, misfits: deque[Slice]) -> Iterator[Step]:
        yield lane, root, True
        stack, cursor = [(root, self._take_children(root))], root.start
        while stack:
            parent, children = stack[-1]
            if not children:
                stack.pop()
                cursor = parent.end
                yield lane, parent, False
            elif (
                (child := children.pop()).thread == root.thread
                and cursor <= child.start
                and child.end <= parent.end
            ):
                stack.append((child, self._take_children(child)))
                cursor = child.start
                yield lane, child, True
            else:
                misfits.append(child)

    def _take_children(self, parent: Slice) -> list[Slice]:
        if parent.row.kind is Kind.INSTANT or parent.guid not in self._children:
            return []
        children = self._children.pop(parent.guid)
        self._waiting -= len(children)
        return sorted(children, key=_order, reverse=True)

    def _free_lane(self, root: Slice) -> Lane:
        home: Hashable = root.row if root.row.kind in (Kind.ENTITY, Kind.INSTANT) else root.thread
        lanes = self._busy_until[home]
        index = next(
            (index for index, until in enumerate(lanes) if until <= root.start), len(lanes)
        )
        lanes[index : index + 1] = [root.end]
        return home, index


def _order(item: Slice) -> tuple[int, int, int]:
    return item.start, item.end, item.guid
