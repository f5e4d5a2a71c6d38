"""Holds one profile's executions compactly, and hands them out as the model's batches.

Neither kind of profile lists its executions in the model's order, which is inner ones first. So
they all wait here, at about 40 bytes each, and a row's number is its execution's id.
"""

from array import array
from collections.abc import Iterator

import numpy as np

from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    AttributeValues,
    Executions,
    Ints,
    Subject,
    ValueType,
)
from protocol.extension import RuntimeInfo

NO_ROW = -1
LATEST_NS = 1 << 61  # a later time is damage; a start and a duration still add up within 64 bits

_BATCH_SIZE = 1 << 15
_INPUT_SHAPES = Attribute("input_shapes", ValueType.TEXT)
_OUTPUT_SHAPES = Attribute("output_shapes", ValueType.TEXT)


class Table:
    """Executions, as columns. Times are nanoseconds."""

    def __init__(self) -> None:
        self.subjects: list[Subject] = []
        self.subject = array("i")  # an index into `subjects`
        self.parent = array("i")  # a row, or NO_ROW
        self.thread = array("q")
        self.start = array("q")
        self.duration = array("q")
        self._shapes = {_INPUT_SHAPES: array("i"), _OUTPUT_SHAPES: array("i")}
        self._text_numbers = {"": 0}  # a shape's column holds these

    def __len__(self) -> int:
        return len(self.subject)

    def declare(self, subject: Subject) -> int:
        """Returns the number by which `add` knows a subject."""
        self.subjects.append(subject)
        return len(self.subjects) - 1

    def add(
        self,
        subject: int,
        start: int,
        duration: int,
        parent: int = NO_ROW,
        thread: int = 0,
        shapes: tuple[str, str] = ("", ""),
    ) -> int:
        """Adds an execution, with the shapes of its inputs and outputs, and returns its row."""
        self.subject.append(subject)
        self.parent.append(parent)
        self.thread.append(thread)
        self.start.append(start)
        self.duration.append(duration)
        for column, text in zip(self._shapes.values(), shapes, strict=True):
            column.append(self._text_numbers.setdefault(text, len(self._text_numbers)))
        return len(self) - 1

    def batches(self, runtime: RuntimeInfo, rows: Ints) -> Iterator[Executions]:
        """Hands out some rows. Each is listed after its parent, and siblings by their starts."""
        own, over_at = self._own_times(rows)
        parents = np.asarray(self.parent)[rows]
        has_children = np.zeros(len(self), np.bool_)
        has_children[parents[parents != NO_ROW]] = True
        inner_first = rows[::-1]
        in_turn = inner_first[np.argsort(over_at[inner_first], kind="stable")]
        texts = list(self._text_numbers)

        for first_turn in range(0, len(in_turn), _BATCH_SIZE):
            chosen = in_turn[first_turn : first_turn + _BATCH_SIZE]
            by_subject = np.argsort(np.asarray(self.subject)[chosen], kind="stable")
            chosen = chosen[by_subject]
            numbers, firsts = np.unique(np.asarray(self.subject)[chosen], return_index=True)
            parent = np.asarray(self.parent)[chosen].astype(np.int64)
            batch = Executions(
                runtime,
                subjects=[self.subjects[number] for number in numbers],
                bounds=[*firsts.tolist(), len(chosen)],
                id=chosen,
                parent=np.where(parent == NO_ROW, NONE, parent),
                thread=np.asarray(self.thread)[chosen],
                start=np.asarray(self.start)[chosen],
                duration=np.asarray(self.duration)[chosen],
                own=own[chosen],
                has_children=has_children[chosen],
                turn=first_turn + by_subject,
            )
            batch.attributes.extend(self._attributes(batch, texts))
            yield batch

    def _own_times(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's own time, and the earlier of its end and the ends of those around it.

        Children may overlap, under a parallel executor, or outlast their parent, on a GPU.
        """
        own = array("q", self.duration)
        over_at = array("q", self.start)
        covered_until = array("q", self.start)  # by the children so far
        for row in rows.data:
            end = self.start[row] + self.duration[row]
            over_at[row] = end
            parent = self.parent[row]
            if parent == NO_ROW:
                continue
            over_at[row] = min(end, over_at[parent])
            newly_from = max(self.start[row], covered_until[parent])
            newly_until = min(end, self.start[parent] + self.duration[parent])
            if newly_until > newly_from:
                own[parent] -= newly_until - newly_from
                covered_until[parent] = newly_until
        return np.asarray(own), np.asarray(over_at)

    def _attributes(self, batch: Executions, texts: list[str]) -> Iterator[AttributeValues]:
        for attribute, column in self._shapes.items():
            numbers = np.asarray(column)[batch.id]
            for subject, part in batch.groups():
                index = part.start + np.flatnonzero(numbers[part])
                if len(index):
                    values = [texts[number] for number in numbers[index].tolist()]
                    yield AttributeValues(subject, attribute, index, values)
