"""Writes to the terminal safely: other programs choose the names that we print."""

import contextlib
import itertools
import json
import os
import sys

from profiling_daemon.escapes import printable

__all__ = ["print_json", "printable", "say", "silence_stdout"]

_PIECES_PER_WRITE = 10_000  # stdout may be unbuffered


def say(message: str) -> None:
    """Prints one line on stderr, unless the terminal has gone."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    """Prints a document piece by piece. For 50,000 layers, all pieces at once would take 100 MB."""
    pieces = json.JSONEncoder(indent=2).iterencode(document)
    while text := "".join(itertools.islice(pieces, _PIECES_PER_WRITE)):
        sys.stdout.write(text)
    print()


def silence_stdout() -> None:
    """Discards stdout after a failed write, which Python would repeat at exit with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
