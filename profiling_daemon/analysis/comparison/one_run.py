"""Judges a change by the noise within the one run that each side has.

1. A figure has changed if it moved by more than the two sides' margins together, or by a factor of
   several.
2. That is a regression if it also grew past the user's threshold,
3. unless it would not have, but for the time that inferences waited for a core.
4. A network's mean or p99 passes only if the margins rule out growth past the threshold.

For example, a median that goes from 10 ms to 11 ms, with a margin of 0.3 ms on each side, is
slower: the bound is 0.42 ms. At a threshold of 5% it is inconclusive with margins of 1.5 ms, and
also if a usual inference waited for 0.8 ms.
"""

import math

from profiling_daemon.analysis.comparison.figures import Figure, Margins
from profiling_daemon.analysis.comparison.questions import (
    SEVERAL_TIMES,
    Answer,
    Question,
    is_several_times,
)
from profiling_daemon.analysis.comparison.sides import Track
from profiling_daemon.analysis.runs.judging import Family

METHOD = "the noise within each run"
# Whoever had the core also emptied its caches. So the time in which an inference did run is
# doubted too: of that, this much of the share that it waited.
_COLD_CACHES = 0.5


def answer(question: Question, threshold: float | None) -> Answer:
    [old] = question.old
    [new] = question.new
    if old is None or new is None:
        return Answer("unjudged", old.ns if old else None, new.ns if new else None)

    growth_ns = new.ns - old.ns
    change = new.ns / old.ns - 1 if old.ns else None
    bar_ns = max((threshold or 0) * old.ns, question.row.least_ns)
    is_gated = question.gates and threshold is not None
    is_past_bar = is_gated and growth_ns > bar_ns
    if old.margins is None or new.margins is None:
        return Answer("unjudged", old.ns, new.ns, change, inconclusive=is_past_bar, doubt="few")

    noise = Margins(
        below_ns=math.hypot(old.margins.above_ns, new.margins.below_ns),
        above_ns=math.hypot(old.margins.below_ns, new.margins.above_ns),
    )
    status = _status(question, old, new, noise)
    most_growth_ns = growth_ns + noise.above_ns
    may_be_past_bar = is_past_bar or (
        is_gated and _needs_proof(question) and most_growth_ns > bar_ns
    )
    doubt = None
    if status == "unjudged":
        doubt = "few"
    elif status == "slower" and _is_explained_by_waiting(question, old, new, bar_ns):
        doubt = "waited"
    elif may_be_past_bar and not (is_past_bar and status == "slower"):
        doubt = "noise"
    return Answer(
        status,
        old.ns,
        new.ns,
        change,
        low=max((growth_ns - noise.below_ns) / old.ns, -1) if old.ns else None,
        high=most_growth_ns / old.ns if old.ns else None,
        regression=is_past_bar and doubt is None,
        inconclusive=may_be_past_bar and doubt is not None,
        doubt=doubt,
        noise_ns=round(noise.below_ns),
        is_judged=True,
    )


def _needs_proof(question: Question) -> bool:
    """A few slow inferences decide a mean or a tail, so its measured value alone says little."""
    return question.row.family is Family.INFERENCES and question.statistic != "p50"


def _status(question: Question, old: Figure, new: Figure, noise: Margins) -> str:
    growth_ns = new.ns - old.ns
    direction = "slower" if growth_ns > 0 else "faster"
    if not -noise.above_ns <= growth_ns <= noise.below_ns:
        return direction
    if not is_several_times(old.ns, new.ns):
        return "same"
    # A handful of slow executions can multiply a tail or a mean, and those may be chance.
    lesser, greater = (old, new) if growth_ns > 0 else (new, old)
    assert greater.margins
    is_sure = greater.ns - greater.margins.below_ns >= SEVERAL_TIMES * lesser.ns
    return direction if is_sure or _has_median_multiplied(question, growth_ns) else "unjudged"


def _has_median_multiplied(question: Question, growth_ns: int) -> bool:
    """Whether the row's median changed by a factor of several, and in the same direction."""
    [old] = question.row.old
    [new] = question.row.new
    assert old
    assert new
    old_ns = old.figures["p50"].ns
    new_ns = new.figures["p50"].ns
    return is_several_times(old_ns, new_ns) and (new_ns > old_ns) == (growth_ns > 0)


def _is_explained_by_waiting(question: Question, old: Figure, new: Figure, bar_ns: float) -> bool:
    """Whether the growth is past the bar by no more than either side may have waited."""
    pair = question.row.pair
    is_multiplied = is_several_times(old.ns, new.ns)
    waited_ns = max(
        _waited_ns(question, pair.old, old, is_multiplied),
        _waited_ns(question, pair.new, new, is_multiplied),
    )
    growth_ns = new.ns - old.ns
    return waited_ns >= (growth_ns - bar_ns if growth_ns > bar_ns else growth_ns)


def _waited_ns(question: Question, side: Track, figure: Figure, is_multiplied: bool) -> float:
    """In which layer an inference waited is not known, so any one may have had all of the wait.

    That would excuse every small layer. So one whose median multiplied gets only its share.
    """
    share = side.waited(question.statistic)
    share += _COLD_CACHES * share * (1 - share)
    [inferences] = side.inferences
    if inferences is None or (is_multiplied and question.statistic == "p50"):
        return share * figure.ns
    whole_ns = share * inferences.figures[question.statistic].ns
    if question.row.family is not Family.LAYERS:
        return whole_ns
    [layer] = question.row.new
    assert layer
    return whole_ns / max(layer.calls, 1)
