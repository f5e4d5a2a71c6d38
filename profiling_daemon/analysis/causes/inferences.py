"""A table of one network's inferences, with all that may explain them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.causes.reasoning import Readings
from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    AttributeValues,
    Executions,
    Ints,
    Network,
    ValueType,
)
from profiling_daemon.analysis.shape_groups import INPUT_SHAPES
from protocol.vocabulary import Evidence

Mask = NDArray[np.bool_]

_MAX_ATTRIBUTES = 32
_MAX_SHAPES = 4096
_SHAPES = Attribute(INPUT_SHAPES, ValueType.TEXT)


class Fact(StrEnum):
    """The columns that are neither evidence nor attributes."""

    ID = auto()
    THREAD = auto()
    START = auto()
    DURATION = auto()
    BETWEEN_LAYERS = auto()  # NONE if it came without layers
    IDLE = auto()  # since the network's last inference ended; NONE for the first
    NEW_SHAPE = auto()  # 1 if no earlier inference had its input shapes
    PROFILED = auto()  # 1 if a framework's model in it was timed layer by layer


Key = Fact | Evidence | Attribute


def _is_text(key: Key) -> bool:
    return isinstance(key, Attribute) and key.type is ValueType.TEXT


def _blank(key: Key, length: int) -> NDArray[Any]:
    return np.full(length, None) if _is_text(key) else np.full(length, NONE)


@dataclass(frozen=True, slots=True)
class Inferences:
    """Columns of equal length. What is not known is NONE, or None in a column of texts."""

    columns: dict[Key, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.columns[Fact.ID])

    def __getitem__(self, key: Key) -> Ints:
        return self.columns[key] if key in self.columns else _blank(key, len(self))

    def rows(self, which: Ints | Mask | slice) -> "Inferences":
        return Inferences({key: column[which] for key, column in self.columns.items()})

    @classmethod
    def joined(cls, tables: Sequence["Inferences"]) -> "Inferences":
        keys = dict.fromkeys(key for table in tables for key in table.columns)
        return cls({key: np.concatenate([table[key] for table in tables]) for key in keys})

    def numbers(self) -> list[Attribute]:
        """The attributes that may give the size of an input."""
        found = [key for key in self._attributes() if key.type is ValueType.NUMBER]
        return sorted(found, key=lambda attribute: attribute.name)

    def fact(self, fact: Fact, row: int) -> int:
        return int(self.columns[fact][row])

    def readings(self, row: int) -> Readings:
        values = {kind: int(self.columns[kind][row]) for kind in Evidence if kind in self.columns}
        known = {kind: value for kind, value in values.items() if value != NONE}
        return Readings(self.fact(Fact.DURATION, row), known)

    def attributes(self, row: int) -> dict[str, int | str]:
        found: dict[str, int | str] = {}
        for attribute in sorted(self._attributes(), key=lambda attribute: attribute.name):
            value = self.columns[attribute][row]
            if value is not None and value != NONE:
                found[attribute.name] = value if _is_text(attribute) else int(value)
        return found

    def _attributes(self) -> Iterator[Attribute]:
        return (key for key in self.columns if isinstance(key, Attribute))


def columns_by_network(batch: Executions) -> dict[Network, list[AttributeValues]]:
    """The evidence of a batch's inferences, and the attributes that their program set."""
    found: dict[Network, list[AttributeValues]] = {}
    for column in (*batch.attributes, *batch.evidence):
        if isinstance(column.subject, Network) and not column.attribute.measured:
            found.setdefault(column.subject, []).append(column)
    return found


class Tabulator:
    """Makes tables of one network's batches, and remembers what links one to the next."""

    def __init__(self) -> None:
        self._attributes: set[Attribute] = set()
        self._shapes: set[int] = set()  # the hashes of those that have come
        self._busy_until_ns = -NONE

    def table(
        self, batch: Executions, part: slice, values: list[AttributeValues], profiled: Ints
    ) -> Inferences:
        """The inferences in `part`, in turn. `profiled` has the ids of those with nodes."""
        columns: dict[Key, NDArray[Any]] = {
            Fact.ID: batch.id[part],
            Fact.THREAD: batch.thread[part],
            Fact.START: batch.start[part],
            Fact.DURATION: batch.duration[part],
            Fact.BETWEEN_LAYERS: np.where(batch.has_children[part], batch.own[part], NONE),
        }
        for found in values:
            key = found.attribute.evidence or found.attribute
            if isinstance(key, Evidence) or self._admits(key):
                column = _blank(key, part.stop - part.start)
                column[found.index - part.start] = found.values
                columns[key] = column
        is_profiled = np.zeros(part.stop - part.start, np.bool_)
        if len(profiled):
            is_profiled = np.isin(batch.id[part], profiled)
        if _SHAPES in columns:  # an adapter's inference, which is itself a model's run
            is_profiled |= batch.has_children[part] & columns[_SHAPES].astype(np.bool_)
        columns[Fact.PROFILED] = np.where(is_profiled, 1, NONE)
        table = Inferences(columns).rows(np.argsort(batch.turn[part], kind="stable"))
        table.columns[Fact.IDLE] = self._idle_times(table)
        if _SHAPES in table.columns:
            table.columns[Fact.NEW_SHAPE] = self._new_shapes(table.columns[_SHAPES].tolist())
        return table

    def _admits(self, attribute: Attribute) -> bool:
        if len(self._attributes) < _MAX_ATTRIBUTES:
            self._attributes.add(attribute)
        return attribute in self._attributes

    def _idle_times(self, table: Inferences) -> Ints:
        starts = table[Fact.START]
        ends = np.append(self._busy_until_ns, starts + table[Fact.DURATION])
        busy_until = np.maximum.accumulate(ends)
        self._busy_until_ns = int(busy_until[-1])
        before = busy_until[:-1]
        return np.where(before == -NONE, NONE, np.maximum(starts, before) - before)

    def _new_shapes(self, shapes: list[str | None]) -> Ints:
        """Marks each shape's first inference. The first shape of all is no news."""
        marks = np.full(len(shapes), NONE)
        for shape in dict.fromkeys(shapes):
            is_new = shape is not None and hash(shape) not in self._shapes
            if is_new and len(self._shapes) < _MAX_SHAPES:
                if self._shapes:
                    marks[shapes.index(shape)] = 1
                self._shapes.add(hash(shape))
        return marks
