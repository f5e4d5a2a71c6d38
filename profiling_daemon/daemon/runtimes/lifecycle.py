"""Decides everything that the daemon asks of one runtime, from its greeting to its end.

The problem. A wrong command can abort an Arm NN program (`docs/armnn.md`), and clients, full
sockets and restarts come in any order. These rules must hold throughout:

- Arm NN's own counters are never selected while its timeline flows.
- A timeline is switched only when it has to be, and the application's own is left on.
- What we asked for is undone when we stop, or else by the next daemon.

The plan. `Lifecycle` does no I/O and reads no clock. An event changes only what is known or
wanted. Then `_plan` compares what is wanted with what the runtime has been sent, and proposes the
difference as one `Send`. That counts as sent only when `WRITTEN` comes back. So a full socket
leaves nothing to take back, and a runtime that reads late gets the difference, never the history.

An example, for Arm NN with a counter selected:

    event                  effects
    TimelineWanted(True)   ExplainCounters(why), SaveNote(unconfirmed), Send(deselect, activate)
    SOCKET_FULL            SaveNote(untouched)
    SOCKET_WRITABLE        SaveNote(unconfirmed), Send(deselect, activate)
    WRITTEN                SaveNote(daemon), AnnounceTimeline()
"""

from dataclasses import dataclass
from enum import Enum, auto

from profiling_daemon.daemon.runtimes.events import (
    Admitted,
    AnnounceTimeline,
    CountersWanted,
    Effect,
    Event,
    ExplainCounters,
    ExplainTimeline,
    Failed,
    GiveUpWaiting,
    RuntimeRefused,
    SaveNote,
    Send,
    Signal,
    TakenBack,
    TimelineNote,
    TimelineState,
    TimelineWanted,
)
from protocol import packets as p
from protocol.extension import Hello
from protocol.producer import Ability, Producer

SUSPENDED = (
    "its own counters are suspended while its timeline flows, "
    "because Arm NN can abort when it sends both"
)
NO_COUNTERS = p.PeriodicSelection()

# Arm NN does not say whether its application turned the timeline on. If so, records come right
# behind the directory. Until this time has passed, no counters are selected.
_LISTENING_SECONDS = 0.05
_LISTENING_SECONDS_WITHOUT_DIRECTORY = 0.5
# Switching a timeline is a risk, so after a restart its client gets this long to come back.
_LINGERING_SECONDS = 5


class Phase(Enum):
    GREETING = auto()  # it has yet to send its metadata
    TAKEN_BACK = auto()  # it is profiled, but the last daemon may have stopped inside a packet
    ADMITTED = auto()  # it is profiled
    HELD = auto()  # it is not profiled, but is drained, since hanging up would abort it
    GONE = auto()


class _Switch(Enum):
    """What changes a timeline's state."""

    ACTIVATED = auto()  # our command was written
    DEACTIVATED = auto()
    FOUND_ON = auto()  # it turned out to be on without our asking


class _TimerKind(Enum):
    GREETING = auto()
    LISTENING = auto()
    LINGERING = auto()


# In both tables, a pair that is not listed changes nothing.
_PHASE_CHANGES: dict[tuple[Phase, Signal | type], Phase] = {
    (Phase.GREETING, Admitted): Phase.ADMITTED,
    (Phase.GREETING, TakenBack): Phase.TAKEN_BACK,
    (Phase.GREETING, Failed): Phase.HELD,
    (Phase.GREETING, Signal.HUNG_UP): Phase.GONE,
    (Phase.TAKEN_BACK, Signal.CAUGHT_UP): Phase.ADMITTED,
    (Phase.TAKEN_BACK, Failed): Phase.HELD,
    (Phase.TAKEN_BACK, Signal.HUNG_UP): Phase.GONE,
    (Phase.ADMITTED, Failed): Phase.HELD,
    (Phase.ADMITTED, Signal.HUNG_UP): Phase.GONE,
    (Phase.HELD, Signal.HUNG_UP): Phase.GONE,
}
_TIMELINE_CHANGES: dict[tuple[TimelineState, _Switch], TimelineState] = {
    (TimelineState.UNTOUCHED, _Switch.ACTIVATED): TimelineState.DAEMON,
    (TimelineState.UNTOUCHED, _Switch.FOUND_ON): TimelineState.APPLICATION,
    (TimelineState.DAEMON, _Switch.DEACTIVATED): TimelineState.UNDONE,
    (TimelineState.DAEMON, _Switch.FOUND_ON): TimelineState.APPLICATION,
    (
        TimelineState.APPLICATION,
        _Switch.DEACTIVATED,
    ): TimelineState.UNDONE,  # only if it is forbidden
    (TimelineState.UNDONE, _Switch.ACTIVATED): TimelineState.DAEMON,
    (TimelineState.UNDONE, _Switch.FOUND_ON): TimelineState.APPLICATION,
}


