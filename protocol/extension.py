"""Family 32: what the daemon and its clients say beyond standard PIPE. Always little-endian.

Readers ignore bytes after the fields that they know, so a later release may append fields.
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import construct as cs

from protocol.errors import PeerError
from protocol.fields import Fields, Schema, Typed, adapt, as_tuple
from protocol.packets import Metadata, Packet

FAMILY = 32
DAEMON_INFO = "profiling-daemon"  # `Metadata.info` of the daemon
LIBRARY_INFO = "profiling-daemon runtime"  # and of the Python library
UNKNOWN_TIME = 0
MAX_NOTES = 64  # of one runtime
_MAX_TOPIC = 200  # characters
_MAX_NOTE = 500
MAX_NEIGHBOURS = 64  # that a reader accepts in one `Shortage`
# Two counters that the daemon keeps for each runtime, in its category `NAME_process`.
WAIT_FOR_A_CORE = "Wait for a core"
THROTTLED_TIME = "Throttled time"
# A `Gap`'s cause.
TOO_SLOW = "the client was too slow, so the daemon dropped its oldest timeline data"

# `run` gives the programs that it starts a token, which the Python library repeats in
# `Metadata.hardware`.
RUN_TOKEN_PREFIX = "run="


def run_tokens(metadata: Metadata) -> list[str]:
    """The tokens of every `run` that a runtime says it was started under."""
    words = metadata.hardware.split()
    return [
        word.removeprefix(RUN_TOKEN_PREFIX) for word in words if word.startswith(RUN_TOKEN_PREFIX)
    ]


class RuntimeNote(NamedTuple):
    """A sentence that a program wants its clients to see."""

    topic: str
    text: str

    def shortened(self) -> "RuntimeNote":
        """The same within the limits, and with any lone surrogate as an escape."""
        topic, text = (part[: _MAX_NOTE + 1].encode(errors="backslashreplace") for part in self)
        return RuntimeNote(_cut(topic.decode(), _MAX_TOPIC), _cut(text.decode(), _MAX_NOTE))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


class ExtensionPacket(Packet):
    """The base of every packet in this family."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Hello(ExtensionPacket):
    """The sender understands this family."""


@dataclass(frozen=True, slots=True)
class Scope(ExtensionPacket):
    """Limits the client to the runtimes of one process (0: no limit), or to those of its
    descendants.
    """

    pid: int = 0
    descendants: bool = False
    # A runtime that greets with this token is a descendant, even if its process is gone.
    run_token: str = ""


@dataclass(frozen=True, slots=True)
class FollowCounters(ExtensionPacket):
    """Selects every counter, present or future, that matches a pattern."""

    period_us: int
    patterns: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FollowTimelines(ExtensionPacket):
    """Asks for the timelines that flow, without turning any on."""


@dataclass(frozen=True, slots=True)
class StatusRequest(ExtensionPacket):
    pass


@dataclass(frozen=True, slots=True)
class SyncRequest(ExtensionPacket):
    """Asks for everything that the daemon holds for this client, followed by a `Clock`."""


@dataclass(frozen=True, slots=True)
class ReplayRequest(ExtensionPacket):
    """Asks for the flight recorder's recent past, followed by a `ReplayEnd`."""

    duration_ns: int


@dataclass(frozen=True, slots=True)
class Clock(ExtensionPacket):
    """The daemon's clocks. Every timestamp that it sends is on the first."""

    monotonic_ns: int
    unix_ns: int
    instance: int  # changes when the daemon restarts


@dataclass(frozen=True, slots=True)
class RuntimeInfo(ExtensionPacket):
    """A runtime is present. Sent again when a field changes."""

    id: int  # lasts across daemon restarts
    pid: int
    name: str  # unique among connected runtimes, as in `camera_4242`
    process: str
    software: str = ""
    big_endian: bool = False  # the byte order of its timeline records
    timeline: bool = False
    plugin: bool = False
    categories: tuple[str, ...] = ()
    # Tells apart processes that have one pid, as in two containers; 0 if it is not known.
    process_key: int = 0
    activated: bool = False  # a client's request turned its timeline on, and not the program itself
    connected_ns: int = UNKNOWN_TIME  # when it first greeted a daemon, on the daemon's clock
    abilities: tuple[str, ...] = ()  # that it declared; see `producer.py`
    notes: tuple[RuntimeNote, ...] = ()


