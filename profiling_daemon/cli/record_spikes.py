"""`record --slower-than`: saves a capture around each slow inference, for as long as it runs.

`analysis/spikes/` decides what to save. This feeds it, writes the files and prints the lines.
"""

import asyncio
import contextlib
import datetime
import time
from pathlib import Path

from profiling_daemon.address import Address
from profiling_daemon.analysis.model import Loss
from profiling_daemon.analysis.spikes.allowance import Allowance
from profiling_daemon.analysis.spikes.episodes import Caught, LeftOut, Spike
from profiling_daemon.analysis.spikes.watch import Outcome, SpikeWatch, Trigger
from profiling_daemon.cli import loop
from profiling_daemon.cli.notices import Notices, mention_unmatched
from profiling_daemon.cli.spike_folder import SpikeFolder
from profiling_daemon.cli.text import printable, say
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.recorder import subscribe, take_backlog
from profiling_daemon.errors import CaptureError, DaemonUnavailableError, ProfilingError
from profiling_daemon.exports.cause_text import headline
from profiling_daemon.quantities import format_duration, plural
from protocol.extension import Scope, SyncRequest

_TICK_SECONDS = 0.5  # between requests for the daemon's clock; a capture is cut at the answers
_MESSAGE_BURST = 30
_MESSAGE_INTERVAL_NS = 60 * 10**9
_LAST_UNIX_NS = 2**63


class _Messages:
    """Prints warnings, but not without end: a loss may recur twice a second for days."""

    def __init__(self) -> None:
        self._allowance = Allowance(_MESSAGE_BURST, _MESSAGE_INTERVAL_NS)
        self._held_back = 0
        self._latest = ""

    def tell(self, message: str) -> None:
        self._held_back += 1
        self._latest = message
        self.catch_up()

    def catch_up(self) -> None:
        self._allowance.advance(time.monotonic_ns())
        if self._held_back and self._allowance.has_token:
            self._allowance.spend()
            self.flush()

    def flush(self) -> None:
        if self._held_back > 1:
            say(f"{self._latest} (after {plural(self._held_back - 1, 'message')} not shown)")
        elif self._held_back:
            say(self._latest)
        self._held_back = 0


