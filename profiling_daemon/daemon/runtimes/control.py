"""A runtime as a backend context: turns what clients want into commands that are safe to send it."""

from collections.abc import Callable, Sequence
from enum import StrEnum

from profiling_daemon.service.context import BackendContext, CounterRegistry
from protocol import packets as p

SUSPENDED = "its own counters are suspended while its timeline flows, because Arm NN can abort when it sends both"
_NOTHING = p.PeriodicSelection()


class Timeline(StrEnum):
    """Who turned it on."""

    UNTOUCHED = "untouched"
    APPLICATION = "application"
    DAEMON = "daemon"
    UNDONE = "undone"  # it was on, and we turned it off


class RuntimeControl(BackendContext):
    """Holds what is wanted and what was sent. A runtime that does not read is later sent the difference, no more.

    `send` writes its commands in one piece, or returns False and has `reconcile` called when there is room.
    `on_timeline` is called when `timeline` or `forbidden` changes.
    """

    polled = False
    longest_period_us = (
        100_000  # Arm NN sleeps out a period before it exits, and loses what it counted in it
    )

    def __init__(
        self, name: str, send: Callable[[list[p.Packet]], bool], on_timeline: Callable[[], None]
    ) -> None:
        self.name = name
        self.directory = p.CounterDirectory()
        self.timeline = Timeline.UNTOUCHED
        self.fragile = False  # it must not send counters and a timeline together
        self.undecided = False  # it has yet to show whether its timeline is on
        self.lingering = (
            False  # the last daemon turned its timeline on, for a client that may come back
        )
        self.forbidden = False  # a timeline would abort it, whoever turned that on
        self.own_refusal = ""  # the runtime's word on why it sends no values
        self.greeting: list[p.Packet] = [p.Acknowledgement()]
        self.selection: p.PeriodicSelection | None = _NOTHING  # None: whatever the last daemon left
        self._send, self._on_timeline = send, on_timeline
        self._wanted = _NOTHING
        self._timeline_wanted = False
        self._released = False
        self._directories = 0
        self._probing = False  # we asked for a second directory just before we activated

    @property
    def flowing(self) -> bool:
        return self.timeline in (Timeline.APPLICATION, Timeline.DAEMON)

    def register_counters(self, registry: CounterRegistry) -> None:
        registry.include(self.directory)

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._wanted = (
            p.PeriodicSelection(period_us, tuple(counter_ids)) if counter_ids else _NOTHING
        )
        self.reconcile()

    def enable_timeline(self, enabled: bool) -> None:
        self._timeline_wanted, self.lingering = enabled, False
        self.reconcile()

    def release(self) -> None:
        """Undoes everything that we asked for, for good."""
        self._released = True
        self.reconcile()

    def saw_directory(self) -> None:
        self._directories += 1

    def saw_messages(self) -> None:
        """Commands are answered in order, so messages that precede the probe's answer were not caused by us."""
        before_probe = self._probing and self._directories == 1
        self._probing = False
        if self.timeline is Timeline.UNTOUCHED or before_probe:
            self.yield_timeline()

    def forbid_timeline(self) -> None:
        """Turns it off for good, even if the application turned it on."""
        self.forbidden = True
        self._on_timeline()
        self.reconcile()

    def yield_timeline(self) -> None:
        """The application turned it on."""
        self._set_timeline(Timeline.APPLICATION)
        self.reconcile()

    def reconcile(self) -> None:
        before = self.timeline
        wanted = (
            (self._timeline_wanted or self.lingering) and not self._released and not self.forbidden
        )
        theirs = before is Timeline.APPLICATION and not self.forbidden
        ours = wanted and not theirs
        suspended = self.fragile and (ours or theirs)
        selection = _NOTHING if suspended or self.undecided or self._released else self._wanted
        if not self._released:
            self.service.refuse(SUSPENDED if suspended else self.own_refusal)
        commands = list(self.greeting)
        stopping = self.flowing and not (ours or theirs)
        if stopping:
            commands.append(p.DeactivateTimeline())
        if selection != self.selection:
            commands.append(selection)
        if starting := ours and before is not Timeline.DAEMON:
            if before is Timeline.UNTOUCHED and self.undecided:
                commands.append(p.DirectoryRequest())
                self._probing = True
            commands.append(p.ActivateTimeline())
            self._set_timeline(
                Timeline.DAEMON
            )  # noted first: if we are killed now, the next daemon must undo it
        if not commands:
            return
        if self._send(commands):
            self.greeting, self.selection = [], selection
            if stopping:
                self._set_timeline(Timeline.UNDONE)
        elif starting:
            self._probing = False
            self._set_timeline(before)

    def _set_timeline(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._on_timeline()
