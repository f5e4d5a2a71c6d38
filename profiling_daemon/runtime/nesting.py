"""Decides whether a span is an inference or a layer, and keeps it back while that is unknown.

A span that outlives its parent is an inference, and the spans inside it are its own layers:

    request   |-----------|
    upload       |------------------|     a task that `request` started
    chunk          |---|

When `chunk` ends, both spans around it are open, so it could belong to either inference. It waits
here until one of the two ends, or until it has waited too long and counts as a layer of `request`.

The program's threads may end a span at any moment while this code looks at it.
"""

from collections.abc import Iterator
from time import monotonic_ns

from profiling_daemon.runtime.spans import Span

_PATIENCE_NS = 10**9
_MAX_WAITING = 4096


def enclosing(span: Span) -> Span | None:
    """The span of which this one is a layer, as far as is known now."""
    parent = span._parent
    if parent is None or (parent._end and not span._end) or span._outlived:
        return None
    return parent


class UnplacedSpans:
    """Holds finished spans whose inference is not yet known."""

    def __init__(self) -> None:
        # By the open span that they wait for. Each list has its oldest first.
        self._groups: dict[Span, list[Span]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def keeps(self, span: Span) -> bool:
        """Takes a finished span if it has to wait, and says whether it did."""
        around = enclosing(span)
        while around is not None and around._sent is None:
            if around in self._groups or _is_undecided(around):
                self._groups.setdefault(around, []).append(span)
                self._size += 1
                return True
            around = enclosing(around)
        return False

    def release(self, everything: bool) -> Iterator[Span]:
        """Gives up the spans that need not or cannot wait longer. Send each before the next."""
        overdue = monotonic_ns() - _PATIENCE_NS
        for around, group in list(self._groups.items()):
            oldest_end = group[0]._end or 0
            forced = everything or self._size > _MAX_WAITING or oldest_end < overdue
            if forced or not _is_undecided(around):
                del self._groups[around]
                self._size -= len(group)
                yield from (span for span in group if forced or not self.keeps(span))


def _is_undecided(span: Span) -> bool:
    """Whether it is open inside another open span, and so may yet outlive that."""
    return not span._end and enclosing(span) is not None
