"""Holds the lifecycle to Arm NN's rules, in any order of clients, full sockets, faults and restarts."""

import contextlib
from collections import deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import protocol as p
from profiling_daemon.daemon.runtimes import events as e
from profiling_daemon.daemon.runtimes.events import Signal, TimelineNote, TimelineState
from profiling_daemon.daemon.runtimes.lifecycle import NO_COUNTERS, SUSPENDED, Lifecycle, Phase
from protocol.extension import Hello
from protocol.producer import Ability, Producer

ARMNN = Producer(is_armnn=True)
LIBRARY = Producer(abilities=frozenset(Ability))
SELECTIONS = [NO_COUNTERS, p.PeriodicSelection(10_000, (0,)), p.PeriodicSelection(100_000, (0, 4))]
LINGERING_SECONDS = 5


class Program:
    """A runtime as it was measured to behave. It obeys commands in order, but in its own time."""

    def __init__(self, producer, owns_timeline):
        self.producer = producer
        self.owns_timeline = owns_timeline
        self.acknowledged = False
        self.timeline_on = False
        self.selection = NO_COUNTERS
        self.commands = deque()  # written to it, and not yet obeyed
        self.output = deque()  # written by it, and not yet read

    def obey(self):
        while self.commands:
            self._obey_one(self.commands.popleft())
            if self.producer.is_armnn:
                assert not (self.timeline_on and self.selection.uids), "counters beside a timeline"

    def _obey_one(self, command):
        assert self.acknowledged or command == p.Acknowledgement(), "a command before the acknowledgement"
        match command:
            case p.Acknowledgement() if not self.acknowledged:
                self.acknowledged = True
                self.output.append(Signal.NEW_DIRECTORY)
                if self.owns_timeline:
                    if not self.producer.is_armnn:
                        self.output.append(Signal.OWN_TIMELINE)
                    self._start_timeline()
            case Hello():
                assert not self.producer.is_armnn, "a packet that Arm NN does not know"
            case p.DirectoryRequest():
                self.output.append(Signal.SAME_DIRECTORY)
            case p.PeriodicSelection():
                self.selection = command
            case p.ActivateTimeline() if not self.timeline_on:
                self._start_timeline()
            case p.DeactivateTimeline() if self.producer.is_armnn or not self.owns_timeline:
                self.timeline_on = False

    def _start_timeline(self):
        self.timeline_on = True
        self.output.append(Signal.MESSAGES)


class KilledError(Exception):
    pass


