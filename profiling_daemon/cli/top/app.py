"""The screen and its keys.

One connection follows every counter and timeline into `analysis.recent`, and a timer draws that.
"""

import asyncio
import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import ClassVar

from rich.padding import Padding
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Footer, Input, Static

from profiling_daemon.address import Address
from profiling_daemon.analysis.recent import WINDOW_SECONDS, Recent, RecentRuntime
from profiling_daemon.analysis.slow_log import Logged
from profiling_daemon.cli import loop
from profiling_daemon.cli.record import past
from profiling_daemon.cli.status import HOW_TO_CONNECT
from profiling_daemon.cli.tables import cell
from profiling_daemon.cli.top import layers, runtimes, slow, trends
from profiling_daemon.cli.top.layout import Part, divide
from profiling_daemon.cli.top.timelines import Timelines
from profiling_daemon.cli.top.widgets import PADDING, Listing, Paragraphs
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Reconnected
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.errors import DaemonUnavailableError, ProfilingError
from profiling_daemon.quantities import format_duration, plural
from protocol.extension import FollowTimelines, Gap, RuntimeInfo, RuntimeLeft, Scope, SyncRequest

_PERIODS = (0.1, 0.25, 0.5, 1, 2, 5, 10)
_SAVED_SECONDS = 600
_NO_MATCH = "Nothing matches the filter. Esc clears it."


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#runtimes"
    CSS = """
    Screen { overflow: hidden; }
    #headline { height: 1; background: $panel; }
    #slow, #detail, #trends { border-top: solid $panel; border-title-color: $text; }
    #slow { background: $background; scrollbar-size-vertical: 0; }
    #slow:focus { scrollbar-size-vertical: 1; }
    #trends, Paragraphs { padding: 0 1; text-wrap: nowrap; text-overflow: clip; }
    #filter { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,ctrl+c", "quit", "Quit"),
        Binding("slash", "filter", "Filter"),
        Binding("s", "sort", "Sort"),
        Binding("plus,equals_sign", "period(1)", "Period", key_display="+/-"),
        Binding("minus", "period(-1)", show=False),
        Binding("p,space", "pause", "Pause"),
        Binding("w", "save", "Save"),
        Binding("t", "timeline", "Timeline"),
        Binding("e", "explain", "Explain"),
        Binding("y", "confirm", show=False),
        Binding("n,escape", "cancel", show=False),
    ]

    def __init__(self, connection: DaemonConnection, tls: Path | None, period: float) -> None:
        super().__init__()
        self.period = period
        self.paused = False
        self._connection = connection
        self._tls = tls
        self._recent = Recent(time.monotonic())
        self._timelines = Timelines(
            connection.address, tls, self._recent.runtimes, self.run_worker, self._tell
        )
        self._orders = itertools.cycle(runtimes.ORDERS)
        self._order = next(self._orders)
        self._slow_orders = itertools.cycle(slow.ORDERS)
        self._slow_order = next(self._slow_orders)
        self._is_slow_open = False  # the list of slow inferences has the cursor and the detail
        self._kept_slow: set[Logged] = set()  # as of the last drawing that was not paused
        self._trend_count = 0

        self._headline = Static(id="headline")
        self._runtimes: Listing[RecentRuntime] = Listing("runtimes")
        self._slow: Listing[Logged] = Listing("slow", show_header=False)
        self._detail = Static(id="detail")
        self._notes = Paragraphs()
        self._trends = Static(id="trends")
        self._losses = Paragraphs()
        self._message = Paragraphs()
        self._filter = Input(
            placeholder="Part of a runtime's or a layer's name", id="filter", compact=True
        )
        self._parts: dict[Part, Widget] = {
            Part.RUNTIMES: self._runtimes,
            Part.SLOW: self._slow,
            Part.DETAIL: self._detail,
            Part.NOTES: self._notes,
            Part.TRENDS: self._trends,
            Part.LOSSES: self._losses,
            Part.MESSAGE: self._message,
        }

    def compose(self) -> ComposeResult:
        yield self._headline
        yield from self._parts.values()
        yield self._filter
        yield Footer()

    def on_mount(self) -> None:
        self._ticker = self.set_interval(max(self.period, _PERIODS[0]), self._tick)
        self._place_cursor()
        self._arrange()
        self.run_worker(self._read())
        self.call_after_refresh(self._draw)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_data_table_row_highlighted(self) -> None:
        self._draw_detail()
        if not self.paused:
            self._draw_trends()
        self._arrange()

    def on_input_changed(self) -> None:
        self._draw()

    def on_input_submitted(self) -> None:
        self._filter.display = False
        self._arrange()
        self._place_cursor()

    def action_filter(self) -> None:
        self._filter.display = True
        self._arrange()
        self._filter.focus()

    def action_sort(self) -> None:
        if self._is_slow_open:
            self._slow_order = next(self._slow_orders)
            self._slow.items = ()  # so that the cursor goes to the first
        else:
            self._order = next(self._orders)
        self._draw()

    def action_period(self, step: int) -> None:
        if step > 0:
            longer = [period for period in _PERIODS if period > self.period]
            self.period = min(longer, default=self.period)
        else:
            shorter = [period for period in _PERIODS if period < self.period]
            self.period = max(shorter, default=self.period)
        self._connection.watch((), self.period)
        self._ticker.stop()
        self._ticker = self.set_interval(max(self.period, _PERIODS[0]), self._tick)
        self._draw()

    def action_pause(self) -> None:
        self.paused = not self.paused
        self._draw()

    def action_save(self) -> None:
        self.run_worker(self._save())

    def action_timeline(self) -> None:
        runtime = self._runtimes.chosen
        if runtime:
            self._timelines.toggle(runtime.info)

    def action_explain(self) -> None:
        self._is_slow_open = not self._is_slow_open
        self._draw()
        self._draw_detail()
        self._arrange()
        self._place_cursor()

    def action_confirm(self) -> None:
        self._timelines.confirm()

    def action_cancel(self) -> None:
        is_all_clear = not (self._filter.display or self._filter.value)
        if self._is_slow_open and is_all_clear:
            self.action_explain()
        self._timelines.withdraw_question()
        self._filter.value = ""
        self.on_input_submitted()

    async def _read(self) -> None:
        await self._read_clock()
        self._connection.subscribe(FollowTimelines())
        self._connection.watch((), self.period)
        async for event in self._connection:
            self._recent.feed(event, time.monotonic())
            if isinstance(event, Reconnected):
                await self._read_clock()
            if isinstance(event, Reconnected) or (isinstance(event, Gap) and not event.runtime):
                self._draw()
            elif isinstance(event, RuntimeInfo | RuntimeLeft):
                self._timelines.end_strays()

    async def _read_clock(self) -> None:
        """It dates slow inferences, and tells which runtimes ran before we looked."""
        with contextlib.suppress(DaemonUnavailableError):  # it is read again on reconnecting
            self._recent.feed(await self._connection.ask(SyncRequest()), time.monotonic())

    async def _save(self) -> None:
        path = Path(time.strftime("top-%Y%m%d-%H%M%S.capture"))
        try:
            recorder = Recorder(path, False, self._connection.address, self._tls, Scope())
            messages = await past(recorder, _SAVED_SECONDS)
            self._tell("; ".join(messages))
        except ProfilingError as error:
            self._tell(str(error), "bold red")

    def _tick(self) -> None:
        self._recent.tick(time.monotonic())
        self._draw()

    def _tell(self, message: str, style: str = "") -> None:
        self._message.paragraphs = [cell(message, style)] if message else []
        self._arrange()

    def _matches(self, name: str | None) -> bool:
        return self._filter.value.casefold() in (name or "").casefold()

    def _place_cursor(self) -> None:
        """Gives the arrow keys to one of the two tables."""
        self._slow.show_cursor = self._is_slow_open
        self._slow.can_focus = self._is_slow_open
        self._runtimes.can_focus = not self._is_slow_open
        self.set_focus(self._slow if self._is_slow_open else self._runtimes)

    def _draw(self) -> None:
        if not self._runtimes.is_running:  # a timer can still fire while the app closes
            return
        self._draw_headline()
        self._draw_losses()
        if not self.paused:
            self._draw_runtimes()
            self._draw_trends()
            self._kept_slow = self._recent.slow.kept
            self._slow.border_title = slow.title(self._recent.slow, len(self._kept_slow))
        self._draw_slow()
        if self._is_slow_open or not self.paused:
            self._draw_detail()
        self._arrange()

    def _arrange(self) -> None:
        """Gives each part its height. Left to themselves, they would push each other away."""
        texts = {part: each for part, each in self._parts.items() if isinstance(each, Paragraphs)}
        wanted = {part: len(lines.wrapped()) for part, lines in texts.items()}
        wanted[Part.RUNTIMES] = 1 + len(self._runtimes.items)
        wanted[Part.TRENDS] = 1 + self._trend_count
        has_slow = bool(self._slow.items) or self._is_slow_open
        wanted[Part.SLOW] = 1 + len(self._slow.items) if has_slow else 0
        others = [self._headline, self._filter, *self.query(Footer)]
        rows = self.size.height - sum(other.display for other in others)
        for part, height in divide(rows, wanted, self._is_slow_open).items():
            self._parts[part].styles.height = height
            self._parts[part].display = height > 0
            if part in texts:
                texts[part].show(height)

    def _draw_headline(self) -> None:
        alerts = ""
        if self.paused:
            alerts += " PAUSED "
        if not self._connection.connected:
            alerts += " DAEMON LOST, reconnecting "
        parts = [
            plural(len(self._recent.runtimes), "runtime"),
            f"every {format_duration(self.period * 1e9)}",
            f"by {self._slow_order if self._is_slow_open else self._order}",
        ]
        if self._filter.value:
            parts.append(f"/{self._filter.value}")
        line = Text.assemble(
            (alerts, "bold white on red"),
            cell(f" {'  '.join(parts)}  "),
            cell(self._connection.address, "dim"),
        )
        self._headline.update(line)

    def _draw_losses(self) -> None:
        loss = self._recent.last_loss
        if loss:
            whose = f" in {loss.runtime.name}" if loss.runtime else ""
            message = f"{plural(self._recent.gaps, 'gap')} so far. The last{whose}: {loss.cause}"
            self._losses.paragraphs = [cell(message, "red")]

    def _draw_runtimes(self) -> None:
        listed = [
            runtime
            for runtime in self._recent.runtimes.values()
            if self._matches(runtime.info.name)
            or any(self._matches(batch.subject.name) for batch in runtime.batches)
        ]
        listed.sort(key=runtimes.ORDERS[self._order])
        rows = [runtimes.row(runtime, self._connection.connected) for runtime in listed]
        self._runtimes.show(listed, runtimes.columns(self.size.width), rows)

    def _draw_slow(self) -> None:
        """Until the list is opened, only its newest can be seen."""
        listed = [each for each in self._kept_slow if any(map(self._matches, slow.names(each)))]
        listed.sort(key=slow.ORDERS[self._slow_order if self._is_slow_open else "time"])
        if not self._is_slow_open:
            listed = listed[: self.size.height]
        name_process = len({each.process for each in self._kept_slow}) > 1
        rows = slow.rows(listed, self.size.width, name_process)
        self._slow.show(listed, slow.columns(self.size.width), rows)

    def _draw_detail(self) -> None:
        if self._is_slow_open:
            self._draw_explanation()
        else:
            self._draw_layers()

    def _draw_explanation(self) -> None:
        logged = self._slow.chosen
        self._notes.paragraphs = []
        self._detail.border_title = slow.heading(logged) if logged else None
        if logged:
            self._detail.update(Padding(slow.explanation(logged), (0, 1)))
        else:
            self._detail.update(cell(_NO_MATCH if self._kept_slow else slow.NONE_YET))

    def _draw_layers(self) -> None:
        runtime = self._runtimes.chosen
        window = f"last {max(WINDOW_SECONDS, self.period):g} s"
        self._detail.border_title = cell(f"{runtime.info.name}, {window}") if runtime else None
        notes = runtime.info.notes if runtime else ()
        self._notes.paragraphs = [cell(note.text, "yellow") for note in notes]
        if not self._connection.connected:
            self._detail.update("")
        elif runtime:
            self._detail.update(layers.panel(runtime, self._matches, self.size))
        elif self._recent.runtimes:
            self._detail.update(cell(_NO_MATCH))
        else:
            self._detail.update(cell(f"No program is connected. {HOW_TO_CONNECT}"))

    def _draw_trends(self) -> None:
        runtime = self._runtimes.chosen
        width = self.size.width - PADDING
        live = self._connection.connected
        lines = trends.latency_lines(runtime.peaks, width) if runtime else []
        lines += trends.machine_lines(self._recent.trends.values(), width, live, self.size.height)
        self._trend_count = len(lines)
        self._trends.update(Text("\n").join(lines))


async def top(address: Address | None, tls: Path | None, period: float) -> None:
    if not all(os.isatty(fd) for fd in range(3)):
        raise ProfilingError(
            "top needs a terminal, on stderr too. "
            "Over ssh, add -t; for a pipe or a file, use `watch`"
        )
    async with DaemonConnection(address, tls) as connection:
        stop = loop.stop_event()
        app = Top(connection, tls, period)
        leaving = asyncio.create_task(stop.wait())
        leaving.add_done_callback(lambda _: app.exit())
        await app.run_async()
    if app.return_code:
        raise SystemExit(app.return_code)
