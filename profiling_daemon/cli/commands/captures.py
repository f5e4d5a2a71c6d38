"""The commands that read a capture."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from profiling_daemon.cli.options import (
    CaptureFile,
    Force,
    From,
    Json,
    ProfileFile,
    Skip,
    To,
    number_option,
    selection_of,
)


class Table(StrEnum):
    LAYER = "layer"
    TYPE = "type"
    TREE = "tree"


def report(
    file: ProfileFile,
    top: Annotated[
        int | None,
        number_option(0, None, "N", "Show N rows of each table; 0 for all."),
    ] = None,
    by: Annotated[
        Table | None,
        typer.Option(
            metavar="layer|type|tree",
            help="Show one longer table: layers by self time, their types, or their tree.",
        ),
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(metavar="ATTRIBUTE", help="Split latency by an attribute of the inferences."),
    ] = None,
    counters: Annotated[
        bool, typer.Option("--counters", help="Show the table of all counters.")
    ] = False,
    budget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NETWORK:]FIGURE=LIMIT",
            help="Exit 3 if a network's p50, p99, mean or max is over a limit, such as p99=50ms, "
            "and 1 if that cannot be checked. May be repeated.",
        ),
    ] = None,
    json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write one self-contained page.")
    ] = None,
    skip: Skip = None,
    from_: From = None,
    to: To = None,
    force: Force = False,
) -> None:
    """Show where the time went, by layer.

    Examples:
        profiling-daemon report first.capture
        profiling-daemon report first.capture --by type --skip 5
        profiling-daemon report first.capture --from 2s --to 10s --html report.html
        profiling-daemon report first.capture --budget p99=50ms
    """
    from profiling_daemon.analysis.budgets import Budget
    from profiling_daemon.cli import report, report_view

    try:
        budgets = [Budget.parse(text) for text in budget or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--budget'") from None
    view = report_view.View(top, by, group_by, counters)
    selection = selection_of(skip, from_, to)
    raise typer.Exit(report.report(file, json, html, force, view, selection, budgets))


class Format(StrEnum):
    PERFETTO = "perfetto"
    CSV = "csv"
    PARQUET = "parquet"


_FORMAT_OF_SUFFIX = {".csv": Format.CSV, ".parquet": Format.PARQUET}


def export(
    file: ProfileFile,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help="The file to write.")
    ],
    format: Annotated[
        Format | None,
        typer.Option(
            metavar="FORMAT",
            help="perfetto, csv or parquet. By default csv or parquet if OUT ends that way, "
            "and otherwise perfetto.",
        ),
    ] = None,
    skip: Skip = None,
    from_: From = None,
    to: To = None,
    force: Force = False,
) -> None:
    """Convert a capture for Perfetto, a spreadsheet or a query engine.

    Examples:
        profiling-daemon export first.capture -o first.pftrace
        profiling-daemon export first.capture -o part.csv --from 2s --to 10s
    """
    if str(output) == "-":
        raise typer.BadParameter("for standard output, give -o /dev/stdout")
    if output.suffix.lower() == ".json" and not format:
        raise typer.BadParameter(
            "no export is JSON. End OUT in .pftrace, .csv or .parquet, or see `report --json`"
        )
    from profiling_daemon.cli import export

    by_suffix = _FORMAT_OF_SUFFIX.get(output.suffix.lower(), Format.PERFETTO)
    export.export(file, output, format or by_suffix, force, selection_of(skip, from_, to))


def dump(file: CaptureFile) -> None:
    """List a capture's packets and timeline records.

    Examples:
        profiling-daemon dump first.capture
    """
    from profiling_daemon.cli import dump

    dump.dump(file)
