"""Divides what all runtimes draw on between users, so that nobody leaves the others with nothing.

A user may hold a fixed part of whatever the other users leave. With a half, and 65,536 counter ids,
the first user can take 32,768, the second 16,384, and so on. Nothing is taken back: a user who is
past their share only cannot grow.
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
        """Sets what one holder has.

        If that has grown past the share, it is counted all the same, and this raises.
        """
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


class Places:
    """Counts admitted runtimes. One that is later held keeps its place, as it keeps its memory."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._uids: dict[object, int] = {}  # by holder

    def claim(self, uid: int, holder: object) -> None:
        """Takes a place, or raises `ProfilingError` if there is none."""
        uids = list(self._uids.values())
        if len(uids) >= self._limits.runtimes:
            raise ProfilingError(
                f"{len(uids)} runtimes are connected already, which is limits.runtimes"
            )
        if uids.count(uid) >= self._limits.runtimes_per_user:
            raise ProfilingError(
                f"its user has {self._limits.runtimes_per_user} runtimes, "
                "which is limits.runtimes_per_user"
            )
        self._uids[holder] = uid

    def release(self, holder: object) -> None:
        self._uids.pop(holder, None)


class Shares:
    """Everything that is divided."""

    def __init__(self, limits: Limits) -> None:
        percent = limits.user_share
        self.places = Places(limits)
        self.counters = Supply("counter ids", MAX_UID + 1, percent)
        self.devices = Supply("device ids", MAX_UID, percent)
        self.counter_sets = Supply("counter set ids", MAX_UID, percent)
        self.directory = Supply("bytes of directory", MAX_DIRECTORY_SIZE, percent)
        self.memory = Supply("bytes of limits.runtime_memory", limits.runtime_memory, percent)


class Account:
    """What one runtime holds. Each claim raises `ProfilingError` if it is too much.

    A plug-in is the administrator's own choice, so its account is `exempt`, and counts nothing.
    """

    def __init__(self, shares: Shares, uid: int, exempt: bool) -> None:
        self._shares = shares
        self._uid = uid
        self._exempt = exempt

    @property
    def is_out_of_memory(self) -> bool:
        return not self._exempt and self._shares.memory.is_overdrawn(self._uid)

    def check_memory(self) -> None:
        self._shares.memory.check(self._uid)

    def claim_place(self) -> None:
        if not self._exempt:
            self._shares.places.claim(self._uid, self)

    def claim(self, supply: Supply, amount: int) -> None:
        if not self._exempt:
            supply.claim(self._uid, self, amount)

    def release_directory(self) -> None:
        """Gives back what its counters took."""
        shares = self._shares
        for supply in (shares.counters, shares.devices, shares.counter_sets, shares.directory):
            supply.release(self._uid, self)

    def close(self) -> None:
        """Gives back everything."""
        self.release_directory()
        self._shares.memory.release(self._uid, self)
        self._shares.places.release(self)
