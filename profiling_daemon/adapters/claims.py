"""Decides which station the adapters record on.

A framework can be wrapped only once, but several parties may want it profiled: `run` or `exec` for
the life of the process, and each `Runtime(adapters=True)` while it is open. Each of them *claims*
the adapters, and the newest claim has them. That of `run` or `exec` always counts as the oldest.

    a = Runtime(adapters=True)                 # the adapters record on a's station
    b = Runtime("tcp:board:1", adapters=True)  # they begin anew, on b's
    b.close()                                  # and again, on a's
    a.close()                                  # the frameworks are as they were
"""

import functools
from collections.abc import Callable

from profiling_daemon.adapters.active import ADDED, ActiveAdapters
from profiling_daemon.adapters.base import Adapter
from profiling_daemon.runtime.native import fork_safe_lock
from profiling_daemon.runtime.runtime import default_station
from profiling_daemon.runtime.station import Station

_FOR_LIFE = "the claim that lasts as long as the process"

_lock = fork_safe_lock()
_claims: dict[object, Station] = {}  # oldest first
_active: ActiveAdapters | None = None


def claim(station: Station) -> Callable[[], None]:
    """Has the adapters record on a station, until the function that it returns is called."""
    key = object()
    with _lock:
        _claims[key] = station
    _serve_newest()
    return functools.partial(_release, key)


def claim_for_life() -> None:
    """Has the adapters record on the default address whenever nobody else claims them."""
    global _claims
    with _lock:
        if _FOR_LIFE not in _claims:
            station = default_station()
            station.users.add(_FOR_LIFE)
            _claims = {_FOR_LIFE: station, **_claims}
    _serve_newest()


def add(module: str, adapter: type[Adapter]) -> None:
    ADDED[module] = adapter
    _serve_newest()


def _release(key: object) -> None:
    with _lock:
        del _claims[key]
    _serve_newest()


def _serve_newest() -> None:
    global _active
    with _lock:
        station = next(reversed(_claims.values()), None)
        if _active and _active.station is not station:
            _active.stop()
            _active = None
        if station and not _active:
            _active = ActiveAdapters(station)
        active = _active
    if active:
        active.adapt_imported()  # without the lock, since it may wait for another thread's import
