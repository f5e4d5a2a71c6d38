"""Holds each execution's attributes until the execution is handed out.

An attribute is a data link, whose own attribute is a label that gives its type and name:

                                   link: execution 7, 128,        "number:tokens"
    label TEXT_VALUE is "a41"      link: execution 7, TEXT_VALUE, "text:request"

A text is decoded at once, since the next one has the same GUID. It leaves with its execution, and
nothing here remembers it. The label with the name may come late, so it is looked up last.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    AttributeValues,
    Ints,
    Subject,
    ValueType,
)
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.records import WORD_SIZE, Links, Records
from profiling_daemon.analysis.pipe.tables import Rows, group_starts, positions_in, signed
from protocol.timeline import Link
from protocol.vocabulary import (
    CLOCK_READINGS,
    EVIDENCE_PREFIX,
    MEASUREMENT_PREFIX,
    TEXT_VALUE,
    AttributeKind,
    Evidence,
)

# Attributes whose executions were lost would wait for ever, so the oldest go past these limits.
_MAX_WAITING = 1 << 18
_MAX_WAITING_TEXT_BYTES = 16 << 20
# A live reader keeps this many attributes' names for good. Others last as long as any label.
_MAX_KEPT_NAMES = 4096

_VALUE_TYPES = {
    f"{AttributeKind.NUMBER}:": ValueType.NUMBER,
    f"{AttributeKind.TIME}:": ValueType.TIME,
    f"{AttributeKind.TEXT}:": ValueType.TEXT,
}
_EVIDENCE = {EVIDENCE_PREFIX + evidence: Attribute.of_evidence(evidence) for evidence in Evidence}


@dataclass
class _Values(Rows):
    execution: Ints
    label: Ints
    number: Ints
    text: NDArray[np.object_]  # None unless a text came with the link
    text_size: Ints  # of its whole label in bytes, or 0


class WaitingAttributes:
    def __init__(self, declarations: KnownDeclarations) -> None:
        self._declarations = declarations
        self._values = _Values.empty()
        self._attributes: dict[int, Attribute] = {}  # by label
        self.dropped = 0  # values that waited past the limits, or whose name never came

    @property
    def labels(self) -> list[int]:
        """The labels that name attributes. A producer declares each once, and may use it again."""
        return [*self._attributes, *np.unique(self._values.label).tolist()]

    def read(self, records: Records) -> None:
        links = records.links[Link.DATA]
        if not len(links):
            return
        possible = [
            label
            for label in np.unique(links.attribute).tolist()
            if self._declarations.text(label) is None or self._attribute(label)
        ]
        self._trim()
        links = links[np.isin(links.attribute, possible)]
        self._values = self._values.followed_by(_values_of(links, records))

    def take(self, guids: Ints, subjects: list[Subject], bounds: Ints) -> list[AttributeValues]:
        """The attributes of a batch of executions, in which subject k starts at `bounds[k]`."""
        if not len(self._values):
            return []
        index = positions_in(guids, self._values.execution)
        found = index != NONE
        values = self._values[found]
        index = index[found]
        self._values = self._values[~found]

        subject = np.searchsorted(bounds, index, side="right") - 1
        order = np.lexsort([values.label, subject])
        firsts = group_starts(subject[order], values.label[order])
        columns = []
        for first, past in itertools.pairwise([*firsts.tolist(), len(order)]):
            rows = order[first:past]
            attribute = self._attribute(int(values.label[rows[0]]))
            if attribute is None:
                self.dropped += len(rows)
                continue
            column: Ints | list[str] = values.number[rows]
            if attribute.type is ValueType.TEXT:
                rows = rows[values.text_size[rows] > 0]
                column = values.text[rows].tolist()
            if len(rows):
                owner = subjects[subject[rows[0]]]
                columns.append(AttributeValues(owner, attribute, index[rows], column))
        return columns

    def _attribute(self, label: int) -> Attribute | None:
        attribute = self._attributes.get(label) or _parse(self._declarations.text(label) or "")
        if attribute and len(self._attributes) < _MAX_KEPT_NAMES:
            self._attributes[label] = attribute
        return attribute

    def _trim(self) -> None:
        newest = self._values[-_MAX_WAITING:]
        bytes_from_here_on = np.cumsum(newest.text_size[::-1])[::-1]
        kept = newest[bytes_from_here_on <= _MAX_WAITING_TEXT_BYTES]
        oldest = self._values[: len(self._values) - len(kept)]
        labels, counts = np.unique(oldest.label, return_counts=True)
        for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
            if self._attribute(label):
                self.dropped += count
        self._values = kept


def _values_of(links: Links, records: Records) -> _Values:
    """Gives each link that stands directly after a text's label that text."""
    text = np.full(len(links), None, np.object_)
    text_size = np.zeros(len(links), np.int64)
    labels = records.labels[records.labels.guid == signed(TEXT_VALUE)]
    if len(labels):
        position = positions_in(labels.end, links.at)
        has_text = (position != NONE) & (links.tail == signed(TEXT_VALUE))
        labels = labels[position[has_text]]
        text[has_text] = np.array(records.texts(labels), np.object_)
        text_size[has_text] = (labels.end - labels.at) * WORD_SIZE
    return _Values(links.head, links.attribute, links.tail, text, text_size)


def _parse(label: str) -> Attribute | None:
    """The attribute that a label such as `number:tokens` names, if it names one."""
    if label.startswith(MEASUREMENT_PREFIX):
        name = label.removeprefix(MEASUREMENT_PREFIX)
        value_type = ValueType.MOMENT if name.endswith(CLOCK_READINGS) else ValueType.TIME
        return Attribute(name, value_type, measured=True)
    for prefix, value_type in _VALUE_TYPES.items():
        if label.startswith(prefix):
            return Attribute(label.removeprefix(prefix), value_type)
    return _EVIDENCE.get(label)
