"""What the next daemon needs to know about a runtime, in a file in memory that the keeper holds beside the socket.

It is only ever appended to, so a daemon killed in mid-write spoils no more than the last entry.
"""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from profiling_daemon.daemon.logs import log
from protocol.codec import with_header
from protocol.errors import PeerError
from protocol.framing import Frame, Framer, TimelineRun, first_boundary

SLACK = 1 << 20
_CLOSE_ON_EXEC = 1
# Entries are framed as packets. Timeline messages stand for themselves, and readers skip kinds that they do not know.
_NOTE = 0xFC00_0000  # JSON: who the runtime is, its clock, and who turned its timeline on
_PACKET = 0xFC01_0000  # one of its other packets, in its own byte order
_UNREAD = 0xFC02_0000  # bytes from its socket that wait for a busy daemon; an empty entry cancels those before it
_UNREAD_SLACK = (
    8 << 20
)  # how far such entries may grow the file past the size that calls for a snapshot
_IO_SIZE = 256 << 10  # the lookout cannot interrupt one read or write


@dataclass(slots=True)
class Saved:
    note: dict[str, Any] = field(default_factory=dict)
    packets: dict[bytes, bytes] = field(
        default_factory=dict
    )  # the latest of each kind, metadata first
    structure: list[bytes] = field(default_factory=list)


def note_entry(note: dict[str, Any]) -> bytes:
    return with_header(_NOTE, json.dumps(note).encode())


def packet_entry(packet: bytes) -> bytes:
    return with_header(_PACKET, packet)


def _file_in_memory() -> int:
    """Pythons that are built for old systems, such as conda's, lack `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(
        b"profiling-daemon-journal", _CLOSE_ON_EXEC
    )
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _write(fd: int, data: bytes, offset: int) -> int:
    """Returns where the data ends."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest[:_IO_SIZE], offset)
        rest = rest[written:]
        offset += written
    return offset


def _timeline_in(unread: bytes, metadata: bytes) -> list[bytes]:
    """The timeline packets in a stretch of the stream that `metadata` opened. Either end may be inside a packet."""
    framer = Framer()
    list(framer.feed(metadata))
    assert framer.order
    start = first_boundary(unread, framer.order)
    packets: list[bytes] = []
    with contextlib.suppress(PeerError):
        for frame in framer.feed(unread[start:] or unread):
            if isinstance(frame, TimelineRun):
                packets += frame.packets()
    return packets


class Journal:
    """`snapshot` gives entries that say everything so far. `on_replaced` must give the keeper the new `fd`."""

    def __init__(
        self, fd: int | None, snapshot: Callable[[], bytes], on_replaced: Callable[[], None]
    ) -> None:
        self.fd = fd
        self._snapshot, self._on_replaced = snapshot, on_replaced
        self._size = 0
        self._compact_size = 0
        self._slack = SLACK
        self._writing = False
        self._has_unread = False

    def read(self) -> Saved:
        saved = Saved()
        if self.fd is None:
            return saved
        size = os.fstat(self.fd).st_size
        pieces = (os.pread(self.fd, _IO_SIZE, offset) for offset in range(0, size, _IO_SIZE))
        framer = Framer("<", limit=1 << 30)
        unread: list[bytes] = []
        for entry in (entry for piece in pieces for entry in framer.feed(piece)):
            if not isinstance(entry, Frame):
                saved.structure += entry.packets()
            elif entry.header == _NOTE:
                saved.note = json.loads(entry.body)
            elif entry.header == _PACKET:
                saved.packets[entry.body[:4]] = entry.body
            elif entry.header == _UNREAD and entry.body:
                unread.append(entry.body)
            elif entry.header == _UNREAD:
                unread.clear()
        self._size = self._compact_size = size - framer.pending
        os.ftruncate(self.fd, self._size)
        if unread:  # from now on they are ordinary entries
            packets = _timeline_in(b"".join(unread), metadata=next(iter(saved.packets.values())))
            saved.structure += packets
            self._size = _write(self.fd, b"".join(packets) + with_header(_UNREAD, b""), self._size)
        return saved

    def append(self, entries: bytes, slack: int = SLACK) -> None:
        """Once the file has doubled and grown by `slack` besides, a snapshot replaces it."""
        self._slack = slack
        self._writing = True
        try:
            is_compact = self._size <= 2 * self._compact_size + slack
            if self.fd is not None and (
                is_compact or self._has_unread
            ):  # a snapshot would lack what is unread
                self._size = _write(self.fd, entries, self._size)
                return
            data, fd = self._snapshot(), _file_in_memory()
            self.close()
            self.fd = fd
            self._size = self._compact_size = _write(fd, data, 0)
            self._on_replaced()
        except OSError as error:
            log.warning(
                "cannot note a runtime's state, so a restart may forget it", cause=error.strerror
            )
            self._size = sys.maxsize  # the next entry tries a snapshot
            self._has_unread = False
        finally:
            self._writing = False

    def keep_unread(self, data: bytes) -> bool:
        """Saves bytes that may hold names, or says that it cannot now. Safe in the lookout's signal handler.

        No bytes mean that all such bytes have been read since.
        """
        is_full = self._size > 2 * self._compact_size + self._slack + _UNREAD_SLACK
        if self.fd is None or self._writing or (data and is_full):
            return False
        try:
            self._size = _write(self.fd, with_header(_UNREAD, data), self._size)
        except OSError:
            self._size = sys.maxsize
            self._has_unread = False
            return False
        self._has_unread = bool(data)
        return True

    def close(self) -> None:
        if (fd := self.fd) is not None:
            self.fd = None
            os.close(fd)
