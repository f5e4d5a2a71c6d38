"""Splits a network's latency by the shapes of its inputs, where those differ much.

A language model reads a prompt in one inference, and then runs once for each token. One median of
both describes neither. But prompts of 81 and of 101 tokens are the same kind of work:

    1x81, 1x81    1x101, 1x101     ->   1x81-101, 1x81-101
    1x1, 1x1      1x1, 1x1         ->   1x1, 1x1

While the capture is read, shapes are sorted into classes by the power of two of each input's size.
At the end the closest classes are joined, for as long as no input of a group varies fourfold.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from profiling_daemon.analysis.groups import NOT_SET, OTHER_VALUES, Group, texts_in_turn
from profiling_daemon.analysis.model import AttributeValues, Executions
from profiling_daemon.analysis.statistics import Distribution

INPUT_SHAPES = "input_shapes"
_MUCH = 4  # times as many elements in an input
_MAX_CLASSES = 32
_LENGTHS = re.compile(r"[0-9]{1,12}(x[0-9]{1,12}){0,15}")

Shapes = tuple[tuple[int, ...], ...]  # the lengths of each input


def _parse(text: str) -> Shapes | None:
    """Reads `1x3x8x8, scalar`. A program may have set any other text, which gives None."""
    shapes: list[tuple[int, ...]] = []
    for part in text.split(", "):
        if part == "scalar":
            shapes.append(())
        elif _LENGTHS.fullmatch(part):
            shapes.append(tuple(map(int, part.split("x"))))
        else:
            return None
    return tuple(shapes)


def _size(lengths: tuple[int, ...]) -> int:
    return max(math.prod(lengths), 1)


def _without_repeats(inputs: list[str]) -> Iterator[str]:
    """A model may take its cache as dozens of inputs of one shape."""
    for text, run in itertools.groupby(inputs):
        count = len(list(run))
        yield from [f"{text} ({count} inputs)"] if count > 3 else [text] * count


@dataclass(slots=True)
class _Class:
    """Inferences whose inputs have the same numbers of dimensions, and similar sizes."""

    low: Shapes  # the least length that each dimension had
    high: Shapes
    smallest: tuple[int, ...]  # the least size that each input had
    largest: tuple[int, ...]
    latencies: Distribution = field(default_factory=Distribution)

    def spread_with(self, other: "_Class") -> float:
        """By what factor the most varied input would vary, if the two were joined."""
        if list(map(len, self.low)) != list(map(len, other.low)):
            return math.inf
        smallest = map(min, self.smallest, other.smallest)
        largest = map(max, self.largest, other.largest)
        return max(high / low for low, high in zip(smallest, largest, strict=True))

    def join(self, other: "_Class") -> None:
        lows = zip(self.low, other.low, strict=True)
        highs = zip(self.high, other.high, strict=True)
        self.low = tuple(tuple(map(min, ours, theirs)) for ours, theirs in lows)
        self.high = tuple(tuple(map(max, ours, theirs)) for ours, theirs in highs)
        self.smallest = tuple(map(min, self.smallest, other.smallest))
        self.largest = tuple(map(max, self.largest, other.largest))
        self.latencies.merge(other.latencies)

    def group(self) -> Group:
        inputs = []
        for lows, highs in zip(self.low, self.high, strict=True):
            lengths = [
                str(low) if low == high else f"{low}-{high}"
                for low, high in zip(lows, highs, strict=True)
            ]
            inputs.append("x".join(lengths) or "scalar")
        label = ", ".join(_without_repeats(inputs))
        return Group(label, self.latencies, label if self.low == self.high else None)


class ShapeGroups:
    """One network's inferences, by the attribute `input_shapes`."""

    def __init__(self) -> None:
        self._classes: dict[tuple[tuple[int, int], ...], _Class] = {}
        self._others = Group(OTHER_VALUES)
        self._not_set = Group(NOT_SET)

    def add(self, batch: Executions, part: slice, columns: list[AttributeValues]) -> None:
        """Adds the inferences in `part`, of which `columns` has those with the attribute."""
        is_unset = np.ones(part.stop - part.start, bool)
        for column in columns:
            is_unset[column.index - part.start] = False
            for text, durations in texts_in_turn(batch, column):
                self._latencies_of(_parse(text)).add(durations)
        self._not_set.latencies.add(batch.duration[part][is_unset])

    def groups(self) -> list[Group]:
        """The one that took the most time first. There are none if the shapes are all similar."""
        self._join_similar()
        if len(self._classes) < 2:
            return []
        groups = [found.group() for found in self._classes.values()]
        groups.sort(key=lambda group: -group.latencies.total)
        return groups + [group for group in (self._others, self._not_set) if group.latencies.count]

    def _latencies_of(self, shapes: Shapes | None) -> Distribution:
        """Finds the class of these shapes, and widens it to cover them."""
        if shapes is None:
            return self._others.latencies
        sizes = tuple(map(_size, shapes))
        key = tuple((len(lengths), _size(lengths).bit_length()) for lengths in shapes)
        added = _Class(shapes, shapes, sizes, sizes)
        if key in self._classes:
            self._classes[key].join(added)
        elif len(self._classes) < _MAX_CLASSES:
            self._classes[key] = added
        else:
            return self._others.latencies
        return self._classes[key].latencies

    def _join_similar(self) -> None:
        classes = self._classes
        while len(classes) > 1:
            spread, kept, joined = min(
                (classes[one].spread_with(classes[other]), one, other)
                for one, other in itertools.combinations(classes, 2)
            )
            if spread >= _MUCH:
                return
            classes[kept].join(classes.pop(joined))
