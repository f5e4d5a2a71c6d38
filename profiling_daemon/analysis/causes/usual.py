"""What a usual inference is like, and what one with a given input is like.

An inference is judged against its *peers*. Those are a sample of its network's inferences, or,
if a numeric attribute predicts latency, the ones with about its value of that attribute:

    tokens      16    16    16    512   16    500   16    520
    took (ms)   5     5     35    80    5     79    5     130
                            ^ 30 more than its peers      ^ 75 for its input, and 50 more than that
"""

import functools
from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.causes.inferences import Fact, Inferences, Key, Mask
from profiling_daemon.analysis.causes.reasoning import Readings
from profiling_daemon.analysis.model import NONE, Attribute, Ints
from protocol.vocabulary import Evidence

_LEAST_EXCESS_NS = 1_000_000
_LONG_EXCESS_NS = 10_000_000  # stands out without doubling the latency, if it adds a quarter
_DEVIATIONS = 6  # median absolute deviations that are still ordinary jitter

_SIMILAR = 1.25  # inputs are alike while their sizes are within this factor
_NOTABLE_CHANGE = 0.1  # of the median; an attribute that changes latency by less predicts nothing
_ENOUGH_PEERS = 4
_MAX_PEERS = 32
_FEWEST_FOR_TREND = 9
_INPUT_SIZE = "input_size"  # the adapters' own, which is a size even if it grows with time
_OF_ANY_THREAD = (Evidence.GC, Evidence.OWN_GC)


def median(values: Ints) -> int:
    """The lower of the middle values, as the report's p50 is."""
    middle = (len(values) - 1) // 2
    return int(np.partition(values, middle)[middle])


