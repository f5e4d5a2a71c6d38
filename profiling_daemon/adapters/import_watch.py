"""Calls a function when one of some modules has been imported, without importing any itself.

Python tells nobody that an import has ended. So the watch stands first among the finders, lets the
others find the module, and lends its spec a loader that calls back once the real one has run. The
module itself sees only its real loader.

    watch = ImportWatch({"torch"}, print)
    watch.start()
    import torch                               # prints torch <module 'torch'>

This file imports only `sys`, so that the start-up hook can load it at no cost, without our package.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatch:
    """`on_import` gets the module's name and the module, and must not raise."""

    def __init__(
        self, names: "Container[str]", on_import: "Callable[[str, ModuleType], object]"
    ) -> None:
        self._names = names
        self._on_import = on_import
        self._searching: set[tuple[int, str]] = set()  # a thread, and what it looks for

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, or an import that another thread is halfway through would skip a finder.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self._names:
            return None
        search = (sys.modules["_thread"].get_ident(), name)
        if search in self._searching:  # we are asking the finders, or another such watch is
            return None
        self._searching.add(search)
        try:
            spec = _find(name, path, target)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _ReportingLoader(spec, self._on_import)
            spec.loader = loader
        return spec


def _find(
    name: str, path: "Sequence[str] | None", target: "ModuleType | None"
) -> "ModuleSpec | None":
    for finder in sys.meta_path:
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


class _ReportingLoader:
    """Stands in for a module's loader until the module is run."""

    def __init__(
        self, spec: "ModuleSpec", on_import: "Callable[[str, ModuleType], object]"
    ) -> None:
        self._spec: Any = spec
        self._loader: Any = spec.loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if self._spec.loader is self:
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        name = self._spec.name
        self._on_import(name, sys.modules.get(name, module))