class World(RuleBasedStateMachine):
    """One program, its clients, and a succession of daemons that share a journal."""

    @initialize(
        producer=st.sampled_from([ARMNN, ARMNN, LIBRARY]),
        owns_timeline=st.booleans(),
        timeline=st.booleans(),
        selection=st.sampled_from(SELECTIONS),
    )
    def connect(self, producer, owns_timeline, timeline, selection):
        self.program = Program(producer, owns_timeline)
        self.now = 0.0
        self.journal = TimelineNote()
        self.socket_is_full = False
        self.steps_until_killed = None
        self.last_switch = None  # the last command that was written about the timeline
        self.switch_may_repeat = False  # a daemon was killed before it could note that command
        self.may_be_mistaken = False  # a daemon ended before it could tell whose the timeline is
        self.start_daemon(e.Admitted(producer), timeline, selection)

    # The daemon's part

    def start_daemon(self, admission, timeline, selection):
        returning = isinstance(admission, e.TakenBack)
        self.lifecycle = Lifecycle(self.now + 10, returning=returning, counters_with_timeline=False)
        self.serving = True
        self.warned_of_execute = self.journal.forbidden
        self.awaits_room = False
        self.last_selection = None
        self.explanation = ""
        self.client_may_return_until = self.now + LINGERING_SECONDS if returning and not timeline else 0
        self.timeline_wanted = timeline
        self.selection_wanted = selection
        if timeline:
            self.tell(e.TimelineWanted(True))
        self.tell(admission)
        self.tell(e.CountersWanted(selection))

    def end_service(self):
        self.serving = False
        if self.journal.timeline is not TimelineState.APPLICATION and self.program.owns_timeline:
            self.may_be_mistaken = True

    def tell(self, event):
        for effect in self.lifecycle.handle(event, self.now):
            if self.steps_until_killed is not None:
                if not self.steps_until_killed:
                    raise KilledError
                self.steps_until_killed -= 1
            match effect:
                case e.Send() if self.socket_is_full:
                    self.awaits_room = True
                    self.tell(Signal.SOCKET_FULL)
                case e.Send(commands):
                    for command in commands:
                        self.check_is_needed(command)
                    self.program.commands += commands
                    self.tell(Signal.WRITTEN)
                case e.SaveNote(note):
                    self.journal = note
                case e.ExplainCounters(reason):
                    self.explanation = reason
                case e.GiveUpWaiting():
                    raise AssertionError("gave up on a runtime that had greeted")

    def check_is_needed(self, command):
        match command:
            case p.PeriodicSelection():
                assert command != self.last_selection, "a selection was repeated"
                self.last_selection = command
                return
            case p.ActivateTimeline():
                assert self.serving, "turned on after the end"
                assert self.timeline_wanted, "turned on for nobody"
                assert not self.warned_of_execute, "turned on under the asynchronous Execute"
            case p.DeactivateTimeline() if not self.warned_of_execute:
                assert self.last_switch or self.switch_may_repeat, "turned off, though we never turned it on"
                if self.serving:
                    assert not self.timeline_wanted, "turned off under a client"
                    assert self.now >= self.client_may_return_until, "turned off before its client could return"
            case p.DeactivateTimeline():
                pass
            case _:
                return
        assert command != self.last_switch or self.switch_may_repeat, "a switch was repeated"
        self.last_switch = command
        self.switch_may_repeat = False

    # What can happen

    @rule(wanted=st.booleans())
    def clients_want_timeline(self, wanted):
        if wanted != self.timeline_wanted:
            self.timeline_wanted = wanted
            self.client_may_return_until = 0
            self.tell(e.TimelineWanted(wanted))

    @rule(selection=st.sampled_from(SELECTIONS))
    def clients_want_counters(self, selection):
        self.selection_wanted = selection
        self.tell(e.CountersWanted(selection))

    @rule()
    def socket_fills(self):
        self.socket_is_full = True

    @rule()
    def socket_empties(self):
        self.program.obey()
        self.socket_is_full = False
        if self.awaits_room:
            self.awaits_room = False
            self.tell(Signal.SOCKET_WRITABLE)

    @rule(most=st.sampled_from([1, 100]))
    def daemon_reads(self, most):
        self.program.obey()
        if self.lifecycle.phase is Phase.TAKEN_BACK:
            self.tell(Signal.CAUGHT_UP)
        for _ in range(min(most, len(self.program.output))):
            signal = self.program.output[0]
            if self.lifecycle.is_profiled:
                self.warned_of_execute |= signal is Signal.ASYNCHRONOUS_EXECUTE
                if signal is not Signal.MESSAGES or self.lifecycle.heeds_messages:
                    self.tell(signal)
            self.program.output.popleft()  # only now, since the daemon peeks

    @rule(asynchronous=st.sampled_from([False, False, True]))
    def program_infers(self, asynchronous):
        if self.program.timeline_on:
            self.program.output.append(Signal.MESSAGES)
            if asynchronous and self.program.producer.is_armnn:
                self.program.output.append(Signal.ASYNCHRONOUS_EXECUTE)

    @rule(seconds=st.sampled_from([0.01, 1, 10]))
    def time_passes(self, seconds):
        """The daemon reads before a timer expires, and relies on the program to have answered by then."""
        end = self.now + seconds
        while self.lifecycle.next_timer is not None and self.lifecycle.next_timer <= end:
            self.now = self.lifecycle.next_timer
            self.daemon_reads(most=len(self.program.output) + 100)
            self.tell(Signal.TIMER)
        self.now = end

    def would_leave_no_trace(self):
        """A held runtime's output is discarded. No later daemon can know of a timeline that only that showed."""
        return self.program.owns_timeline and self.journal.timeline is TimelineState.UNTOUCHED

    @precondition(lambda self: self.serving and not self.would_leave_no_trace())
    @rule()
    def program_breaks_a_limit(self):
        self.end_service()
        self.tell(e.Failed("too much"))
        self.program.output.clear()

    @rule(timeline=st.booleans(), selection=st.sampled_from(SELECTIONS))
    def daemon_restarts(self, timeline, selection):
        self.end_service()
        self.tell(Signal.DAEMON_STOPPING)
        self.daemon_reads(most=100)
        self.start_daemon(e.TakenBack(self.program.producer, self.journal), timeline, selection)

    @rule(steps=st.integers(0, 4), during=st.sampled_from(["switch", "read", "stop"]), timeline=st.booleans())
    def daemon_is_killed(self, steps, during, timeline):
        """It dies between any two effects."""
        self.steps_until_killed = steps
        with contextlib.suppress(KilledError):
            if during == "switch":
                self.clients_want_timeline(not self.timeline_wanted)
            elif during == "read":
                self.daemon_reads(most=100)
            else:
                self.end_service()
                self.tell(Signal.DAEMON_STOPPING)
        self.steps_until_killed = None
        self.end_service()
        self.switch_may_repeat |= self.journal.unconfirmed
        self.start_daemon(e.TakenBack(self.program.producer, self.journal), timeline, self.selection_wanted)

    # What must hold

    @invariant()
    def the_journal_knows_of_every_activation(self):
        if self.last_switch == p.ActivateTimeline():
            assert self.journal.timeline in (TimelineState.DAEMON, TimelineState.APPLICATION)

    @rule()
    def all_calms_down(self):
        """Then clients have what they want, or else the reason why not."""
        self.socket_empties()
        self.time_passes(2 * LINGERING_SECONDS)
        while self.program.commands or self.program.output:
            self.daemon_reads(most=100)
        program = self.program

        if self.warned_of_execute:
            assert not program.timeline_on, "left on under the asynchronous Execute"
        elif self.serving and self.timeline_wanted:
            assert program.timeline_on, "a client lacks its timeline"
        elif not program.owns_timeline:
            assert not program.timeline_on, "our timeline was left on"
        elif not self.may_be_mistaken:
            assert program.timeline_on, "the application's timeline was turned off"

        suspended = program.producer.is_armnn and program.timeline_on
        assert program.selection == (self.selection_wanted if self.serving and not suspended else NO_COUNTERS)
        if self.serving:
            assert self.explanation == (SUSPENDED if suspended else "")

    def teardown(self):
        """Everything is undone at the end."""
        if hasattr(self, "lifecycle") and self.steps_until_killed is None:
            self.all_calms_down()
            self.end_service()
            self.tell(Signal.DAEMON_STOPPING)
            self.program.obey()
            assert self.program.selection == NO_COUNTERS
            assert self.program.owns_timeline or not self.program.timeline_on


