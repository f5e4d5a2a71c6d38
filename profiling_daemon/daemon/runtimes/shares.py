"""Divides what all runtimes draw on between users, so that nobody can leave the others with nothing.

A user may hold a fixed part of whatever the other users leave. With a half, and 65,536 counter ids, the first user can
take 32,768, the second 16,384, and so on. Nothing is taken back: a user who is past their share only cannot grow.
"""

from collections import Counter

from profiling_daemon.daemon.config import Limits
from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.catalog import MAX_DIRECTORY_SIZE
from protocol.packets import MAX_UID


class Supply:
    """One thing of which there is only so much. `what` names it in the plural."""

    def __init__(self, what: str, capacity: int, percent: int) -> None:
        self._what = what
        self._capacity = capacity
        self._percent = percent
        self._total = 0
        self._by_user: Counter[int] = Counter()
        self._by_holder: dict[object, int] = {}

    def share_of(self, uid: int) -> int:
        others = self._total - self._by_user[uid]
        return max(0, self._capacity - others) * self._percent // 100

    def is_overdrawn(self, uid: int) -> bool:
        return self._by_user[uid] > self.share_of(uid)

    def check(self, uid: int) -> None:
        """Raises `ProfilingError` if the user holds more than their share."""
        if self.is_overdrawn(uid):
            raise ProfilingError(
                f"its user would have more than their share of {self._what}, "
                f"which is {self.share_of(uid)} now (limits.user_share)"
            )

    def claim(self, uid: int, holder: object, amount: int) -> None:
        """Sets what one holder has. If that grew past the share, it is counted all the same, and this raises."""
        growth = amount - self._by_holder.pop(holder, 0)
        if amount:
            self._by_holder[holder] = amount
        self._total += growth
        self._by_user[uid] += growth
        if not self._by_user[uid]:
            del self._by_user[uid]
        if growth > 0:
            self.check(uid)

    def release(self, uid: int, holder: object) -> None:
        self.claim(uid, holder, 0)


class Shares:
    def __init__(self, limits: Limits) -> None:
        self.counters = Supply("counter ids", MAX_UID + 1, limits.user_share)
        self.devices = Supply("device ids", MAX_UID, limits.user_share)
        self.counter_sets = Supply("counter set ids", MAX_UID, limits.user_share)
        self.directory = Supply("bytes of directory", MAX_DIRECTORY_SIZE, limits.user_share)
        self.memory = Supply(
            "bytes of limits.runtime_memory", limits.runtime_memory, limits.user_share
        )

    def release_directory(self, uid: int, holder: object) -> None:
        for supply in (self.counters, self.devices, self.counter_sets, self.directory):
            supply.release(uid, holder)
