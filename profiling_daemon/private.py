"""Imports what we need without taking a name from the program that we are loaded into.

The problem: Python has one module for each name, so whichever was imported first would be given to
both of us. Many programs have a `protocol.py` of their own. And one that `run` or `exec` brought us
into may have another version of `construct` or `typing_extensions`, or be written to have none.

The plan: this module is also a package, which holds ours as `profiling_daemon.private.protocol`.
Each of our modules runs with an `__import__` of its own that leads there, so the source says
plainly `from protocol import …`. The program's imports are left to Python. If one of them finds our
`protocol`, it is given the copy that we use, so that there is one class for each packet.

    import protocol            # in profiling_daemon: profiling_daemon.private.protocol
    import protocol            # in a program with a protocol.py: that file
    import protocol            # in any other program: profiling_daemon.private.protocol

Under `run` and `exec` the `DEPENDENCIES` are held here too, and are never shared.

    import construct           # in profiling_daemon: profiling_daemon.private.construct
    import construct           # in the program: its own, or ModuleNotFoundError
"""

import builtins
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# All that the library imports, beside the standard library and `protocol`.
DEPENDENCIES = ("construct", "construct_typed", "typing_extensions")
# The folders in which `run` or `exec` found them, with colons between.
DEPENDENCIES_VARIABLE = "PROFILING_DAEMON_DEPENDENCIES"

_INSTALLED_IN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LENT_FOLDERS = [name for name in os.environ.get(DEPENDENCIES_VARIABLE, "").split(":") if name]
__path__ = [_INSTALLED_IN, *_LENT_FOLDERS]

_private_packages: set[str] = set()


def install() -> None:
    """Call it before any other module of ours is imported."""
    imported = sys.modules.get("protocol")
    if _is_our_protocol(getattr(imported, "__spec__", None)):
        return  # the program has shown that it wants ours
    _private_packages.add("protocol")
    if _LENT_FOLDERS and all(PathFinder.find_spec(name, __path__) for name in DEPENDENCIES):
        _private_packages.update(DEPENDENCIES)
    sys.meta_path.insert(0, _Finder())


def name_of(module: str) -> str:
    """The name under which our modules import `module`."""
    package = module.partition(".")[0]
    return f"{__name__}.{module}" if package in _private_packages else module


def _is_our_protocol(spec: ModuleSpec | None) -> bool:
    """Whether `spec` is of our `protocol` package, or of a module in it."""
    if spec is None or spec.origin is None:
        return False
    folder = os.path.dirname(spec.origin)
    return os.path.realpath(folder) == os.path.realpath(os.path.join(_INSTALLED_IN, "protocol"))


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """What an `import` statement calls in our modules."""
    package = name.partition(".")[0]
    importer = globals.get("__name__") if globals else None
    if name == "typing" and importer == f"{__name__}.typing_extensions":
        return _copy_of_typing()
    if name == "pdb" and importer == f"{__name__}.construct.debug":
        # We never debug, and `pdb` would import a `code.py` or a `cmd.py` of the program's.
        return ModuleType(name)
    if level or package not in _private_packages:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(name_of(name), globals, locals, fromlist)
    return module if fromlist else sys.modules[name_of(package)]


def _copy_of_typing() -> ModuleType:
    """`typing_extensions` replaces functions in `typing`. Ours must not undo the program's."""
    copy = ModuleType("typing")
    vars(copy).update(vars(importlib.import_module("typing")))
    return copy


_OUR_BUILTINS = {**vars(builtins), "__import__": _import}


class _OwnModuleLoader(SourceFileLoader):
    """Runs one of our modules with our `__import__`."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _OUR_BUILTINS
        super().exec_module(module)

    def set_data(self, path: str, data: "ReadableBuffer", *, _mode: int = 0o666) -> None:
        """Caches bytecode, except in a program that `run` or `exec` brought us into."""
        if not _LENT_FOLDERS:
            super().set_data(path, data, _mode=_mode)


class _SharedModuleLoader(SourceFileLoader):
    """Gives the program our copy of a module, in place of running its file a second time."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(name_of(self.name))


class _Finder:
    """Finds what Python would find, and changes only how our own files are loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in ("profiling_daemon", "protocol"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        if package == "profiling_daemon":
            spec.loader = _OwnModuleLoader(name, spec.loader.path)
        elif _is_our_protocol(spec):
            spec.loader = _SharedModuleLoader(name, spec.loader.path)
        else:
            return None
        return spec
