"""Prints a report for a terminal, with the answer first.

Asked for nothing in particular, it keeps to a screen or two: the networks that took longest get
their tables, and the others a row each. `--top`, `--by` or `--group-by` shows every network.
"""

import itertools
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from profiling_daemon.analysis.report import Document
from profiling_daemon.cli.grids import print_grid
from profiling_daemon.cli.report_slow import slow_lines
from profiling_daemon.cli.tables import cell, console
from profiling_daemon.exports import cause_text, counter_text, layer_grids, report_text
from profiling_daemon.exports.grid import Grid, Row, first
from profiling_daemon.quantities import plural

# How many rows a table has, unless `--top` says otherwise.
_LAYER_ROWS = 10
_SIDE_ROWS = 5  # types, measurements and a backend's events
_LIST_ROWS = 8  # groups, other networks, notes and losses
_SLOW_ROWS = 3
_ASKED_FOR_ROWS = 30  # the table that `--by` or `--group-by` names
_LINES_FOR_NETWORKS = 60
_NOTABLE_PART = 0.01  # of the longest network's time; less gets no tables where room is short
_TABLES = {"layer": layer_grids.hottest, "type": layer_grids.types, "tree": layer_grids.tree}


@dataclass(frozen=True, slots=True)
class View:
    """What the user asked to see."""

    top: int | None = None
    by: str | None = None
    group_by: str | None = None
    counter_table: bool = False

    @property
    def is_brief(self) -> bool:
        return self.top is None and self.by is None and self.group_by is None

    def rows(self, usual: int) -> int:
        """How many rows a table gets. 0 is all."""
        return usual if self.top is None else self.top

    def lines(self) -> int:
        """How many warnings, notes or losses are listed. 0 is all."""
        return _LIST_ROWS if self.is_brief else 0


def show(report: Document, view: View | None = None, counters: bool = True) -> None:
    view = view or View()
    out = console()
    notes = report["notes"]
    if report["selection"]:
        _say(out, [report["selection"]["message"]])
        notes = [note for note in notes if note != report["selection"]["message"]]
    if report["losses"]:
        _say(out, ["Data was lost, and the figures cover what remains. See the end."], "bold red")
    others = _networks_without_room(out, report, view)
    skipped = {id(network) for _, network in others}
    _print_runtimes(out, report, view, skipped)
    _say(out, _advice(report, view, skipped))
    print_grid(out, report_text.overview(others, "Other networks", _LIST_ROWS))
    if counters and view.counter_table:
        print_grid(out, _under_categories(counter_text.table(report)))
    elif counters:
        _say(out, counter_text.lines(report))
    _say(out, _limited(notes, view, "note"))
    _say(out, _hints(report, view, has_others=bool(others)), "dim")
    losses = _limited([loss["message"] for loss in report["losses"]], view, "cause")
    _say(out, [f"LOST DATA: {message}" for message in losses], "bold red")


def _networks_without_room(
    out: Console, report: Document, view: View
) -> list[tuple[Document, Document]]:
    """The networks that get only a row, each with its runtime. The one that took longest first."""
    if not view.is_brief:
        return []
    ranked = [(each, network) for each in report["runtimes"] for network in each["networks"]]
    ranked.sort(key=lambda pair: -pair[1]["inferences"]["total_ns"])
    times_ns = [network["inferences"]["total_ns"] for _, network in ranked]
    lines = 0
    for position, (_, network) in enumerate(ranked):
        lines += len(report_text.network_lines(network)) + 3
        lines += sum(len(grid.rows) + 2 for grid in _grids(network, view) if grid.rows)
        lines += len(_slow_lines(out, report, network, view))
        if position and lines > _LINES_FOR_NETWORKS:
            notable = sum(time_ns >= times_ns[0] * _NOTABLE_PART for time_ns in times_ns)
            return ranked[min(position, notable) :]
    return []


def _print_runtimes(out: Console, report: Document, view: View, skipped: set[int]) -> None:
    """Prints the runtimes that have tables, and then a line for each that has something to say."""
    warnings: list[str] = []
    remarks: list[str] = []
    for runtime in report["runtimes"]:
        networks = [network for network in runtime["networks"] if id(network) not in skipped]
        line = report_text.runtime_line(runtime)
        if networks or runtime["entities"]:
            out.print(cell(_heading(runtime, report), "bold underline"))
            if line:
                out.print(cell(line))
            out.line()
            for network in networks:
                _print_network(out, report, network, view)
            print_grid(out, report_text.entities(runtime, view.rows(_SIDE_ROWS)))
        elif line:
            lines = warnings if report_text.runtime_warning(runtime) else remarks
            lines.append(f"{_heading(runtime, report)}: {line}")
    _say(out, _limited(warnings + remarks, view, "runtime"))


