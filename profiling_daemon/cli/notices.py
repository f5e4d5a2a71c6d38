"""What a user must be told while a command follows the daemon."""

from collections.abc import Callable

from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Damage, Reconnected, StreamEvent
from profiling_daemon.quantities import format_size
from protocol.extension import Gap, Refusal, RuntimeInfo, RuntimeLeft, matcher


class Notices:
    """The lines to show for each event, with runtimes' notes as they appear or change."""

    def __init__(self, connection: DaemonConnection) -> None:
        self._connection = connection
        # By runtime. A restarted daemon announces a runtime without its notes at first.
        self._last_notes: dict[int, set[str]] = {}

    def lines(self, event: StreamEvent) -> list[str]:
        if isinstance(event, RuntimeInfo) and event.notes:
            known = self._last_notes.get(event.id, set())
            self._last_notes[event.id] = {note.text for note in event.notes}
            return [f"{event.name}: {note.text}" for note in event.notes if note.text not in known]
        if isinstance(event, RuntimeLeft):
            self._last_notes.pop(event.id, None)
        message = notice(self._connection, event)
        return [message] if message else []


def notice(connection: DaemonConnection, event: StreamEvent) -> str | None:
    """The line to show for an event, or None if it needs none."""
    match event:
        case Gap():
            return _describe_gap(connection, event)
        case Reconnected():
            return "reconnected"
        case Refusal(backend, reason):
            return f"{backend}: {reason or 'its counters flow again'}"
        case Damage(cause):
            return cause
    return None


def _describe_gap(connection: DaemonConnection, gap: Gap) -> str:
    runtime = connection.decoder.runtimes.get(gap.runtime)
    amount = f" of {format_size(gap.bytes)}" if gap.bytes else ""
    place = f" in {runtime.name}" if runtime else ""
    sequel = "" if gap.runtime or connection.closed else "; reconnecting"
    return f"gap{amount}{place}: {gap.cause}{sequel}"


def mention_unmatched(
    connection: DaemonConnection, patterns: tuple[str, ...], tell: Callable[[str], None]
) -> None:
    """Tells the user of each pattern that matches no counter, and suggests one that would."""
    for pattern in patterns:
        if _matches_a_counter(connection, pattern):
            continue
        # Tables show a core or a device in brackets, which is no part of the counter's name.
        name, _, _ = pattern.partition(" [")
        looser = f"*{name}*"
        if _matches_a_counter(connection, looser):
            advice = f"Did you mean {looser!r}?"
        else:
            advice = "`profiling-daemon counters` lists them"
        tell(f"no counter matches {pattern!r} yet; waiting for one. {advice}")


def _matches_a_counter(connection: DaemonConnection, pattern: str) -> bool:
    matches = matcher([pattern])
    counters = connection.decoder.table.counters
    return any(matches(counter.category, counter.name) for counter in counters)
