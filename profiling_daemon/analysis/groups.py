"""Splits a network's latency by the values of one attribute, in bounded memory.

An attribute may have two values, or a new one for each of a million requests. So the number of
groups is limited, in a way that suits its type:

    text      cache       hit | miss                  the first 64 values, then one for the others
    number    batch       1 | 2 | 8                   each value, while there are few
              tokens      3 | 4 to 7 | 8 to 15 | …    then ranges, which widen as needed
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from profiling_daemon.analysis.model import AttributeValues, Executions, Ints, ValueType
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.quantities import format_duration

OTHER_VALUES = "(other values)"
NOT_SET = "(not set)"
_MAX_TEXTS = 64
_MAX_RANGES = 16  # unless the numbers span more powers of two than that


@dataclass(slots=True)
class Group:
    """The inferences that have one value, or one of several."""

    label: str
    latencies: Distribution = field(default_factory=Distribution)
    value: str | int | None = None  # if they all have the same
    low: int | None = None  # of numbers, the least and the greatest that came
    high: int | None = None


def texts_in_turn(batch: Executions, column: AttributeValues) -> Iterator[tuple[str, Ints]]:
    """Each distinct text, with its inferences' durations. Batches do not affect the order."""
    indexes_of: dict[str, list[int]] = {}
    indexes = column.index.tolist()
    for position in np.argsort(batch.turn[column.index]).tolist():
        indexes_of.setdefault(str(column.values[position]), []).append(indexes[position])
    for text, found in indexes_of.items():
        yield text, batch.duration[found]


class _Texts:
    def __init__(self) -> None:
        self._groups: dict[str, Group] = {}
        self.others = Group(OTHER_VALUES)

    def add(self, batch: Executions, column: AttributeValues) -> None:
        others = []
        for text, durations in texts_in_turn(batch, column):
            if text not in self._groups and len(self._groups) < _MAX_TEXTS:
                self._groups[text] = Group(text, value=text)
            if text in self._groups:
                self._groups[text].latencies.add(durations)
            else:
                others.append(durations)
        if others:
            self.others.latencies.add(np.concatenate(others))

    def groups(self) -> list[Group]:
        """The one that took the most time first."""
        return sorted(self._groups.values(), key=lambda group: -group.latencies.total)


@dataclass(slots=True)
class _Range:
    low: int
    high: int
    latencies: Distribution = field(default_factory=Distribution)


class _Numbers:
    """Numbers that agree in their leading bits share a range. Fewer bits make wider ranges."""

    def __init__(self, are_times: bool) -> None:
        self._are_times = are_times
        self._bits = 64
        self._ranges: dict[int, _Range] = {}  # by the leading bits of their numbers

    def add(self, values: Ints, durations: Ints) -> None:
        order = np.argsort(values)
        values = values[order]
        durations = durations[order]
        distinct, firsts = np.unique(values, return_index=True)
        numbers = distinct.tolist()
        while self._bits > 1 and self._are_too_many(numbers):
            self._widen()
        keys = [self._key(number) for number in numbers]
        starts = firsts[np.unique(keys, return_index=True)[1]].tolist()
        for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
            added = _Range(int(values[start]), int(values[end - 1]))
            added.latencies.add(durations[start:end])
            self._join(added)

    def groups(self) -> list[Group]:
        """The least numbers first."""
        show = format_duration if self._are_times else "{:,}".format
        groups = []
        for _, found in sorted(self._ranges.items()):
            is_single = found.low == found.high
            label = show(found.low) if is_single else f"{show(found.low)} to {show(found.high)}"
            value = found.low if is_single else None
            groups.append(Group(label, found.latencies, value, found.low, found.high))
        return groups

    def _key(self, number: int) -> int:
        dropped = max(number.bit_length() - self._bits, 0)
        leading = abs(number) >> dropped << dropped
        return -leading if number < 0 else leading

    def _are_too_many(self, numbers: Sequence[int]) -> bool:
        keys = set(self._ranges)
        for number in numbers:
            keys.add(self._key(number))
            if len(keys) > _MAX_RANGES:
                return True
        return False

    def _widen(self) -> None:
        narrow = self._ranges.values()
        self._ranges = {}
        self._bits -= 1
        for found in narrow:
            self._join(found)

    def _join(self, added: _Range) -> None:
        found = self._ranges.setdefault(self._key(added.low), added)
        if found is not added:
            found.low = min(found.low, added.low)
            found.high = max(found.high, added.high)
            found.latencies.merge(added.latencies)


class AttributeGroups:
    """One network's inferences, by their value of one attribute. Each may give it another type."""

    def __init__(self) -> None:
        self._texts = _Texts()
        self._numbers = _Numbers(are_times=False)
        self._times = _Numbers(are_times=True)
        self._not_set = Group(NOT_SET)

    def add(self, batch: Executions, part: slice, columns: list[AttributeValues]) -> None:
        """Adds the inferences in `part`, of which `columns` has those with the attribute."""
        is_unset = np.ones(part.stop - part.start, bool)
        for column in columns:
            is_unset[column.index - part.start] = False
            if isinstance(column.values, list):
                self._texts.add(batch, column)
            else:
                numbers = self._times if column.attribute.type is ValueType.TIME else self._numbers
                numbers.add(column.values, batch.duration[column.index])
        self._not_set.latencies.add(batch.duration[part][is_unset])

    def groups(self) -> list[Group]:
        """Each inference is in one of these. There are none if no inference had the attribute."""
        groups = self._numbers.groups() + self._times.groups() + self._texts.groups()
        if groups:
            rest = (self._texts.others, self._not_set)
            groups += [group for group in rest if group.latencies.count]
        return groups
