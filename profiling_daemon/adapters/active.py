"""One adapter for each framework that is imported, all recording on one station."""

import contextlib
import importlib
import sys
import traceback
from collections import ChainMap
from types import ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter
from profiling_daemon.adapters.frameworks import FRAMEWORKS
from profiling_daemon.adapters.import_watch import ImportWatch
from profiling_daemon.runtime.runtime import Runtime
from profiling_daemon.runtime.station import Station

ADDED: dict[str, type[Adapter]] = {}  # the program's own, by module

_MODULES = ChainMap[str, Any](ADDED, FRAMEWORKS)


class ActiveAdapters:
    """Adapts each framework that is imported from now until `stop`."""

    def __init__(self, station: Station) -> None:
        self.station = station
        self._runtime = Runtime._on(station)
        self._adapters: list[Adapter] = []
        self._adapted: dict[str, object] = {}  # by module: the attempt that came first
        self._stopped = False
        self._watch = ImportWatch(_MODULES, self._adapt)
        self._watch.start()
        station.stop_adapters = self.stop

    def adapt_imported(self) -> None:
        """Adapts the frameworks whose import the watch has not seen."""
        for name in list(_MODULES):
            module = sys.modules.get(name)
            if module is None or name in self._adapted or _is_importing_here(module):
                continue
            with contextlib.suppress(Exception):  # its import failed, in another thread
                self._adapt(name, importlib.import_module(name))  # which waits for that thread

    def stop(self) -> None:
        """Undoes all wrapping. The station stays open, for whoever claimed the adapters."""
        if self._stopped:
            return
        self._stopped = True
        self._watch.stop()
        while self._adapters:
            self._adapters.pop().stop()
        self.station.stop_adapters = None
        self.station.users.discard(self._runtime)

    def _adapt(self, name: str, module: ModuleType) -> None:
        attempt = object()
        if self._stopped or self._adapted.setdefault(name, attempt) is not attempt:
            return
        try:
            adapter = _adapter_class(name)(self._runtime)
            if adapter.connects:
                self.station.start()
        except Exception as error:
            text = f"{name} is not being profiled: its adapter failed to load: {error!r}"
            with contextlib.suppress(Exception):
                self._runtime.note(f"{name} adapter", text)
            return
        self._adapters.append(adapter)
        adapter.start(module)


def _adapter_class(module: str) -> type[Adapter]:
    if module in ADDED:
        return ADDED[module]
    _, file, class_name = FRAMEWORKS[module]
    adapters_file = importlib.import_module(f"profiling_daemon.adapters.{file}")
    kind: type[Adapter] = getattr(adapters_file, class_name)
    return kind


def _is_importing_here(module: ModuleType) -> bool:
    """Whether this thread is halfway through the module, as when one framework imports another."""
    return any(
        frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
