"""Works out how often the sending thread looks for new spans.

The program never wakes it for a span, since that would cost the program a system call. But a look
is dear too: it runs on cold caches, and takes the interpreter's lock from the program. So the pause
between looks follows the rate of spans, and each look finds many, though not yet a *pile*.
"""

_PILE_SPANS = 1024  # or half of a smaller buffer
_SHARE_OF_PILE = 0.75  # that a look should find

_SHORTEST_SECONDS = 0.001
_LONGEST_SECONDS = 0.1
# A smaller buffer has no room for a burst that begins in so long a pause.
_ROOMY_BUFFER_SPANS = 65536
_LONGEST_SECONDS_WITHOUT_ROOM = 0.02


def pile_size(capacity: int) -> float:
    """How many waiting spans mean that the sending thread is falling behind."""
    return min(_PILE_SPANS, capacity / 2)


class Looks:
    """A pile cuts `pause_seconds` at once. It grows back slowly, since bursts come in series."""

    def __init__(self, now: float) -> None:
        self.pause_seconds = _LONGEST_SECONDS_WITHOUT_ROOM
        self._since = now
        self._spans = 0

    def note(self, waiting: int, capacity: int, now: float) -> None:
        """Takes the number of spans that a look has found, and is about to send."""
        pile = pile_size(capacity)
        self._spans += waiting
        elapsed = now - self._since
        if waiting >= pile:
            self.pause_seconds = _SHORTEST_SECONDS
        elif elapsed >= self.pause_seconds:
            is_roomy = capacity >= _ROOMY_BUFFER_SPANS
            longest = _LONGEST_SECONDS if is_roomy else _LONGEST_SECONDS_WITHOUT_ROOM
            fitting = elapsed * _SHARE_OF_PILE * pile / max(self._spans, 1)
            pause = min(fitting, 2 * self.pause_seconds, longest)
            self.pause_seconds = max(pause, _SHORTEST_SECONDS)
        else:  # something else woke the thread, too early to tell a rate
            return
        self._since = now
        self._spans = 0
