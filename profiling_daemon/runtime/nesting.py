"""Decides whether a span is an inference or a layer, and keeps back the spans for which it is too early to say.

A span that outlives its parent is an inference, and the spans inside it are its own layers. So while `request` and the
task's span `upload` inside it are both open, a finished `chunk` inside `upload` could belong to either. It waits here
until one of the two ends, or until it has waited too long and counts as a layer of `request`.
"""

from collections.abc import Iterator
from time import monotonic_ns

from profiling_daemon.runtime.spans import Span

_PATIENCE_NS = 10**9
_MAX_WAITING = 4096


def enclosing(span: Span) -> Span | None:
    """The span that it is a layer in, as far as is known. The program's threads may be ending either of them."""
    parent = span._parent
    if parent is None or (parent._end and not span._end) or span._outlived:
        return None
    return parent


class WaitingRoom:
    def __init__(self) -> None:
        self._groups: dict[
            Span, list[Span]
        ] = {}  # by the open span that they wait for, oldest first
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def keeps(self, span: Span) -> bool:
        """Takes a finished span, if it has to wait."""
        around = enclosing(span)
        while around is not None and around._sent is None:
            if around in self._groups or _undecided(around):
                self._groups.setdefault(around, []).append(span)
                self._size += 1
                return True
            around = enclosing(around)
        return False

    def release(self, everything: bool) -> Iterator[Span]:
        """The spans that need not or cannot wait longer. Each must be sent before the next is taken."""
        overdue = monotonic_ns() - _PATIENCE_NS
        for around, group in list(self._groups.items()):
            forced = everything or self._size > _MAX_WAITING or (group[0]._end or 0) < overdue
            if forced or not _undecided(around):
                del self._groups[around]
                self._size -= len(group)
                yield from (span for span in group if forced or not self.keeps(span))


def _undecided(span: Span) -> bool:
    return not span._end and enclosing(span) is not None
