"""Brings a runtime's timestamps onto the daemon's clock, `CLOCK_MONOTONIC`.

Builds of Arm NN stamp with that clock or with `CLOCK_MONOTONIC_RAW`, and do not say which. The two
drift apart. Nothing arrives before it was stamped, so a clock on which a timestamp lies in the
future is ruled out for good. Of those that remain, the one on which it is youngest is taken.

    timestamp 100.000    MONOTONIC reads 100.142    age 142 ms
                         RAW       reads 100.001    age   1 ms    taken, with an offset of 141 ms
"""

import time
from collections.abc import Callable

# A timestamp this much older than its arrival, and than the last one, is on no clock of ours.
_OLDEST_NS = 10 * 10**9
# For this long after the clocks were compared, a timestamp this fresh is taken as it is.
_TRUSTED_NS = 10**8
# Each change of the offset costs clients a packet, so smaller drifts are left alone.
_TOLERANCE_NS = 1_000_000
_LOWEST_OFFSET_NS = -(2**63)  # that a `Source` packet can carry
_AFTER_ANY_TIMESTAMP = 1 << 64


class RuntimeClock:
    """What is known so far of one runtime's clock."""

    def __init__(self) -> None:
        self.offset_ns = 0  # add it to a timeline's timestamps
        self.expects_backlog = False  # timestamps may be of any age
        self.clocks = [time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW]  # those not ruled out
        self.on_ruled_out: Callable[[], None] | None = None
        self._last_fitting = _AFTER_ANY_TIMESTAMP
        self._offset_is_known = False
        self._compared_ns = 0

    def assume_ours(self) -> None:
        """Skips the search, for a producer that declares its clock. Its spans may be old."""
        self.clocks = [time.CLOCK_MONOTONIC]
        self._offset_is_known = True
        self._last_fitting = time.monotonic_ns()

    def convert(self, timestamp: int) -> int:
        """Converts a counter's timestamp. One that fits no clock becomes the time of arrival."""
        now = time.monotonic_ns()
        converted = timestamp + self.offset_ns
        is_fresh = 0 <= now - converted <= _TRUSTED_NS
        if self._offset_is_known and is_fresh and now - self._compared_ns <= _TRUSTED_NS:
            return converted
        self._compared_ns = now
        if self._compare(timestamp):
            return timestamp + self.offset_ns
        return time.monotonic_ns()

    def observe(self, timestamp: int) -> None:
        """Takes a timeline's timestamp. If the first fits no clock, its arrival sets the offset."""
        fits = self._compare(timestamp)
        if not fits and not self._offset_is_known and not self.offset_ns:
            self.offset_ns = max(time.monotonic_ns() - timestamp, _LOWEST_OFFSET_NS)

    def _compare(self, timestamp: int) -> bool:
        """Updates the clocks and the offset from a timestamp, and says whether it fits a clock."""
        ages = {clock: time.clock_gettime_ns(clock) - timestamp for clock in self.clocks}
        possible = [clock for clock, age in ages.items() if age >= 0]
        if not possible:
            return False
        youngest = min(possible, key=lambda clock: ages[clock])
        we_are_late = self.expects_backlog or timestamp >= self._last_fitting - _OLDEST_NS
        if ages[youngest] > _OLDEST_NS and not we_are_late:
            return False
        self.clocks = possible
        self._last_fitting = timestamp
        if len(possible) < len(ages) and self.on_ruled_out:
            self.on_ruled_out()
        self._follow(youngest)
        return True

    def _follow(self, clock: int) -> None:
        offset = 0
        if clock == time.CLOCK_MONOTONIC_RAW:
            before = time.monotonic_ns()
            raw = time.clock_gettime_ns(clock)
            after = time.monotonic_ns()
            was_preempted = after - before > _TOLERANCE_NS // 10
            if was_preempted and self._offset_is_known:
                return
            offset = (before + after) // 2 - raw
        if not self._offset_is_known or abs(offset - self.offset_ns) > _TOLERANCE_NS:
            self.offset_ns = offset
            self._offset_is_known = True
