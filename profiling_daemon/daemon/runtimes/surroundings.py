"""States all that runtimes need from the rest of the daemon, so that they import none of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.lineage import Lineage
from profiling_daemon.daemon.runtimes.errands import Budget
from profiling_daemon.daemon.runtimes.shares import Shares
from profiling_daemon.daemon.runtimes.shortages import Neighbourhood
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.service import ProfilingService
from protocol.extension import Refusal, Shortage

_CONTENTION_SHARE = 0.05  # of one core


class Clients(Protocol):
    """Those who are told about runtimes. Counter values reach them through the service instead."""

    def announce(self, source: TimelineSource) -> None:
        """Tells of a runtime that has come, or whose description has changed."""

    def depart(self, source: TimelineSource) -> None:
        """Tells of a runtime that is no longer profiled."""

    def relay(self, source: TimelineSource, data: bytes, packets: int) -> None:
        """Passes on whole timeline packets."""

    def explain(self, source: TimelineSource, refusal: Refusal) -> None:
        """Tells why a timeline has been turned off for good."""

    def refuse_backend(self, name: str, reason: str) -> None:
        """Tells why a plug-in will give no more values."""

    def report_gap(
        self, source: TimelineSource, cause: str, size: int = 0, packets: int = 0
    ) -> None:
        """Tells that some of a runtime's data is missing."""

    def report_shortage(self, source: TimelineSource, shortage: Shortage) -> None:
        """Tells who had the cores while a runtime's process waited for one."""

    def report_doubt(self, lineage: Lineage, process: str) -> None:
        """Tells those whose program a new runtime may belong to, if that cannot be shown."""

    def report_unadmitted(self, lineage: Lineage, process: str, reason: str) -> None:
        """Tells those who asked for a runtime why it is not profiled."""


class SocketStore(Protocol):
    """What holds each runtime's socket and journal for the next daemon, under a key."""

    def update(self, key: str) -> None:
        """Takes a runtime's descriptors again, because it has a new journal."""

    def release(self, key: str) -> None:
        """Closes those of a runtime that has left."""


@dataclass(frozen=True, slots=True)
class RuntimeSurroundings:
    """What all runtimes have in common."""

    config: Config
    service: ProfilingService
    clients: Clients
    shares: Shares
    new_runtime_id: Callable[[], int]
    neighbourhood: Neighbourhood | None  # None if other processes are not to be named
    # For reading all processes' threads and cgroups.
    contention_budget: Budget = field(default_factory=lambda: Budget(_CONTENTION_SHARE))
    # The runtimes that are being profiled, as an ordered set.
    sources: dict[TimelineSource, None] = field(default_factory=dict)
