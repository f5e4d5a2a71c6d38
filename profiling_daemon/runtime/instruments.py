"""Things that measure a stretch of a program, alone or on a span."""

import abc
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from protocol.timeline import CLOCK_READINGS


class Unit(StrEnum):
    NS = "ns"
    US = "µs"
    MS = "ms"


_NANOSECONDS = {Unit.NS: 1, Unit.US: 1000, Unit.MS: 1_000_000}


@dataclass(frozen=True, slots=True)
class Measurement:
    name: str
    value: float
    unit: Unit = Unit.NS

    def __post_init__(self) -> None:
        if not 0 <= self.value * _NANOSECONDS[Unit(self.unit)] < 2**63:
            raise ValueError(
                f"{self.value} {self.unit} is not a time that {self.name!r} could have taken"
            )

    @property
    def nanoseconds(self) -> int:
        return round(self.value * _NANOSECONDS[self.unit])


@dataclass(frozen=True, slots=True)
class Execution:
    """An inference or one of its layers, timed by something other than a span, on `time.monotonic_ns()`."""

    name: str
    start_ns: int
    end_ns: int
    thread: int
    backend: str = ""
    layers: Sequence["Execution"] = ()


class Instrument(abc.ABC):
    """`with instrument:` starts and stops it."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None: ...

    @abc.abstractmethod
    def measurements(self) -> list[Measurement]:
        """Of the last stretch between `start` and `stop`. Empty until there has been one."""

    def _inferences(self) -> Iterable[Execution]:
        """What a span adds to the timeline beside the measurements."""
        return ()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Timer(Instrument):
    _clock: int
    _started: int | None = None
    _stretch: tuple[int, int] | None = None

    def start(self) -> None:
        self._stretch = None
        self._started = time.clock_gettime_ns(self._clock)

    def stop(self) -> None:
        now = time.clock_gettime_ns(self._clock)
        if self._started is None:
            raise RuntimeError(f"{self.name} was stopped without having been started")
        self._stretch, self._started = (self._started, now), None


class WallClockTimer(_Timer):
    """Elapsed time, and the readings of `time.monotonic_ns()` at its start and stop."""

    _clock = time.CLOCK_MONOTONIC

    def measurements(self) -> list[Measurement]:
        if not self._stretch:
            return []
        start, stop = self._stretch
        readings = [
            Measurement(f"Wall clock time{end}", at)
            for end, at in zip(CLOCK_READINGS, self._stretch, strict=True)
        ]
        return [Measurement("Wall clock time", stop - start), *readings]


class CpuTimer(_Timer):
    """The calling thread's CPU time. Across an `await`, that includes the loop's other tasks."""

    _clock = time.CLOCK_THREAD_CPUTIME_ID
    _thread = 0

    def start(self) -> None:
        self._thread = threading.get_ident()
        super().start()

    def stop(self) -> None:
        if self._started is not None and self._thread != threading.get_ident():
            raise RuntimeError(f"{self.name} must be stopped by the thread that started it")
        super().stop()

    def measurements(self) -> list[Measurement]:
        return (
            [Measurement("CPU time", self._stretch[1] - self._stretch[0])] if self._stretch else []
        )
