"""Tables and progress bars, with markup off."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from profiling_daemon.cli.text import printable

_PIPED_WIDTH = 1000  # a file or a pipe gets whole lines


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, with a status of its own."""
        self.quiet = True
        raise BrokenPipeError


def console() -> Console:
    return _Console(
        markup=False,
        emoji=False,
        highlight=False,
        width=None if sys.stdout.isatty() else _PIPED_WIDTH,
    )


def cell(value: object, style: str = "") -> Text:
    return (
        value if isinstance(value, Text) else Text("" if value is None else printable(value), style)
    )


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A header that starts with `>` marks figures, which are never cut. Texts fold instead."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        figures = header.startswith(">")
        result.add_column(
            header.lstrip(">"),
            justify="right" if figures else "left",
            no_wrap=figures,
            overflow="fold",
        )
    for row in rows:
        result.add_row(*map(cell, row))
    return result


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Callable[[int], None]]:
    """Shows how much of a large file has been read, on a terminal."""
    if not sys.stderr.isatty() or not path.is_file() or path.stat().st_size < 1 << 20:
        yield lambda _: None
        return
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as progress:
        task = progress.add_task(f"Reading {printable(path.name)}", total=path.stat().st_size)
        yield lambda position: progress.update(task, completed=position)
