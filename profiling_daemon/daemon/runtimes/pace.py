"""How long a runtime's socket can be left unread. Waking costs more than reading, and a late read loses packets."""

CAPACITY = 212_992  # a runtime drops packets once the kernel holds this much for it
_SAFE_FILL = 0.4 * CAPACITY  # the rest is for bursts, and for a late wake-up
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01
_WINDOW = 0.01  # a shorter one could fall between two bursts


class Pace:
    """The pause shrinks on the evidence of one read, and at most doubles for each window. Times are in seconds."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._window_start: float | None = None
        self._window_fill = 0.0

    def after(self, fill: float, now: float) -> float:
        """The pause, given what the kernel held at this read."""
        self._window_fill += fill
        if (
            self._window_start is None or fill > 2 * _SAFE_FILL
        ):  # a socket this full may hide the true rate
            self._pause, self._window_start, self._window_fill = (
                min(self._pause / 2, _FIRST_PAUSE),
                now,
                fill,
            )
        elif (elapsed := now - self._window_start) >= _WINDOW:
            self._pause = min(
                elapsed * _SAFE_FILL / self._window_fill,
                2 * self._pause + _FIRST_PAUSE,
                _LONGEST_PAUSE,
            )
            self._window_start, self._window_fill = now, 0
        return self._pause

    def after_rescue(self, fill: float) -> float:
        """The same, for a read that was made at some time during a long job. It counts toward the next real one."""
        self._window_fill += fill
        return self._pause

    def rest(self) -> None:
        """The socket was empty, and a burst may follow a calm."""
        self._pause, self._window_start = 0, None
