"""A counter's samples over any length of time, in bounded memory.

When there are too many, they are added together in equal lengths of time. The newest and the
largest are spared, since those are the ones that a slow inference will ask about.
"""

import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.model import Ints

_MAX_SAMPLES = 1 << 15
_COARSEST_NS = 2 * 10**9  # a longer sample says nothing of a time that is a small part of it
_SMALL_PART = 0.1


class Window(NamedTuple):
    """The samples that overlap some time, added up."""

    start_ns: int
    end_ns: int
    total: float

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def rate(self) -> float:
        return self.total / self.length_ns


class History:
    """Amounts, each of which was counted between the end of the one before and its own."""

    def __init__(self, start_ns: int) -> None:
        self._times = array.array("q", [start_ns])  # one more than there are amounts
        self._amounts = array.array("d")
        self.has_counted = False

    @property
    def end_ns(self) -> int:
        return self._times[-1]

    def add(self, end_ns: int, amount: float) -> None:
        if end_ns <= self.end_ns:
            return
        self._times.append(end_ns)
        self._amounts.append(amount)
        self.has_counted = self.has_counted or amount > 0
        if len(self._amounts) > _MAX_SAMPLES:
            self._coarsen()

    def window(self, start_ns: int, end_ns: int) -> Window | None:
        """The samples around a time, or None if they do not reach its end or are too coarse."""
        if not self._times[0] < end_ns <= self.end_ns:
            return None
        times, amounts = self._arrays()
        past = int(times.searchsorted(end_ns))
        first = int(times.searchsorted(start_ns, side="right")) - 1
        first = min(max(first, 0), past - 1)
        if amounts[first:past].any():  # a sample of nothing is exact, however long it is
            longest_ns = max(_COARSEST_NS, (end_ns - start_ns) / _SMALL_PART)
            first += int(times[first + 1] - times[first] > longest_ns)
            past -= int(times[past] - times[past - 1] > longest_ns)
        if first >= past:
            return None
        return Window(int(times[first]), int(times[past]), float(amounts[first:past].sum()))

    def usual_rate(self, moments: Ints) -> float:
        """The median rate of the samples that cover some moments."""
        times, amounts = self._arrays()
        samples = times.searchsorted(moments[(times[0] < moments) & (moments <= times[-1])]) - 1
        if not len(samples):
            return 0
        rates = np.sort(amounts[samples] / (times[samples + 1] - times[samples]))
        return float(rates[(len(rates) - 1) // 2])

    def _arrays(self) -> tuple[Ints, NDArray[np.float64]]:
        return np.frombuffer(self._times, np.int64), np.frombuffer(self._amounts, np.float64)

    def _coarsen(self) -> None:
        times, amounts = self._arrays()
        is_spared = np.zeros(len(amounts), np.bool_)
        is_spared[np.argsort(amounts / np.diff(times), kind="stable")[-_MAX_SAMPLES // 8 :]] = True
        is_spared[-_MAX_SAMPLES // 4 :] = True
        begins = is_spared | np.append(True, is_spared[:-1])
        length_ns = (times[-1] - times[0]) // (_MAX_SAMPLES // 4) + 1
        begins[1:] |= np.diff((times[:-1] - times[0]) // length_ns) > 0
        firsts = np.flatnonzero(begins)
        self._amounts = array.array("d", np.add.reduceat(amounts, firsts).tobytes())
        self._times = array.array("q", np.append(times[firsts], times[-1]).tobytes())
