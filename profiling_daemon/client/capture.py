"""Writes and reads capture files. `docs/captures.md` gives the format.

A capture is the daemon's stream, cut into zstd frames that each have a checksum:

    signature, version | marker, frame | marker, frame | ... | end marker

A marker gives the size of the frame after it. So a reader never allocates much, and damage costs
only what follows it. A file without the end marker was cut short. The signature and the markers
are zstd's skippable frames, so `zstd -d` yields the plain stream.

Arm NN's own capture files are plain streams, and the same functions read them.
"""

import contextlib
import io
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import zstandard

from profiling_daemon.client.events import Damage, StreamEvent
from profiling_daemon.client.stream import Decoder, PlacedPacket
from profiling_daemon.errors import CaptureError
from protocol.errors import PeerError, SequenceNumbersError, UnsupportedError
from protocol.packets import MAGIC

VERSION = 1
_CHUNK_SIZE = 1 << 20  # of the stream in one frame; it bounds what a reader allocates
_MAX_FRAME_SIZE = _CHUNK_SIZE + _CHUNK_SIZE // 64  # a chunk that does not compress grows a little

# A skippable frame is a magic number, the length of its content, and the content.
_SIGNATURE = struct.pack("<II", 0x184D2A50, 28) + b"profiling-daemon capture"
_FRAME_FOLLOWS = struct.pack("<II", 0x184D2A51, 4)
_END_MARKER = struct.pack("<III", 0x184D2A52, 4, 0)
_WORD = struct.Struct("<I")  # the version after `_SIGNATURE`, or the size after `_FRAME_FOLLOWS`
_HEAD_SIZE = len(_SIGNATURE) + _WORD.size
_MARKER_SIZE = len(_FRAME_FOLLOWS) + _WORD.size

_PIPE_MAGICS = (MAGIC.to_bytes(4, "little"), MAGIC.to_bytes(4, "big"))

Progress = Callable[[int], None]  # given how many bytes of the file have been read


def check_free(path: Path, force: bool) -> None:
    """Raises `CaptureError` if writing to `path` would replace a file without leave."""
    if not force and os.path.isfile(path):
        raise CaptureError(f"{path} exists. Choose another name, or overwrite it with --force")


class CaptureWriter:
    """Writes a stream to a capture file, which the first `flush` makes.

    Only a finished capture replaces an existing file. Until then the new one is a draft beside it.
    """

    def __init__(self, path: Path, force: bool = False) -> None:
        check_free(path, force)
        self.path = path
        self.location = path  # where the bytes are now
        self.size = 0
        self._force = force
        self._file: BinaryIO | None = None
        self._made_file = False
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
        """Puts all that was written into the file, where it outlives this process."""
        data = self._buffer
        self._buffer = bytearray()
        for start in range(0, len(data), _CHUNK_SIZE):
            frame = self._compressor.compress(data[start : start + _CHUNK_SIZE])
            self._append(_FRAME_FOLLOWS + _WORD.pack(len(frame)) + frame)

    def finish(self) -> None:
        """Marks the capture as whole, and moves a draft into its place."""
        self.flush()
        self._append(_END_MARKER)
        if self._file and self.is_draft:
            with self._explaining_failure():
                os.fsync(self._file.fileno())  # some file systems report a full disk only now
                self.location.replace(os.path.realpath(self.path))
            self.location = self.path

    def close(self) -> None:
        if self._file:
            self._file.close()

    def discard(self) -> None:
        """Removes the file that this writer made, if it made one."""
        if self._made_file:
            self._made_file = False
            with contextlib.suppress(OSError):
                os.unlink(os.path.realpath(self.location))

    def _append(self, data: bytes) -> None:
        with self._explaining_failure():
            if self._file is None:
                self._file = self._open()
                data = _SIGNATURE + _WORD.pack(VERSION) + data
            unwritten = memoryview(data)
            while unwritten:
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
        self.size += len(data)

    def _open(self) -> BinaryIO:
        check_free(self.path, self._force)
        if os.path.isfile(self.path):
            return self._open_draft()
        is_new = not os.path.exists(self.path)  # or else it is a device or a pipe
        file = self.path.open("wb", buffering=0)
        self._made_file = is_new
        return file

    def _open_draft(self) -> BinaryIO:
        old = Path(os.path.realpath(self.path))
        old_mode = stat.S_IMODE(old.stat().st_mode)
        draft = old.with_name(f"{old.name[:50]}.{os.urandom(4).hex()}.partial")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, old_mode)
        self.location = draft
        self._made_file = True
        return open(descriptor, "wb", buffering=0)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Turns an `OSError` into a `CaptureError` that says what is left on the disk."""
        try:
            yield
        except OSError as error:
            message = f"cannot write {self.path}: {error.strerror}"
            if self.is_draft:
                message += ". The old file is unchanged"
            if self.size:
                message += ". What was written before still opens"
                if self.is_draft:
                    message += f": {self.location}"
            else:
                self.discard()
            raise CaptureError(message) from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file to be read. An `OSError`, then or later, becomes a `CaptureError`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise CaptureError(f"cannot read {path}: {error.strerror}") from None


def may_be_capture(file: io.BufferedReader) -> bool:
    """Whether the first word of a file fits either kind of capture. It is left unread."""
    word = file.peek(_WORD.size)[: _WORD.size]
    return bool(word) and (_SIGNATURE.startswith(word) or not any(word))


def read_events(
    path: Path, progress: Progress = lambda _: None, file: BinaryIO | None = None
) -> Iterator[StreamEvent]:
    """Yields what a capture says. Pass `file` if it is open, since a pipe opens only once.

    Raises `CaptureError` for a file that is no capture. Damage further in is an event.
    """
    decoder = Decoder()
    for item in read_packets(path, decoder, progress, file):
        if isinstance(item, Damage):
            yield item
        else:
            yield from decoder.events(item)
    yield from decoder.table.settle()


def read_packets(
    path: Path, decoder: Decoder, progress: Progress = lambda _: None, file: BinaryIO | None = None
) -> Iterator[PlacedPacket | Damage]:
    """Yields a capture's packets. Nothing follows a `Damage`.

    Raises `CaptureError` if nothing in the file can be trusted.
    """
    try:
        for chunk in read_stream(path, progress, file):
            if isinstance(chunk, Damage):
                yield chunk
                return
            yield from decoder.packets(chunk)
    except PeerError as error:
        if decoder.position == 0 or _spoils_earlier_packets(error):
            raise CaptureError(f"cannot read {path}: {error}") from None
        place = f"at byte {decoder.position}"
        yield Damage(f"the stream is corrupt {place}, and what follows is lost: {error}")
    else:
        if decoder.is_inside_packet:
            yield Damage(f"the file is cut short in the packet at byte {decoder.position}")


def _spoils_earlier_packets(error: PeerError) -> bool:
    return isinstance(error, UnsupportedError) and not isinstance(error, SequenceNumbersError)


def read_stream(
    path: Path, progress: Progress = lambda _: None, file: BinaryIO | None = None
) -> Iterator[bytes | Damage]:
    """Yields the PIPE stream in either kind of file. Nothing follows a `Damage`."""
    with contextlib.nullcontext(file) if file else opened(path) as source:
        head = source.read(_HEAD_SIZE)
        if _is_plain_stream(head):
            yield from _read_plain(source, head, progress)
        else:
            _check_head(path, head)
            yield from _read_frames(source, progress)


def _is_plain_stream(head: bytes) -> bool:
    """Whether a file opens with PIPE's metadata: a header of zero, a length, and the magic."""
    return head[:4] == bytes(4) and head[8:12] in _PIPE_MAGICS


