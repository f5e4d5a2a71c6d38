"""Brings a runtime's timestamps onto the daemon's clock, `CLOCK_MONOTONIC`."""

import time
from collections.abc import Callable

_OLDEST_NS = (
    10 * 10**9
)  # a timestamp this much older than its arrival, and than the last one, is on no clock of ours
_TRUSTED_NS = (
    10**8
)  # for this long after the clocks were compared, a timestamp this fresh is taken as it is
_TOLERANCE_NS = (
    1_000_000  # the two clocks drift apart; each change of the offset costs clients a packet
)


class RuntimeClock:
    """Builds of Arm NN differ in their clock, and do not say which they use.

    Nothing arrives before it was stamped, so a clock on which a timestamp lies in the future is ruled out. Of those
    that remain, the one on which it is youngest is taken.
    """

    def __init__(self) -> None:
        self.offset_ns = 0  # add it to a timeline's timestamps
        self.expects_backlog = False  # timestamps may be of any age
        self.clocks = [time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW]  # those not ruled out
        self.on_ruled_out: Callable[[], None] | None = None
        self._latest = 1 << 64  # the last timestamp that fitted
        self._known = False
        self._compared = 0

    def assume_ours(self) -> None:
        """For the Python library, whose spans may have waited any time for a daemon."""
        self.clocks, self._known, self._latest = [time.CLOCK_MONOTONIC], True, time.monotonic_ns()

    def convert(self, timestamp: int) -> int:
        """A counter's timestamp. One that fits no clock is replaced by the time of arrival."""
        now, ours = time.monotonic_ns(), timestamp + self.offset_ns
        if self._known and 0 <= now - ours <= _TRUSTED_NS and now - self._compared <= _TRUSTED_NS:
            return ours
        self._compared = now
        return timestamp + self.offset_ns if self._compare(timestamp) else time.monotonic_ns()

    def observe(self, timestamp: int) -> None:
        """A timeline's latest timestamp. If the first fits no clock, its arrival sets the offset."""
        if not self._compare(timestamp) and not self._known and not self.offset_ns:
            self.offset_ns = max(time.monotonic_ns() - timestamp, -(2**63))

    def _compare(self, timestamp: int) -> bool:
        ages = {clock: time.clock_gettime_ns(clock) - timestamp for clock in self.clocks}
        any_age = (
            self.expects_backlog or timestamp >= self._latest - _OLDEST_NS
        )  # then it is we who are late
        fitting = [
            clock for clock, age in ages.items() if age >= 0 and (age <= _OLDEST_NS or any_age)
        ]
        if not fitting:
            return False
        self.clocks, self._latest = [clock for clock, age in ages.items() if age >= 0], timestamp
        if len(self.clocks) < len(ages) and self.on_ruled_out:
            self.on_ruled_out()
        offset = 0
        if min(fitting, key=ages.__getitem__) == time.CLOCK_MONOTONIC_RAW:
            before, raw, after = (
                time.monotonic_ns(),
                time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW),
                time.monotonic_ns(),
            )
            if (
                self._known and after - before > _TOLERANCE_NS // 10
            ):  # we were preempted between the readings
                return True
            offset = (before + after) // 2 - raw
        if not self._known or abs(offset - self.offset_ns) > _TOLERANCE_NS:
            self.offset_ns, self._known = offset, True
        return True