@dataclass(frozen=True, slots=True)
class RuntimeLeft(ExtensionPacket):
    id: int


@dataclass(frozen=True, slots=True)
class Source(ExtensionPacket):
    """The timeline packets that follow come from this runtime."""

    runtime: int
    clock_offset_ns: int = 0  # add it to the runtime's timestamps to reach the daemon's clock
    remembered: bool = False  # they restate structure from before the client joined


@dataclass(frozen=True, slots=True)
class Gap(ExtensionPacket):
    """Data is missing here. Runtime 0 stands for all; a size of 0 means that it is not known."""

    runtime: int
    cause: str
    bytes: int = 0
    packets: int = 0


@dataclass(frozen=True, slots=True)
class Refusal(ExtensionPacket):
    """A backend delivers no values, and why. An empty reason withdraws the last one."""

    backend: str
    reason: str


@dataclass(frozen=True, slots=True)
class Status(ExtensionPacket):
    document: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ReplayEnd(ExtensionPacket):
    covered_ns: int  # less than was asked for, if older data has been overwritten
    timeline_bytes: int


@dataclass(frozen=True, slots=True)
class Goodbye(ExtensionPacket):
    """The sender is about to close the connection.

    From the Python library, it vouches that nothing is missing.
    """

    reason: str


@dataclass(frozen=True, slots=True)
class OwnTimeline(ExtensionPacket):
    """The application turned its timeline on, so no command turns it off."""


@dataclass(frozen=True, slots=True)
class Flushed(ExtensionPacket):
    """From the Python library: whether anything would be lost if its process were killed from now
    on.
    """

    complete: bool


@dataclass(frozen=True, slots=True)
class CountedSince(ExtensionPacket):
    """The next delta of each of these counters may cover more than one period: it was counted from
    this time on.
    """

    since_ns: int  # or `UNKNOWN_TIME`
    uids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class AllNotes(ExtensionPacket):
    """From the Python library: the notes that hold now, in place of all earlier ones."""

    notes: tuple[RuntimeNote, ...]


@dataclass(frozen=True, slots=True)
class Machine(ExtensionPacket):
    """The machine that the daemon runs on. What is not known is empty, or 0."""

    host: str
    cpu: str
    cores: int
    kernel: str


@dataclass(frozen=True, slots=True)
class CommandLine(ExtensionPacket):
    """The command that a capture is of. It may hold secrets, so it is in the file alone."""

    text: str


class Neighbour(NamedTuple):
    """Another process, and the CPU time that it was seen to use during a `Shortage`."""

    name: str  # chosen by that process, so it may hold any character
    pid: int  # in the daemon's pid namespace
    cpu_ns: int


@dataclass(frozen=True, slots=True)
class Shortage(ExtensionPacket):
    """A stretch in which a runtime's process waited for cores, and who else was using them.

    One runtime's stretches come in order, and do not overlap.
    """

    runtime: int
    start_ns: int
    end_ns: int
    neighbours: tuple[Neighbour, ...]  # the busiest first, and never the runtime's own process


def _unpack_uids(data: bytes) -> tuple[int, ...]:
    if len(data) % 2:
        raise PeerError("it ends inside a counter's id")
    return struct.unpack(f"<{len(data) // 2}H", data)


