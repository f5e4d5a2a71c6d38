"""Notices the program's next span or count, at the price of one attribute read on the others."""

from collections.abc import Callable


class Tripwire:
    """While it is `armed`, whoever records something calls `trip`, which is expected to disarm it."""

    __slots__ = ("armed", "trip")

    def __init__(self) -> None:
        self.armed = False
        self.trip: Callable[[], None] = lambda: None

    def touch(self) -> None:
        if self.armed:
            self.trip()
