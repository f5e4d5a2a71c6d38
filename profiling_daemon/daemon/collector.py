"""Chooses the moment for a full garbage collection, which nothing can interrupt and which can take over 10 ms."""

import gc
import sys
from collections.abc import Callable

_NEVER = 2**31 - 1
_WORTHWHILE_GROWTH = 1.25  # of the number of objects since the last full collection
_URGENT_GROWTH = 2


class Collector:
    """Young objects are still collected by Python, a few thousand at a time. `is_calm` says that no timeline flows."""

    def __init__(self, is_calm: Callable[[], bool]) -> None:
        gc.freeze()  # a full collection would otherwise walk every module
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
        self._is_calm = is_calm
        self._blocks = sys.getallocatedblocks()
        self._promotions = gc.get_count()[2]

    def collect_if_due(self) -> None:
        promotions = gc.get_count()[2]
        if promotions == self._promotions:  # nothing has grown old since the last look
            return
        self._promotions = promotions
        growth = _WORTHWHILE_GROWTH if self._is_calm() else _URGENT_GROWTH
        if sys.getallocatedblocks() >= growth * self._blocks:
            gc.collect()
            self._blocks = sys.getallocatedblocks()
            self._promotions = 0
