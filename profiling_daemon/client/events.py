"""What a stream says, once ids are resolved and multipliers applied."""

from dataclasses import dataclass, field

from protocol import extension as x
from protocol.framing import TimelineRun
from protocol.packets import TimelineDirectory


@dataclass(frozen=True, slots=True)
class Counter:
    """One counter on one core. It compares equal across reconnections and daemon restarts."""

    category: str
    name: str
    description: str
    units: str | None
    multiplier: float
    absolute: bool  # False: each value is the change since the last
    device: str | None
    counter_set: str | None
    core: int | None
    runtime_id: int | None  # None for the machine's own counters
    runtime: x.RuntimeInfo | None = field(compare=False, repr=False)

    @property
    def title(self) -> str:
        """Its name, with whatever tells it from its namesakes."""
        where = " ".join(str(part) for part in (self.device, self.core) if part is not None)
        return f"{self.name} [{where}]" if where else self.name

    def describe(self) -> dict[str, str | int | None]:
        """The keys that say, in every command's JSON, which counter this is."""
        return {
            "category": self.category,
            "name": self.name,
            "device": self.device,
            "core": self.core,
            "units": self.units,
            "kind": "absolute" if self.absolute else "delta",
            "pid": self.runtime.pid if self.runtime else None,
            "process": self.runtime.process if self.runtime else None,
        }


@dataclass(frozen=True, slots=True)
class Sample:
    """One value of one counter."""

    counter: Counter
    timestamp_ns: int  # on the daemon's `CLOCK_MONOTONIC`
    value: float  # in the counter's units
    # The time since the last sample. None for the first, whose delta is all that was counted yet.
    interval_ns: int | None
    # When a delta began, if it may cover more than a period, as the first does. 0 if not known.
    since_ns: int | None = None

    @property
    def rate(self) -> float | None:
        """Units a second, for a delta that is not the first."""
        if self.counter.absolute or not self.interval_ns:
            return None
        return self.value * 1e9 / self.interval_ns


@dataclass(frozen=True, slots=True)
class Reconnected:
    """The daemon is back, after the `Gap` that said it was lost."""


@dataclass(frozen=True, slots=True)
class TimelineData:
    """Timeline packets, still undecoded, and whose they are."""

    source: x.Source
    packets: TimelineRun | TimelineDirectory


@dataclass(frozen=True, slots=True)
class Damage:
    """Part of a stream or a file could not be read."""

    cause: str  # with the place


StreamEvent = (
    Sample
    | TimelineData
    | Damage
    | Reconnected
    | x.RuntimeInfo
    | x.RuntimeLeft
    | x.Gap
    | x.Refusal
    | x.Clock
    | x.Machine
    | x.CommandLine
    | x.Shortage
    | x.Status
    | x.ReplayEnd
    | x.Goodbye
)