def least_excess(usual_ns: int) -> int:
    """How much longer than usual an inference must take to stand out, in the steadiest run."""
    return max(_LEAST_EXCESS_NS, min(usual_ns, max(_LONG_EXCESS_NS, usual_ns // 4)))


@dataclass(frozen=True)
class Peers:
    """The inferences that one is judged against."""

    table: Inferences
    expected_ns: int
    attribute: Attribute | None = None  # by which they were chosen
    is_trend: bool = False  # none has such an input, so `expected_ns` comes from a line

    @functools.cached_property
    def limit_ns(self) -> int:
        """The duration from which an inference stands out among them."""
        durations = self.table[Fact.DURATION]
        deviation_ns = median(np.abs(durations - median(durations)))
        return self.expected_ns + max(least_excess(self.expected_ns), _DEVIATIONS * deviation_ns)

    @functools.cached_property
    def readings(self) -> Readings:
        """The median of each kind of evidence. A producer may have read it on only a few.

        A thread's readings are of those that had it alone, unless most shared it.
        """
        durations = self.table[Fact.DURATION]
        is_ordinary = durations <= _SIMILAR * median(durations)
        is_shared = is_ordinary & (self.table[Evidence.SHARED] == 1)
        is_alone = is_ordinary & (self.table[Evidence.SHARED] == 0)
        is_like_most = is_shared if is_shared.sum() > is_alone.sum() else is_ordinary & ~is_shared
        evidence = {}
        for kind in Evidence:
            values = self.table[kind][is_ordinary if kind in _OF_ANY_THREAD else is_like_most]
            known = values[values != NONE]
            if len(known) >= min(_ENOUGH_PEERS, is_ordinary.sum()):
                evidence[kind] = median(known)
        if self.is_trend and Evidence.CPU in evidence:
            # The time that the line adds is computing, as far as theirs is.
            theirs_ns = max(median(durations), 1)
            evidence[Evidence.CPU] = evidence[Evidence.CPU] * self.expected_ns // theirs_ns
        return Readings(self.expected_ns, evidence)

    @functools.cached_property
    def with_layers(self) -> Inferences:
        """The few whose layers stand for all: those nearest the expected time."""
        rows = np.flatnonzero(self.table[Fact.BETWEEN_LAYERS] != NONE)
        distances = np.abs(self.table[Fact.DURATION][rows] - self.expected_ns)
        return self.table.rows(rows[np.argsort(distances, kind="stable")[:_MAX_PEERS]])


class Usual:
    """A network's ordinary inferences.

    `sample` is a fair sample of them. `varied` may add more of those with rare inputs, as long as
    none was chosen for its duration.
    """

    def __init__(self, sample: Inferences, varied: Inferences, median_ns: int) -> None:
        self.overall = Peers(sample, median_ns)
        self.median_ns = median_ns
        self._varied = varied

    @functools.cached_property
    def idle_ns(self) -> int:
        """The usual time between inferences."""
        idle = self.overall.table[Fact.IDLE]
        return median(idle[idle != NONE]) if (idle != NONE).any() else 0

    def is_specially_profiled(self, table: Inferences, row: int) -> bool:
        """Whether an inference paid for having its layers timed, whereas most did not."""
        return table.fact(Fact.PROFILED, row) == 1 and not self._most_are_profiled

    def peers(self, table: Inferences, row: int) -> Peers:
        """The inferences that are most like one, as far as that bears on its time."""
        others = self._varied[Fact.ID] != table.fact(Fact.ID, row)
        found = []
        for attribute, typical in self._sizes.items():
            value = int(table[attribute][row])
            if value != NONE and not typical / _SIMILAR < value < typical * _SIMILAR:
                peers = self._by_input(attribute, value, others)
                if peers and self._follows_input(peers, attribute, value, others):
                    found.append(peers)
        return max(found, key=lambda peers: peers.expected_ns, default=self.overall)

    def profiled_peers(self, table: Inferences, row: int) -> Peers | None:
        """The other inferences that had their layers timed."""
        others = self._varied[Fact.ID] != table.fact(Fact.ID, row)
        rows = np.flatnonzero(others & (self._varied[Fact.PROFILED] == 1))
        return self._peers_at(rows, None) if len(rows) else None

    def is_unmatched(self, table: Inferences, row: int) -> bool:
        """Whether an inference has a number that is much larger than any other's."""
        others = self._varied[Fact.ID] != table.fact(Fact.ID, row)
        for attribute in self._sizes:
            values = self._varied[attribute]
            known = values[others & (values != NONE)]
            value = int(table[attribute][row])
            if len(known) and value != NONE and value > 2 * int(known.max()) > 0:
                return True
        return False

    @functools.cached_property
    def _most_are_profiled(self) -> bool:
        sample = self.overall.table
        return 2 * int((sample[Fact.PROFILED] == 1).sum()) > len(sample)

    @functools.cached_property
    def _sizes(self) -> dict[Attribute, int]:
        """The attributes that may be sizes, each with its median."""
        sample = self.overall.table
        sizes = {}
        for attribute in self._varied.numbers():
            is_known = sample[attribute] != NONE
            values = sample[attribute][is_known]
            starts = sample[Fact.START][is_known]
            if len(values) and (attribute.name == _INPUT_SIZE or not _is_counter(values, starts)):
                sizes[attribute] = median(values)
        return sizes

    @functools.cached_property
    def _unhindered(self) -> Inferences:
        """`varied`, as if none had waited more than usual for a core or for others' collections."""
        table = self._varied
        usual = self.overall.readings.evidence
        waits = table[Evidence.CPU_WAIT]
        has_wait = (waits != NONE) & (table[Evidence.SHARED] != 1)
        waits_over = np.where(has_wait, waits - usual.get(Evidence.CPU_WAIT, 0), 0).clip(min=0)
        collections = table[Evidence.GC]
        has_collections = (collections != NONE) & (table[Evidence.OWN_GC] != NONE)
        usual_ns = usual.get(Evidence.GC, 0) - usual.get(Evidence.OWN_GC, 0)
        collections_over = collections - table[Evidence.OWN_GC] - usual_ns
        collections_over = np.where(has_collections, collections_over, 0).clip(min=0)
        changed: dict[Key, Ints] = {
            Fact.DURATION: (table[Fact.DURATION] - waits_over - collections_over).clip(min=0),
            Evidence.CPU_WAIT: waits - waits_over,
            Evidence.GC: collections - collections_over,
        }
        return Inferences({**table.columns, **changed})

    def _peers_at(self, rows: Ints, attribute: Attribute | None) -> Peers:
        table = self._unhindered.rows(rows)
        return Peers(table, median(table[Fact.DURATION]), attribute)

    def _by_input(self, attribute: Attribute, value: int, others: Mask) -> Peers | None:
        values = self._varied[attribute]
        known = np.flatnonzero(others & (values != NONE))
        distances = np.abs(values[known].astype(np.float64) - value)
        nearest = np.argsort(distances, kind="stable")[:_MAX_PEERS]
        same = known[distances == 0]
        if len(same) >= _ENOUGH_PEERS:
            return self._peers_at(same, attribute)
        similar = nearest[distances[nearest] <= abs(value) * (1 - 1 / _SIMILAR)]
        if len(similar):
            return self._peers_at(known[similar], attribute)
        expected_ns = _trend_at(values[known], self._unhindered[Fact.DURATION][known], value)
        if expected_ns is None:
            return None
        return Peers(self._unhindered.rows(known[nearest]), expected_ns, attribute, is_trend=True)

    def _follows_input(self, peers: Peers, attribute: Attribute, value: int, others: Mask) -> bool:
        """Whether peers differ from the median as their size would have it, and not by chance."""
        change_ns = peers.expected_ns - self.median_ns
        if value < self._sizes[attribute]:
            return -change_ns > _NOTABLE_CHANGE * self.median_ns
        if change_ns <= _NOTABLE_CHANGE * self.median_ns:
            return False
        values = self._varied[attribute]
        larger = self._unhindered[Fact.DURATION][others & (values >= value) & (values != NONE)]
        return len(larger) < _ENOUGH_PEERS or median(larger) >= self.median_ns + change_ns // 2


def _is_counter(values: Ints, starts: Ints) -> bool:
    """Whether a number just rises with time. Near values then mean near times, not like inputs."""
    if 2 * len(np.unique(values)) <= len(values):
        return False
    steps = np.diff(values[np.argsort(starts, kind="stable")])
    # With several threads, requests begin a little out of order.
    by_value = np.argsort(np.argsort(values, kind="stable"))
    by_time = np.argsort(np.argsort(starts, kind="stable"))
    return bool((steps >= 0).all() or np.abs(by_value - by_time).mean() < len(values) / 10)


def _trend_at(sizes: Ints, durations: Ints, size: int) -> int | None:
    """The time that a straight line gives a size, if larger inputs clearly take longer."""
    if len(sizes) < _FEWEST_FOR_TREND:
        return None
    low, high = np.percentile(sizes, [33, 67], method="lower")
    is_small = sizes <= low
    is_large = (sizes >= high) & ~is_small
    if min(is_small.sum(), is_large.sum()) < _FEWEST_FOR_TREND // 3:
        return None
    small_ns = median(durations[is_small])
    large_ns = median(durations[is_large])
    overlap = np.percentile(durations[is_small], 75) >= np.percentile(durations[is_large], 25)
    if overlap or large_ns < _SIMILAR * small_ns:
        return None
    large_size = median(sizes[is_large])
    slope = (large_ns - small_ns) / (large_size - median(sizes[is_small]))
    return min(max(round(large_ns + slope * (size - large_size)), 0), NONE // 2)