def _pack_uids(uids: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{len(uids)}H", *uids)


def _appended(field: Schema, default: object) -> Schema:
    """A field that an earlier release did not send."""
    return adapt(
        cs.Optional(field), lambda value: default if value is None else value, lambda value: value
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except RecursionError:
        raise PeerError("the status is nested too deeply") from None
    if not isinstance(document, dict):
        raise PeerError("the status is not a JSON object")
    return document


def _schemas() -> dict[int, Typed]:
    f = Fields("<")
    strings = as_tuple(cs.PrefixedArray(f.u32, f.string))

    def rows(kind: Callable[..., object], most: int, *columns: Schema) -> Schema:
        """A count of up to `most`, and then that many named tuples."""
        layout = cs.FocusedSeq(
            "rows",
            "count" / cs.Rebuild(f.u32, cs.len_(cs.this.rows)),
            cs.Check(cs.this.count <= most),
            "rows" / cs.Array(cs.this.count, cs.Sequence(*columns)),
        )
        return adapt(layout, lambda parsed: tuple(kind(*row) for row in parsed), list)

    notes = rows(RuntimeNote, MAX_NOTES, f.string, f.string)
    neighbours = rows(Neighbour, MAX_NEIGHBOURS, f.string, f.u32, f.u64)
    # In one call, since there may be thousands.
    uids = adapt(cs.Prefixed(f.u32, cs.GreedyBytes), _unpack_uids, _pack_uids)
    layouts: dict[int, tuple[type, dict[str, Schema]]] = {
        0: (Hello, {}),
        1: (Scope, {"pid": f.u32, "descendants": cs.Flag, "run_token": _appended(f.string, "")}),
        2: (FollowCounters, {"period_us": f.u32, "patterns": strings}),
        3: (FollowTimelines, {}),
        4: (StatusRequest, {}),
        5: (SyncRequest, {}),
        6: (ReplayRequest, {"duration_ns": f.u64}),
        64: (Clock, {"monotonic_ns": f.u64, "unix_ns": f.u64, "instance": f.u64}),
        65: (
            RuntimeInfo,
            {"id": f.u64, "pid": f.u32}
            | dict.fromkeys(["name", "process", "software"], f.string)
            | dict.fromkeys(["big_endian", "timeline", "plugin"], cs.Flag)
            | {"categories": strings, "process_key": _appended(f.u64, 0)}
            | {
                "activated": _appended(cs.Flag, False),
                "connected_ns": _appended(f.u64, UNKNOWN_TIME),
            }
            | {"abilities": _appended(strings, ()), "notes": _appended(notes, ())},
        ),
        66: (RuntimeLeft, {"id": f.u64}),
        67: (Source, {"runtime": f.u64, "clock_offset_ns": f.i64, "remembered": cs.Flag}),
        68: (Gap, {"runtime": f.u64, "cause": f.string, "bytes": f.u64, "packets": f.u64}),
        69: (Refusal, {"backend": f.string, "reason": f.string}),
        70: (Status, {"document": adapt(f.string, _json_object, json.dumps)}),
        71: (ReplayEnd, {"covered_ns": f.u64, "timeline_bytes": f.u64}),
        72: (Goodbye, {"reason": f.string}),
        73: (OwnTimeline, {}),
        74: (Flushed, {"complete": cs.Flag}),
        75: (CountedSince, {"since_ns": f.u64, "uids": uids}),
        76: (AllNotes, {"notes": notes}),
        77: (Machine, {"host": f.string, "cpu": f.string, "cores": f.u32, "kernel": f.string}),
        78: (CommandLine, {"text": f.string}),
        79: (
            Shortage,
            {"runtime": f.u64, "start_ns": f.u64, "end_ns": f.u64, "neighbours": neighbours},
        ),
    }
    return {
        FAMILY << 26 | number << 16: Typed(kind, cs.Struct(**fields))
        for number, (kind, fields) in layouts.items()
    }


SCHEMAS = _schemas()


def matcher(patterns: Sequence[str]) -> Callable[[str, str], bool]:
    """A test of (category, name) against case-blind globs on `name` or `category/name`.

    No patterns match all.
    """
    folded = [pattern.casefold() for pattern in patterns]

    def matches(category: str, name: str) -> bool:
        texts = name.casefold(), f"{category}/{name}".casefold()
        return not folded or any(
            text == glob or fnmatchcase(text, glob) for glob in folded for text in texts
        )

    return matches
