"""Notices the program's next span or count, at the price of one attribute read on the others.

A forked child connects only when it first records something, and a pool's worker must know whether
a task has recorded anything. So the `Runtime` arms the tripwire, and is called at the next use.
"""

from collections.abc import Callable


class Tripwire:
    """While it is `armed`, whoever records something calls `trip`, which may disarm it."""

    __slots__ = ("armed", "trip")

    def __init__(self) -> None:
        self.armed = False
        self.trip: Callable[[], None] = lambda: None

    def touch(self) -> None:
        """Trips it if it is armed. The hottest callers do the same without this call."""
        if self.armed:
            self.trip()
