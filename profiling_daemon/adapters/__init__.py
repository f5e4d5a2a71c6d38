"""Profiles frameworks in a program that knows nothing of us. See `docs/frameworks.md`."""

import atexit
import contextlib

from profiling_daemon.adapters.active import ActiveAdapters
from profiling_daemon.adapters.base import Adapter
from profiling_daemon.adapters.networks import Network
from profiling_daemon.runtime.runtime import Runtime

__all__ = ["Adapter", "Network", "start"]

_active: list[ActiveAdapters] = []


def start() -> None:
    """Profiles every framework that is imported, now or later, until the process ends.

    It never raises, and a second call does nothing.
    """
    with contextlib.suppress(Exception):
        if not _active:
            _active.append(ActiveAdapters(Runtime()))
            atexit.register(_active[0].stop)
            _active[0].start()
