"""Whether the program's spans are being recorded, and how many of them were lost."""

from collections.abc import Callable

from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.timeline import TimelineWriter


class Recording:
    """The part of a timeline's state that outlasts any one connection."""

    def __init__(self, tracer: Tracer, timeline: TimelineWriter, always_on: bool) -> None:
        self.tracer = tracer
        self.timeline = timeline
        # The program turned its timeline on, so no host turns it off.
        self.always_on = always_on
        # The program is between tasks, and all that it recorded is on its way to the host.
        self.settled = False
        self.on_drops: Callable[[int], None] = lambda count: None
        self.drops = 0  # all that `on_drops` has been told of
        self._unreported_drops = 0
        self.switch(always_on)

    def switch(self, on: bool) -> None:
        """Starts or stops recording."""
        self.tracer.collections.allow(on)
        self.tracer.enabled = on
        self.timeline.enabled = on

    def discard_if_unwanted(self) -> None:
        """Stops recording, for when no host has asked for a timeline.

        A runtime that starts at its first span records on trial, until it knows whether a host
        wants that. Nobody asked for those spans, so they are no loss.
        """
        if self.tracer.enabled and not self.always_on:
            self.switch(False)
            self.tracer.queue.clear()

    def collect_drops(self) -> None:
        """Passes the tracer's new drops to `on_drops`, and keeps them for the timeline."""
        drops = self.tracer.take_drops()
        if drops:
            self.drops += drops
            self._unreported_drops += drops
            self.on_drops(drops)

    def take_unreported_drops(self) -> int:
        """Returns how many drops the timeline has yet to tell of. The caller must tell of them."""
        self.collect_drops()
        drops = self._unreported_drops
        self._unreported_drops = 0
        return drops