def _heading(runtime: Document, report: Document) -> str:
    details = report_text.runtime_details(runtime, report)
    return f"{runtime['process']} ({details})" if details else runtime["process"]


def _print_network(out: Console, report: Document, network: Document, view: View) -> None:
    heading, *lines = report_text.network_lines(network)
    if view.group_by and not network["groups"]:
        lines.append(f"None of its inferences has the attribute {view.group_by}.")
    if view.by == "type" and network["layers"] and not layer_grids.has_types(network):
        lines.append("Its runtime gives its layers no types. `--by layer` shows them by name.")
    out.print(cell(heading, "bold"), *map(cell, lines), sep="\n", end="\n\n")
    for grid in _grids(network, view):
        print_grid(out, grid)
    for line in _slow_lines(out, report, network, view):
        out.print(line, soft_wrap=True)


def _slow_lines(out: Console, report: Document, network: Document, view: View) -> list[Text]:
    return [] if view.by else slow_lines(out, report, network, view.rows(_SLOW_ROWS))


def _advice(report: Document, view: View, skipped: set[int]) -> list[str]:
    """What usually helps, for the slow inferences that were listed."""
    listed = [
        item
        for runtime in report["runtimes"]
        for network in runtime["networks"]
        if id(network) not in skipped and not view.by
        for item in cause_text.shown(network, view.rows(_SLOW_ROWS))
    ]
    lines = [f"  {line}" for line in cause_text.advice_lines(listed)]
    return ["What usually helps", *lines] if lines else []


def _grids(network: Document, view: View) -> list[Grid]:
    """A network's tables, in order. One without rows is not printed."""
    group_rows = view.rows(_ASKED_FOR_ROWS if view.group_by else _LIST_ROWS)
    grids = [report_text.groups(network, group_rows)]
    if view.by:
        return [*grids, _TABLES[view.by](network, view.rows(_ASKED_FOR_ROWS))]
    grids.append(layer_grids.hottest(network, view.rows(_LAYER_ROWS)))
    if layer_grids.has_types(network):
        grids.append(layer_grids.types(network, view.rows(_SIDE_ROWS)))
    return [*grids, report_text.measurements(network, view.rows(_SIDE_ROWS))]


def _under_categories(counters: Grid) -> Grid:
    """Gives each category a row in place of a column, which leaves room for the counters' names."""
    rows: list[Row] = []
    for category, members in itertools.groupby(counters.rows, lambda row: row["Category"]):
        rows.append({"Counter": category})
        rows += [{**row, "Counter": f"  {row['Counter']}"} for row in members]
    return Grid([column for column in counters.columns if column.title != "Category"], rows)


def _hints(report: Document, view: View, has_others: bool) -> list[str]:
    """Explains Self where it is not the whole time, and names the options that would show more."""
    networks = [network for runtime in report["runtimes"] for network in runtime["networks"]]
    is_nested = any(layer["count_with_layers"] for each in networks for layer in each["layers"])
    lines = []
    if is_nested:
        lines.append("Self leaves out the layers inside a layer. Its other times include them.")
    if has_others:
        lines.append("`report FILE --by layer` shows the layers of every network.")
    options = []
    has_more_layers = any(len(network["layers"]) > _LAYER_ROWS for network in networks)
    if has_more_layers or any(len(network["slowest"]) > _SLOW_ROWS for network in networks):
        options.append("--top 0 (all rows)")
    if is_nested:
        options.append("--by tree")
    if options and view.is_brief:
        if report["counters"] and not view.counter_table:
            options.append("--counters")
        lines.append(f"More from `report FILE`: {', '.join(options)}.")
    return lines


def _limited(lines: list[str], view: View, noun: str) -> list[str]:
    shown, rest = first(lines, view.lines())
    if rest:
        shown.append(f"{plural(len(rest), f'more {noun}')}, which `report --top 0` lists.")
    return shown


def _say(out: Console, lines: list[str], style: str = "") -> None:
    """Prints a paragraph, if it has any lines."""
    if lines:
        out.print(*(cell(line, style) for line in lines), sep="\n", end="\n\n")
