"""Things that measure a stretch of a program, alone or on a span."""

import abc
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from profiling_daemon.runtime.execution import Execution
from protocol.vocabulary import CLOCK_READINGS


class Unit(StrEnum):
    """The unit of a measurement's value."""

    NS = "ns"
    US = "µs"
    MS = "ms"


_NANOSECONDS = {Unit.NS: 1, Unit.US: 1000, Unit.MS: 1_000_000}


@dataclass(frozen=True, slots=True)
class Measurement:
    """A time that an instrument has measured."""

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


class Instrument(abc.ABC):
    """Measures a stretch of a program. `with instrument:` starts and stops it."""

    _is_on_span = False  # if so, its `_inferences` will be recorded

    @property
    def name(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None: ...

    @abc.abstractmethod
    def measurements(self) -> list[Measurement]:
        """What it measured between the last `start` and `stop`. Empty before the first `stop`."""

    def _inferences(self) -> Iterable[Execution]:
        """Inferences that it has timed, which a span adds to the timeline."""
        return ()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Timer(Instrument):
    """Reads one clock at the start and at the stop."""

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
        self._stretch = (self._started, now)
        self._started = None


class WallClockTimer(_Timer):
    """Elapsed time, and the readings of `time.monotonic_ns()` at its start and stop."""

    _clock = time.CLOCK_MONOTONIC

    def measurements(self) -> list[Measurement]:
        if not self._stretch:
            return []
        start, stop = self._stretch
        start_suffix, stop_suffix = CLOCK_READINGS
        return [
            Measurement("Wall clock time", stop - start),
            Measurement("Wall clock time" + start_suffix, start),
            Measurement("Wall clock time" + stop_suffix, stop),
        ]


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
        if not self._stretch:
            return []
        start, stop = self._stretch
        return [Measurement("CPU time", stop - start)]
