"""`top`: its keys, and its connections to the daemon.

One connection follows every counter and timeline into `analysis.recent`, and a timer draws that.
Each timeline that the user turns on gets a connection of its own. The daemon keeps a timeline on
for as long as the client that asked for it stays, so closing that connection turns it off, even
when `top` is killed.
"""

import asyncio
import itertools
import os
import time
from pathlib import Path
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Footer, Input, Static
from textual.worker import Worker

from profiling_daemon.address import Address
from profiling_daemon.analysis.model import process_of
from profiling_daemon.analysis.recent import WINDOW_SECONDS, Recent, RecentRuntime
from profiling_daemon.cli import loop
from profiling_daemon.cli import top_view as view
from profiling_daemon.cli.record import past
from profiling_daemon.cli.status import HOW_TO_CONNECT
from profiling_daemon.cli.tables import cell
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Reconnected
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration, plural
from protocol.extension import FollowTimelines, Gap, RuntimeInfo, RuntimeLeft, Scope
from protocol.packets import ActivateTimeline
from protocol.producer import Producer

_PERIODS = (0.1, 0.25, 0.5, 1, 2, 5, 10)
_SAVED_SECONDS = 600
_FIRST_TRENDS = ("CPU busy", "Memory used", "Temperature", "CPU pressure", "I/O pressure")
_ROWS_FOR_EACH_TREND = 6
_MOST_RUNTIME_ROWS = 0.25  # of the screen
_WARNING = "A timeline can crash Arm NN or fail inferences under 1 ms. Turn it on? y/n"
_SHARED_PID = (
    "Another program has the same pid, and would get a timeline too, so top leaves this one off."
)
_NOT_OURS = "The program or another client turned its timeline on, so top leaves it alone."

