"""Where reports, live views and exports get the model from."""

from collections.abc import Iterator
from pathlib import Path

from profiling_daemon.analysis.model import Finding
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.client.capture import Progress, read_events

__all__ = ["LiveReader", "read_file"]

# Takes a client's events with `feed`, and hands out what it has so far with `catch_up`.
LiveReader = PipeReader


def read_file(path: Path, progress: Progress = lambda _: None) -> Iterator[Finding]:
    """Everything in a capture, in memory that does not grow with its length."""
    return PipeReader().read(read_events(path, progress))
