"""An admitted runtime's part in the daemon: its backend contexts, its timeline, and what is noted for a restart."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from profiling_daemon.backends.process import ProcessContext
from profiling_daemon.daemon.lineage import Lineage
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.runtimes import asynchronous
from profiling_daemon.daemon.runtimes.control import RuntimeControl, Timeline
from profiling_daemon.daemon.runtimes.journal import SLACK, note_entry, packet_entry
from profiling_daemon.daemon.runtimes.origin import process_key
from profiling_daemon.daemon.runtimes.runtime_socket import would_fill
from profiling_daemon.daemon.runtimes.shares import Supply
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.backend import Backend
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.connection import Malformed
from protocol.framing import TimelineRun
from protocol.producer import Producer

if TYPE_CHECKING:
    from profiling_daemon.daemon.runtimes.connection import RuntimeConnection

_DECIDING_SECONDS = (
    0.05  # if the application turned Arm NN's timeline on, it starts right behind the directory
)
_LINGERING_SECONDS = (
    5  # toggling a timeline is a risk, so its client gets this long to reconnect after a restart
)
_CLOCK_CHECK_SECONDS = 0.1
_MAX_TEXT = 128
_DECODED_WEIGHT = 5  # a directory is kept as it came, decoded, and encoded again
_OVERFLOWED = "the runtime's socket filled while no daemon was reading, so it will have dropped counter values"
_UNANSWERED = "the program ended before the daemon could ask it for anything"
_UNFLUSHED = (
    "the program ended before it had flushed, so its last spans and counts may be missing. "
    "SIGTERM, os._exit and exec do that, as does a flush of over 1 s"
)


class Profile:
    """`note` is what an earlier daemon noted, and empty for a new runtime."""

    backend: Backend

    def __init__(
        self,
        runtime: "RuntimeConnection",
        metadata: p.Metadata,
        raw: bytes,
        lineage: Lineage | None,
        note: dict[str, Any],
    ) -> None:
        self._runtime = runtime
        self._hub = hub = runtime.hub
        self._limits = hub.config.limits
        self._packets: dict[type, bytes] = {p.Metadata: raw}
        self._resuming = bool(note)
        self._process: Backend | None = None
        self._timers: dict[str, asyncio.Handle] = {}
        self._clock_checked = 0.0
        self._owes_goodbye = metadata.info == x.LIBRARY_INFO and not runtime.plugin
        self._is_armnn = metadata.info == "ArmNN"
        pid, process = runtime.pid or metadata.pid, runtime.plugin or metadata.process[:_MAX_TEXT]
        runtime_id = note.get("id") or hub.new_runtime_id()
        key = (
            0
            if runtime.plugin
            else note.get("process_key")
            or process_key(runtime.socket.sock, runtime.pid, runtime_id)
        )
        info = x.RuntimeInfo(
            id=runtime_id,
            pid=pid,
            name=hub.free_name(note.get("name") or runtime.plugin or f"{process}_{pid}"),
            process=process,
            software=metadata.software[:_MAX_TEXT],
            big_endian=runtime.host.order == ">",
            plugin=bool(runtime.plugin),
            process_key=key,
            connected_ns=note.get("connected_ns", x.UNKNOWN_TIME) if note else time.monotonic_ns(),
            abilities=Producer.from_metadata(metadata).ability_names,
        )
        self.source = TimelineSource(info, lineage, runtime.malformed)
        self.control = control = RuntimeControl(info.name, runtime.send, self._timeline_changed)
        control.timeline = Timeline(note.get("timeline", Timeline.UNTOUCHED))
        control.forbidden = note.get("forbidden", False)
        control.undecided = self._is_armnn
        control.fragile = self._is_armnn and not hub.config.counters_with_timeline
        if metadata.info == x.LIBRARY_INFO:
            control.greeting.append(x.Hello())
            self.source.clock.assume_ours()
        self.source.clock.clocks = note.get("clocks", self.source.clock.clocks)
        self.source.clock.on_ruled_out = lambda: self._note(self._note_entry())
        if note:
            control.greeting.append(p.DirectoryRequest())
            control.selection = None
            control.counting_since_ns = x.UNKNOWN_TIME  # the last daemon took its earlier deltas
            control.lingering = control.timeline is Timeline.DAEMON

    @property
    def expects_structure(self) -> bool:
        return self.control.undecided or self.source.expected > 0

    @property
    def memory(self) -> int:
        """An estimate in bytes of what is remembered about it."""
        packets = sum(map(len, self._packets.values()))
        return self.source.structure.size + self.source.undigested_bytes + _DECODED_WEIGHT * packets

    @property
    def timeline_refusal(self) -> x.Refusal | None:
        """Why no client can have its timeline."""
        if not self.control.forbidden:
            return None
        return x.Refusal(f"{self.source.info.name}'s timeline", asynchronous.TURNED_OFF)

    def is_urgent(self, data: bytes) -> bool:
        """Whether these bytes cannot wait: a kill must not take names with it, and `Execute` must be caught in time."""
        if self.source.declares_layer(data):
            return True
        return self._is_armnn and asynchronous.may_hold_empty_inference(
            data, self._runtime.host.order
        )

    def open(self) -> None:
        """The journal comes before the acknowledgement, since only until then does a runtime repeat its metadata."""
        runtime, service, name = self._runtime, self._hub.service, self.source.info.name
        if not self._resuming:
            self._note(self.snapshot())
        self._hub.sources[self.source] = None
        self.backend = service.add(
            self.control, *(("", None) if runtime.plugin else (f"{name}_", self.source))
        )
        self.control.reconcile()
        self._later(
            "decide", 10 * _DECIDING_SECONDS, self._decide
        )  # in case no directory ever comes
        if not runtime.plugin:
            with contextlib.suppress(OSError):  # it has exited, or is hidden from us
                context = ProcessContext(f"{name}_process", runtime.pid, from_now=self._resuming)
                self._process = service.add(context, f"{name}_", self.source)
        self._announce()

    def resume(self, structure: list[bytes]) -> None:
        self._resuming = False
        for packet in structure:
            self.source.remember(packet)
        self._later("digest", 0, self._digest)
        self.source.started = bool(structure)
        self.source.clock.expects_backlog = True
        self._later("linger", _LINGERING_SECONDS, self._stop_lingering)
        if self.control.timeline is not Timeline.UNTOUCHED:
            self._hub.report_gap(self.source, "the daemon restarted")

    def take(self, packet: p.Packet | Malformed, raw: bytes) -> None:
        match packet:
            case p.PeriodicCapture(timestamp, values):
                self.backend.take(self.source.clock.convert(timestamp), values)
            case p.CounterDirectory():
                self.control.saw_directory()
                if self._keep(packet, raw):
                    self._declare(packet)
            case p.TimelineDirectory():
                self.source.begin(packet)
                self._keep(packet, raw)
                self._relay(encode(packet), 1)
            case x.CountedSince(since_ns, uids):
                self.backend.counted_since(since_ns, uids)
            case x.OwnTimeline():
                self.control.yield_timeline()
            case x.Goodbye():
                self._owes_goodbye = False
            case x.Flushed(complete):
                self._owes_goodbye = not complete
            case x.Refusal(reason=reason):
                self.control.own_refusal = reason[: 8 * _MAX_TEXT]
                self.control.reconcile()

    def take_timeline(self, run: TimelineRun) -> None:
        source = self.source
        source.started = True
        self.control.saw_messages()
        self._check_for_execute(run)
        self._check_room_for_names(run)
        if (
            now := time.monotonic()
        ) - self._clock_checked > _CLOCK_CHECK_SECONDS and source.check_clock(run):
            self._clock_checked = now
        if structure := source.sift(run):
            self._note(structure)
            while source.undigested_bytes > self._limits.structure_per_runtime // 4:
                source.digest()
            self._check_structure()
            self._later("digest", 0, self._digest)
        self._relay(run.data, len(run.ends))

    def check_backlog(self, captures: int, size: int) -> None:
        """One read held this many captures, of this mean size. Unlike timeline records, they have no numbers."""
        if self._is_armnn and would_fill(captures, size):
            self.backend.values_lost()
            self._hub.report_gap(self.source, _OVERFLOWED)

    def check_farewell(self) -> None:
        """It has hung up."""
        if self._owes_goodbye and (self.control.flowing or self.backend.active):
            self._hub.report_gap(self.source, _UNFLUSHED)
        answered = self.source.started or len(self._packets) > 1
        if self._is_armnn and self.control.flowing and not answered:
            self._hub.report_gap(self.source, _UNANSWERED)

    def snapshot(self) -> bytes:
        return (
            self._note_entry()
            + b"".join(map(packet_entry, self._packets.values()))
            + self.source.restated()
        )

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        self.control.release()
        if self._process:
            self._process.poll()
            self._hub.service.remove(self._process)
        self._hub.service.remove(self.backend)
        self._hub.shares.release_directory(self._runtime.uid, self)
        self._hub.depart(self.source)
        self.source.detach()

    def _check_for_execute(self, run: TimelineRun) -> None:
        if not self._is_armnn or self.control.forbidden:
            return
        if asynchronous.holds_empty_inference(run, self._runtime.host.order):
            self.control.forbid_timeline()
            log.warning(
                "turned a timeline off",
                runtime=self.source.info.name,
                cause="Arm NN's asynchronous Execute",
            )
            self._hub.tell_followers(self)

    def _check_room_for_names(self, run: TimelineRun) -> None:
        """Names are counted once they are decoded, so a user who is past their share must not get that far."""
        memory = self._hub.shares.memory
        if self._runtime.plugin or not memory.is_overdrawn(self._runtime.uid):
            return
        if self.source.expected or self.source.declares(run.data):
            memory.check(self._runtime.uid)

    def _claim(self, supply: Supply, amount: int) -> None:
        if not self._runtime.plugin:
            supply.claim(self._runtime.uid, self, amount)

    def _declare(self, directory: p.CounterDirectory) -> None:
        count, most = (
            sum(len(counter.uids) for counter in directory.counters),
            self._limits.counters_per_runtime,
        )
        if (
            max(
                count,
                len(directory.devices),
                len(directory.counter_sets),
                len(directory.categories),
            )
            > most
        ):
            raise ProfilingError(
                f"it declares more counters, devices or sets than limits.counters_per_runtime ({most})"
            )
        shares = self._hub.shares
        process_counters = len(self._process.entry.global_ids) if self._process else 0
        self._claim(shares.counters, count + process_counters)
        self._claim(shares.devices, len(directory.devices))
        self._claim(shares.counter_sets, len(directory.counter_sets))
        self.control.directory = directory
        self._hub.service.register(self.backend)
        self._claim(
            shares.directory, self.backend.entry.section.size
        )  # known only now: records can share a text
        self._announce()
        if self.control.undecided:
            self._later("decide", _DECIDING_SECONDS, self._decide)

    def _keep(self, packet: p.Packet, raw: bytes) -> bool:
        """False if the packet only repeats the last of its kind."""
        if self._packets.get(type(packet)) == raw:
            return False
        self._packets[type(packet)] = raw
        if not self._resuming:
            self._note(packet_entry(raw))
        return True

    def _relay(self, data: bytes, packets: int) -> None:
        if not self._resuming:
            self._runtime.tally["timeline_bytes"] += len(data)
            self._hub.relay(self.source, data, packets)

    def _note(self, entries: bytes) -> None:
        if not self._runtime.plugin:
            # A snapshot in the middle of a structure could not say which of its workloads come next.
            self._runtime.journal.append(
                entries, SLACK + self._limits.structure_per_runtime * bool(self.source.expected)
            )

    def _note_entry(self) -> bytes:
        note = {
            "id": self.source.info.id,
            "name": self.source.info.name,
            "process_key": self.source.info.process_key,
            "connected_ns": self.source.info.connected_ns,
            "timeline": self.control.timeline,
            "forbidden": self.control.forbidden,
            "clocks": self.source.clock.clocks,
        }
        return note_entry(note)

    def _timeline_changed(self) -> None:
        self._note(self._note_entry())
        self._announce()

    def _announce(self) -> None:
        backends = [self.control.service, self._process]
        categories = tuple(
            name for b in backends if isinstance(b, Backend) for name in b.entry.categories.values()
        )
        self.source.info = dataclasses.replace(
            self.source.info,
            timeline=self.control.flowing,
            activated=self.control.timeline is Timeline.DAEMON,
            categories=categories,
        )
        self._hub.announce(self.source)

    def _digest(self) -> None:
        """One packet for each turn of the loop."""
        lookout.watch()
        if self.source.undigested_bytes:
            self.source.digest()
            self._later("digest", 0, self._digest)
        try:
            self._check_structure()
        except ProfilingError as error:
            self._runtime.hold(error)

    def _check_structure(self) -> None:
        if self.source.structure.size > (most := self._limits.structure_per_runtime):
            raise ProfilingError(
                f"its structure is larger than limits.structure_per_runtime ({most} bytes)"
            )
        self._runtime.claim_memory()

    def _decide(self) -> None:
        self._runtime.socket.read()  # we may be late ourselves
        self.control.undecided = False
        if not self._runtime.socket.closed:
            self.control.reconcile()

    def _stop_lingering(self) -> None:
        self.control.lingering = False
        self.control.reconcile()

    def _later(self, purpose: str, seconds: float, action: Callable[[], None]) -> None:
        if purpose in self._timers:
            self._timers[purpose].cancel()
        self._timers[purpose] = self._hub.loop.call_later(seconds, action)