class SpikeRecorder:
    def __init__(
        self,
        folder: SpikeFolder,
        trigger: Trigger,
        address: Address | None,
        tls: Path | None,
        scope: Scope,
    ) -> None:
        self._folder = folder
        self._trigger = trigger
        self._watch = SpikeWatch(trigger)
        self._connection = DaemonConnection(address, tls, scope, tap=self._feed)
        self._messages = _Messages()
        self._unsaved: asyncio.Queue[Caught | None] = asyncio.Queue()  # None ends it
        self._saved = 0
        self._failed = 0

    async def run(
        self, patterns: tuple[str, ...], period: float, timeline: bool, duration: float | None
    ) -> None:
        """Runs until a stop signal, or for `duration` seconds, and then saves what is pending."""
        connection = self._connection
        async with connection:
            with self._folder:
                signalled = asyncio.Event()
                stop = loop.stop_event(duration, signalled)
                await loop.until(stop, lambda: subscribe(connection, patterns, period, timeline))
                mention_unmatched(connection, patterns, say)
                self._announce(timeline)
                await self._follow(stop, signalled)
        self._messages.flush()
        say(f"saved {plural(self._saved, 'capture')} in {self._folder.path}")
        if self._failed:
            raise ProfilingError(f"{plural(self._failed, 'capture')} could not be saved")

    async def _follow(self, stop: asyncio.Event, signalled: asyncio.Event) -> None:
        async def read() -> None:
            notices = Notices(self._connection)
            async for event in self._connection:
                for message in notices.lines(event):
                    self._messages.tell(message)

        async def read_to_the_end() -> None:
            await stop.wait()
            await take_backlog(self._connection, signalled)

        # Saving is never cancelled, since its thread would go on.
        saving = asyncio.create_task(self._keep_saving())
        cannot_save = asyncio.Event()
        saving.add_done_callback(lambda _: cannot_save.set())
        try:
            await loop.until(cannot_save, read, self._keep_time, read_to_the_end)
            self._handle(self._watch.finish())
        finally:
            self._unsaved.put_nowait(None)
            await saving

    async def _keep_time(self) -> None:
        """Puts clocks into the stream. A link that has died in silence shows here too."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._messages.catch_up()
            # While the disk hangs, time stands still, so that captures cannot pile up in memory.
            await self._unsaved.join()
            if self._connection.connected:
                with contextlib.suppress(DaemonUnavailableError):
                    await self._connection.ask(SyncRequest())

    async def _keep_saving(self) -> None:
        while caught := await self._unsaved.get():
            await self._save(caught)
            self._unsaved.task_done()

    def _feed(self, packets: bytes) -> None:
        self._handle(self._watch.feed(packets))

    def _handle(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            match outcome:
                case Caught():
                    self._unsaved.put_nowait(outcome)
                case LeftOut():
                    say(_describe_left_out(outcome))
                case Loss(runtime=runtime) if runtime:
                    self._messages.tell(
                        f"{runtime.name}: {outcome.cause}; a slow inference may have gone unseen"
                    )

    async def _save(self, caught: Caught) -> None:
        """Writes in a thread, since an SD card can take seconds, and the stream does not wait."""
        moment = _moment(caught.spikes.slowest)
        try:
            path = await asyncio.to_thread(self._folder.save, caught.stream, moment)
        except CaptureError as error:
            self._failed += 1
            print(printable(f"{_describe_caught(caught)}. Not saved"), flush=True)
            say(f"error: {error}")
            return
        self._saved += 1
        try:
            await asyncio.to_thread(self._folder.prune)
        except CaptureError as error:
            say(f"error: {error}")
        print(printable(f"{_describe_caught(caught)}. Saved {path}"), flush=True)

    def _announce(self, activates: bool) -> None:
        runtimes = self._connection.decoder.runtimes.values()
        if not activates and not any(runtime.timeline for runtime in runtimes):
            say(
                "no timeline is on yet, so no inference is timed. Pass --timeline, "
                "or start the program with `exec --timeline`"
            )
        threshold = self._trigger.threshold
        if threshold.ns is None:
            limit = f"{threshold.times:g} times the recent median"
        else:
            limit = format_duration(threshold.ns)
        say(
            f"recording to {self._folder.path} around each inference slower than {limit}, "
            f"and keeping the latest {plural(self._folder.keep, 'capture')}"
        )


def _moment(spike: Spike) -> datetime.datetime:
    unix_ns = min(max(spike.unix_ns, 0), _LAST_UNIX_NS)  # a program can claim any time
    return datetime.datetime.fromtimestamp(unix_ns // 10**9, datetime.UTC)


def _when(spike: Spike) -> str:
    return f"{_moment(spike):%Y-%m-%dT%H:%M:%SZ}"


def _describe(spike: Spike) -> str:
    slow = spike.slow
    return f"{_when(spike)} {slow.runtime.name}: {slow.network.title} {headline(slow.document())}"


def _describe_caught(caught: Caught) -> str:
    sentences = [_describe(caught.spikes.slowest)]
    if caught.spikes.count > 1:
        sentences.append(f"The slowest of {caught.spikes.count:,}")
    if caught.starts_late:
        sentences.append("Memory held only part of the time before")
    if caught.ends_early:
        sentences.append("The size limit cut the time after")
    return ". ".join(sentences)


def _describe_left_out(left_out: LeftOut) -> str:
    spikes = left_out.spikes
    why = "memory no longer held their time" if left_out.were_forgotten else "they come too often"
    return (
        f"left out {plural(spikes.count, 'slow inference')} since {_when(spikes.first)}, "
        f"because {why}. The slowest: {_describe(spikes.slowest)}"
    )
