"""Parses Arm NN's JSON profile into a tree of events, whichever release wrote it.

Each `raw` list has one value for each inference. The two layouts say the same:

    "Conv_#8": {                                           "Conv": {
        "NeonKernelTimer/0: Gemm_#8": {"raw": [5], ...},       "raw": [7], "unit": "us",
        "Wall clock time_#8": {"raw": [7], ...},               "NeonKernelTimer/0: Gemm": {...}
        "Wall clock time (Start)_#8": {...}, ...           }
    }

The older one, on the right, has no start times, and repeats a key for each layer of one type.
"""

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ijson
import numpy as np

from profiling_daemon.analysis.model import Ints
from profiling_daemon.analysis.profiles.parsing import Parser, escape_names
from profiling_daemon.analysis.profiles.table import LATEST_NS
from profiling_daemon.errors import CaptureError

# Arm NN escapes no name. Older releases give some kernels a few stray bytes, even a line break.
_KEY = re.compile(r'(\t")([^\n]{0,4096}|\w+KernelTimer/\d+: [^\t]{0,64}?)(": \{\n)')
# Arm NN writes one value to a line, so a comma between digits is a locale's.
_LOCAL_NUMBER = re.compile(r'"raw": \[\n\t+(\d[\d.]*,\d[\d.,]*\d{5}),?\n')
_NUMBERED = re.compile(r"(?P<name>.*)_#(?P<number>\d{1,9})", re.DOTALL)
_KERNEL = re.compile(r"\w+KernelTimer/(?P<number>\d{1,9}): (?P<name>.*)", re.DOTALL)
_DURATION = "Wall clock time"
_START = "Wall clock time (Start)"
_STOP = "Wall clock time (Stop)"
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6}
_DEEPEST = 64  # of objects; Arm NN's go to about 8


@dataclass(slots=True)
class Kernel:
    name: str
    durations: Ints  # 0 where it did not run


@dataclass(slots=True)
class Event:
    """Something that Arm NN timed. Times are nanoseconds, and a damaged list of them is empty."""

    name: str
    guid: str | None
    durations: Ints
    starts: Ints
    kernels: list[Kernel]
    events: list["Event"]


@dataclass(slots=True)
class Profile:
    sections: dict[str, Event]  # such as `inference_measurements`
    shapes: dict[str | None, tuple[str, str]]  # of a layer's inputs and outputs, by its GUID
    is_whole: bool


@dataclass(slots=True)
class _Object:
    """A JSON object, in which a key may repeat. Those in a list count as its own, under one key."""

    key: str = ""
    texts: dict[str, str] = field(default_factory=dict)
    raw: "array[float]" = field(default_factory=lambda: array("d"))
    objects: list["_Object"] = field(default_factory=list)
    is_whole: bool = False


def parse(pieces: Iterable[str]) -> Profile:
    """Takes the text from the key `"ArmNN"` onwards."""
    text = escape_names(_with_brace(pieces), _KEY, boundary='\t"')
    parser = Parser(map(_without_locale, text), ijson.basic_parse_coro)
    parts = [part for whole in _objects(parser) for top in whole.objects for part in top.objects]
    sections = [_event(part) for part in parts if part.key != "Graph"]
    shapes: dict[str | None, tuple[str, str]] = {
        part.texts.get("GUID", ""): (_shapes(part, "Input "), _shapes(part, "Output "))
        for part in parts
        if part.key == "Graph"
    }
    return Profile({section.name: section for section in sections}, shapes, parser.is_whole)


def _with_brace(pieces: Iterable[str]) -> Iterator[str]:
    yield "{"
    yield from pieces


def _without_locale(text: str) -> str:
    """Refuses a number such as `34,214.432000`, which JSON would take for two inferences' times."""
    number = _LOCAL_NUMBER.search(text)
    if number:
        raise CaptureError(
            f"Arm NN's profile has the number {number[1]}, in the form of the program's locale. "
            "Run it with LC_ALL=C, or give Print a stream with std::locale::classic()"
        )
    return text


