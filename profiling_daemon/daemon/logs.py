"""Logs: readable on a terminal, JSON elsewhere, and never more than a set number of lines a minute."""

import contextlib
import os
import sys
import time
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

log: FilteringBoundLogger = structlog.get_logger()

LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3}  # with their priorities in the journal


class RateLimit:
    """Each kind of event has its own allowance, so a flood of one cannot hide another."""

    def __init__(self, lines_per_minute: int) -> None:
        self.suppressed = 0
        self._allowance = lines_per_minute
        self._kinds: dict[
            str, tuple[float, int, int]
        ] = {}  # when the minute began, lines written, lines left out

    def __call__(self, logger: Any, level: str, event: EventDict) -> EventDict:
        now = time.monotonic()
        began, written, left_out = self._kinds.get(event["event"], (now, 0, 0))
        if now - began >= 60:
            began, written = now, 0
        if written >= self._allowance:
            self._kinds[event["event"]] = began, written, left_out + 1
            self.suppressed += 1
            raise structlog.DropEvent
        self._kinds[event["event"]] = began, written + 1, 0
        if left_out:
            event["suppressed_before"] = left_out
        if written + 1 == self._allowance:
            event["suppressing_more"] = True
        return event


class _Stderr:
    """A closed terminal or pipe must not end the daemon."""

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = write


def configure(level: str, limit: RateLimit) -> None:
    processors: list[Processor] = [
        limit,
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
    ]
    stderr = os.fstat(2)
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(
            repr_native_str=True, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), console]
    elif os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        as_json = structlog.processors.JSONRenderer()
        processors.append(
            lambda logger, name, event: f"<{LEVELS[name]}>{as_json(logger, name, event)!s}"
        )
    else:
        processors += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    structlog.configure(
        processors,
        structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
