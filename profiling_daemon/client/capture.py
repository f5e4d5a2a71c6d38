"""Capture files: the daemon's stream in checksummed zstd frames. `docs/captures.md` gives the format."""

import contextlib
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import zstandard

from profiling_daemon.client.events import Damage, StreamEvent
from profiling_daemon.client.stream import Decoder
from profiling_daemon.errors import CaptureError
from protocol.errors import PeerError, UnsupportedError
from protocol.packets import MAGIC

VERSION = 1
_CHUNK_SIZE = 1 << 20  # of the stream in one frame; it bounds what a reader allocates
_MAX_FRAME_SIZE = _CHUNK_SIZE + (_CHUNK_SIZE >> 6)
# Our own markers are zstd's skippable frames, so `zstd -d` yields the plain stream.
_SIGNATURE = struct.pack("<II", 0x184D2A50, 28) + b"profiling-daemon capture"
_MARKER = struct.Struct("<III")
_FRAME_FOLLOWS, _END = 0x184D2A51, 0x184D2A52
_PIPE_MAGICS = (MAGIC.to_bytes(4, "little"), MAGIC.to_bytes(4, "big"))

Progress = Callable[[int], None]  # given how many bytes of the file have been read


def check_free(path: Path, force: bool) -> None:
    if not force and os.path.isfile(path):
        raise CaptureError(f"{path} exists. Choose another name, or overwrite it with --force")


class CaptureWriter:
    """The file is made by the first `flush`.

    An existing file is replaced only by a finished capture. Until then the new one is a draft beside it.
    """

    def __init__(self, path: Path, force: bool = False) -> None:
        check_free(path, force)
        self.path = path
        self.location = path  # where the bytes are now
        self.size = 0
        self._force = force
        self._file: BinaryIO | None = None
        self._removable = False
        self._buffer = bytearray()
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)

    @property
    def is_draft(self) -> bool:
        return self.location != self.path

    def write(self, packets: bytes) -> None:
        self._buffer += packets
        if len(self._buffer) >= _CHUNK_SIZE:
            self.flush()

    def flush(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        for start in range(0, len(data), _CHUNK_SIZE):
            frame = self._compressor.compress(data[start : start + _CHUNK_SIZE])
            self._append(_MARKER.pack(_FRAME_FOLLOWS, 4, len(frame)) + frame)

    def finish(self) -> None:
        self.flush()
        self._append(_MARKER.pack(_END, 4, 0))
        if self._file and self.is_draft:
            with self._explained():
                os.fsync(self._file.fileno())  # some file systems report a full disk only now
                self.location.replace(os.path.realpath(self.path))
            self.location = self.path

    def close(self) -> None:
        if self._file:
            self._file.close()

    def discard(self) -> None:
        """Removes the file that this writer made, if it made one."""
        if self._removable:
            self._removable = False
            with contextlib.suppress(OSError):
                os.unlink(os.path.realpath(self.location))

    def _append(self, data: bytes) -> None:
        with self._explained():
            if self._file is None:
                self._file = self._open()
                data = _SIGNATURE + VERSION.to_bytes(4, "little") + data
            unwritten = memoryview(data)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self.size += len(data)

    def _open(self) -> BinaryIO:
        check_free(self.path, self._force)
        if os.path.isfile(self.path):
            return self._open_draft()
        is_new = not os.path.exists(self.path)  # or else it is a device or a pipe
        file = self.path.open("wb", buffering=0)
        self._removable = is_new
        return file

    def _open_draft(self) -> BinaryIO:
        old = Path(os.path.realpath(self.path))
        mode = stat.S_IMODE(old.stat().st_mode)
        draft = old.with_name(f"{old.name[:50]}.{os.urandom(4).hex()}.partial")
        file = open(draft, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        self.location = draft
        self._removable = True
        return file

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write {self.path}: {error.strerror}"
            if self.is_draft:
                message += ". The old file is unchanged"
            if self.size:
                message += ". What was written before still opens" + (
                    f": {self.location}" if self.is_draft else ""
                )
            else:
                self.discard()
            raise CaptureError(message) from None


def read_stream(path: Path, progress: Progress = lambda _: None) -> Iterator[bytes | Damage]:
    """The PIPE stream in either kind of file. Nothing follows a `Damage`."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_SIGNATURE) + 4)
            if head[:4] == bytes(4) and head[8:12] in _PIPE_MAGICS:
                position = 0
                while head:
                    yield head
                    progress(position := position + len(head))
                    head = file.read(_CHUNK_SIZE)
            elif head[:-4] == _SIGNATURE:
                if (version := int.from_bytes(head[-4:], "little")) > VERSION:
                    raise CaptureError(
                        f"{path} has capture format {version}, and this release reads up to {VERSION}. "
                        "Upgrade profiling-daemon"
                    )
                yield from _frames(file, len(head), progress)
            else:
                found = (
                    "is empty"
                    if not head
                    else "is cut short"
                    if _SIGNATURE.startswith(head[:32])
                    else "is not one"
                )
                raise CaptureError(
                    f"expected a capture from `record`, `run` or Arm NN, but {path} {found}"
                )
    except OSError as error:
        raise CaptureError(f"cannot read {path}: {error.strerror}") from None


def _frames(file: BinaryIO, position: int, progress: Progress) -> Iterator[bytes | Damage]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * _CHUNK_SIZE)
    while len(marker := file.read(_MARKER.size)) == _MARKER.size:
        kind, length, size = _MARKER.unpack(marker)
        if (kind, length, size) == (_END, 4, 0):
            if file.read(1):
                yield Damage(
                    f"the capture ends at byte {position + _MARKER.size}, and what follows was not read"
                )
            return
        corrupt = Damage(f"the file is corrupt at byte {position}, and what follows is lost")
        if (kind, length) != (_FRAME_FOLLOWS, 4) or size > _MAX_FRAME_SIZE:
            yield corrupt
            return
        if len(frame := file.read(size)) < size:
            break
        try:
            declared = zstandard.get_frame_parameters(frame)
            sound = declared.has_checksum and declared.content_size <= _CHUNK_SIZE
            data = decompressor.decompress(frame, allow_extra_data=False) if sound else b""
        except zstandard.ZstdError:
            data = b""
        yield data or corrupt
        if not data:
            return
        progress(position := position + _MARKER.size + size)
    yield Damage(
        f"the file is cut short at byte {position}: its recorder was killed, the disk filled, or a copy failed"
    )


def read_events(path: Path, progress: Progress = lambda _: None) -> Iterator[StreamEvent]:
    """Raises `CaptureError` for a file that is no capture. Damage further in is an event."""
    decoder = Decoder()
    try:
        for chunk in read_stream(path, progress):
            if isinstance(chunk, Damage):
                yield chunk
                break
            yield from decoder.feed(chunk)
        else:
            if decoder.host.framer.pending:
                yield Damage(f"the file is cut short in the packet at byte {decoder.position}")
    except PeerError as error:
        yield unreadable(path, decoder.position, error)
    yield from decoder.table.settle()


def unreadable(path: Path, position: int, error: PeerError) -> Damage:
    """Raises `CaptureError` if nothing in the file can be trusted."""
    if not position or (isinstance(error, UnsupportedError) and "sequence" not in str(error)):
        raise CaptureError(f"cannot read {path}: {error}")
    return Damage(f"the stream is corrupt at byte {position}, and what follows is lost: {error}")
