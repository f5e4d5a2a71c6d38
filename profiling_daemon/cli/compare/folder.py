"""Where the captures of a comparison go: `old/run-001.capture`, `new/run-001.capture`, and so on.

`diff` takes every file in a side's folder for a run. So the folders must hold the whole pairs of
one comparison, and nothing else. Captures wait in a hidden folder, and move at the end.
"""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from profiling_daemon.cli.text import say
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import plural

SIDES = ("old", "new")
_RUN_NAME = re.compile(r"run-[0-9]{3}\.capture")


class RunFolder:
    """Use it with `with`. With no `path`, nothing is kept.

    If the comparison is cut short, its whole pairs are kept, unless they would replace older runs.
    """

    def __init__(self, path: Path | None, force: bool) -> None:
        self._path = path
        self._force = force
        self._pairs = 0

    def __enter__(self) -> Self:
        with self._explaining_failure(), contextlib.ExitStack() as undo:
            if self._path:
                self._claim(self._path, undo)
            drafts = tempfile.TemporaryDirectory(prefix=".profiling-daemon-", dir=self._path)
            self._drafts = Path(undo.enter_context(drafts))
            for side in SIDES:
                (self._drafts / side).mkdir()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._explaining_failure(), self._undo:
            if self._path and self._pairs:
                older = _runs_in(self._path)
                if error_type is None or not older:
                    self._publish(self._path, older)

    def next_capture(self, side: str) -> Path:
        """Where to record this side of the next pair."""
        return self._drafts / side / _name(self._pairs + 1)

    def finish_pair(self) -> None:
        """Call this once both captures of a pair are written, and have been read."""
        if not self._path:
            for side in SIDES:
                self.next_capture(side).unlink()
        self._pairs += 1

    def _claim(self, path: Path, undo: contextlib.ExitStack) -> None:
        """Refuses a folder that cannot take the runs, before any is made."""
        if os.path.lexists(path) and not path.is_dir():
            raise ProfilingError(f"{path} is not a folder. Give -o another name")
        for side in (path / side for side in SIDES):
            if side.is_symlink() or (side.exists() and not side.is_dir()):
                raise ProfilingError(f"{side} is not a folder of its own. Give -o another name")
        if not path.exists():
            path.mkdir(parents=True)
            undo.callback(_remove_if_empty, path)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ProfilingError(f"another command saves to {path}. Give -o another name") from None
        for file in _files_in(path):
            if not _is_run(file):
                raise ProfilingError(
                    f"{file.parent} must hold only runs, and has {file.name}. Give -o another name"
                )
        if _runs_in(path) and not self._force:
            raise ProfilingError(
                f"{path} holds older runs. Give -o another name, or replace them with --force"
            )

    def _publish(self, path: Path, older: list[Path]) -> None:
        for run in older:
            run.unlink()
        for side in SIDES:
            (path / side).mkdir(exist_ok=True)
            for number in range(1, self._pairs + 1):
                (self._drafts / side / _name(number)).rename(path / side / _name(number))
        say(f"saved {plural(self._pairs, 'pair')} of runs in {path / 'old'} and {path / 'new'}")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = self._path or "a temporary folder"
            raise ProfilingError(f"cannot write in {place}: {error.strerror}") from None


def _name(number: int) -> str:
    return f"run-{number:03}.capture"


def _files_in(path: Path) -> list[Path]:
    """Whatever is on either side, and not hidden."""
    return sorted(file for side in SIDES for file in (path / side).glob("[!.]*"))


def _runs_in(path: Path) -> list[Path]:
    return [file for file in _files_in(path) if _is_run(file)]


def _is_run(file: Path) -> bool:
    return bool(_RUN_NAME.fullmatch(file.name)) and file.is_file()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
