"""The `profiling-daemon` program: its list of commands, and the options that precede one."""

from typing import Annotated

import typer

from profiling_daemon.cli.commands import captures, live, recording, setup
from profiling_daemon.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# For a command that starts a program: all that follows the program's name belongs to the program.
_TAKES_A_PROGRAM = {"allow_interspersed_args": False}

# `--help` lists the commands in this order.
app.command()(setup.serve)
app.command()(live.status)
app.command()(live.counters)
app.command()(live.watch)
app.command()(live.top)
app.command(context_settings=_TAKES_A_PROGRAM)(recording.run)
app.command(context_settings=_TAKES_A_PROGRAM)(recording.exec)
app.command()(recording.record)
app.command()(captures.report)
app.command()(captures.diff)
app.command()(captures.export)
app.command()(captures.dump)
app.command()(live.metrics)
app.command()(setup.certs)
app.command()(setup.demo)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"profiling-daemon {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """See where the time goes in neural networks on Linux, live and from another machine.

    Start with `demo`, or with `run -- python app.py`.
    """
