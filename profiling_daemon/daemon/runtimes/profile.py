"""Serves one admitted runtime to clients: its counters, its process's counters and its timeline.

A `Profile` is made when a runtime is admitted or taken back, and closed when it is held or gone.
It decides nothing about what the runtime is sent. It reports what it sees to the lifecycle.
"""

import contextlib
import dataclasses
from collections import Counter
from typing import Any, Protocol

from profiling_daemon.backends.process import ProcessContext
from profiling_daemon.daemon.lineage import Lineage
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.runtimes import asynchronous
from profiling_daemon.daemon.runtimes.contention import Contention
from profiling_daemon.daemon.runtimes.context import RuntimeContext
from profiling_daemon.daemon.runtimes.driver import Driver
from profiling_daemon.daemon.runtimes.events import (
    Admitted,
    RuntimeRefused,
    Signal,
    TakenBack,
    TimelineState,
)
from profiling_daemon.daemon.runtimes.identity import renamed
from profiling_daemon.daemon.runtimes.journal import Journal
from profiling_daemon.daemon.runtimes.notes import Notes, timeline_note
from profiling_daemon.daemon.runtimes.origin import Peer
from profiling_daemon.daemon.runtimes.runtime_socket import would_fill
from profiling_daemon.daemon.runtimes.shares import Account
from profiling_daemon.daemon.runtimes.surroundings import RuntimeSurroundings
from profiling_daemon.daemon.runtimes.timeline_intake import TimelineIntake
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.backend import Backend
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.framing import TimelineRun
from protocol.producer import Ability, Producer

_MAX_REFUSAL_TEXT = 1024
_OVERFLOWED = (
    "the runtime's socket filled while no daemon was reading, "
    "so it will have dropped counter values"
)
_UNANSWERED = "the program ended before the daemon could ask it for anything"
_UNFLUSHED = (
    "the program ended before it had flushed, so its last spans and counts may be missing. "
    "SIGTERM, os._exit and exec do that, as does a flush of over 1 s"
)


class ProfiledConnection(Protocol):
    """What a profile needs from its runtime's connection."""

    peer: Peer
    account: Account
    driver: Driver
    journal: Journal
    tally: Counter[str]

    def report_malformed(self, cause: str) -> None:
        """Counts and logs a packet that cannot be decoded."""

    def claim_memory(self) -> None:
        """Raises `ProfilingError` if the runtime now costs more than its user's share."""

    def hold(self, error: Exception) -> None:
        """Stops profiling the runtime."""


