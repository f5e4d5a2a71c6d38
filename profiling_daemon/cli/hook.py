"""The environment that makes each Python run the start-up hook, in `adapters/hook/`."""

import importlib.util
import os
from pathlib import Path

from profiling_daemon.cli.text import say
from profiling_daemon.private import DEPENDENCIES, DEPENDENCIES_VARIABLE

_FOLDER_IN_ANY_INSTALLATION = "/profiling_daemon/adapters/hook"
_FOLDER = str(Path(__file__).absolute().parent.parent / "adapters/hook")


def added_to(environment: dict[str, str]) -> dict[str, str]:
    """Returns the environment with our hook, in place of any that an outer command added."""
    result = removed_from(environment)
    if os.pathsep in _FOLDER:
        say(f"warning: no framework is profiled, since PYTHONPATH cannot hold the ':' in {_FOLDER}")
        return result
    theirs = result.get("PYTHONPATH")
    # An empty entry would stand for the current directory.
    result["PYTHONPATH"] = _FOLDER + os.pathsep + theirs if theirs else _FOLDER
    result[DEPENDENCIES_VARIABLE] = os.pathsep.join(_dependency_folders())
    return result


def removed_from(environment: dict[str, str]) -> dict[str, str]:
    """Returns the environment as it was before an outer `run` or `exec` added its hook."""
    result = dict(environment)
    result.pop(DEPENDENCIES_VARIABLE, None)
    entries = result.get("PYTHONPATH", "").split(os.pathsep)
    theirs = [entry for entry in entries if not entry.endswith(_FOLDER_IN_ANY_INSTALLATION)]
    if not theirs:
        del result["PYTHONPATH"]
    elif theirs != entries:
        result["PYTHONPATH"] = os.pathsep.join(theirs)
    return result


def _dependency_folders() -> list[str]:
    """Where we import the library's dependencies from. An editable installation is elsewhere."""
    folders = []
    for name in DEPENDENCIES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            file = Path(spec.origin).absolute()
            module = file.parent if spec.submodule_search_locations else file
            folders.append(str(module.parent))
    return list(dict.fromkeys(folders))