_Process = tuple[int, int]  # as `process_of` gives it


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#runtimes"
    CSS = """
    #headline { height: 1; background: $panel; }
    #runtimes { height: auto; overflow-x: hidden; scrollbar-size-vertical: 1; }
    #layers { height: 1fr; border-top: solid $panel; border-title-color: $text; }
    #trends { height: auto; border-top: solid $panel; padding: 0 1; }
    #notes { height: auto; max-height: 25%; padding: 0 1; }
    #losses, #message { height: auto; max-height: 3; padding: 0 1; }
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
        self._orders = itertools.cycle(view.ORDERS)
        self._order = next(self._orders)
        self._filter = Input(
            placeholder="Part of a runtime's or a layer's name", id="filter", compact=True
        )
        self._table: DataTable[Text] = DataTable(id="runtimes", cursor_type="row")
        self._headline = Static(id="headline")
        self._layers = Static(id="layers")
        self._notes = Static(id="notes")
        self._trends = Static(id="trends")
        self._losses = Static(id="losses")
        self._message = Static(id="message")
        self._listed: list[RecentRuntime] = []
        self._asked_about: _Process | None = None  # whose timeline awaits the user's y or n
        self._activations: dict[_Process, Worker[None]] = {}

    def compose(self) -> ComposeResult:
        yield self._headline
        yield self._table
        yield self._layers
        yield self._notes
        yield self._trends
        yield self._losses
        yield self._message
        yield self._filter
        yield Footer()

    def on_mount(self) -> None:
        self._connection.subscribe(FollowTimelines())
        self._connection.watch((), self.period)
        self._ticker = self.set_interval(max(self.period, _PERIODS[0]), self._tick)
        self._tell("")
        self.run_worker(self._read())
        self.call_after_refresh(self._draw)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_data_table_row_highlighted(self) -> None:
        self._draw_layers()

    def on_input_changed(self) -> None:
        self._draw()

    def on_input_submitted(self) -> None:
        self._filter.display = False
        self._table.focus()

    def action_filter(self) -> None:
        self._filter.display = True
        self._filter.focus()

    def action_sort(self) -> None:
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
        runtime = self._chosen()
        if runtime is None:
            return
        process = process_of(runtime.info)
        if process in self._activations:
            self._activations.pop(process).cancel()
            self._tell("Its timeline goes off, unless something else wants it.")
        elif runtime.info.timeline:
            self._tell(_NOT_OURS)
        elif not self._owns_pid(process):
            self._tell(_SHARED_PID)
        elif self._runs_armnn(process):
            self._asked_about = process
            self._tell(_WARNING, "bold yellow")
        else:
            self._turn_on(process)

    def action_confirm(self) -> None:
        if self._asked_about:
            self._turn_on(self._asked_about)

    def action_cancel(self) -> None:
        self._asked_about = None
        self._filter.value = ""
        self._tell("")
        self.on_input_submitted()

    async def _read(self) -> None:
        async for event in self._connection:
            self._recent.feed(event, time.monotonic())
            if isinstance(event, Reconnected) or (isinstance(event, Gap) and not event.runtime):
                self._draw()
            elif isinstance(event, RuntimeInfo | RuntimeLeft):
                self._end_stray_activations()

    def _turn_on(self, process: _Process) -> None:
        self._asked_about = None
        self._activations[process] = self.run_worker(self._activate(process))
        self._tell("It stays on until you press t again, or quit.")

    def _runs_armnn(self, process: _Process) -> bool:
        """Whether any runtime of a process is Arm NN. Their timelines are turned on together."""
        runtimes = [runtime.info for runtime in self._recent.runtimes.values()]
        return any(
            Producer.from_info(info).is_armnn for info in runtimes if process_of(info) == process
        )

    def _owns_pid(self, process: _Process) -> bool:
        """Whether a process is connected and alone has its pid, by which a timeline is asked."""
        pid, _ = process
        runtimes = [runtime.info for runtime in self._recent.runtimes.values()]
        return {process_of(info) for info in runtimes if info.pid == pid} == {process}

    def _end_stray_activations(self) -> None:
        """Withdraws the requests that would now give another owner of a pid a timeline."""
        if self._asked_about and not self._owns_pid(self._asked_about):
            self._asked_about = None
            self._tell("")
        for process in [process for process in self._activations if not self._owns_pid(process)]:
            self._activations.pop(process).cancel()
            self._tell("")

    async def _activate(self, process: _Process) -> None:
        """Keeps a process's timeline on, until this task is cancelled."""
        pid, _ = process
        try:
            async with DaemonConnection(
                self._connection.address, self._tls, Scope(pid)
            ) as connection:
                connection.subscribe(ActivateTimeline())
                async for _ in connection:
                    pass
        except ProfilingError as error:
            del self._activations[process]
            self._tell(str(error), "bold red")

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
        _show_line(self._message, message, style)

    def _chosen(self) -> RecentRuntime | None:
        index = self._table.cursor_row
        return self._listed[index] if index < len(self._listed) else None

    def _matches(self, name: str | None) -> bool:
        return self._filter.value.casefold() in (name or "").casefold()

    def _draw(self) -> None:
        if not self._table.is_running:  # a timer can still fire while the app closes
            return
        self._draw_headline()
        self._draw_losses()
        if not self.paused:
            self._draw_runtimes()
            self._draw_layers()
            self._draw_trends()

    def _draw_headline(self) -> None:
        alerts = ""
        if self.paused:
            alerts += " PAUSED "
        if not self._connection.connected:
            alerts += " DAEMON LOST, reconnecting "
        parts = [
            plural(len(self._recent.runtimes), "runtime"),
            f"every {format_duration(self.period * 1e9)}",
            f"by {self._order}",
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
        message = ""
        if loss:
            whose = f" in {loss.runtime.name}" if loss.runtime else ""
            message = f"{plural(self._recent.gaps, 'gap')} so far. The last{whose}: {loss.cause}"
        _show_line(self._losses, message, "red")

    def _draw_runtimes(self) -> None:
        table = self._table
        chosen = self._chosen()
        scroll = table.scroll_y
        listed = [
            runtime
            for runtime in self._recent.runtimes.values()
            if self._matches(runtime.info.name)
            or any(self._matches(batch.subject.name) for batch in runtime.batches)
        ]
        self._listed = sorted(listed, key=view.ORDERS[self._order])
        table.styles.max_height = 1 + max(2, int(self.size.height * _MOST_RUNTIME_ROWS))
        with table.prevent(DataTable.RowHighlighted):
            table.clear(columns=True)
            table.add_column("Runtime", width=view.name_width(self.size.width))
            for header, width in view.RUNTIME_COLUMNS.items():
                table.add_column(Text(header, justify="right"), width=width)
            for runtime in self._listed:
                table.add_row(*view.runtime_cells(runtime, self._connection.connected))
            table.scroll_y = scroll
            places = (index for index, runtime in enumerate(self._listed) if runtime is chosen)
            table.move_cursor(row=next(places, 0))

    def _draw_layers(self) -> None:
        panel = self._layers
        runtime = self._chosen()
        window = f"last {max(WINDOW_SECONDS, self.period):g} s"
        panel.border_title = cell(f"{runtime.info.name}, {window}") if runtime else None
        self._draw_notes(runtime)
        if not self._connection.connected:
            panel.update("")
        elif runtime is None:
            empty = "Nothing matches the filter. Esc clears it." if self._recent.runtimes else ""
            panel.update(cell(empty or f"No program is connected. {HOW_TO_CONNECT}"))
        else:
            panel.update(Group(*view.network_lines(runtime.networks()), self._layers_of(runtime)))

    def _layers_of(self, runtime: RecentRuntime) -> RenderableType:
        """A table of a runtime's layers, or why there is none."""
        rows = runtime.subjects()
        if rows:
            shown = [
                figures
                for figures in rows
                if self._matches(runtime.info.name) or self._matches(figures.subject.name)
            ]
            return view.layer_table(rows, shown[: self.size.height])
        if runtime.has_untimed_inferences:
            return cell(" Arm NN's asynchronous Execute times neither inferences nor layers.")
        if runtime.info.timeline:
            return cell(" Its timeline is on, but nothing has finished lately.")
        return cell(" Layers and latencies need a timeline. Press t to turn this runtime's on.")

    def _draw_notes(self, runtime: RecentRuntime | None) -> None:
        notes = runtime.info.notes if runtime else ()
        self._notes.update(Text("\n").join(cell(note.text, "yellow") for note in notes))
        self._notes.display = bool(notes)

    def _draw_trends(self) -> None:
        ranks = {name: rank for rank, name in enumerate(_FIRST_TRENDS)}
        trends = [trend for trend in self._recent.trends.values() if trend.points]
        trends.sort(key=lambda trend: ranks.get(trend.counter.name, len(ranks)))
        shown = trends[: self.size.height // _ROWS_FOR_EACH_TREND]
        width = self.size.width - 2  # less the padding
        live = self._connection.connected
        lines = [view.sparkline(trend, view.ceiling(trend, trends), width, live) for trend in shown]
        self._trends.update(Text("\n").join(lines))


def _show_line(line: Static, message: str, style: str) -> None:
    """Shows a message. An empty one hides the line, which then takes no room."""
    line.update(cell(message, style))
    line.display = bool(message)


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
