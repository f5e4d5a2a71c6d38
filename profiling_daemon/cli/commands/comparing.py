"""`diff`, and the options that it shares with `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from profiling_daemon.cli.options import (
    Force,
    From,
    Json,
    Skip,
    To,
    checked,
    number_option,
    selection_of,
)
from profiling_daemon.quantities import parse_percentage

if TYPE_CHECKING:
    from profiling_daemon.analysis.comparison import Criteria
    from profiling_daemon.cli.diff import Output

FailOver = Annotated[
    float | None,
    typer.Option(
        parser=checked(parse_percentage),
        metavar="PERCENT",
        help="Exit 3 if a time grew by more than this, such as 10%, and by more than the noise.",
    ),
]
On = Annotated[
    list[str] | None,
    typer.Option(metavar="p50,p99,mean", help="The statistics to judge. By default p50."),
]
Markdown = Annotated[
    bool, typer.Option("--markdown", help="Print Markdown, for a pull request or a job summary.")
]
Html = Annotated[
    Path | None, typer.Option(metavar="OUT", help="Also write one self-contained page.")
]
Top = Annotated[int | None, number_option(0, None, "N", "Show N rows of each table; 0 for all.")]


def criteria_of(fail_over: float | None, on: list[str] | None) -> "Criteria":
    from profiling_daemon.analysis.comparison import Criteria
    from profiling_daemon.analysis.comparison.figures import STATISTICS

    words = [word.strip().lower() for word in ",".join(on or ["p50"]).split(",")]
    for word in words:
        if word not in STATISTICS:
            raise typer.BadParameter(
                f"{word!r} is not p50, p99 or mean. Give one or several, such as p50,p99",
                param_hint="'--on'",
            )
    return Criteria(fail_over, tuple(each for each in STATISTICS if each in words))


def output_of(
    json: bool, markdown: bool, html: Path | None, force: bool, top: int | None
) -> "Output":
    from profiling_daemon.cli.diff import Output

    if json and markdown:
        raise typer.BadParameter("--json and --markdown both print, so give only one")
    return Output(json, markdown, html, force, top)


def diff(
    old: Annotated[
        Path,
        typer.Argument(
            metavar="OLD",
            help="A capture or JSON profile, or a folder with one for each run.",
        ),
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The one to judge.")],
    fail_over: FailOver = None,
    on: On = None,
    top: Top = None,
    skip: Skip = None,
    from_: From = None,
    to: To = None,
    json: Json = False,
    markdown: Markdown = False,
    html: Html = None,
    force: Force = False,
) -> None:
    """Compare two captures, or two folders of them.

    Examples:
        profiling-daemon diff old.capture new.capture --skip 5
        profiling-daemon diff runs/old runs/new --fail-over 10% --on p50,p99
    """
    from profiling_daemon.cli import diff

    criteria = criteria_of(fail_over, on)
    output = output_of(json, markdown, html, force, top)
    raise typer.Exit(diff.diff(old, new, criteria, output, selection_of(skip, from_, to), skip))
