"""Finds the inference that each execution is part of, though it may come many batches later.

A layer is reported when it ends, and so before the inference around it. Holding layers back until
their inference comes would take memory without limit: one span may last for the whole capture. So
the capture is read twice, and the first reading notes only the few links that cross a batch's end:

    batch 1    conv (in block)            `block` is awaited
    batch 2    block (in inference 7)     noted: block -> inference 7, which is now awaited
    batch 3    inference 7                noted: it is outermost, and began at 100

The second reading follows the notes from `conv` to its inference. The notes are in a temporary
database, which moves to the disk if it grows.
"""

import sqlite3
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.model import NONE, Executions, Ints, Kind, network_of

NO_NETWORK = -1
_MAX_AWAITED = 1 << 18  # a parent that was lost is awaited for ever


class _Root(NamedTuple):
    """The outermost execution around some other, as far as one batch tells."""

    parent: int  # NONE, unless another batch leads further
    id: int
    start: int
    network: int


@dataclass(frozen=True, slots=True)
class Roots:
    """For each execution of a batch, the outermost one around it, which may be itself.

    That is its inference, unless the inference never finished or there is none.
    """

    id: Ints
    start: Ints
    network: Ints  # a number from `Ancestry`, which is the same in both readings, or NO_NETWORK


class Ancestry:
    """Call `note` with every batch of the first reading, and `roots` with those of the second."""

    def __init__(self) -> None:
        self._networks: dict[tuple[int, str | None, int], int] = {}
        # Of each runtime, the parents that have yet to come. The longest unmentioned is first.
        self._awaited: dict[int, OrderedDict[int, None]] = {}
        self._notes = sqlite3.connect("")
        self._notes.execute(
            "CREATE TABLE notes (runtime, execution, parent, id, start, network, "
            "PRIMARY KEY (runtime, execution)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._notes.close()

    def networks(self, batch: Executions) -> list[int]:
        """The number of each subject's network. Each reading makes its own `Network` objects."""
        numbers = []
        for network in map(network_of, batch.subjects):
            if network is None:
                numbers.append(NO_NETWORK)
            else:
                key = (batch.runtime.id, network.id, network.order)
                numbers.append(self._networks.setdefault(key, len(self._networks)))
        return numbers

    def note(self, batch: Executions) -> None:
        parent, roots = self._within(batch)
        self._note_awaited(batch, parent, roots)
        awaited = self._awaited[batch.runtime.id]
        for execution in np.unique(parent[parent != NONE]).tolist():
            awaited[execution] = None
            awaited.move_to_end(execution)
        while len(awaited) > _MAX_AWAITED:
            awaited.popitem(last=False)

    def roots(self, batch: Executions) -> Roots:
        parent, roots = self._within(batch)
        # What is still awaited came before its children, so only this reading can note it.
        self._note_awaited(batch, parent, roots)
        rows = np.flatnonzero(parent != NONE)
        parents, which = np.unique(parent[rows], return_inverse=True)
        unknown = _Root(NONE, NONE, NONE, NO_NETWORK)
        found = [self._follow(batch.runtime.id, each) or unknown for each in parents.tolist()]
        _, ids, starts, networks = np.array(found, np.int64).reshape(-1, len(unknown))[which].T
        known = ids != NONE
        roots.id[rows[known]] = ids[known]
        roots.start[rows[known]] = starts[known]
        roots.network[rows[known]] = networks[known]
        return roots

    def _within(self, batch: Executions) -> tuple[Ints, Roots]:
        """The roots as far as this batch tells, and the parent that each has in another."""
        parent = np.where(is_of_kind(batch, Kind.INFERENCE), NONE, batch.parent)
        parent_row = _rows_of(batch, parent)
        top = np.where(parent_row == NONE, np.arange(len(parent)), parent_row)
        # Each round doubles the generations that are climbed. A damaged file may have a circle.
        for _ in range(len(top).bit_length()):
            higher = top[top]
            if np.array_equal(higher, top):
                break
            top = higher
        network = np.repeat(self.networks(batch), np.diff(batch.bounds))
        return parent[top], Roots(batch.id[top], batch.start[top], network[top])

    def _note_awaited(self, batch: Executions, parent: Ints, roots: Roots) -> None:
        runtime = batch.runtime.id
        awaited = self._awaited.setdefault(runtime, OrderedDict())
        arrived = [execution for execution in batch.id.tolist() if execution in awaited]
        rows = _rows_of(batch, np.array(arrived, np.int64))
        rows = rows[rows != NONE]
        columns = [batch.id, parent, roots.id, roots.start, roots.network]
        for execution, *root in np.column_stack([column[rows] for column in columns]).tolist():
            awaited.pop(execution, None)
            self._notes.execute(
                "INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?, ?, ?)",
                (str(runtime), execution, *root),  # a runtime's id may not fit SQLite's integers
            )

    def _follow(self, runtime: int, execution: int) -> _Root | None:
        """The root of an execution in another batch, or None if that execution never came."""
        root = None
        visited = set()
        while execution != NONE and execution not in visited:
            visited.add(execution)
            note = self._notes.execute(
                "SELECT parent, id, start, network FROM notes WHERE runtime = ? AND execution = ?",
                (str(runtime), execution),
            ).fetchone()
            if note is None:
                break
            root = _Root(*note)
            execution = root.parent
        return root


def is_of_kind(batch: Executions, kind: Kind) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    """Which of a batch's executions are of one kind."""
    return np.repeat([subject.kind is kind for subject in batch.subjects], np.diff(batch.bounds))


def _rows_of(batch: Executions, ids: Ints) -> Ints:
    """Where executions are in a batch, or NONE. An instant only borrows its entity's id."""
    rows = np.flatnonzero(~is_of_kind(batch, Kind.INSTANT))
    if not len(rows):
        return np.full(len(ids), NONE)
    rows = rows[np.argsort(batch.id[rows])]
    nearest = rows[np.searchsorted(batch.id[rows], ids).clip(max=len(rows) - 1)]
    return np.where(batch.id[nearest] == ids, nearest, NONE)
