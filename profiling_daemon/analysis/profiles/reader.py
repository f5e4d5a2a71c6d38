"""Finds the profiles in a file, and gives each to its reader.

The file may be a program's whole output. It is cut wherever a profile opens, and each section is
read until its JSON ends:

    Info: loading  { "ArmNN": {...} }  Info: done  { "ArmNN": {...} }  Segmentation fault
                     |--- runtime 1 ---------------|--- runtime 2 -----------------------|
"""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from profiling_daemon.analysis.model import Finding
from profiling_daemon.analysis.profiles import armnn, onnxruntime
from profiling_daemon.client.capture import Progress
from profiling_daemon.errors import CaptureError

_READ_SIZE = 1 << 16
_LONGEST_OPENING = 1 << 12  # characters

# Takes a section's text, and its number in the file.
_Reader = Callable[[Iterable[str], int], Iterator[Finding]]
_READERS: dict[re.Pattern[str], _Reader] = {
    armnn.OPENING: armnn.read,
    onnxruntime.OPENING: onnxruntime.read,
}


class _Section(NamedTuple):
    number: int
    reader: _Reader | None  # None before the first profile


class _Piece(NamedTuple):
    section: _Section
    text: str


def read_profiles(path: Path, file: io.BufferedReader, progress: Progress) -> Iterator[Finding]:
    """Everything in a file's profiles. Raises `CaptureError` if it has none."""
    if not file.peek(1):
        raise CaptureError(
            f"expected a capture or a JSON profile, but {path} is empty. ONNX Runtime leaves "
            "such a file if the program dies before its session ends or calls end_profiling()"
        )
    found = False
    pieces = _cut_at_openings(_text(file, progress))
    for section, own_pieces in itertools.groupby(pieces, attrgetter("section")):
        if section.reader:
            found = True
            yield from section.reader((piece.text for piece in own_pieces), section.number)
    if not found:
        raise CaptureError(
            "expected a capture from `record`, `run` or Arm NN, or a JSON profile from Arm NN or "
            f"ONNX Runtime, but {path} is not one. A profile may be inside a log, if that is plain "
            "UTF-8, has the profile's first lines, and puts nothing in front of each line. "
            "Reports and other tools' traces do not open"
        )


def _text(file: BinaryIO, progress: Progress) -> Iterator[str]:
    utf_8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder = io.IncrementalNewlineDecoder(utf_8, translate=True)
    position = 0
    while data := file.read(_READ_SIZE):
        yield decoder.decode(data)
        position += len(data)
        progress(position)


def _cut_at_openings(texts: Iterable[str]) -> Iterator[_Piece]:
    """The same text, in pieces that each lie within one section."""
    section = _Section(0, None)
    held = ""
    for more in itertools.chain(texts, [None]):
        text = held + (more or "")
        # An opening that starts later than this may not be here in full.
        sure_until = len(text) if more is None else max(0, len(text) - _LONGEST_OPENING)
        openings = {
            match.start(): reader
            for opening, reader in _READERS.items()
            for match in opening.finditer(text)
            if match.start() < sure_until
        }
        position = 0
        for start in sorted(openings):
            yield _Piece(section, text[position:start])
            section = _Section(section.number + 1, openings[start])
            position = start
        yield _Piece(section, text[position:sure_until])
        held = text[sure_until:]
