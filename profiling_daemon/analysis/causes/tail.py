"""A network's slow inferences taken together, and their part of the report's document."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from profiling_daemon.analysis.causes.explanation import (
    Cause,
    SlowInference,
    busiest,
    largest_first,
    neighbour_documents,
)

_Item = TypeVar("_Item")
_NOTABLE_PART = 0.05  # of a time; less that is estimated does not make the whole so


def in_turns(items: Sequence[_Item], count: int, cause_of: Callable[[_Item], str]) -> list[_Item]:
    """Picks from items that are slowest first, and keeps that order.

    The causes take turns, so that a hundred long inputs cannot crowd out one stall.
    """
    turns: Counter[str] = Counter()
    ranked = []
    for position, item in enumerate(items):
        ranked.append((turns[cause_of(item)], position))
        turns[cause_of(item)] += 1
    picked = sorted(position for _, position in sorted(ranked)[:count])
    return [items[position] for position in picked]


@dataclass(frozen=True, slots=True)
class Tail:
    """The inferences of one network that stand out."""

    slow: Sequence[SlowInference] = ()  # slowest first
    listed: Sequence[SlowInference] = ()  # those that the report lists; only they have layers
    inferences: int = 0  # all of the network's
    is_cut: bool = False  # more stood out than were kept

    def document(self) -> dict[str, Any] | None:
        """Sums up the spikes. Large inputs and the first run count only if nothing else does."""
        later = [each for each in self.slow if each.cause is not Cause.FIRST_RUN]
        spikes = [each for each in later if not each.is_usual_for_input]
        members = spikes or later or self.slow
        if not members:
            return None
        causes: Counter[Cause] = Counter()
        for each in members:
            causes.update(each.causes)
        excess_ns = sum(causes.values())
        estimates: Counter[Cause] = Counter()
        for each in members:
            estimates.update({cause: each.causes[cause] for cause in each.estimated_causes})
        estimated = {
            cause: ns for cause, ns in estimates.items() if ns > _NOTABLE_PART * causes[cause]
        }
        return {
            "count": len(members),
            "at_least": self.is_cut,
            "share": len(members) / self.inferences,
            "excess_ns": excess_ns,
            "mean_excess_ns": excess_ns // len(members),
            "causes": {cause.value: ns for cause, ns in largest_first(causes).items()},
            "estimated": estimates.total() > _NOTABLE_PART * excess_ns,
            "estimated_causes": [cause.value for cause in largest_first(estimated)],
            "neighbours": _neighbours(members, causes[Cause.CPU_WAIT]),
            "larger_inputs": len(later) - len(spikes) if spikes else 0,
        }


def _neighbours(members: Sequence[SlowInference], waited_ns: int) -> list[dict[str, Any]]:
    """The busiest, each with the share of the waiting during which it ran."""
    ranked = busiest(itertools.chain.from_iterable(each.neighbours for each in members))
    documents = neighbour_documents(ranked)
    for document in documents:
        beside_ns = sum(
            each.causes[Cause.CPU_WAIT]
            for each in members
            if any(neighbour.pid == document["pid"] for neighbour in each.neighbours)
        )
        document["share"] = beside_ns / waited_ns
    return documents
