"""The `profiling-daemon` program: its list of commands, and the options that precede one."""

from typing import Annotated

import typer

from profiling_daemon.cli.commands import captures, comparing, live, recording, setup, turns
from profiling_daemon.cli.help import Command
from profiling_daemon.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_command = app.command(cls=Command)
# For a command that starts a program: all that follows the program's name belongs to the program.
_program_command = app.command(cls=Command, context_settings={"allow_interspersed_args": False})

# `--help` lists the commands in this order.
_program_command(recording.run)
_command(captures.report)
_command(turns.compare)
_command(comparing.diff)
_command(captures.export)
_command(setup.serve)
_program_command(recording.exec)
_command(live.top)
_command(recording.record)
_command(live.watch)
_command(live.counters)
_command(live.status)
_command(live.metrics)
_command(setup.certs)
_command(captures.dump)
_command(setup.demo)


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
