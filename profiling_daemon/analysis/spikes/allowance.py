"""Limits how often something may happen, while letting a burst through."""


class Allowance:
    """A token bucket. It starts with `burst` tokens, and regains one in each `interval_ns`."""

    def __init__(self, burst: int, interval_ns: int) -> None:
        self._burst = burst
        self._interval_ns = interval_ns
        self._tokens: float = burst
        self._now_ns = 0

    @property
    def is_full(self) -> bool:
        return self._tokens >= self._burst

    @property
    def has_token(self) -> bool:
        return self._tokens >= 1

    def advance(self, now_ns: int) -> None:
        """Takes the time. It may go back, as the clock of a machine does that has restarted."""
        regained = max(now_ns - self._now_ns, 0) / self._interval_ns
        self._tokens = min(self._tokens + regained, self._burst)
        self._now_ns = now_ns

    def spend(self, tokens: float = 1) -> None:
        """Spends tokens, even those that it has yet to regain."""
        self._tokens -= tokens
