"""Files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from profiling_daemon.client.capture import check_free
from profiling_daemon.errors import ProfilingError


@contextlib.contextmanager
def created(path: Path, force: bool, source: Path) -> Iterator[BinaryIO]:
    """A device or a pipe is written directly."""
    with contextlib.suppress(OSError):
        if path.samefile(source):
            raise ProfilingError(f"{path} is the capture itself. Choose another name")
    check_free(path, force)
    target = Path(os.path.realpath(path))
    direct = os.path.exists(path) and not os.path.isfile(path)
    draft = path if direct else target.with_name(f".{os.getpid()}.profiling-daemon.partial")
    try:
        with draft.open("wb") as file:
            yield file
        if not direct:
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ProfilingError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if not direct:
            with contextlib.suppress(OSError):
                draft.unlink()
