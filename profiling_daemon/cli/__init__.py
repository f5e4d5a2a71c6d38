"""The command line: arguments and presentation. Each command imports what it needs when it runs."""

import signal
import sys
from collections.abc import Callable
from types import FrameType


def main() -> None:
    from profiling_daemon.cli.app import app

    guarded(lambda: app(prog_name="profiling-daemon"))


def guarded(command: Callable[[], object]) -> None:
    """A signal unwinds the command, and an expected error ends it with one line."""
    from profiling_daemon.cli.text import say
    from profiling_daemon.errors import ProfilingError

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command()
    except ProfilingError as error:
        say(f"error: {error}")
        sys.exit(1)


def _unwind(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
