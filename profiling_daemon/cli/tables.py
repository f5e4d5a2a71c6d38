"""Draws tables and progress bars. Rich's markup is off, so a name such as `[red]` stays text."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from profiling_daemon.cli.text import printable
from profiling_daemon.exports.grid import GridColumn

_PIPED_WIDTH = 1000  # a file or a pipe gets whole lines, unless COLUMNS is set
_LARGE_FILE_BYTES = 1 << 20  # a smaller file is read too quickly for a progress bar


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leaves the error to our caller. Rich would exit, with a status of its own."""
        self.quiet = True
        raise BrokenPipeError


def console() -> Console:
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    return _Console(
        markup=False,
        emoji=False,
        highlight=False,
        width=None if has_width else _PIPED_WIDTH,
    )


def cell(value: object, style: str = "") -> Text:
    """Any value as text that is safe to print. None is empty."""
    if isinstance(value, Text):
        return value
    return Text("" if value is None else printable(value), style)


def table(columns: Iterable[GridColumn], rows: Iterable[Iterable[object]]) -> Table:
    """A borderless table. On a narrow terminal its texts fold, and its figures stay whole."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        result.add_column(
            column.title,
            justify="right" if column.holds_figures else "left",
            no_wrap=column.holds_figures,
            overflow="fold",
        )
    for row in rows:
        result.add_row(*map(cell, row))
    return result


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar for a large file. Call what it yields with the bytes read so far."""
    if not sys.stderr.isatty() or not path.is_file() or path.stat().st_size < _LARGE_FILE_BYTES:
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
