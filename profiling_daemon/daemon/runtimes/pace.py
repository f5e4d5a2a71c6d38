"""Works out how long a runtime's socket can be left unread.

Waking costs more than reading, so the daemon pauses between reads. But Arm NN drops packets when
its socket is full, so the pause must follow the rate at which the socket fills. `Pace` measures
that rate over a short window, and picks the pause in which the socket would become 40% full. One
read that finds it nearly full cuts the pause at once. It grows back slowly, at most doubling in
each window.

Times are in seconds. A *fill* is what the kernel counted for the packets of one read, in bytes.
"""

CAPACITY = 212_992  # a runtime drops packets once the kernel holds this much for it
_SAFE_FILL = 0.4 * CAPACITY  # the rest is for bursts, and for a late wake-up
_NEARLY_FULL = 2 * _SAFE_FILL
_FIRST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.01
_WINDOW = 0.01  # a shorter one could fall between two bursts


class Pace:
    """The pace of one socket."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._window_start: float | None = None
        self._window_fill = 0.0

    def after(self, fill: float, now: float) -> float:
        """Returns the pause that should follow a read."""
        self._window_fill += fill
        # A socket that is nearly full may hide the true rate.
        if self._window_start is None or fill > _NEARLY_FULL:
            self._pause = min(self._pause / 2, _FIRST_PAUSE)
            self._window_start = now
            self._window_fill = fill
        elif now - self._window_start >= _WINDOW:
            safe_pause = (now - self._window_start) * _SAFE_FILL / self._window_fill
            self._pause = min(safe_pause, 2 * self._pause + _FIRST_PAUSE, _LONGEST_PAUSE)
            self._window_start = now
            self._window_fill = 0
        return self._pause

    def after_rescue(self, fill: float) -> float:
        """The same, for a read at an unknown time in a long job. It counts toward the next read."""
        self._window_fill += fill
        return self._pause

    def rest(self) -> None:
        """Starts afresh because the socket was empty, since a burst may follow a calm."""
        self._pause = 0
        self._window_start = None
