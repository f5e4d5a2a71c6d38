"""A comparison as a page: the verdict, both sides' distributions, and the terminal's tables."""

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports import comparison_grids, comparison_text
from profiling_daemon.exports.grid import Grid, Row, text_columns
from profiling_daemon.exports.page import comparison_plots, shell

_STYLES = ("plots.css", "comparison.css")
_TONES = {"regression": "loss", "unjudged": "loss", "inconclusive": "warning"}
_ORIGIN = {"Command": "command", "Host": "host", "CPU": "cpu", "Cores": "cores", "Kernel": "kernel"}


def render(result: Document, top: int | None = None) -> str:
    """The page. `top` chooses the rows in sight, and the others are folded."""
    networks, _ = comparison_grids.shown_networks(result, top=0)
    return shell.fill(
        "comparison.html",
        _STYLES,
        scripts=(),
        result=result,
        top=top,
        tone=_TONES.get(result["verdict"], "note"),
        sides=_sides(result),
        networks=networks,
        text=comparison_text,
        grids=comparison_grids,
        comparison_plots=comparison_plots,
    )


def _sides(result: Document) -> Grid:
    """What was compared, and where it ran, as far as the captures tell."""
    old = result["old"]
    new = result["new"]
    facts = {"Name": (old["name"], new["name"]), "Runs": (old["runs"], new["runs"])}
    for title, key in _ORIGIN.items():
        facts[title] = (old["origin"][key], new["origin"][key])
    rows: list[Row] = [
        {"Side": title, "Old": str(of_old or ""), "New": str(of_new or "")}
        for title, (of_old, of_new) in facts.items()
        if of_old or of_new
    ]
    return Grid(text_columns("Side", "Old", "New"), rows)
