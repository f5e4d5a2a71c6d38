"""Presents a runtime to the service as a backend context, like any other source of counters."""

from collections.abc import Callable, Sequence

from profiling_daemon.daemon.runtimes.events import CountersWanted, Event, TimelineWanted
from profiling_daemon.daemon.runtimes.lifecycle import NO_COUNTERS
from profiling_daemon.service.context import BackendContext, CounterRegistry
from protocol.packets import CounterDirectory, PeriodicSelection


class RuntimeContext(BackendContext):
    """Turns the service's calls into events. The lifecycle decides what is safe to send."""

    polled = False
    # Arm NN sleeps out a period before it exits, and loses what it counted in that period.
    longest_period_us = 100_000

    def __init__(self, name: str, tell: Callable[[Event], None]) -> None:
        self.name = name
        self.directory = CounterDirectory()  # the runtime's latest
        self._tell = tell

    def register_counters(self, registry: CounterRegistry) -> None:
        registry.include(self.directory)

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        selection = PeriodicSelection(period_us, tuple(counter_ids)) if counter_ids else NO_COUNTERS
        self._tell(CountersWanted(selection))

    def enable_timeline(self, enabled: bool) -> None:
        self._tell(TimelineWanted(enabled))
