"""The reader's containers: rows with named columns, and a table by GUID.

GUIDs stand in signed 64-bit columns, where a static one is negative. `protocol` has them unsigned.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.model import NONE, Ints

Mask = NDArray[np.bool_]

_DENSE = 24  # an index with up to so many slots for each wanted GUID is faster than searching
_FEW_GUIDS = 8  # comparing a column with each of so many is faster than searching


def signed(guid: int) -> int:
    """A GUID as it stands in a column."""
    return guid - (1 << 64) if guid >> 63 else guid


def unsigned(guid: int) -> int:
    """A GUID as it stands on the wire."""
    return int(guid) % (1 << 64)


def no_ints() -> Ints:
    return np.empty(0, np.int64)


@dataclass
class Rows:
    """The base of a dataclass whose fields are columns of one length.

    Indexing selects rows, by a mask, by positions or by a slice, from every column at once.
    """

    @classmethod
    def empty(cls) -> Self:
        return cls(*(no_ints() for _ in fields(cls)))

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Ints | Mask | slice) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)  # once, and not for each column
        return type(self)(*(column[rows] for column in vars(self).values()))

    def followed_by(self, later: Self) -> Self:
        if not len(self):
            return later
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))


class GuidTable:
    """A mapping from GUIDs to numbers, which is asked about a whole column at a time."""

    def __init__(self, capacity: int = 1 << 16) -> None:
        self._capacity = capacity
        self._guids = no_ints()  # sorted
        self._values = no_ints()
        self._last_used = no_ints()
        self._clock = 0  # counts calls of `add`

    def __len__(self) -> int:
        return len(self._guids)

    def add(self, guids: Ints, values: Ints) -> None:
        """Sets each GUID's value. Of two values for one GUID, the later stays."""
        self._clock += 1
        if not len(guids):
            return
        # New GUIDs are usually the highest, so most of the table need not be sorted again.
        lower = self._guids.searchsorted(guids.min())
        guids = np.concatenate([self._guids[lower:], guids])
        values = np.concatenate([self._values[lower:], values])
        last_used = np.full(len(guids), self._clock)
        last_used[: len(self) - lower] = self._last_used[lower:]
        rows = _sorted_lasts(guids)
        self._guids = np.concatenate([self._guids[:lower], guids[rows]])
        self._values = np.concatenate([self._values[:lower], values[rows]])
        self._last_used = np.concatenate([self._last_used[:lower], last_used[rows]])

    def has(self, guids: Ints) -> Mask:
        _, found = self._find(guids)
        return found

    def get(self, guids: Ints) -> Ints:
        """Each GUID's value, or NONE."""
        if not len(self):
            return np.full(len(guids), NONE)
        rows, found = self._find(guids)
        self._last_used[rows.compress(found)] = self._clock
        return np.where(found, self._values.take(rows), NONE)

    def values_except(self, guids: Ints) -> Ints:
        """The values of all the other GUIDs."""
        rows, found = self._find(guids)
        return np.delete(self._values, rows.compress(found))

    def discard(self, guids: Ints) -> None:
        rows, found = self._find(guids)
        self._drop(rows.compress(found))

    def trim(self) -> int:
        """Past its capacity, keeps the half that was used last. Returns how many GUIDs went."""
        if len(self) <= self._capacity:
            return 0
        count = len(self) - self._capacity // 2
        self._drop(np.argsort(self._last_used, kind="stable")[:count])
        return count

    def _find(self, guids: Ints) -> tuple[Ints, Mask]:
        """Each GUID's row, and whether it has one."""
        return _search(self._guids, guids)

    def _drop(self, rows: Ints) -> None:
        if len(rows):
            kept = np.ones(len(self), np.bool_)
            kept[rows] = False
            self._guids = self._guids[kept]
            self._values = self._values[kept]
            self._last_used = self._last_used[kept]


def _search(ordered: Ints, wanted: Ints) -> tuple[Ints, Mask]:
    """Each wanted GUID's row in a sorted column, and whether it has one."""
    if not len(ordered) or not len(wanted):
        return np.zeros(len(wanted), np.int64), np.zeros(len(wanted), np.bool_)
    low = max(int(ordered[0]), int(wanted.min()))
    high = min(int(ordered[-1]), int(wanted.max()))
    if 0 <= high - low < _DENSE * len(wanted):
        # A runtime counts its GUIDs up, so a batch's are close enough to be indices.
        inside = np.arange(ordered.searchsorted(low), ordered.searchsorted(high, side="right"))
        row_of = np.zeros(high - low + 1, np.int32)
        row_of[ordered[inside] - low] = inside
        rows = row_of.take(wanted - low, mode="clip").astype(np.int64)
    else:
        rows = ordered[:-1].searchsorted(wanted)
    return rows, ordered.take(rows) == wanted


def _sorted_lasts(guids: Ints) -> Ints:
    """The last row of each distinct GUID, in the order of the GUIDs."""
    if (guids[:-1] < guids[1:]).all():
        return np.arange(len(guids))
    order = np.argsort(guids, kind="stable")
    ordered = guids[order]
    is_last: Mask = np.append(ordered[:-1] != ordered[1:], True)
    return order[is_last]


def positions_in(column: Ints, wanted: Ints) -> Ints:
    """Where each wanted GUID last stands in a column, or NONE."""
    if not len(column):
        return np.full(len(wanted), NONE)
    lasts = _sorted_lasts(column)
    rows, found = _search(column[lasts], wanted)
    return np.where(found, lasts[rows], NONE)


def is_among(column: Ints, guids: Ints) -> Mask:
    """Which of a column's values are among these GUIDs. `np.isin` would sort the column too."""
    if len(guids) > _FEW_GUIDS:
        _, found = _search(np.sort(guids), column)
        return found
    found = np.zeros(len(column), np.bool_)
    for guid in guids.tolist():
        found |= column == guid
    return found


def group_starts(*keys: Ints) -> Ints:
    """Where each group begins, if a group is a run of rows that agree in all these columns."""
    starts = np.zeros(len(keys[0]), np.bool_)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(starts)
