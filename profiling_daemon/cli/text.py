"""Writes to the terminal safely: other programs choose the names that we print."""

import contextlib
import os
import sys

from profiling_daemon.escapes import printable

__all__ = ["printable", "say", "silence_stdout"]


def say(message: str) -> None:
    """Prints one line on stderr, unless the terminal has gone."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def silence_stdout() -> None:
    """Discards stdout after a failed write, which Python would repeat at exit with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
