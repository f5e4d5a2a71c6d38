"""The start-up hook: brings the adapters into each Python that `run` or `exec` starts.

The problem: the program's environment may hold nothing of ours, and most Pythons that a command
starts never import a framework. They must start as fast as ever, and see what they always saw.

The plan: `cli/hook.py` puts this folder on PYTHONPATH, so Python imports this file as it starts.
It takes the folder off `sys.path` again, adds two finders, and runs the `sitecustomize` that it
hid. Nothing else of ours is loaded until the program asks for one of these:

    import torch               # `_FrameworkWatch` starts the adapters, once torch has loaded
    import profiling_daemon    # `_LibraryLender` gives our copy, unless the program has one

Any Python may read this file, back to 2.7. So it has no f-strings, and its types are in comments.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_LIBRARY = "profiling_daemon"
_FRAMEWORKS = os.environ.get("PROFILING_DAEMON_ADAPTERS", "").split()
_HOOK_FOLDER = os.path.dirname(os.path.abspath(__file__))
_LIBRARY_FOLDER = os.path.dirname(os.path.dirname(_HOOK_FOLDER))
_PYTHON = sys.version_info[:2]
_OLDEST_PYTHON = (3, 11)
_OLDEST_WITH_FIND_SPEC = (3, 4)
_TOO_OLD = "it is Python {}.{}, and profiling needs {}.{} or later".format(
    *(_PYTHON + _OLDEST_PYTHON)
)

_explained = set()  # type: set[str]


class _FrameworkWatch:
    """Finds a framework as Python would, and has the adapters start once it has loaded.

    Finding is not enough: libraries look for frameworks that they never import.
    """

    def __init__(self):
        # type: () -> None
        self._finding = set()  # type: set[str]

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, ModuleType | None) -> ModuleSpec | None
        if name not in _FRAMEWORKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = _find(name, path, target)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _FrameworkLoader(spec)  # type: ignore[assignment]
        return spec


class _FrameworkLoader:
    """Stands in for a framework's loader. The framework itself sees only the real one."""

    def __init__(self, spec):
        # type: (ModuleSpec) -> None
        self._spec = spec
        self._loader = spec.loader  # type: Any

    def __getattr__(self, name):
        # type: (str) -> Any
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module):
        # type: (ModuleType) -> None
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        _start_adapters()


class _LibraryLender:
    """Finds our package, and no other of our environment. It is the last finder to be asked."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, ModuleType | None) -> ModuleSpec | None
        if name != _LIBRARY:
            return None
        if _PYTHON < _OLDEST_PYTHON:
            _explain(_TOO_OLD)
            return None
        return _library_spec()


def _find(name, path, target):
    # type: (str, Any, ModuleType | None) -> ModuleSpec | None
    for finder in list(sys.meta_path):
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


def _library_spec():
    # type: () -> ModuleSpec | None
    from importlib.machinery import SourceFileLoader
    from importlib.util import spec_from_file_location

    class Loader(SourceFileLoader):
        """Leaves no bytecode in our installation. From then on, `private.py` sees to that."""

        def exec_module(self, module):
            # type: (ModuleType) -> None
            before = sys.dont_write_bytecode
            sys.dont_write_bytecode = True
            try:
                super().exec_module(module)
            finally:
                sys.dont_write_bytecode = before

    file = os.path.join(_LIBRARY_FOLDER, "__init__.py")
    return spec_from_file_location(_LIBRARY, file, loader=Loader(_LIBRARY, file))


def _start_adapters():
    # type: () -> None
    """Never raises, since the program is in the middle of an import."""
    if _PYTHON < _OLDEST_PYTHON:
        _explain(_TOO_OLD)
        return
    try:
        from importlib.util import find_spec

        library = find_spec(_LIBRARY)  # type: Any
        folders = library.submodule_search_locations or ()
        if any(os.path.isdir(os.path.join(folder, "adapters")) for folder in folders):
            from profiling_daemon import adapters

            adapters.start()
        else:
            _explain("its own profiling_daemon has no adapters; upgrade " + str(library.origin))
    except Exception as error:
        _explain("the adapters did not load: " + repr(error))


def _explain(reason):
    # type: (str) -> None
    """Says once why this process is not profiled. Without the library, only stderr can tell."""
    if reason in _explained or sys.__stderr__ is None:
        return
    _explained.add(reason)
    line = "profiling-daemon: the frameworks in {} (pid {}) are not profiled: {}\n"
    try:
        sys.__stderr__.write(line.format(sys.executable, os.getpid(), reason))
        sys.__stderr__.flush()
    except (OSError, ValueError):  # it is closed
        return


def _leave_the_path():
    # type: () -> None
    for entry in list(sys.path):
        if os.path.abspath(entry) == _HOOK_FOLDER:
            sys.path.remove(entry)
            sys.path_importer_cache.pop(entry, None)


def _run_hidden_sitecustomize():
    # type: () -> None
    """Gives our place to the next one. `site` deals with its absence or its error, as ever."""
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_leave_the_path()
if _FRAMEWORKS and _PYTHON >= _OLDEST_WITH_FIND_SPEC:
    sys.meta_path.insert(0, _FrameworkWatch())
    sys.meta_path.append(_LibraryLender())
    if any(name in sys.modules for name in _FRAMEWORKS):  # a .pth file has imported it
        _start_adapters()
_run_hidden_sitecustomize()
