"""Saves what the next daemon will need to know about a runtime.

A runtime says who it is, and names its layers, only once. A daemon that takes over its socket
cannot ask again. So each daemon notes those things in a *journal*: a file in memory, which the
keeper holds beside the socket.

The file is only appended to, so a daemon that is killed while writing spoils no more than the last
entry. A later entry overrides an earlier one of its kind. When the file has grown enough, a new
one with a *snapshot* of the present state takes its place.

    note {"name": "camera"}   packet (metadata)   packet (directory 1)   timeline packet
    packet (directory 2)   half an entry

reads as the note, the metadata, directory 2 and the timeline packet.

Entries are framed like little-endian PIPE packets, and a reader skips the kinds that it does not
know. Every daemon must be able to read the journals of all earlier releases.
"""

import contextlib
import ctypes
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from profiling_daemon.daemon.logs import log
from protocol.codec import with_header
from protocol.errors import PeerError
from protocol.framing import Frame, Framer, TimelineRun, first_boundary

SLACK = 1 << 20  # how far a journal may grow past twice its last snapshot

# The kinds of entry. A timeline packet is an entry as it stands.
_NOTE = 0xFC00_0000  # JSON: who the runtime is, its clock, and who turned its timeline on
_PACKET = 0xFC01_0000  # one of its other packets, in its own byte order
_UNREAD = 0xFC02_0000  # bytes from its socket that wait for a busy daemon
_ALL_READ = with_header(_UNREAD, b"")  # cancels the unread entries before it

_UNREAD_SLACK = 8 << 20  # how far unread entries may grow a journal that is due for a snapshot
_LARGEST_ENTRY = 1 << 30
_KIND_SIZE = 4  # the first bytes of a packet, which say what it is
_IO_SIZE = 256 << 10  # of one read or write, which the lookout cannot interrupt
_MFD_CLOEXEC = 1


@dataclass(slots=True)
class Saved:
    """What a journal holds."""

    note: dict[str, Any] = field(default_factory=dict)
    # The latest packet of each kind, by its first bytes. The metadata comes first.
    packets: dict[bytes, bytes] = field(default_factory=dict)
    # The timeline packets that declare networks and layers, in order.
    structure: list[bytes] = field(default_factory=list)


def note_entry(note: dict[str, Any]) -> bytes:
    return with_header(_NOTE, json.dumps(note).encode())


def packet_entry(packet: bytes) -> bytes:
    return with_header(_PACKET, packet)


def _create_file_in_memory() -> int:
    # Pythons that are built for old systems, such as conda's, lack `os.memfd_create`.
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.memfd_create(b"profiling-daemon-journal", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _read_entries(fd: int, size: int, framer: Framer) -> Iterator[Frame | TimelineRun]:
    for offset in range(0, size, _IO_SIZE):
        yield from framer.feed(os.pread(fd, _IO_SIZE, offset))


def _write(fd: int, data: bytes, offset: int) -> int:
    """Writes all of the data at an offset, and returns where it ends."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest[:_IO_SIZE], offset)
        rest = rest[written:]
        offset += written
    return offset


def _timeline_in(unread: bytes, metadata: bytes) -> list[bytes]:
    """Finds the timeline packets in a stretch of the stream that `metadata` opened.

    Either end of the stretch may be inside a packet.
    """
    framer = Framer()
    list(framer.feed(metadata))  # to learn the byte order
    assert framer.order
    start = first_boundary(unread, framer.order)
    if start == len(unread):  # no whole packet ends it, so hope that one begins it
        start = 0
    packets: list[bytes] = []
    with contextlib.suppress(PeerError):
        for frame in framer.feed(unread[start:]):
            if isinstance(frame, TimelineRun):
                packets += frame.packets()
    return packets


class Journal:
    """One runtime's journal. `fd` is the last daemon's file, or None until the first `append`.

    `snapshot` must return entries that say everything so far, and `on_replaced` must give the
    keeper the new `fd`.
    """

    def __init__(
        self, fd: int | None, snapshot: Callable[[], bytes], on_replaced: Callable[[], None]
    ) -> None:
        self.fd = fd
        self._snapshot = snapshot
        self._on_replaced = on_replaced
        self._size = 0
        self._snapshot_size = 0  # or the size at which the file was taken over
        self._slack = SLACK
        self._damaged = False  # a write failed, so only a snapshot can follow
        self._writing = False
        self._has_unread = False

    def read(self) -> Saved:
        """Returns what earlier daemons saved, and cuts off an entry that was left unfinished."""
        saved = Saved()
        if self.fd is None:
            return saved
        file_size = os.fstat(self.fd).st_size
        framer = Framer("<", limit=_LARGEST_ENTRY)
        unread: list[bytes] = []
        for entry in _read_entries(self.fd, file_size, framer):
            if isinstance(entry, TimelineRun):
                saved.structure += entry.packets()
            elif entry.header == _NOTE:
                saved.note = json.loads(entry.body)
            elif entry.header == _PACKET:
                saved.packets[entry.body[:_KIND_SIZE]] = entry.body
            elif entry.data == _ALL_READ:
                unread.clear()
            elif entry.header == _UNREAD:
                unread.append(entry.body)
        self._size = file_size - framer.pending
        self._snapshot_size = self._size
        os.ftruncate(self.fd, self._size)
        if unread:
            metadata = next(iter(saved.packets.values()))
            packets = _timeline_in(b"".join(unread), metadata)
            saved.structure += packets
            # From now on they are ordinary entries.
            self._size = _write(self.fd, b"".join(packets) + _ALL_READ, self._size)
        return saved

    def append(self, entries: bytes, slack: int = SLACK) -> None:
        """Adds entries, or else takes a snapshot, which must say what they say.

        It takes a snapshot once the file has doubled since the last, and grown by `slack` besides.
        """
        self._slack = slack
        self._writing = True
        try:
            # A snapshot would lack the bytes that are unread.
            wants_snapshot = self._has_outgrown(slack) and not self._has_unread
            if self.fd is None or self._damaged or wants_snapshot:
                self._replace_with_snapshot()
            else:
                self._size = _write(self.fd, entries, self._size)
        except OSError as error:
            log.warning(
                "cannot note a runtime's state, so a restart may forget it", cause=error.strerror
            )
            self._damaged = True
        finally:
            self._writing = False

    def keep_unread(self, data: bytes) -> bool:
        """Saves bytes from the socket that may hold names, or returns False if it cannot now.

        Empty `data` says that all such bytes have been read since. This is safe to call from the
        lookout's signal handler, even in the middle of an `append`.
        """
        if self.fd is None or self._writing or self._damaged:
            return False
        if data and self._has_outgrown(self._slack + _UNREAD_SLACK):
            return False
        try:
            self._size = _write(self.fd, with_header(_UNREAD, data), self._size)
        except OSError:
            self._damaged = True
            return False
        self._has_unread = bool(data)
        return True

    def close(self) -> None:
        """Closes our copy of the file."""
        fd = self.fd
        if fd is not None:
            self.fd = None  # first, because a signal may call `keep_unread` at any moment
            os.close(fd)

    def _has_outgrown(self, slack: int) -> bool:
        return self._size > 2 * self._snapshot_size + slack

    def _replace_with_snapshot(self) -> None:
        entries = self._snapshot()
        fd = _create_file_in_memory()
        self.close()
        self.fd = fd
        self._size = _write(fd, entries, 0)
        self._snapshot_size = self._size
        self._damaged = False
        self._has_unread = False
        self._on_replaced()
