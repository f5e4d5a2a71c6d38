"""Writes a command's output file so that it appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from profiling_daemon.client.capture import check_free
from profiling_daemon.errors import ProfilingError


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that would overwrite one of the inputs, even with `--force`."""
    for source in inputs:
        with contextlib.suppress(OSError):
            if path.is_file() and path.samefile(source):
                raise ProfilingError(f"{path} is this command's input. Choose another name")


@contextlib.contextmanager
def drafted(path: Path, force: bool, inputs: Iterable[Path]) -> Iterator[Path]:
    """Yields a temporary name to write under, and renames it to `path` if the block succeeds.

    A device or a pipe cannot be replaced, so its own name is yielded.
    """
    check_not_input(path, inputs)
    check_free(path, force)
    if os.path.exists(path) and not os.path.isfile(path):
        yield path
        return
    target = Path(os.path.realpath(path))  # a symbolic link stays, and its target is replaced
    draft = target.with_name(f".{os.getpid()}.profiling-daemon.partial")
    try:
        with _explaining_errors(path):
            draft.touch()
        yield draft
        with _explaining_errors(path):
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def created(path: Path, force: bool, *inputs: Path) -> Iterator[BinaryIO]:
    """Yields an open file that becomes `path`. It may not be one of the command's `inputs`."""
    with (
        drafted(path, force, inputs) as draft,
        _explaining_errors(path),
        draft.open("wb") as file,
    ):
        yield file


@contextlib.contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turns a failure to write into an error that names the user's file, not the draft."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ProfilingError(f"cannot write {path}: {error.strerror or error}") from None
