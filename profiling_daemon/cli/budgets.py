"""`report --budget`: says what became of each budget, and gives the exit status."""

from profiling_daemon.analysis.report import Document
from profiling_daemon.cli.tables import cell, console
from profiling_daemon.cli.text import say
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports.grid import first
from profiling_daemon.exports.report_text import budget_line
from profiling_daemon.quantities import plural

_BROKEN = 3  # the exit status
_STYLES = {"met": "green", "unchecked": "yellow", "broken": "bold red"}


def show_budgets(results: list[Document], top: int) -> None:
    """Prints `top` results of each status, or all for 0. The worst come last, to stay in sight."""
    out = console()
    for status, style in _STYLES.items():
        shown, rest = first([result for result in results if result["status"] == status], top)
        for result in shown:
            out.print(cell(budget_line(result), style))
        if rest:
            more = plural(len(rest), f"more {status} budget")
            out.print(cell(f"{more}, which `report --top 0` lists.", style))


def warn_of_budgets(results: list[Document]) -> None:
    """Explains the exit status where the report itself is not printed."""
    for result in results:
        if result["status"] != "met":
            say(budget_line(result))


def budget_status(results: list[Document]) -> int:
    """The exit status. A budget that cannot be checked is an error, unless another is broken."""
    statuses = {result["status"] for result in results}
    if "broken" in statuses:
        return _BROKEN
    if "unchecked" not in statuses:
        return 0
    message = "a budget could not be checked"
    if len({result["network"] for result in results}) > 1:
        message += ". To limit only one network, name it: --budget NETWORK:p99=50ms"
    raise ProfilingError(message)