class Profile:
    """One runtime, as the service and the clients know it."""

    backend: Backend  # of the runtime's own counters; set by `open`

    def __init__(
        self,
        surroundings: RuntimeSurroundings,
        connection: ProfiledConnection,
        info: x.RuntimeInfo,
        lineage: Lineage | None,
        raw_metadata: bytes,
    ) -> None:
        self._surroundings = surroundings
        self._service = surroundings.service
        self._clients = surroundings.clients
        self._connection = connection
        self._driver = connection.driver
        self._lifecycle = connection.driver.lifecycle
        self._context = RuntimeContext(info.name, self._driver.tell)
        self._process_backend: Backend | None = None
        self._contention: Contention | None = None
        self._owes_goodbye = False
        self._was_renamed = False

        largest_structure = surroundings.config.limits.structure_per_runtime
        journal = None if info.plugin else connection.journal
        self.source = TimelineSource(info, lineage, connection.report_malformed)
        self.notes = Notes(journal, self.source, self._lifecycle, raw_metadata, largest_structure)
        self.intake = TimelineIntake(
            self.source,
            self._driver,
            self.notes,
            connection.account,
            largest_structure=largest_structure,
            claim_memory=connection.claim_memory,
            hold=connection.hold,
        )

    @property
    def expects_structure(self) -> bool:
        """Whether the next bytes may well name layers."""
        return self._lifecycle.is_listening or self.source.expects_structure

    @property
    def memory(self) -> int:
        """An estimate, in bytes, of what is remembered about it."""
        return self.source.structure.size + self.source.undigested_bytes + self.notes.memory

    @property
    def timeline_refusal(self) -> x.Refusal | None:
        """Why no client can have its timeline."""
        if not self._lifecycle.forbidden:
            return None
        return x.Refusal(f"{self.source.info.name}'s timeline", asynchronous.TURNED_OFF)

    # Coming and going

    def open(self, producer: Producer, note: dict[str, Any]) -> None:
        """Acknowledges the runtime and shows it to clients. `note` is an earlier daemon's."""
        info = self.source.info
        self._owes_goodbye = producer.can(Ability.GOODBYE) and not info.plugin
        self._set_up_clock(producer, note)
        if note:
            # The last daemon took its earlier deltas.
            self._context.counting_since_ns = x.UNKNOWN_TIME
        else:
            # Before the acknowledgement, since only until then does a runtime repeat its metadata.
            self.notes.append(self.notes.snapshot())

        # The service says what clients want, so that it can go out with the acknowledgement.
        self._surroundings.sources[self.source] = None
        if info.plugin:
            self.backend = self._service.add(self._context)
        else:
            self.backend = self._service.add(self._context, f"{info.name}_", self.source)
        self._driver.tell(TakenBack(producer, timeline_note(note)) if note else Admitted(producer))

        if not info.plugin:
            self._add_process_counters(from_now=bool(note))
        self.announce()

    def resume(self, structure: list[bytes]) -> None:
        """Completes the taking back of a runtime, with the timeline packets from its journal."""
        self.intake.resume(structure)
        if self._lifecycle.timeline is not TimelineState.UNTOUCHED:
            self._clients.report_gap(self.source, "the daemon restarted")

    def report_unfinished(self) -> None:
        """Tells clients what a runtime that has hung up may not have sent."""
        timeline_flows = self._lifecycle.timeline_flows
        if self._owes_goodbye and (timeline_flows or self.backend.active):
            self._clients.report_gap(self.source, _UNFLUSHED)
        has_answered = self.source.started or self.notes.has_directory
        if self._lifecycle.producer.is_armnn and timeline_flows and not has_answered:
            self._clients.report_gap(self.source, _UNANSWERED)

    def close(self) -> None:
        """Sends clients the last values, and tells them that the runtime has left."""
        self.intake.close()
        self._remove_counters()
        self._connection.account.release_directory()
        del self._surroundings.sources[self.source]
        self._clients.depart(self.source)
        self.source.detach()

    def _set_up_clock(self, producer: Producer, note: dict[str, Any]) -> None:
        clock = self.source.clock
        if producer.can(Ability.MONOTONIC):
            clock.assume_ours()
        clock.clocks = note.get("clocks", clock.clocks)
        clock.on_ruled_out = self.notes.save_note

    def _remove_counters(self) -> None:
        if self._contention:
            self._contention.close()
            self._contention = None
        if self._process_backend:
            self._process_backend.poll()
            self._service.remove(self._process_backend)
            self._process_backend = None
        self._service.remove(self.backend)

    def _add_process_counters(self, from_now: bool) -> None:
        name = self.source.info.name
        pid = self._connection.peer.pid
        with contextlib.suppress(OSError):  # it has exited, or is hidden from us
            context = ProcessContext(f"{name}_process", pid, from_now=from_now)
            backend = self._service.add(context, f"{name}_", self.source)
            self._process_backend = backend
            self._contention = Contention(self._surroundings, self.source, context, backend)

    # What the runtime sends

    def take(self, packet: p.Packet, raw: bytes, from_journal: bool) -> None:
        """Acts on a packet other than timeline messages."""
        match packet:
            case p.PeriodicCapture(timestamp, values):
                self.backend.take(self.source.clock.convert(timestamp), values)
            case p.CounterDirectory() if self.notes.is_repeat(packet, raw):
                self._driver.tell(Signal.SAME_DIRECTORY)
            case p.CounterDirectory():
                self.notes.keep_packet(packet, raw, from_journal)
                self._declare_counters(packet)
                self._driver.tell(Signal.NEW_DIRECTORY)
            case p.TimelineDirectory():
                self.source.begin(packet)
                self.notes.keep_packet(packet, raw, from_journal)
                if not from_journal:
                    self._relay(encode(packet), packets=1)
            case x.CountedSince(since_ns, uids):
                self.backend.counted_since(since_ns, uids)
            case p.Metadata() if not self.source.info.plugin:
                self._rename(packet, raw)
            case x.OwnTimeline():
                self._driver.tell(Signal.OWN_TIMELINE)
            case x.Goodbye():
                self._owes_goodbye = False
            case x.Flushed(complete):
                self._owes_goodbye = not complete
            case x.AllNotes(notes) if not self.notes.is_repeat(packet, raw):
                self.notes.keep_packet(packet, raw, from_journal)
                shortened = tuple(note.shortened() for note in notes)
                self.source.info = dataclasses.replace(self.source.info, notes=shortened)
                self.announce()
            case x.Refusal(reason=reason):
                self._driver.tell(RuntimeRefused(reason[:_MAX_REFUSAL_TEXT]))

    def take_timeline(self, run: TimelineRun) -> None:
        self.intake.take(run)
        self._relay(run.data, len(run.ends))
        if self._contention:
            self._contention.note_timeline_data()

    def check_for_overflow(self, sizes: list[int]) -> None:
        """Reports a loss if the packets of values in one read, of these sizes, filled the socket.

        Arm NN drops what does not fit. Unlike timeline records, values have no numbers to show it.
        """
        if self._lifecycle.producer.is_armnn and would_fill(len(sizes), sum(sizes) // len(sizes)):
            self.report_loss(_OVERFLOWED)

    def _rename(self, metadata: p.Metadata, raw: bytes) -> None:
        """Follows a program that has named its runtime after the adapters connected it."""
        info = renamed(self._surroundings, self.source.info, metadata)
        if info is self.source.info or self._was_renamed:
            return
        self._was_renamed = True
        self.source.info = info
        self.notes.keep_packet(metadata, raw, from_journal=False)
        self.notes.save_note()

        # Counters are filed under the runtime's name, so they begin anew.
        self._remove_counters()
        self._context.name = info.name
        if self.notes.has_directory:
            self._context.counting_since_ns = x.UNKNOWN_TIME
        self.backend = self._service.add(self._context, f"{info.name}_", self.source)
        self._add_process_counters(from_now=True)
        self.announce()

    def _relay(self, data: bytes, packets: int) -> None:
        self._connection.tally["timeline_bytes"] += len(data)
        self._clients.relay(self.source, data, packets)

    def _declare_counters(self, directory: p.CounterDirectory) -> None:
        counters = sum(len(counter.uids) for counter in directory.counters)
        devices = len(directory.devices)
        counter_sets = len(directory.counter_sets)
        limit = self._surroundings.config.limits.counters_per_runtime
        if max(counters, devices, counter_sets, len(directory.categories)) > limit:
            raise ProfilingError(
                "it declares more counters, devices or sets than "
                f"limits.counters_per_runtime ({limit})"
            )
        if self._process_backend:
            counters += len(self._process_backend.declared.global_ids)

        shares = self._surroundings.shares
        account = self._connection.account
        account.claim(shares.counters, counters)
        account.claim(shares.devices, devices)
        account.claim(shares.counter_sets, counter_sets)
        self._context.directory = directory
        self._service.register(self.backend)
        # The size is known only now, because records can share a text.
        account.claim(shares.directory, self.backend.declared.section.size)
        self.announce()

    # What clients are told

    def announce(self) -> None:
        """Tells clients the runtime's present description, unless they know that it has left."""
        if self.source not in self._surroundings.sources:
            return
        categories = list(self.backend.declared.categories.values())
        if self._process_backend:
            categories += self._process_backend.declared.categories.values()
        self.source.info = dataclasses.replace(
            self.source.info,
            timeline=self._lifecycle.timeline_flows,
            activated=self._lifecycle.timeline is TimelineState.DAEMON,
            categories=tuple(categories),
        )
        self._clients.announce(self.source)
        if self._contention:
            self._contention.adjust()  # its timeline may have been turned on or off

    def explain_forbidden_timeline(self) -> None:
        cause = "Arm NN's asynchronous Execute"
        log.warning("turned a timeline off", runtime=self.source.info.name, cause=cause)
        assert self.timeline_refusal
        self._clients.explain(self.source, self.timeline_refusal)

    def report_loss(self, cause: str, size: int = 0, packets: int = 0) -> None:
        """Tells clients of a loss that may include counter values."""
        self.backend.values_lost()
        self._clients.report_gap(self.source, cause, size, packets)
