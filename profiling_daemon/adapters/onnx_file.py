"""A place for ONNX Runtime's profile that is in no directory, so that nothing can leave it behind.

ONNX Runtime opens its file when a session is made, at a prefix to which it adds the date. Our
prefix is the path of a file in memory and then a NUL, at which the kernel stops reading.
"""

import contextlib
import os
import weakref
from typing import TextIO

_NAME = "onnxruntime-profile"


class ProfileFile:
    """A file in memory, which lasts until `close` or until it is dropped."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create(_NAME)
        self._theirs: list[int] = []
        self.prefix = f"/proc/self/fd/{self._descriptor}\0"
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False  # it is read at exit

    def note_opened(self) -> None:
        """Finds ONNX Runtime's descriptor, and keeps it from programs that this one starts."""
        ours = os.fstat(self._descriptor)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # it has been closed meanwhile
                if descriptor != self._descriptor and os.path.samestat(os.fstat(descriptor), ours):
                    os.set_inheritable(descriptor, False)
                    self._theirs.append(descriptor)

    def part_from_parent(self) -> None:
        """Gives a forked child a file of its own, so that it does not write into its parent's."""
        fresh = os.memfd_create(_NAME)
        for descriptor in (self._descriptor, *self._theirs):
            os.dup2(fresh, descriptor, inheritable=False)
        os.close(fresh)

    def lines(self) -> TextIO:
        """Opens it at its start. Each read gives up the interpreter's lock."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, encoding="utf-8", errors="replace", closefd=False)
