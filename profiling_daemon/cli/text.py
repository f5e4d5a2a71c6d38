"""Other programs' names, made safe for a terminal."""

import contextlib
import os
import sys


def printable(text: object) -> str:
    """Control and direction characters become visible escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(message: str) -> None:
    """One line on stderr, unless the terminal has gone."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def silence_stdout() -> None:
    """What it still holds would fail again at exit, with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
