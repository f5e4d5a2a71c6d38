"""The plants that a program makes itself, in the middle of an inference."""

import gc
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.planted.plants import Plant

STALL_SECONDS = 0.08
_FRESH_BYTES = 96 << 20
_LIVE_OBJECTS = 1_500_000


class Trouble:
    def __init__(self):
        self._cache = [[] for _ in range(_LIVE_OBJECTS)]  # what makes a service's full collections slow
        self._other_thread = ThreadPoolExecutor(1)
        self._other_thread.submit(gc.collect).result()

    def make(self, plant, work):
        """`work` is a piece of the program's usual computing."""
        match plant:
            case Plant.SLEEP:
                time.sleep(STALL_SECONDS)
            case Plant.BUSY_THREAD:
                self._other_thread.submit(compute)
            case Plant.COLLECTION:
                self._other_thread.submit(gc.collect)
            case Plant.FRESH_MEMORY:
                pages = mmap.mmap(-1, _FRESH_BYTES, flags=mmap.MAP_PRIVATE)
                np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] = 1
            case Plant.EXTRA_WORK:
                _repeat(work)


def compute():
    """Holds the interpreter's lock for some milliseconds at a time, as parsing or sorting does."""
    _repeat(lambda: sum(range(1_000_000)))


def _repeat(work):
    end = time.thread_time() + STALL_SECONDS
    while time.thread_time() < end:
        work()
