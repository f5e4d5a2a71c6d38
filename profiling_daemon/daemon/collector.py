"""Chooses the moment for a full garbage collection, which can take over 10 ms without a break.

It is harmless while no timeline is on, since a socket holds seconds of counter values. Otherwise it
waits for as long as memory allows.
"""

import gc
import sys
from collections.abc import Callable

_YOUNG_OBJECTS = 500
# Before their survivors are collected once more. With Python's 10, that takes over 2 ms.
_YOUNG_COLLECTIONS = 2
_NEVER = 2**31 - 1
_WORTHWHILE_GROWTH = 1.25  # of the number of objects since the last full collection
_URGENT_GROWTH = 2
_URGENT_DEPARTED_BYTES = 64 << 20


class Collector:
    """Young objects are still collected by Python itself.

    `departed_bytes` gives the memory of all runtimes that have left, which may lie in a few large
    objects.
    """

    def __init__(self, is_harmless: Callable[[], bool], departed_bytes: Callable[[], int]) -> None:
        gc.freeze()  # a full collection would otherwise walk every module
        gc.set_threshold(_YOUNG_OBJECTS, _YOUNG_COLLECTIONS, _NEVER)
        self._is_harmless = is_harmless
        self._departed_bytes = departed_bytes
        self._blocks_before = 0
        self._departed_before = 0
        self._promotions = 0
        self._note_state()

    def collect_if_due(self) -> None:
        newly_departed = self._departed_bytes() - self._departed_before
        if newly_departed > _URGENT_DEPARTED_BYTES or self._has_grown():
            gc.collect()
            self._note_state()

    def _has_grown(self) -> bool:
        promotions = _promotions()
        if promotions == self._promotions:  # nothing has grown old, so spare the counting
            return False
        self._promotions = promotions
        growth = _WORTHWHILE_GROWTH if self._is_harmless() else _URGENT_GROWTH
        return sys.getallocatedblocks() >= growth * self._blocks_before

    def _note_state(self) -> None:
        self._blocks_before = sys.getallocatedblocks()
        self._departed_before = self._departed_bytes()
        self._promotions = _promotions()


def _promotions() -> int:
    """Returns how often objects have joined the oldest generation since it was last collected."""
    _young, _middle, oldest = gc.get_count()
    return oldest
