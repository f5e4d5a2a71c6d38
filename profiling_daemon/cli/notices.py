"""What a user must be told while a command follows the daemon."""

from collections.abc import Callable

from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Damage, Reconnected, StreamEvent
from profiling_daemon.quantities import format_size
from protocol.extension import Gap, Refusal, matcher


def notice(connection: DaemonConnection, event: StreamEvent) -> str | None:
    match event:
        case Gap(runtime, cause, size):
            info = connection.decoder.runtimes.get(runtime)
            place, amount = (
                f" in {info.name}" if info else "",
                f" of {format_size(size)}" if size else "",
            )
            return f"gap{amount}{place}: {cause}" + (
                "" if runtime or connection.closed else "; reconnecting"
            )
        case Reconnected():
            return "reconnected"
        case Refusal(backend, reason):
            return f"{backend}: {reason or 'its counters flow again'}"
        case Damage(cause):
            return cause
    return None


def mention_unmatched(
    connection: DaemonConnection, patterns: tuple[str, ...], tell: Callable[[str], None]
) -> None:
    def is_matched(pattern: str) -> bool:
        matches = matcher([pattern])
        return any(
            matches(counter.category, counter.name) for counter in connection.decoder.table.counters
        )

    for pattern in patterns:
        if not is_matched(pattern):
            part = pattern.partition(" [")[
                0
            ]  # a core or a device is shown in brackets, and is no part of the name
            loose = f"*{part}*"
            advice = (
                f"Did you mean {loose!r}?"
                if is_matched(loose)
                else "`profiling-daemon counters` lists them"
            )
            tell(f"no counter matches {pattern!r} yet; waiting for one. {advice}")
