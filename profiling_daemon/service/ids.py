"""Hands out global ids, and translates between them and each backend's own."""

import itertools
from typing import NamedTuple

from profiling_daemon.errors import ProfilingError, UnknownCounterError
from protocol.packets import MAX_UID


class OwnCounter(NamedTuple):
    """A counter as its backend knows it."""

    backend: str
    own_id: int


class CounterIdMap:
    """Translates between global counter ids and each backend's own.

    Looking up an id that is not mapped raises `UnknownCounterError`.
    """

    def __init__(self) -> None:
        self._global: dict[tuple[str, int], int] = {}
        self._own: dict[int, OwnCounter] = {}

    def register(self, global_id: int, backend_id: str, own_id: int) -> None:
        """Adds a mapping. Raises `ValueError` if either side has one already."""
        counter = OwnCounter(backend_id, own_id)
        if global_id in self._own or counter in self._global:
            raise ValueError(
                f"global id {global_id}, or counter {own_id} of {backend_id!r}, is mapped already"
            )
        self._global[counter] = global_id
        self._own[global_id] = counter

    def unregister(self, global_id: int) -> None:
        """Removes one mapping."""
        del self._global[self.backend_id(global_id)]
        del self._own[global_id]

    def global_id(self, backend_id: str, own_id: int) -> int:
        """Returns the global id of a backend's counter."""
        try:
            return self._global[backend_id, own_id]
        except KeyError:
            raise UnknownCounterError(f"backend {backend_id!r} has no counter {own_id}") from None

    def backend_id(self, global_id: int) -> OwnCounter:
        """Returns the backend, and its own id for the counter."""
        try:
            return self._own[global_id]
        except KeyError:
            raise UnknownCounterError(f"no counter has the global id {global_id}") from None

    def reset(self) -> None:
        """Removes every mapping."""
        self._global.clear()
        self._own.clear()

    @property
    def highest(self) -> int:
        """The highest global id, or -1 if the map is empty."""
        return max(self._own, default=-1)


class IdPool:
    """Hands out PIPE's 16-bit ids.

    Ids that were never used go first, and then those freed longest ago, so that a host's stale
    selection is unlikely to hit another counter.
    """

    def __init__(self, first: int = 0) -> None:
        self._next_unused = first
        self._freed: dict[int, None] = {}  # as an ordered set, oldest first

    def take(self, count: int = 1) -> int:
        """Takes `count` consecutive ids, and returns the first."""
        first = self._next_unused
        never_used = MAX_UID + 1 - first
        if count <= never_used:
            self._next_unused += count
            return first
        self.free(first, never_used)  # they may complete a run of freed ids
        self._next_unused = MAX_UID + 1
        return self._take_freed(count)

    def free(self, first: int, count: int = 1) -> None:
        self._freed.update(dict.fromkeys(range(first, first + count)))

    def _take_freed(self, count: int) -> int:
        in_short_runs: set[int] = set()
        for first in self._freed:
            if first in in_short_runs:
                continue
            run = list(itertools.takewhile(self._freed.__contains__, range(first, first + count)))
            if len(run) == count:
                for uid in run:
                    del self._freed[uid]
                return first
            in_short_runs.update(run)
        raise ProfilingError(f"all {MAX_UID + 1} ids that PIPE allows are in use")
