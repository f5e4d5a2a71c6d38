"""`compare`, which takes `diff`'s options and some of `run`'s."""

from pathlib import Path
from typing import Annotated

import typer

from profiling_daemon.cli.commands.comparing import (
    FailOver,
    Html,
    Markdown,
    On,
    Top,
    criteria_of,
    output_of,
)
from profiling_daemon.cli.commands.recording import HideCommand, NoAdapters
from profiling_daemon.cli.options import (
    Connect,
    Force,
    From,
    Json,
    Skip,
    Tls,
    To,
    number_option,
    selection_of,
)


def compare(
    old: Annotated[
        str, typer.Argument(metavar="'OLD'", help="The shell command to compare against, quoted.")
    ],
    new: Annotated[str, typer.Argument(metavar="'NEW'", help="The one to judge.")],
    fail_over: FailOver = None,
    on: On = None,
    runs: Annotated[int, number_option(3, 999, "N", "Run each command at most N times.")] = 20,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Keep the captures in DIR/old and DIR/new."
        ),
    ] = None,
    top: Top = None,
    skip: Skip = None,
    from_: From = None,
    to: To = None,
    json: Json = False,
    markdown: Markdown = False,
    html: Html = None,
    force: Force = False,
    no_adapters: NoAdapters = False,
    hide_command: HideCommand = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Run two commands in turns, and tell which is slower.

    Each is profiled as under `run`, until the answer is clear or --runs is reached. Unless you
    give --skip, the first fifth of a network's inferences in each run, up to 10, is left out as
    warm-up. A command's output is shown only if it fails, which ends the comparison.

    Examples:
        profiling-daemon compare 'python old.py' 'python new.py'
        profiling-daemon compare ./base ./changed --fail-over 10% -o runs
    """
    for name, command in (("OLD", old), ("NEW", new)):
        if not command.strip():
            raise typer.BadParameter("the command is empty", param_hint=f"'{name}'")
    from profiling_daemon.analysis.runs.folders import selection_for_runs
    from profiling_daemon.cli.compare.turns import Request, compare_commands

    request = Request(
        old,
        new,
        most_pairs=runs,
        criteria=criteria_of(fail_over, on),
        selection=selection_for_runs(skip, selection_of(skip, from_, to)),
        folder=output,
        force=force,
        adapters=not no_adapters,
        saves_command=not hide_command,
        address=connect,
        tls=tls,
    )
    raise typer.Exit(compare_commands(request, output_of(json, markdown, html, force, top)))
