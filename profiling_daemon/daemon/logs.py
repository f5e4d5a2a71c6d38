"""Sets up logging: readable on a terminal, JSON elsewhere, and limited in lines a minute."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

log: FilteringBoundLogger = structlog.get_logger()

LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3}  # with their priorities in journald
_STDERR = 2


@dataclass(slots=True)
class _Usage:
    """How much one kind of event has logged lately."""

    minute_began: float
    written: int = 0  # in this minute
    left_out: int = 0  # since the last line that was written


class RateLimit:
    """A structlog processor that drops lines past an allowance, and says that it did.

    Each kind of event has an allowance of its own, so that a flood of one cannot hide another.
    """

    def __init__(self, lines_per_minute: int) -> None:
        self.suppressed = 0  # lines of all kinds, since the start
        self._allowance = lines_per_minute
        self._usage: dict[str, _Usage] = {}  # by the event's message

    def __call__(self, logger: Any, level: str, event: EventDict) -> EventDict:
        now = time.monotonic()
        usage = self._usage.setdefault(event["event"], _Usage(minute_began=now))
        if now - usage.minute_began >= 60:
            usage.minute_began = now
            usage.written = 0
        if usage.written >= self._allowance:
            usage.left_out += 1
            self.suppressed += 1
            raise structlog.DropEvent
        usage.written += 1
        if usage.left_out:
            event["suppressed_before"] = usage.left_out
            usage.left_out = 0
        if usage.written == self._allowance:
            event["suppressing_more"] = True
        return event


class _Stderr:
    """Writes lines and ignores errors, since a closed terminal or pipe must not end the daemon."""

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = write


def _stderr_is_journald() -> bool:
    stderr = os.fstat(_STDERR)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


def _add_priority(logger: Any, level: str, line: Any) -> str:
    return f"<{LEVELS[level]}>{line}"


def configure(level: str, limit: RateLimit) -> None:
    """Sends `log` to standard error, in the form that suits whatever reads it."""
    processors: list[Processor] = [
        limit,
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
    ]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(
            repr_native_str=True, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), console]
    elif _stderr_is_journald():  # which adds the time itself
        processors += [structlog.processors.JSONRenderer(), _add_priority]
    else:
        processors += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    structlog.configure(
        processors,
        structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
