"""Shows on stderr how far a comparison has come: a bar in a terminal, and lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from profiling_daemon.cli.text import say


@contextlib.contextmanager
def showing_pairs(limit: int) -> Iterator[Callable[[int], None]]:
    """Call what it yields as each pair begins, with the number of pairs that are done."""
    started = time.monotonic()

    def describe(done: int) -> str:
        text = f"pair {done + 1} of at most {limit}"
        if not done:
            return text
        seconds_left = (time.monotonic() - started) / done * (limit - done)
        return f"{text}, up to {_roughly(seconds_left)} left"

    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield lambda done: say(describe(done))
        return
    # It is drawn only between runs, so that it takes no time from them.
    with Progress(
        BarColumn(),
        TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=limit)
        yield lambda done: bar.update(
            task, completed=done, description=describe(done), refresh=True
        )


def _roughly(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
