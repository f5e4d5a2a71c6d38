"""The start-up hook: brings the adapters into each Python that `run` or `exec` starts.

The problem: the program's environment may hold nothing of ours, and most Pythons that a command
starts never import a framework. They must start as fast as ever, and see what they always saw.

The plan: `cli/hook.py` puts this folder on PYTHONPATH, so Python imports this file as it starts.
It takes the folder off `sys.path` again, adds two finders, and runs the `sitecustomize` that it
hid. Nothing else of ours is loaded until the program asks for one of these:

    import torch               # an `ImportWatch` starts the adapters, once torch has loaded
    import profiling_daemon    # `_LibraryLender` gives our copy, unless the program has one

Any Python may read this file, back to 2.7. So it has no f-strings, and its types are in comments.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec  # noqa: F401
    from types import ModuleType  # noqa: F401
    from typing import Any  # noqa: F401

_LIBRARY = "profiling_daemon"
_HOOK_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ADAPTERS_FOLDER = os.path.dirname(_HOOK_FOLDER)
_LIBRARY_FOLDER = os.path.dirname(_ADAPTERS_FOLDER)
_PYTHON = sys.version_info[:2]
_OLDEST_PYTHON = (3, 11)
_OLDEST_WATCHED_PYTHON = (3, 6)  # it can read `import_watch.py`
_TOO_OLD = "it is Python {}.{}, and profiling needs {}.{} or later".format(
    *(_PYTHON + _OLDEST_PYTHON)
)

_explained = set()  # type: set[str]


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


def _watch_imports():
    # type: () -> None
    if _PYTHON < _OLDEST_WATCHED_PYTHON:
        _explain(_TOO_OLD)
        return
    frameworks = _read_module("frameworks")["FRAMEWORKS"]
    watch = _read_module("import_watch")["ImportWatch"]
    watch(frameworks, lambda name, module: _start_adapters()).start()
    sys.meta_path.append(_LibraryLender())
    if any(name in sys.modules for name in frameworks):  # a .pth file has imported it
        _start_adapters()


def _read_module(name):
    # type: (str) -> dict[str, Any]
    """The names in a module of `adapters`. Importing it would import the whole library."""
    names = {"__name__": _LIBRARY + ".adapters." + name}
    path = os.path.join(_ADAPTERS_FOLDER, name + ".py")
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    return names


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
if os.environ.get("PROFILING_DAEMON_DEPENDENCIES"):  # without it, the library cannot be lent
    _watch_imports()
_run_hidden_sitecustomize()
