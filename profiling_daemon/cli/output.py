"""Files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from profiling_daemon.client.capture import check_free
from profiling_daemon.errors import ProfilingError


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    for source in inputs:
        with contextlib.suppress(OSError):
            if path.is_file() and path.samefile(source):
                raise ProfilingError(f"{path} is this command's input. Choose another name")


@contextlib.contextmanager
def drafted(path: Path, force: bool, inputs: Iterable[Path]) -> Iterator[Path]:
    """A name to write under, which becomes `path` if the block succeeds. A device or a pipe is written directly."""
    check_not_input(path, inputs)
    check_free(path, force)
    if os.path.exists(path) and not os.path.isfile(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.getpid()}.profiling-daemon.partial")
    try:
        with _explained(path):
            draft.touch()
        yield draft
        with _explained(path):
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def created(path: Path, force: bool, source: Path) -> Iterator[BinaryIO]:
    with drafted(path, force, [source]) as draft, _explained(path), draft.open("wb") as file:
        yield file


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ProfilingError(f"cannot write {path}: {error.strerror or error}") from None
