"""Writes to the terminal safely: other programs choose the names that we print."""

import contextlib
import os
import sys


def printable(text: object) -> str:
    """The text with its control and direction characters turned into visible escapes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def say(message: str) -> None:
    """Prints one line on stderr, unless the terminal has gone."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def silence_stdout() -> None:
    """Discards stdout after a failed write, which Python would repeat at exit with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
