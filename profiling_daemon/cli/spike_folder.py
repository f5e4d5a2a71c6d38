"""The folder of `record --slower-than`: captures appear in it whole, and the oldest give way.

A hidden file lists the captures that recorders made there, oldest first, each with its size.
Nothing else is ever deleted, whatever it is called. The list also gives the order, which names
could not on a board whose time of day starts over at each boot.
"""

import contextlib
import datetime
import fcntl
import itertools
import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from profiling_daemon.client.capture import CaptureWriter
from profiling_daemon.errors import CaptureError

_LIST = ".profiling-daemon-spikes"
_DRAFT = ".profiling-daemon-spikes.partial"


class SpikeFolder:
    """Use it with `with`, which makes the folder, and keeps other recorders out of it."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self.keep = keep
        self._sizes: dict[str, int] = {}  # by name, oldest first

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise CaptureError(f"{self.path} is a file. With --slower-than, -o names a folder")
        with _explaining_failure(f"cannot write in {self.path}"), contextlib.ExitStack() as undo:
            self.path.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            undo.callback(os.close, self._descriptor)
            self._lock()
            self._sizes = self._read_list()
            self._write_list(self._sizes)  # fails now, and not at a spike some days from now
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def save(self, stream: Iterable[bytes], moment: datetime.datetime) -> Path:
        """Writes a capture, and returns its path. If that fails, the folder is as it was."""
        with _explaining_failure(f"cannot write in {self.path}"):
            path = self._free_path(moment)
            sizes = {name: size for name, size in self._sizes.items() if self._is_ours(name)}
            with self._draft(_DRAFT, path) as draft:
                sizes[path.name] = _write_capture(draft, stream)
                self._write_list(sizes)  # first, so that a crash leaves no capture unlisted
            self._sizes = sizes
        return path

    def prune(self) -> None:
        """Deletes the oldest captures, until `keep` are left."""
        ours = list(filter(self._is_ours, self._sizes))
        for name in ours[: -self.keep]:
            with _explaining_failure(f"cannot delete {self.path / name}"):
                (self.path / name).unlink(missing_ok=True)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another recorder saves to {self.path}. Give each a folder of its own"
            raise CaptureError(message) from None

    def _is_ours(self, name: str) -> bool:
        """Whether a listed capture is still there, and nothing else has taken its name."""
        try:
            status = (self.path / name).lstat()
        except FileNotFoundError:
            return False
        return stat.S_ISREG(status.st_mode) and status.st_size == self._sizes[name]

    def _free_path(self, moment: datetime.datetime) -> Path:
        stem = f"spike-{moment:%Y%m%dT%H%M%SZ}"
        stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        paths = (self.path / f"{each}.capture" for each in stems)
        return next(path for path in paths if not os.path.lexists(path))

    def _read_list(self) -> dict[str, int]:
        path = self.path / _LIST
        try:
            sizes = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            sizes = None
        if not isinstance(sizes, dict) or not all(map(_is_capture_name, sizes)):
            raise CaptureError(
                f"{path} is damaged. Delete it; the captures that are there now will then be kept"
            )
        return sizes

    def _write_list(self, sizes: dict[str, int]) -> None:
        with self._draft(f"{_LIST}.new", self.path / _LIST) as draft:
            draft.write_text(json.dumps(sizes, indent=0))

    @contextlib.contextmanager
    def _draft(self, name: str, target: Path) -> Iterator[Path]:
        """Yields a path to write, which becomes `target` once its bytes would outlast a power cut.

        Its name is fixed, so that recorders that are killed leave no growing heap of drafts.
        """
        draft = self.path / name
        draft.unlink(missing_ok=True)
        try:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _is_capture_name(name: str) -> bool:
    return name.startswith("spike-") and name.isprintable() and "/" not in name


def _write_capture(path: Path, stream: Iterable[bytes]) -> int:
    """Returns the file's size, or raises `OSError`."""
    with contextlib.closing(CaptureWriter(path)) as writer:
        try:
            for packets in stream:
                writer.write(packets)
            writer.finish()
        except CaptureError as error:
            # Its message offers the part that was written, which is not kept here.
            raise error.__context__ or error from None
    return writer.size


@contextlib.contextmanager
def _explaining_failure(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CaptureError(f"{what}: {error.strerror}") from None
