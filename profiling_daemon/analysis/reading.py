"""Where reports, live views and exports get the model from."""

from collections.abc import Iterator
from pathlib import Path

from profiling_daemon.analysis.model import Finding
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.profiles.reader import read_profiles
from profiling_daemon.client.capture import Progress, may_be_capture, opened, read_events

__all__ = ["LiveReader", "read_file"]

# Takes a client's events with `feed`, and hands out what it has so far with `catch_up`.
LiveReader = PipeReader


def read_file(path: Path, progress: Progress = lambda _: None) -> Iterator[Finding]:
    """Everything in a capture or a JSON profile. The content tells which it is.

    A capture is read in memory that does not grow with its length.
    """
    with opened(path) as file:
        if may_be_capture(file):
            yield from PipeReader().read(read_events(path, progress, file))
        else:
            yield from read_profiles(path, file, progress)
