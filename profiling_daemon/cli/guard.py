"""Ends a command cleanly, whether a signal or an error stops it."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType


def guarded(command: Callable[[], object]) -> None:
    """Runs a command so that a signal unwinds it, and an expected error ends it with one line."""
    from profiling_daemon.cli.text import say, silence_stdout
    from profiling_daemon.errors import ProfilingError

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
    _fill_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except ProfilingError as error:
        say(f"error: {error}")
        sys.exit(1)
    except OSError as error:  # such as a full disk behind stdout
        silence_stdout()
        if not isinstance(error, BrokenPipeError):
            say(f"error: {error}")
        sys.exit(1)


def _fill_closed_streams() -> None:
    """Opens /dev/null in place of each closed standard stream.

    Otherwise a socket or a capture would take the stream's number. A child still finds it closed.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _unwind(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
