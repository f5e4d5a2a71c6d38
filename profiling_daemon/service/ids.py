"""Global counter ids: which are free, and whose the others are."""

import itertools

from profiling_daemon.errors import ProfilingError, UnknownCounterError
from protocol.packets import MAX_UID


class CounterIdMap:
    """Translates between global ids and each backend's own."""

    def __init__(self) -> None:
        self._global: dict[tuple[str, int], int] = {}
        self._own: dict[int, tuple[str, int]] = {}

    def register(self, global_id: int, backend_id: str, own_id: int) -> None:
        if global_id in self._own or (backend_id, own_id) in self._global:
            raise ValueError(
                f"global id {global_id}, or counter {own_id} of {backend_id!r}, is mapped already"
            )
        self._global[backend_id, own_id] = global_id
        self._own[global_id] = backend_id, own_id

    def unregister(self, global_id: int) -> None:
        del self._global[self.backend_id(global_id)], self._own[global_id]

    def global_id(self, backend_id: str, own_id: int) -> int:
        try:
            return self._global[backend_id, own_id]
        except KeyError:
            raise UnknownCounterError(f"backend {backend_id!r} has no counter {own_id}") from None

    def backend_id(self, global_id: int) -> tuple[str, int]:
        """The backend, and its own id for the counter."""
        try:
            return self._own[global_id]
        except KeyError:
            raise UnknownCounterError(f"no counter has the global id {global_id}") from None

    def reset(self) -> None:
        self._global.clear()
        self._own.clear()

    def __contains__(self, global_id: int) -> bool:
        return global_id in self._own

    @property
    def highest(self) -> int:
        """-1 when the map is empty."""
        return max(self._own, default=-1)


class IdPool:
    """Hands out unused ids first, then those freed longest ago, so that a stale selection is unlikely to hit one."""

    def __init__(self, first: int = 0) -> None:
        self._unused = first
        self._freed: dict[int, None] = {}

    def take(self, count: int = 1) -> int:
        """The first of `count` consecutive ids."""
        if self._unused + count <= MAX_UID + 1:
            self._unused += count
            return self._unused - count
        self._freed.update(dict.fromkeys(range(self._unused, MAX_UID + 1)))
        self._unused = MAX_UID + 1
        too_short: set[int] = set()
        for first in self._freed:
            if first in too_short:
                continue
            run = list(itertools.takewhile(self._freed.__contains__, range(first, first + count)))
            if len(run) == count:
                for uid in run:
                    del self._freed[uid]
                return first
            too_short.update(run)
        raise ProfilingError(f"all {MAX_UID + 1} ids that PIPE allows are in use")

    def free(self, first: int, count: int = 1) -> None:
        self._freed.update(dict.fromkeys(range(first, first + count)))
