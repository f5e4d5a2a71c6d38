"""Names what can happen to a runtime (events), and what the daemon must then do (effects).

`lifecycle.py` turns the first into the second.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from protocol.packets import Packet, PeriodicSelection
from protocol.producer import Producer


class TimelineState(StrEnum):
    """Who turned a runtime's timeline on. The values appear in journals and in `status`."""

    UNTOUCHED = "untouched"
    APPLICATION = "application"
    DAEMON = "daemon"
    UNDONE = "undone"  # it was on, and we turned it off


@dataclass(frozen=True, slots=True)
class TimelineNote:
    """What the next daemon must know about a timeline."""

    timeline: TimelineState = TimelineState.UNTOUCHED
    forbidden: bool = False  # it would abort the program, whoever turned it on
    unconfirmed: bool = False  # a command to switch it may or may not have been written


# Events


class Signal(Enum):
    """The events that carry no data."""

    CAUGHT_UP = auto()  # the start of a packet was found in what the last daemon left unread
    HUNG_UP = auto()
    DAEMON_STOPPING = auto()
    TIMER = auto()  # the time in `Lifecycle.next_timer` has come
    NEW_DIRECTORY = auto()  # a counter directory that differs from the last
    SAME_DIRECTORY = auto()
    MESSAGES = auto()  # timeline records arrived
    OWN_TIMELINE = auto()  # the runtime says that its application turned the timeline on
    ASYNCHRONOUS_EXECUTE = auto()  # see `asynchronous.py`
    WRITTEN = auto()  # the answer to `Send`: the socket took all of it
    SOCKET_FULL = auto()  # the other answer: the socket took none of it
    SOCKET_WRITABLE = auto()


@dataclass(frozen=True, slots=True)
class Admitted:
    """The runtime has greeted, and the limits leave room for it."""

    producer: Producer


@dataclass(frozen=True, slots=True)
class TakenBack:
    """The same, for a runtime that greeted an earlier daemon."""

    producer: Producer
    note: TimelineNote


@dataclass(frozen=True, slots=True)
class Failed:
    """The runtime broke the protocol or a limit, or the daemon had a fault."""

    reason: str
    speaks_pipe: bool = True  # False if it may be no runtime at all
    awaits_acknowledgement: bool = False


@dataclass(frozen=True, slots=True)
class CountersWanted:
    """What all clients together want sampled."""

    selection: PeriodicSelection


@dataclass(frozen=True, slots=True)
class TimelineWanted:
    """Whether any client wants the timeline."""

    wanted: bool


@dataclass(frozen=True, slots=True)
class RuntimeRefused:
    """The runtime's own word on why it sends no values. "" withdraws it."""

    reason: str


Event = Signal | Admitted | TakenBack | Failed | CountersWanted | TimelineWanted | RuntimeRefused


# Effects


@dataclass(frozen=True, slots=True)
class Send:
    """Write these in one piece, and answer with `WRITTEN` or `SOCKET_FULL`."""

    commands: tuple[Packet, ...]


@dataclass(frozen=True, slots=True)
class SaveNote:
    """Put this in the journal."""

    note: TimelineNote


@dataclass(frozen=True, slots=True)
class AnnounceTimeline:
    """Tell clients that `Lifecycle.timeline` has changed."""


@dataclass(frozen=True, slots=True)
class ExplainCounters:
    """Tell clients why the runtime's counters send no values. "" withdraws the last reason."""

    reason: str


@dataclass(frozen=True, slots=True)
class ExplainTimeline:
    """Tell clients that the timeline has just been forbidden."""


@dataclass(frozen=True, slots=True)
class GiveUpWaiting:
    """No greeting came in time. Hang up if that is safe, and otherwise hold the connection."""

    may_hang_up: bool


Effect = Send | SaveNote | AnnounceTimeline | ExplainCounters | ExplainTimeline | GiveUpWaiting