TestWorld = World.TestCase
TestWorld.settings = settings(max_examples=300, stateful_step_count=15)


# These orders are too rare for a search of that size to be sure of finding them.


@contextlib.contextmanager
def world_of_armnn(owns_timeline=False, timeline=False):
    world = World()
    world.connect(ARMNN, owns_timeline, timeline, SELECTIONS[1])
    yield world
    world.teardown()


@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("after", [False, True])
def test_a_kill_at_each_step_of_a_switch(steps, before, after):
    with world_of_armnn(timeline=before) as world:
        world.all_calms_down()
        world.daemon_is_killed(steps, "switch", after)
        world.the_journal_knows_of_every_activation()


def test_the_next_daemon_undoes_what_a_full_socket_kept_the_last_from_undoing():
    with world_of_armnn() as world:
        world.all_calms_down()
        world.socket_fills()
        world.daemon_restarts(False, NO_COUNTERS)


def test_a_timeline_stays_forbidden_over_a_restart():
    with world_of_armnn(timeline=True) as world:
        world.all_calms_down()
        world.program_infers(asynchronous=True)
        world.all_calms_down()
        world.daemon_restarts(True, NO_COUNTERS)


def test_a_client_that_leaves_at_once_does_not_cost_the_application_its_timeline():
    with world_of_armnn(owns_timeline=True, timeline=True) as world:
        world.clients_want_timeline(False)


def test_a_timeline_that_was_turned_off_by_mistake_is_not_believed_to_be_on():
    with world_of_armnn(owns_timeline=True, timeline=True) as world:
        world.daemon_restarts(True, NO_COUNTERS)


def new(returning=False, counters_with_timeline=False):
    return Lifecycle(10, returning=returning, counters_with_timeline=counters_with_timeline)


def written(lifecycle, *events, now=0):
    """The commands that the events cause, if the socket has room."""
    commands = []
    for event in events:
        for effect in lifecycle.handle(event, now):
            if isinstance(effect, e.Send):
                commands += effect.commands
                commands += written(lifecycle, Signal.WRITTEN, now=now)
    return commands


def test_hello_goes_to_any_producer_that_declares_the_extension():
    declared = Producer(abilities=frozenset({Ability.EXTENSION}))
    assert written(new(), e.Admitted(declared)) == [p.Acknowledgement(), Hello()]
    assert written(new(), e.Admitted(Producer())) == [p.Acknowledgement()]


def test_the_option_allows_counters_beside_a_timeline():
    lifecycle = new(counters_with_timeline=True)
    written(lifecycle, e.TimelineWanted(True), e.Admitted(ARMNN), e.CountersWanted(SELECTIONS[1]))
    assert written(lifecycle, Signal.TIMER, now=1) == [SELECTIONS[1]]
    assert lifecycle.timeline_flows


def test_a_runtime_that_reads_late_gets_the_difference_and_not_the_history():
    lifecycle = new()
    written(lifecycle, e.Admitted(LIBRARY))
    for event in [e.TimelineWanted(True), *map(e.CountersWanted, SELECTIONS[1:]), e.TimelineWanted(False)]:
        lifecycle.handle(event, 0)
        lifecycle.handle(Signal.SOCKET_FULL, 0)
    assert written(lifecycle, Signal.SOCKET_WRITABLE) == [SELECTIONS[2]]


def test_only_a_new_peer_that_does_not_speak_pipe_is_hung_up_on():
    assert new().handle(Signal.TIMER, 9) == []
    assert new().handle(Signal.TIMER, 10) == [e.GiveUpWaiting(may_hang_up=True)]
    assert new(returning=True).handle(Signal.TIMER, 10) == [e.GiveUpWaiting(may_hang_up=False)]

    refused = new()
    assert written(refused, e.Failed("no room", awaits_acknowledgement=True)) == [p.Acknowledgement()]
    assert refused.phase is Phase.HELD
    assert refused.next_timer is None
