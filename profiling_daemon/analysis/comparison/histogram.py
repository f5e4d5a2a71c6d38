"""Both sides' latencies in the same bins, for a plot.

Each run counts its latencies in fine steps that are the same for all runs, so that they can be
added up later, and joined into as many bins as a plot can show.
"""

import math
from collections import Counter

import numpy as np

from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.statistics import Distribution

_STEPS_PER_DOUBLING = 128
_MAX_BINS = 40


def steps_of(latencies: Distribution) -> Counter[int]:
    """How many latencies lie in each step."""
    values, counts = latencies.histogram()
    steps = np.floor(np.log2(values.clip(min=1)) * _STEPS_PER_DOUBLING).astype(np.int64)
    distinct, firsts = np.unique(steps, return_index=True)
    totals = np.add.reduceat(counts, firsts)
    return Counter(dict(zip(distinct.tolist(), totals.tolist(), strict=True)))


def distribution(old: Counter[int], new: Counter[int]) -> Document | None:
    """The bins' edges, and each side's counts. It is None if neither has a latency."""
    steps = old.keys() | new.keys()
    if not steps:
        return None
    lowest = min(steps)
    span = max(steps) + 1 - lowest
    width = math.ceil(span / _MAX_BINS)
    bins = math.ceil(span / width)

    def binned(side: Counter[int]) -> list[int]:
        counts = [0] * bins
        for step, count in side.items():
            counts[(step - lowest) // width] += count
        return counts

    edges = [2 ** ((lowest + edge * width) / _STEPS_PER_DOUBLING) for edge in range(bins + 1)]
    return {"edges_ns": edges, "old": binned(old), "new": binned(new)}
