"""The tables of a comparison, for the terminal, Markdown and the page."""

from collections import Counter
from collections.abc import Callable, Iterator

from profiling_daemon.analysis.comparison.figures import STATISTICS
from profiling_daemon.analysis.model import is_launch_time
from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.grid import Grid, Row, figure_columns, first, left_out, text_columns
from profiling_daemon.exports.layer_grids import NO_TYPE
from profiling_daemon.quantities import format_duration, format_number, plural

_MOST_ROWS = 10
_LEAST_ROWS = 5
_MOST_NETWORKS = 10
_LARGE_CHANGE = 9.995  # from here, decimals of a percentage only take room
_FIGURES = ("Of", "Old", "New", "Change", "Interval", "Calls")
_QUIET = ("same", "unjudged")
_VERDICTS = {
    "same": "within noise",
    "unjudged": "too few",
    "unnamed": "other unnamed",
    "unrecorded": "not recorded",
    "unmeasured": "not measured",
}


def inference_grid(network: Document, result: Document) -> Grid:
    inferences = network["inferences"]
    rows = [{"Inference": each, **_cells(inferences[each])} for each in STATISTICS]
    return _grid("Inference", rows)


def type_grid(network: Document, result: Document, top: int | None = None) -> Grid:
    """Self time in one inference."""
    statistics = [each for each in result["on"] if each != "p99"] or ["mean"]
    types = network["types"] if _has_tables(network, top) else []
    return _ranked_grid("type", types, type_title, statistics, top)


def layer_grid(network: Document, result: Document, top: int | None = None) -> Grid:
    layers = network["layers"] if _has_tables(network, top) else []
    return _ranked_grid("layer", layers, layer_titler(network), result["on"], top)


def shown_networks(
    result: Document, top: int | None = None
) -> tuple[list[Document], list[Document]]:
    """The networks that get tables, those that matter most first, and the rest."""

    def rank(network: Document) -> tuple[bool, ...]:
        rows = [network["inferences"], *network["types"], *network["layers"]]
        return (
            any(row["regression"] for row in rows),
            any(row["inconclusive"] for row in rows),
            any(network["inferences"][each]["status"] not in _QUIET for each in STATISTICS),
        )

    ranked = sorted(result["networks"], key=rank, reverse=True)
    return first(ranked, 0 if top == 0 else max(top or 0, _MOST_NETWORKS))


def type_title(row: Document) -> str:
    return row["type"] or NO_TYPE


def layer_titler(network: Document) -> Callable[[Document], str]:
    """Names a layer, with a backend that has changed, tells it apart or qualifies its time."""
    namesakes = Counter(layer["name"] for layer in network["layers"])

    def title(layer: Document) -> str:
        name: str = layer["name"]
        backend = layer["backend"]
        old_backend = layer["old_backend"]
        if backend and old_backend and backend != old_backend:
            return f"{name} ({old_backend} to {backend})"
        matters = namesakes[name] > 1 or is_launch_time(backend)
        return f"{name} ({backend})" if backend and matters else name

    return title


def percentage(change: float, decimals: int = 1) -> str:
    return f"{change:+,.{0 if change >= _LARGE_CHANGE else decimals}%}"


def calls(row: Document) -> str:
    return f"{format_number(row['old_calls'])} to {format_number(row['new_calls'])}"


def _has_tables(network: Document, top: int | None) -> bool:
    """That every layer of a new network is new goes without saying, unless the user asks."""
    return top is not None or network["inferences"]["status"] not in ("added", "removed")


def _ranked_grid(
    noun: str,
    items: list[Document],
    title_of: Callable[[Document], str],
    statistics: list[str],
    top: int | None,
) -> Grid:
    ranked = sorted(items, key=lambda item: _rank(item, statistics), reverse=True)
    if top is None:
        changed = sum(_has_changed(item, statistics) for item in items)
        top = min(max(changed, _LEAST_ROWS), _MOST_ROWS)
    shown, rest = first(ranked, top)
    column = noun.capitalize() if len(statistics) > 1 else f"{noun.capitalize()} ({statistics[0]})"
    rows = [
        {column: title_of(item), **cells} for item in shown for cells in _rows_of(item, statistics)
    ]
    if rest:
        changed = sum(_has_changed(item, statistics) for item in rest)
        verdict = plural(changed, "change") if changed else ""
        rows.append({column: left_out(len(rest), noun), "Verdict": verdict})
    return _grid(column, rows)


def _rows_of(item: Document, statistics: list[str]) -> Iterator[Row]:
    for statistic in statistics:
        change = item[statistic]
        if statistic != statistics[0] and change["low"] is None and not change["inconclusive"]:
            continue
        row = _cells(change)
        if len(statistics) > 1:
            row["Of"] = statistic
        if item["calls_changed"]:
            row["Calls"] = calls(item)
            if change["status"] == "same" and not change["inconclusive"]:
                is_more = item["new_calls"] > item["old_calls"]
                row["Verdict"] = "more calls" if is_more else "fewer calls"
        yield row


def _has_changed(item: Document, statistics: list[str]) -> bool:
    has_moved = any(item[each]["status"] not in _QUIET for each in statistics)
    return bool(has_moved or item["calls_changed"] or item["inconclusive"])


def _rank(item: Document, statistics: list[str]) -> tuple[bool, bool, bool, float]:
    """Ties go by the time that it adds to an inference or takes from it, or else by its time."""
    change = item[statistics[0]]
    old_ns = change["old_ns"] or 0
    new_ns = change["new_ns"] or 0
    if "name" in item:  # a type's time is already that of a whole inference
        old_ns *= item["old_calls"] or 0
        new_ns *= item["new_calls"] or 0
    has_changed = _has_changed(item, statistics)
    weight_ns = abs(new_ns - old_ns) if has_changed else new_ns
    return item["regression"], item["inconclusive"], has_changed, weight_ns


def _grid(name_column: str, rows: list[Row]) -> Grid:
    used = {title for row in rows for title in row}
    figures = [title for title in _FIGURES if title in used]
    columns = [*text_columns(name_column), *figure_columns(*figures), *text_columns("Verdict")]
    return Grid(columns, rows, spare=["Interval"])


def _cells(change: Document) -> Row:
    return {
        "Old": "" if change["old_ns"] is None else format_duration(change["old_ns"]),
        "New": "" if change["new_ns"] is None else format_duration(change["new_ns"]),
        "Change": "" if change["change"] is None else percentage(change["change"]),
        "Interval": _interval(change),
        "Verdict": _verdict(change),
    }


def _interval(change: Document) -> str:
    low = change["low"]
    high = change["high"]
    if low is None:
        return ""
    if high is None:
        return f"{percentage(low, 0)} or more"
    decimals = 1 if max(abs(low), abs(high)) < 0.0995 else 0
    return f"{percentage(low, decimals)} to {percentage(high, decimals)}"


def _verdict(change: Document) -> str:
    if change["regression"]:
        return "REGRESSION"
    if change["inconclusive"]:
        return "INCONCLUSIVE"
    if change["doubt"] == "waited":
        return "waited"
    status: str = change["status"]
    return _VERDICTS.get(status, status)
