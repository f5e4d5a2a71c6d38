"""Three views of a network's layers: by self time, by type, and as a tree.

Each shows `top` rows, or all for 0. The time between layers and a row for what was left out follow,
so the column Self always adds up to the whole.
"""

import heapq
from collections.abc import Iterator

from profiling_daemon.analysis.model import is_launch_time
from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.grid import (
    Grid,
    GridColumn,
    Row,
    Share,
    figure_columns,
    first,
    left_out,
    text_columns,
)
from profiling_daemon.exports.report_text import BETWEEN_LAYERS, figure_cells, name_of
from profiling_daemon.quantities import format_duration

NO_TYPE = "(no type)"
_MAX_INDENT = 10  # levels; a deeper layer gives its depth as a number
_SEPARATORS = "./"
# Where there is no room for all, columns are given up in this order.
_SPARE_COLUMNS = ("Total", "Mean", "Count", "p99", "Type", "p50")


def has_types(network: Document) -> bool:
    return any(item["type"] for item in network["types"])


def hottest(network: Document, top: int) -> Grid:
    """The layers with the most self time."""
    layers = network["layers"]
    shown, rest = first(sorted(layers, key=lambda layer: -layer["self_ns"]), top)
    rows = [_layer_row(layer) for layer in shown] + _closing_rows(network, rest, "layer")
    figures = ["Self", "Share", "Count", "Mean", "p50", "p99", "Max"]
    if any(layer["self_ns"] != layer["total_ns"] for layer in layers):
        figures.insert(figures.index("Mean"), "Total")
    return Grid(_text_columns(network) + figure_columns(*figures), rows, _SPARE_COLUMNS)


def types(network: Document, top: int) -> Grid:
    """Self time, added up for each type of layer. Backends show only to mark launch times."""
    backends: dict[str | None, set[str]] = {}  # by type
    for layer in network["layers"]:
        if layer["backend"]:
            backends.setdefault(layer["type"], set()).add(layer["backend"])
    shown, rest = first(network["types"], top)
    rows: list[Row] = [
        {
            "Type": item["type"] or NO_TYPE,
            "Backend": ", ".join(sorted(backends.get(item["type"], ()))),
            "Layers": f"{item['layers']:,}",
            "Count": f"{item['count']:,}",
            **_self_cells([item]),
        }
        for item in shown
    ]
    rows += _closing_rows(network, rest, "type")
    if rest:
        rows[-1]["Layers"] = f"{sum(item['layers'] for item in rest):,}"
    titles = ["Type", "Backend"] if _has_launch_times(network) else ["Type"]
    columns = text_columns(*titles) + figure_columns("Self", "Share", "Layers", "Count")
    return Grid(columns, rows, ("Count", "Layers"))


def tree(network: Document, top: int) -> Grid:
    """The branches with the most time, each layer under the one around it."""
    layers = network["layers"]
    branches = _Branches(layers)
    kept = branches.heaviest(top or len(layers))
    rows = []
    for index, depth in branches.walk():
        if index in kept:
            row = _layer_row(layers[index])
            row["Layer"] = _indented(layers[index], depth)
            row["Branch"] = format_duration(branches.time_ns[index])
            row["Share"] = Share(branches.share[index])
            rows.append(row)
    rest = [layer for index, layer in enumerate(layers) if index not in kept]
    rows += _closing_rows(network, rest, "layer")
    if rest:
        del rows[-1]["Share"]  # the branches above hold it already
    figures = figure_columns("Branch", "Share", "Self", "Count", "Mean", "p50", "p99", "Max")
    return Grid(_text_columns(network) + figures, rows, ("Mean", "Count", "p99", "p50", "Type"))


class _Branches:
    """A branch is a layer with all those under it. Layers are known by their indexes."""

    def __init__(self, layers: list[Document]) -> None:
        self._children: dict[int | None, list[int]] = {}  # None has the outermost layers
        for index, layer in enumerate(layers):
            self._children.setdefault(layer["parent_index"], []).append(index)
        self.time_ns = [layer["self_ns"] for layer in layers]
        self.share = [layer["share"] for layer in layers]
        for index, _ in reversed(list(self.walk())):
            parent = layers[index]["parent_index"]
            if parent is not None:
                self.time_ns[parent] += self.time_ns[index]
                self.share[parent] += self.share[index]
        for children in self._children.values():
            children.sort(key=lambda index: -self.time_ns[index])

    def walk(self) -> Iterator[tuple[int, int]]:
        """Each layer with its depth, followed by those under it."""
        waiting = [(index, 0) for index in reversed(self._children.get(None, []))]
        while waiting:
            index, depth = waiting.pop()
            yield index, depth
            waiting += [(child, depth + 1) for child in reversed(self._children.get(index, []))]

    def heaviest(self, count: int) -> set[int]:
        """The layers whose branches took longest. On a tie a parent comes before its child."""
        ranks = ((-self.time_ns[index], depth, index) for index, depth in self.walk())
        return {index for _, _, index in heapq.nsmallest(count, ranks)}


def _indented(layer: Document, depth: int) -> str:
    """A layer's name, without the part that its parent's row shows."""
    name = name_of(layer)
    if depth and layer["parent"]:
        for separator in _SEPARATORS:
            name = name.removeprefix(layer["parent"] + separator) or name
    if depth > _MAX_INDENT:
        name = f"[{depth}] {name}"
    return "  " * min(depth, _MAX_INDENT) + name


def _text_columns(network: Document) -> list[GridColumn]:
    """A backend that all layers share is said once, above the table, unless it needs a warning."""
    titles = ["Layer", "Type"] if has_types(network) else ["Layer"]
    backends = {layer["backend"] for layer in network["layers"]}
    if len(backends) > 1 or _has_launch_times(network):
        titles.append("Backend")
    return text_columns(*titles)


def _has_launch_times(network: Document) -> bool:
    return any(is_launch_time(layer["backend"]) for layer in network["layers"])


def _layer_row(layer: Document) -> Row:
    return {
        "Layer": name_of(layer),
        "Type": layer["type"] or "",
        "Backend": layer["backend"] or "",
        **_self_cells([layer]),
        **figure_cells(layer),
    }


def _self_cells(items: list[Document]) -> Row:
    return {
        "Self": format_duration(sum(item["self_ns"] for item in items)),
        "Share": Share(sum(item["share"] for item in items)),
    }


def _closing_rows(network: Document, rest: list[Document], noun: str) -> list[Row]:
    """The time between layers, and the sum of the layers or types that were left out."""
    title = noun.capitalize()
    rows: list[Row] = []
    between = network["between_layers"]
    if network["layers"] and between["count"]:
        time = format_duration(between["total_ns"])
        share = Share(between["share"])
        rows.append({title: BETWEEN_LAYERS, "Self": time, "Share": share, **figure_cells(between)})
    if rest:
        count = f"{sum(item['count'] for item in rest):,}"
        rows.append({title: left_out(len(rest), noun), "Count": count, **_self_cells(rest)})
    return rows
