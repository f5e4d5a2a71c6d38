"""Finds the time in which an inference that shares its thread surely had that thread to itself.

Nothing tells us when a thread switches tasks, only how often it has. So the count is read wherever
one of the inference's spans starts or ends, and a stretch with the same count at both ends is held:

    request   |-------------------------|
    layers     |-lookup-| |----model---|
    switches  7 7       9 9            9 9
    held      ==         ================
"""

import ctypes


class Tenure:
    """That of one inference. It keeps its thread's count only to know that thread again."""

    __slots__ = ("_count", "_marked_at", "_switches", "held_ns")

    def __init__(self, switches: ctypes.c_uint32, start: int) -> None:
        self.held_ns = 0
        self._switches = switches
        self._count = switches.value
        self._marked_at = start

    def mark(self, switches: ctypes.c_uint32, now: int) -> None:
        """Takes the calling thread's count of switches. That of another thread tells nothing."""
        if switches is self._switches:
            count = switches.value
            if count == self._count:
                self.held_ns += now - self._marked_at
            self._count = count
            self._marked_at = now