@dataclass(frozen=True, slots=True)
class _Proposal:
    """One write, and what will be true once it has been made."""

    commands: tuple[p.Packet, ...]
    selection: p.PeriodicSelection
    switch: _Switch | None
    probes: bool


class Lifecycle:
    """One runtime's state. Only `handle` changes it. Times are seconds on any one clock.

    `returning` says that an earlier daemon has had the connection.
    """

    def __init__(
        self, greeting_deadline: float, *, returning: bool, counters_with_timeline: bool
    ) -> None:
        self._returning = returning
        self._counters_with_timeline = counters_with_timeline
        self._timers = {_TimerKind.GREETING: greeting_deadline}

        # What is known.
        self.phase = Phase.GREETING
        self.producer = Producer()
        self.timeline = TimelineState.UNTOUCHED
        self.forbidden = False  # a timeline would abort it, whoever turned that on
        self.held_because = ""
        self.own_refusal = ""  # the runtime's word on why it sends no values
        self._unconfirmed = False  # the last daemon was killed while it switched the timeline
        self._directories = 0  # how many counter directories have come
        self._probing = False  # see `_see_messages`

        # What is wanted.
        self._wanted_selection = NO_COUNTERS
        self._timeline_wanted = False
        self.daemon_stopping = False

        # What the runtime, the journal and the clients have been told.
        self._unsent_greeting: list[p.Packet] = []
        self._selection: p.PeriodicSelection | None = NO_COUNTERS  # None: what the last daemon left
        self._proposal: _Proposal | None = None  # a `Send` that has not been answered
        self._saved_note = TimelineNote()
        self._announced = TimelineState.UNTOUCHED
        self._explanation = ""

    @property
    def next_timer(self) -> float | None:
        """When `Signal.TIMER` is next due."""
        return min(self._timers.values(), default=None)

    @property
    def is_profiled(self) -> bool:
        return self.phase in (Phase.ADMITTED, Phase.TAKEN_BACK)

    @property
    def timeline_flows(self) -> bool:
        return self.timeline in (TimelineState.APPLICATION, TimelineState.DAEMON)

    @property
    def is_listening(self) -> bool:
        """Whether it has yet to show if its application turned the timeline on."""
        return _TimerKind.LISTENING in self._timers

    @property
    def heeds_messages(self) -> bool:
        """Whether `Signal.MESSAGES` would change anything. A busy reader may skip it if not."""
        return self._probing or self.timeline is TimelineState.UNTOUCHED

    @property
    def note(self) -> TimelineNote:
        """What the journal must say. An activation is noted before it is written."""
        switch = self._proposal.switch if self._proposal else None
        timeline = TimelineState.DAEMON if switch is _Switch.ACTIVATED else self.timeline
        return TimelineNote(timeline, self.forbidden, self._unconfirmed or switch is not None)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Takes one event, and returns what must be done, in order."""
        kind = event if isinstance(event, Signal) else type(event)
        self.phase = _PHASE_CHANGES.get((self.phase, kind), self.phase)
        greeting_is_overdue = event is Signal.TIMER and self._is_due(_TimerKind.GREETING, now)
        is_newly_forbidden = event is Signal.ASYNCHRONOUS_EXECUTE and not self.forbidden
        self._learn(event, now)

        sends: list[Effect] = []
        if self._proposal is None and event is not Signal.SOCKET_FULL:
            self._proposal = self._plan()
            if self._proposal:
                sends.append(Send(self._proposal.commands))
        effects = self._news() + sends
        if is_newly_forbidden:
            effects.append(ExplainTimeline())
        if greeting_is_overdue:
            # A returning connection may have greeted the last daemon.
            effects.append(GiveUpWaiting(may_hang_up=not self._returning))
        return effects

    # What events teach

    def _learn(self, event: Event, now: float) -> None:
        match event:
            case Admitted(producer):
                self._admit(producer, now)
            case TakenBack(producer, note):
                self._admit(producer, now)
                self._take_back(note, now)
            case Failed():
                self._hold(event)
            case CountersWanted(selection):
                self._wanted_selection = selection
            case TimelineWanted(wanted):
                self._timeline_wanted = wanted
                self._timers.pop(_TimerKind.LINGERING, None)
            case RuntimeRefused(reason):
                self.own_refusal = reason
            case Signal.HUNG_UP:
                self._timers.clear()
            case Signal.DAEMON_STOPPING:
                self.daemon_stopping = True
            case Signal.TIMER:
                self._timers = {timer: due for timer, due in self._timers.items() if due > now}
            case Signal.NEW_DIRECTORY:
                self._directories += 1
                if self.is_listening:
                    self._timers[_TimerKind.LISTENING] = now + _LISTENING_SECONDS
            case Signal.SAME_DIRECTORY:
                self._directories += 1
            case Signal.MESSAGES:
                self._see_messages()
            case Signal.OWN_TIMELINE:
                self._switch(_Switch.FOUND_ON)
            case Signal.ASYNCHRONOUS_EXECUTE:
                self.forbidden = True
            case Signal.WRITTEN:
                self._adopt_proposal()
            case Signal.SOCKET_FULL:
                self._proposal = None

    def _admit(self, producer: Producer, now: float) -> None:
        self.producer = producer
        self._timers.pop(_TimerKind.GREETING, None)
        self._unsent_greeting = [p.Acknowledgement()]
        if producer.can(Ability.EXTENSION):
            self._unsent_greeting.append(Hello())
        if producer.is_armnn:
            self._timers[_TimerKind.LISTENING] = now + _LISTENING_SECONDS_WITHOUT_DIRECTORY

    def _take_back(self, note: TimelineNote, now: float) -> None:
        self.timeline = note.timeline
        self.forbidden = note.forbidden
        self._unconfirmed = note.unconfirmed
        self._saved_note = note
        self._announced = note.timeline
        self._selection = None
        self._unsent_greeting.append(p.DirectoryRequest())
        if note.timeline is TimelineState.DAEMON and not self._timeline_wanted:
            self._timers[_TimerKind.LINGERING] = now + _LINGERING_SECONDS

    def _hold(self, failure: Failed) -> None:
        self.held_because = failure.reason
        if failure.speaks_pipe:  # anything else is still hung up on when its time is over
            self._timers.clear()
        if failure.awaits_acknowledgement and not self._unsent_greeting:
            self._unsent_greeting = [p.Acknowledgement()]  # or Arm NN would wait 3 s for it

    def _see_messages(self) -> None:
        """Works out whose timeline this is.

        If we activate while still listening, we ask for a second directory just before: a *probe*.
        Commands are answered in order, so records that precede the answer are not our doing.
        Until that is settled, a timeline that no client wants any more is left on.
        """
        precede_probe = self._probing and self._directories == 1
        self._probing = False
        if precede_probe or self.timeline is TimelineState.UNTOUCHED:
            self._switch(_Switch.FOUND_ON)

    def _adopt_proposal(self) -> None:
        proposal = self._proposal
        assert proposal
        self._proposal = None
        self._unsent_greeting = []
        self._selection = proposal.selection
        if proposal.switch:
            self._probing = proposal.probes
            self._switch(proposal.switch)

    def _switch(self, switch: _Switch) -> None:
        self.timeline = _TIMELINE_CHANGES.get((self.timeline, switch), self.timeline)
        self._unconfirmed = False

    def _is_due(self, timer: _TimerKind, now: float) -> bool:
        return timer in self._timers and self._timers[timer] <= now

    # What follows from the state

    @property
    def _is_serving(self) -> bool:
        """Whether clients' wishes count. If not, everything that we asked for is undone."""
        return self.is_profiled and not self.daemon_stopping

    @property
    def _timeline_should_flow(self) -> bool:
        if self.forbidden:
            return False
        if self.timeline is TimelineState.APPLICATION:
            return True
        if not self._is_serving:
            return False
        may_be_applications = self._probing and self.is_listening
        return self._timeline_wanted or may_be_applications or _TimerKind.LINGERING in self._timers

    @property
    def _counters_are_suspended(self) -> bool:
        is_fragile = self.producer.is_armnn and not self._counters_with_timeline
        return is_fragile and self._timeline_should_flow

    def _needed_switch(self) -> _Switch | None:
        if not self._timeline_should_flow:
            return _Switch.DEACTIVATED if self.timeline_flows else None
        if not self.timeline_flows:
            return _Switch.ACTIVATED
        if self._unconfirmed and self._timeline_wanted:  # if it is on already, this does nothing
            return _Switch.ACTIVATED
        return None

    def _plan(self) -> _Proposal | None:
        """Works out the commands that take the runtime from what it was sent to what is wanted."""
        selection = self._wanted_selection
        if not self._is_serving or self.is_listening or self._counters_are_suspended:
            selection = NO_COUNTERS
        switch = self._needed_switch()
        activates = switch is _Switch.ACTIVATED
        probes = activates and self.is_listening and self.timeline is TimelineState.UNTOUCHED

        # The order keeps counters and a timeline apart, even between two commands.
        commands = list(self._unsent_greeting)
        if switch is _Switch.DEACTIVATED:
            commands.append(p.DeactivateTimeline())
        if selection != self._selection:
            commands.append(selection)
        if probes:
            commands.append(p.DirectoryRequest())
        if activates:
            commands.append(p.ActivateTimeline())
        return _Proposal(tuple(commands), selection, switch, probes) if commands else None

    def _news(self) -> list[Effect]:
        """Returns what the clients and the journal have yet to be told."""
        effects: list[Effect] = []
        explanation = SUSPENDED if self._counters_are_suspended else self.own_refusal
        if self._is_serving and explanation != self._explanation:
            self._explanation = explanation
            effects.append(ExplainCounters(explanation))
        if self.note != self._saved_note:
            self._saved_note = self.note
            effects.append(SaveNote(self.note))
        if self.timeline is not self._announced:
            self._announced = self.timeline
            effects.append(AnnounceTimeline())
        return effects