def _objects(tokens: Iterable[tuple[str, Any]]) -> list[_Object]:
    """Builds the outermost objects, as far as the tokens go."""
    top = _Object()
    around = [top]
    key = ""
    for token, value in tokens:
        if key == "raw" and token in ("number", "string", "null"):
            around[-1].raw.append(value if token == "number" else math.nan)
        elif token == "map_key":
            key = value
        elif token in ("string", "number"):
            around[-1].texts[key] = str(value)
        elif token == "start_map":
            if len(around) > _DEEPEST:
                break
            inner = _Object(key)
            around[-1].objects.append(inner)
            around.append(inner)
        elif token == "end_map":
            around[-1].is_whole = True
            key = around.pop().key
    return top.objects


def _name_and_number(key: str) -> tuple[str, int]:
    numbered = _NUMBERED.fullmatch(key)
    return (numbered["name"], int(numbered["number"])) if numbered else (key, 0)


def _event(source: _Object) -> Event:
    clocks = {_DURATION: _times(source)}
    kernels: list[tuple[int, Kernel]] = []
    events = []
    # Numbers restore the order, if a tool has sorted the keys.
    for inner in sorted(source.objects, key=lambda inner: _name_and_number(inner.key)[1]):
        name, _ = _name_and_number(inner.key)
        kernel = _KERNEL.fullmatch(name)
        if kernel:
            kernels.append((int(kernel["number"]), Kernel(kernel["name"], _times(inner))))
        elif name in (_DURATION, _START, _STOP):
            clocks[name] = _times(inner)
        elif inner.texts.get("type") != "Measurement":
            events.append(_event(inner))
    in_order = [kernel for _, kernel in sorted(kernels, key=lambda pair: pair[0])]
    event = Event(
        name=_name_and_number(source.key)[0],
        guid=source.texts.get("GUID"),
        durations=clocks[_DURATION],
        starts=clocks.get(_START, np.empty(0, np.int64)),
        kernels=in_order,
        events=events,
    )
    if source.is_whole:
        _realign(event, clocks.get(_STOP))
    elif kernels:  # only all its lists together would show which values are whose
        event.durations = np.empty(0, np.int64)
    return event


def _times(source: _Object) -> Ints:
    """An object's `raw` list. Its unit comes after it, so a list that is cut short has none."""
    times = np.asarray(source.raw) * _NANOSECONDS.get(source.texts.get("unit", ""), math.nan)
    if not ((times >= 0) & (times < LATEST_NS)).all():
        return np.empty(0, np.int64)
    whole: Ints = np.rint(times).astype(np.int64)
    return whole


def _realign(event: Event, stops: Ints | None) -> None:
    """Moves values to the lists that they belong in, where kernels ran in the first inference only.

    Those kernels come first, and newer releases give them zeros afterwards. Older ones deal a later
    inference's values out from the top, so that the last lists get none:

        prepare    9  5  5                     9  0  0
        gemm       6  7  7       becomes       6  5  5
        wall      16                          16  7  7
    """
    lists = [kernel.durations for kernel in event.kernels]
    if stops is not None:
        lists += [event.durations, event.starts, stops]
    lengths = [len(values) for values in lists]
    skipped = lengths.count(1)
    longest = max(lengths, default=0)
    is_shifted = lengths == [longest] * (len(lists) - skipped) + [1] * skipped
    if longest <= 1 or not 0 < skipped <= len(event.kernels) or not is_shifted:
        return
    later = [np.zeros(longest - 1, np.int64)] * skipped + [each[1:] for each in lists[:-skipped]]
    moved = [np.append(values[0], rest) for values, rest in zip(lists, later, strict=True)]
    for kernel, durations in zip(event.kernels, moved, strict=False):
        kernel.durations = durations
    if stops is not None:
        event.durations, event.starts, _ = moved[-3:]


def _shapes(layer: _Object, prefix: str) -> str:
    """Such as `1x16x16x3, 8x3x3x3`, for the tensors whose keys start with `prefix`."""
    tensors = [tensor for tensor in layer.objects if tensor.key.startswith(prefix)]
    tensors.sort(key=lambda tensor: (len(tensor.key), tensor.key))
    shapes = [tensor.texts.get("Shape", "?").strip("[]").replace(",", "x") for tensor in tensors]
    return ", ".join(shape or "scalar" for shape in shapes)
