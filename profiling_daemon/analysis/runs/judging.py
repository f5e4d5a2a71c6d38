"""Says what changed between two sets of runs, with few false alarms.

The problem: runs differ from each other by more than anything within one run shows. A comparison
also has hundreds of rows, and is looked at several times while its runs come in. Each row and each
look is another chance for a false alarm.

The plan:

1. Each run gives one figure for a row, such as the median time of a layer.
2. A t interval is put around the mean difference of the figures' logarithms. Runs that were taken
   in turns are paired, which cancels the machine's drift.
3. The risk that any interval misses is 5% in all. It is divided among the looks (alpha spending),
   and then among the rows (Bonferroni).

For example, the look at 20 pairs gets 70% of that risk, and the inferences get 70% of that. With
one network, its interval is thus a 97.55% one. Each of 100 layers gets a 99.995% one.

A look's share depends on the number of runs alone, not on the limit. So whoever reads the same runs
later comes to the same verdict.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import NamedTuple

from profiling_daemon.analysis.runs.student import critical_value

CONFIDENCE = 0.95  # that all intervals hold, at all looks
FEWEST_RUNS = 3  # on each side
# A machine with two speeds gives the slow one to the same side in 5 pairs of 5 too often, and a t
# test then sees no noise at all. So nothing is decided early on fewer pairs than this.
FIRST_LOOK = 8

# By number of runs. A doubtful comparison goes on to the usual limit, so that look gets the most.
# Each further look comes at twice the runs, and takes half of what is left.
_SHARE_OF_LOOK = {FIRST_LOOK: 0.1, 14: 0.1, 20: 0.7}
# Runs are taken to differ by at least this much. With a coarse clock they may all give one figure.
_LEAST_DEVIATION = 0.005
_WIDEST_MARGIN = math.log(1000)  # an interval that reaches further has no upper end worth telling
_SMALL_CHANGE = 0.05  # without a threshold, ruling this out is a clear answer


class Family(Enum):
    """Rows that divide a share of the risk, so that many layers do not blunt the few networks."""

    INFERENCES = auto()
    TYPES = auto()
    LAYERS = auto()


_SHARE_OF_FAMILY = {Family.INFERENCES: 0.7, Family.TYPES: 0.15, Family.LAYERS: 0.15}


@dataclass(frozen=True, slots=True)
class Measure:
    """One statistic of one row, in nanoseconds, for each run. None is for a run that lacks it."""

    family: Family
    old: Sequence[float | None]
    new: Sequence[float | None]
    least_ns: float = 0  # growth of up to this is never held against it
    gates: bool = True  # if not, it is only shown, and divides a risk only with its like


@dataclass(frozen=True, slots=True)
class Judgement:
    """What became of a measure. Changes are fractions of the old time."""

    status: str  # slower, faster, same or unjudged
    old_ns: int | None  # the geometric mean of the runs
    new_ns: int | None
    change: float | None
    low: float | None = None
    high: float | None = None  # None beside a `low` if it is unbounded
    regression: bool = False  # it is slower, and its change is past the threshold
    inconclusive: bool = False


@dataclass(frozen=True, slots=True)
class Verdict:
    judgements: list[Judgement]  # in the order of the measures
    clear: bool  # more runs are not needed


class _Estimate(NamedTuple):
    """A difference of logarithms, and how well it is known."""

    difference: float
    standard_error: float
    freedom: int


def method(paired: bool) -> str:
    """What to call the method, in a line of output."""
    test = "paired" if paired else "unpaired"
    return f"{test} t intervals on logarithms, with alpha spending and Bonferroni's correction"


def is_look(pairs: int) -> bool:
    """Whether a comparison may be judged at this many pairs, and then go on."""
    return _look_for(pairs)[0] == pairs


def judge(measures: Sequence[Measure], paired: bool, threshold: float | None) -> Verdict:
    """Judges all the measures of one comparison. `threshold` is a fraction of the old time."""
    sizes = Counter((measure.family, measure.gates) for measure in measures)
    judgements = []
    for measure in measures:
        _, share_of_look = _look_for(min(len(measure.old), len(measure.new)))
        risk_of_family = (1 - CONFIDENCE) * share_of_look * _SHARE_OF_FAMILY[measure.family]
        risk = risk_of_family / sizes[measure.family, measure.gates]
        judgements.append(_judge_one(measure, paired, risk, threshold))
    gating = [pair for pair in zip(measures, judgements, strict=True) if pair[0].gates]
    if threshold is None:
        return Verdict(judgements, _is_change_clear(gating))
    return Verdict(judgements, _is_gate_clear(gating, threshold))


def _look_for(runs: int) -> tuple[int, float]:
    """The first look at this many runs or more, and its share of the risk.

    A comparison that ends between two looks never reaches the later one, so it can use its share.
    """
    for look, share in _SHARE_OF_LOOK.items():
        if runs <= look:
            return look, share
    look = max(_SHARE_OF_LOOK)
    share = 1 - sum(_SHARE_OF_LOOK.values())
    while look < runs:
        look *= 2
        share /= 2
    return look, share


def _judge_one(measure: Measure, paired: bool, risk: float, threshold: float | None) -> Judgement:
    whole_pairs = _whole_pairs(measure) if paired else []
    old = _logarithms([before for before, _ in whole_pairs] or measure.old)
    new = _logarithms([after for _, after in whole_pairs] or measure.new)
    old_ns = round(math.exp(fmean(old))) if old else None
    new_ns = round(math.exp(fmean(new))) if new else None
    if old_ns is None or new_ns is None:
        return Judgement("unjudged", old_ns, new_ns, change=None)

    change = math.expm1(fmean(new) - fmean(old))
    bar = _bar(measure, old_ns, threshold)
    if min(len(old), len(new)) < FEWEST_RUNS:
        return Judgement("unjudged", old_ns, new_ns, change, inconclusive=change > bar)

    estimate = _paired(old, new) if whole_pairs else _unpaired(old, new)
    margin = critical_value(risk, estimate.freedom) * estimate.standard_error
    low = math.expm1(estimate.difference - margin)
    high = math.expm1(estimate.difference + margin) if margin < _WIDEST_MARGIN else math.inf
    status = "slower" if low > 0 else "faster" if high < 0 else "same"
    regression = status == "slower" and change > bar
    # Among hundreds of layers, some always have wide intervals. Those are no cause for doubt.
    feared = high if measure.family is Family.INFERENCES else change
    return Judgement(
        status,
        old_ns,
        new_ns,
        change,
        low,
        high=high if math.isfinite(high) else None,
        regression=regression,
        inconclusive=feared > bar and not regression,
    )


def _whole_pairs(measure: Measure) -> list[tuple[float | None, float | None]]:
    return [pair for pair in zip(measure.old, measure.new, strict=True) if None not in pair]


def _logarithms(figures: Sequence[float | None]) -> list[float]:
    return [math.log(max(figure, 1)) for figure in figures if figure is not None]


def _paired(old: list[float], new: list[float]) -> _Estimate:
    differences = [after - before for before, after in zip(old, new, strict=True)]
    error = math.sqrt(_variance_of_mean(differences))
    return _Estimate(fmean(differences), error, len(differences) - 1)


def _unpaired(old: list[float], new: list[float]) -> _Estimate:
    """Welch's statistic. The smaller side's degrees of freedom are safe, whatever the variances."""
    error = math.sqrt(_variance_of_mean(old) + _variance_of_mean(new))
    return _Estimate(fmean(new) - fmean(old), error, min(len(old), len(new)) - 1)


def _variance_of_mean(values: list[float]) -> float:
    mean = fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return max(variance, _LEAST_DEVIATION**2) / len(values)


def _bar(measure: Measure, old_ns: int, threshold: float | None) -> float:
    """The change that a measure must pass to be a regression."""
    if threshold is None or not measure.gates:
        return math.inf
    return max(threshold, measure.least_ns / old_ns)


def _is_gate_clear(gating: list[tuple[Measure, Judgement]], threshold: float) -> bool:
    """Whether one interval lies wholly past its bar, or all lie wholly short of theirs."""
    all_are_short = True
    for measure, judgement in gating:
        if judgement.low is None or judgement.old_ns is None:
            all_are_short &= not judgement.inconclusive
            continue
        bar = _bar(measure, judgement.old_ns, threshold)
        if judgement.low > bar:
            return True
        all_are_short &= judgement.high is not None and judgement.high <= bar
    return all_are_short


def _is_change_clear(gating: list[tuple[Measure, Judgement]]) -> bool:
    """Whether each network has changed, or cannot have changed by much."""
    for measure, judgement in gating:
        if measure.family is Family.INFERENCES and judgement.status == "same":
            if judgement.low is None or judgement.high is None:
                return False
            if max(-judgement.low, judgement.high) > _SMALL_CHANGE:
                return False
    return True
