"""The adapters that are at work in this process."""

import contextlib
import importlib
import sys
from types import ModuleType

from profiling_daemon.adapters.base import Adapter
from profiling_daemon.adapters.frameworks import FRAMEWORKS
from profiling_daemon.adapters.import_watch import ImportWatch
from profiling_daemon.runtime.runtime import Runtime


class ActiveAdapters:
    """Adapts each framework for one runtime, whether it is imported before `start` or after."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._adapters: list[Adapter] = []
        self._adapted: set[str] = set()
        self._watch = ImportWatch(FRAMEWORKS, self._adapt)

    def start(self) -> None:
        self._watch.start()
        for name in FRAMEWORKS:
            if sys.modules.get(name) is not None:
                # This waits, if another thread is still importing it.
                self._adapt(name, importlib.import_module(name))

    def stop(self) -> None:
        self._watch.stop()
        while self._adapters:
            self._adapters.pop().stop()

    def _adapt(self, name: str, module: ModuleType) -> None:
        if name in self._adapted:
            return
        self._adapted.add(name)
        framework, file, class_name = FRAMEWORKS[name]
        try:
            kind = getattr(importlib.import_module(f"{__package__}.{file}"), class_name)
            adapter = kind(self._runtime)
        except Exception as error:
            text = f"{framework} is not being profiled: its adapter failed to load: {error!r}"
            with contextlib.suppress(Exception):
                self._runtime.note(f"{framework} adapter", text)
            return
        self._adapters.append(adapter)
        adapter.start(module)
