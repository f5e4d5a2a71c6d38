"""What the next daemon needs to know about a runtime, in a file in memory that the keeper holds beside the socket.

It is only ever appended to, so a daemon killed in mid-write spoils no more than the last entry.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from profiling_daemon.daemon.logs import log
from protocol.codec import with_header
from protocol.framing import Frame, Framer

SLACK = 1 << 20
_CLOSE_ON_EXEC = 1
# Entries are framed as packets. Timeline messages stand for themselves, and readers skip kinds that they do not know.
_NOTE = 0xFC00_0000  # JSON: who the runtime is, its clock, and who turned its timeline on
_PACKET = 0xFC01_0000  # one of its other packets, in its own byte order


@dataclass(slots=True)
class Saved:
    note: dict[str, Any] = field(default_factory=dict)
    packets: dict[bytes, bytes] = field(default_factory=dict)  # the latest of each kind, metadata first
    structure: list[bytes] = field(default_factory=list)


def note_entry(note: dict[str, Any]) -> bytes:
    return with_header(_NOTE, json.dumps(note).encode())


def packet_entry(packet: bytes) -> bytes:
    return with_header(_PACKET, packet)


def _file_in_memory() -> int:
    """Pythons that are built for old systems, such as conda's, lack `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"profiling-daemon-journal", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Journal:
    """`snapshot` gives entries that say everything so far. `on_replaced` must give the keeper the new `fd`."""

    def __init__(self, fd: int | None, snapshot: Callable[[], bytes], on_replaced: Callable[[], None]) -> None:
        self.fd = fd
        self._snapshot, self._on_replaced = snapshot, on_replaced
        self._size = 0
        self._compact_size = 0

    def read(self) -> Saved:
        saved = Saved()
        if self.fd is None:
            return saved
        data, framer = os.pread(self.fd, os.fstat(self.fd).st_size, 0), Framer("<", limit=1 << 30)
        for entry in framer.feed(data):
            if not isinstance(entry, Frame):
                saved.structure += entry.packets()
            elif entry.header == _NOTE:
                saved.note = json.loads(entry.body)
            elif entry.header == _PACKET:
                saved.packets[entry.body[:4]] = entry.body
        self._size = self._compact_size = len(data) - framer.pending
        os.ftruncate(self.fd, self._size)
        return saved

    def append(self, entries: bytes, slack: int = SLACK) -> None:
        """Once the file has doubled and grown by `slack` besides, a snapshot replaces it."""
        try:
            if self.fd is not None and self._size <= 2 * self._compact_size + slack:
                self._size += os.pwrite(self.fd, entries, self._size)
                return
            data, fd = self._snapshot(), _file_in_memory()
            self.close()
            self.fd = fd
            self._size = self._compact_size = os.pwrite(fd, data, 0)
            self._on_replaced()
        except OSError as error:
            log.warning("cannot note a runtime's state, so a restart may forget it", cause=error.strerror)
            self._size = sys.maxsize  # the next entry tries a snapshot

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None
