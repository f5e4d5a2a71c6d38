"""States all that clients need from the rest of the daemon, so that they import none of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from profiling_daemon.daemon.instance import Instance
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.service import ProfilingService
from protocol.extension import Refusal


class Runtimes(Protocol):
    @property
    def sources(self) -> Iterable[TimelineSource]:
        """The runtimes that are being profiled."""

    def timeline_refusals(self) -> Iterable[tuple[TimelineSource, Refusal]]:
        """Returns the timelines that are off for good, and why."""

    def read_all(self) -> None:
        """Passes on what runtimes have sent so far, and notices those that have left."""


class Arrivals(Protocol):
    def receive(self) -> None:
        """Takes the runtimes that the keeper has handed over already."""

    def catch_up(self, done: Callable[[bool], None]) -> None:
        """Calls `done(True)` once all who have connected are known, or else `done(False)`."""


@dataclass(frozen=True, slots=True)
class ClientSurroundings:
    instance: Instance
    service: ProfilingService
    runtimes: Runtimes
    keeper: Arrivals
    status: Callable[[], dict[str, Any]]  # returns what `profiling-daemon status` shows

    def read_runtimes(self) -> None:
        """Brings clients' queues up to date, without waiting for anything."""
        self.keeper.receive()
        self.runtimes.read_all()
