"""Finds the file that a command runs, and fails as a shell would if it cannot be run."""

import os
import shutil
from pathlib import Path

from profiling_daemon.errors import ProfilingError

_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


class NotStartedError(ProfilingError):
    """The program could not be run. `status` is the exit status that a shell would give."""

    def __init__(self, name: str, cause: str | None, status: int) -> None:
        super().__init__(f"cannot run {name}: {cause}")
        self.status = status

    @classmethod
    def from_error(cls, name: str, error: OSError) -> "NotStartedError":
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        return cls(name, error.strerror, status)


def find(name: str) -> Path:
    """Returns the file that a command's first word stands for, or raises `NotStartedError`."""
    found = shutil.which(name)
    if found:
        return Path(found)
    if shutil.which(name, os.F_OK) or ("/" in name and os.path.exists(name)):
        raise NotStartedError(name, "it is not executable", _NOT_EXECUTABLE)
    raise NotStartedError(name, "there is no such program", _NOT_FOUND)