def _check_head(path: Path, head: bytes) -> None:
    """Raises `CaptureError` unless `head` opens a capture that this release can read."""
    signature = head[: len(_SIGNATURE)]
    if signature != _SIGNATURE or len(head) < _HEAD_SIZE:
        if not head:
            fault = "is empty"
        elif _SIGNATURE.startswith(signature):
            fault = "is cut short"
        else:
            fault = "is not one"
        raise CaptureError(f"expected a capture from `record`, `run` or Arm NN, but {path} {fault}")
    (version,) = _WORD.unpack_from(head, len(_SIGNATURE))
    if version > VERSION:
        raise CaptureError(
            f"{path} has capture format {version}, and this release reads up to {VERSION}. "
            "Upgrade profiling-daemon"
        )


def _read_plain(file: BinaryIO, head: bytes, progress: Progress) -> Iterator[bytes]:
    position = 0
    chunk = head
    while chunk:
        yield chunk
        position += len(chunk)
        progress(position)
        chunk = file.read(_CHUNK_SIZE)


def _read_frames(file: BinaryIO, progress: Progress) -> Iterator[bytes | Damage]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * _CHUNK_SIZE)
    position = _HEAD_SIZE  # of the next marker; a pipe could not tell us
    while True:
        marker = file.read(_MARKER_SIZE)
        if len(marker) < _MARKER_SIZE:
            yield _cut_short(position)
            return
        if marker == _END_MARKER:
            if file.read(1):
                end = position + _MARKER_SIZE
                yield Damage(f"the capture ends at byte {end}, and what follows was not read")
            return
        (frame_size,) = _WORD.unpack_from(marker, len(_FRAME_FOLLOWS))
        if not marker.startswith(_FRAME_FOLLOWS) or frame_size > _MAX_FRAME_SIZE:
            yield _corrupt(position)
            return

        frame = file.read(frame_size)
        if len(frame) < frame_size:
            yield _cut_short(position)
            return
        chunk = _decompress(decompressor, frame)
        if not chunk:
            yield _corrupt(position)
            return
        yield chunk
        position += _MARKER_SIZE + frame_size
        progress(position)


def _decompress(decompressor: zstandard.ZstdDecompressor, frame: bytes) -> bytes | None:
    """Returns a frame's content, or None if it is damaged or not as a writer makes them."""
    try:
        declared = zstandard.get_frame_parameters(frame)
        if not declared.has_checksum or declared.content_size > _CHUNK_SIZE:
            return None
        return decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError:
        return None


def _corrupt(position: int) -> Damage:
    return Damage(f"the file is corrupt at byte {position}, and what follows is lost")


def _cut_short(position: int) -> Damage:
    return Damage(
        f"the file is cut short at byte {position}: "
        "its recorder was killed, the disk filled, or a copy failed"
    )
