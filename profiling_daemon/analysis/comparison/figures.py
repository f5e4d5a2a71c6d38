"""A run's median, p99 and mean, each with how far chance may have moved it within that run."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean, median, quantiles
from typing import NamedTuple

from profiling_daemon.analysis.statistics import Distribution

STATISTICS = ("p50", "p99", "mean")
FEWEST_EXECUTIONS = 5  # fewer say nothing about noise
FEWEST_FOR_A_TAIL = 100  # of fewer, p99 is just the slowest
_BLOCKS = 8  # a run is cut into this many, to see how far a figure wanders
_SIGMAS = 3
_MAD_TO_SIGMA = 1.4826  # from a median absolute deviation to a standard one, for a normal spread
_TAIL = 0.01


class Margins(NamedTuple):
    """How far the true figure may lie from the measured one."""

    below_ns: float
    above_ns: float


class Figure(NamedTuple):
    ns: int
    margins: Margins | None  # None with too few executions


def figures_of(values: Distribution, steady: Distribution | None = None) -> dict[str, Figure]:
    """Each statistic's figure. `steady` is the same values without a cold first one."""
    p50_ns, p99_ns = values.percentiles([50, 99])
    mean_ns = round(values.total / values.count)
    of_median = None
    of_mean = None
    of_tail = None
    if values.count >= FEWEST_EXECUTIONS:
        blocks = _blocks(values.thinned)
        of_median = _margins_of_median(values, blocks)
        of_mean = _margins_of_mean(blocks)
    if values.count >= FEWEST_FOR_A_TAIL:
        of_tail = _margins_of_tail(steady or values, p99_ns)
    return {
        "p50": Figure(p50_ns, of_median),
        "p99": Figure(p99_ns, of_tail),
        "mean": Figure(mean_ns, of_mean),
    }


def _blocks(values: Sequence[int]) -> list[Sequence[int]]:
    """Neighbouring executions are alike, so noise shows only between long blocks."""
    count = min(_BLOCKS, len(values))
    size, longer_blocks = divmod(len(values), count)
    bounds = [block * size + min(block, longer_blocks) for block in range(count + 1)]
    return [values[first:past] for first, past in itertools.pairwise(bounds)]


def _margins_of_median(values: Distribution, blocks: list[Sequence[int]]) -> Margins:
    medians = [median(block) for block in blocks]
    middle = median(medians)
    between_blocks = _MAD_TO_SIGMA * median([abs(each - middle) for each in medians])
    low, _, high = quantiles(values.thinned, method="inclusive")
    of_sampling = (high - low) / math.sqrt(values.count)
    margin_ns = _SIGMAS * max(between_blocks, of_sampling)
    return Margins(margin_ns, margin_ns)


def _margins_of_mean(blocks: list[Sequence[int]]) -> Margins:
    """One outlier moves a mean, so it must widen the margins too: no robust deviation here."""
    means = [fmean(block) for block in blocks]
    middle = fmean(means)
    variance = sum((each - middle) ** 2 for each in means) / (len(means) - 1)
    margin_ns = _SIGMAS * math.sqrt(variance)
    return Margins(margin_ns, margin_ns)


def _margins_of_tail(values: Distribution, p99_ns: int) -> Margins:
    """How many values lie above the true p99 is binomial, which gives a range of ranks."""
    rank = values.count * (1 - _TAIL)
    spread = _SIGMAS * math.sqrt(values.count * _TAIL * (1 - _TAIL))
    ranks = [math.floor(rank - spread), min(math.ceil(rank + spread), values.count)]
    low_ns, high_ns = values.at_ranks(ranks)
    return Margins(max(p99_ns - low_ns, 0), max(high_ns - p99_ns, 0))
