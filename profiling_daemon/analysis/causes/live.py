"""Explains slow inferences shortly after they end, in bounded memory.

Each is judged against the inferences before it. What is usual is worked out anew only at certain
counts, so that it is cheap, and so that it does not matter where a batch ends:

    inference     0-7     8-15    16-31   32-63   64-127   128-191   …   1024-1087
    is judged by  0-7     0-7     0-15    0-31    0-63     0-127         512-1023

A slow one then waits for the samples that cover its end.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace

import numpy as np

from profiling_daemon.analysis.causes.beginnings import Beginnings
from profiling_daemon.analysis.causes.explain import Case, Explainer, rivals_of
from profiling_daemon.analysis.causes.explanation import Cause, SlowInference
from profiling_daemon.analysis.causes.inferences import (
    Fact,
    Inferences,
    Tabulator,
    columns_by_network,
)
from profiling_daemon.analysis.causes.layer_times import NO_LAYERS, LayerGatherer, LayerTimes
from profiling_daemon.analysis.causes.surroundings import Machine, Rivals
from profiling_daemon.analysis.causes.usual import Usual, least_excess, median
from profiling_daemon.analysis.model import Executions, Finding, Ints, Network
from protocol.extension import Clock, RuntimeInfo, RuntimeLeft

_FEWEST = 8  # inferences that can say what is usual
_STEP = 64
_RECENT = 512
_PATIENCE_SECONDS = 1.5
_SHORTAGE_DELAY_SECONDS = 0.3  # the daemon names neighbours at a pace of its own
_MAX_NETWORKS = 256
_MAX_WAITING = 4096


@dataclass(frozen=True, slots=True)
class Threshold:
    """What counts as slow: a duration, or a multiple of the recent median."""

    ns: int | None = None
    times: float | None = None

    def limit_ns(self, median_ns: int) -> float:
        return self.ns if self.ns is not None else (self.times or 1) * median_ns


@dataclass(slots=True)
class _Waiting:
    explainer: Explainer
    case: Case
    layers: LayerTimes
    since: float | None = None  # when `take` first saw it


@dataclass(slots=True)
class _Recent:
    """The latest inferences of one network."""

    runtime: RuntimeInfo
    network: Network
    table: Inferences
    tabulator: Tabulator
    layers: LayerTimes = NO_LAYERS
    dropped: int = 0  # how many came before the table's first row
    judged: int = 0  # counted from the network's first, as `dropped` is

    @property
    def count(self) -> int:
        return self.dropped + len(self.table)

    def between(self, first: int, past: int) -> Inferences:
        return self.table.rows(slice(max(first - self.dropped, 0), past - self.dropped))


@dataclass(slots=True)
class _Runtime:
    is_new: bool  # it connected after the stream began
    gatherer: LayerGatherer = field(default_factory=LayerGatherer)
    has_left: bool = False


def _block(number: int) -> tuple[int, int]:
    """The inferences that are judged together with one, and by the same others."""
    if number < _FEWEST:
        return 0, _FEWEST
    length = min(1 << number.bit_length() - 1, _STEP)
    first = number // length * length
    return first, first + length


class LiveCauses:
    """Give it every finding, and call `take` for the slow inferences that are explained.

    Without a threshold, it finds those that stand out.
    """

    def __init__(self, threshold: Threshold | None = None, with_layers: bool = True) -> None:
        self._threshold = threshold
        self._with_layers = with_layers
        self._machine = Machine()
        self._beginnings = Beginnings()
        self._began_ns: int | None = None
        self._runtimes: dict[int, _Runtime] = {}
        self._networks: OrderedDict[Network, _Recent] = OrderedDict()  # the longest idle first
        self._waiting: deque[_Waiting] = deque()
        self._explained: list[SlowInference] = []

    def add(self, finding: Finding) -> None:
        self._machine.add(finding)
        self._beginnings.add(finding)
        match finding:
            case Executions():
                self._add_executions(finding)
            case Clock() if self._began_ns is None:
                self._began_ns = finding.monotonic_ns
            case RuntimeInfo():
                self._runtime(finding)
            case RuntimeLeft() if finding.id in self._runtimes:
                self._runtimes[finding.id].has_left = True

    def take(self, now: float) -> list[SlowInference]:
        """Those whose counters have come, or are overdue. `now` is in seconds, and steady."""
        for recent in self._networks.values():
            if self._runtimes[recent.runtime.id].has_left:
                self._judge(recent, is_forced=True)
        for waiting in self._waiting:
            waiting.since = now if waiting.since is None else waiting.since
        return self._hand_out([self._is_due(waiting, now) for waiting in self._waiting])

    def take_all(self) -> list[SlowInference]:
        """All so far, by the evidence that there is."""
        for recent in self._networks.values():
            self._judge(recent, is_forced=True)
        return self._hand_out([True] * len(self._waiting))

    def _runtime(self, info: RuntimeInfo) -> _Runtime:
        if info.id not in self._runtimes:
            is_new = self._began_ns is None or info.connected_ns >= self._began_ns
            self._runtimes[info.id] = _Runtime(is_new)
        return self._runtimes[info.id]

    def _add_executions(self, batch: Executions) -> None:
        layers_of = self._runtime(batch.runtime).gatherer.add(batch)
        values_of = columns_by_network(batch)
        for subject, part in batch.groups():
            if not isinstance(subject, Network):
                continue
            self._beginnings.add_starts(batch.runtime.id, subject, batch.start[part])
            recent = self._networks.pop(subject, None)
            tabulator = recent.tabulator if recent else Tabulator()
            layers = layers_of.get(subject, NO_LAYERS)
            table = tabulator.table(batch, part, values_of.get(subject, []), layers.profiled_owners)
            if recent:
                recent.table = Inferences.joined([recent.table, table])
            else:
                recent = _Recent(batch.runtime, subject, table, tabulator)
            if self._with_layers:
                recent.layers = LayerTimes.joined([recent.layers, layers])
            self._networks[subject] = recent
            self._judge(recent, is_forced=bool(self._threshold and self._threshold.ns))
            _drop_old(recent)
        while len(self._networks) > _MAX_NETWORKS:
            _, forgotten = self._networks.popitem(last=False)
            self._beginnings.forget_network(forgotten.runtime.id, forgotten.network)
        if len(self._waiting) > _MAX_WAITING:
            self._explained = self._hand_out([True] * len(self._waiting))

    def _judge(self, recent: _Recent, is_forced: bool) -> None:
        """Finds the slow ones among a network's new inferences."""
        while recent.judged < recent.count and (is_forced or recent.count >= _FEWEST):
            first, past = _block(recent.judged)
            past = min(past, recent.count)
            before = (first - _RECENT, first) if first else (0, past)
            self._judge_block(recent, recent.judged, past, before)
            recent.judged = past

    def _judge_block(self, recent: _Recent, first: int, past: int, before: tuple[int, int]) -> None:
        all_durations = recent.table[Fact.DURATION]
        durations = all_durations[first - recent.dropped : past - recent.dropped]
        earliest = max(before[0] - recent.dropped, 0)
        median_ns = median(all_durations[earliest : before[1] - recent.dropped])
        limit_ns: float = median_ns + least_excess(median_ns)
        if self._threshold:
            limit_ns = self._threshold.limit_ns(median_ns)
        if durations.max() < limit_ns:
            return

        table = recent.between(first, past)
        first_id = self._first_id(recent)
        others = recent.between(*before)
        if len(others) > 1:
            others = others.rows(others[Fact.ID] != first_id)
        surroundings = self._machine.of(recent.runtime.id)
        usual = Usual(others, others, median_ns)
        explainer = Explainer(recent.runtime, recent.network, usual, surroundings)
        if self._threshold:
            rows = np.flatnonzero(durations > limit_ns).tolist()
            cases = [explainer.case(table, row, first_id) for row in rows]
        else:
            cases = explainer.standing_out(table, first_id)
        if cases:
            layers = recent.layers.of(_ids_for_layers(cases, usual))
            self._waiting += [_Waiting(explainer, case, layers) for case in cases]

    def _first_id(self, recent: _Recent) -> int | None:
        """The id of the first inference that was seen, if it may be the first that ever ran."""
        if recent.dropped or not self._runtimes[recent.runtime.id].is_new:
            return None
        return recent.table.fact(Fact.ID, int(recent.table[Fact.START][:_FEWEST].argmin()))

    def _is_due(self, waiting: _Waiting, now: float) -> bool:
        waited = now - (now if waiting.since is None else waiting.since)
        if waited >= _PATIENCE_SECONDS or self._runtimes[waiting.explainer.runtime.id].has_left:
            return True
        is_covered = waiting.explainer.surroundings.covers(waiting.case.end_ns)
        return is_covered and waited >= _SHORTAGE_DELAY_SECONDS

    def _hand_out(self, is_due: list[bool]) -> list[SlowInference]:
        explained = self._explained
        self._explained = []
        by_runtime: dict[int, list[tuple[_Waiting, bool]]] = {}
        for waiting, due in zip(self._waiting, is_due, strict=True):
            by_runtime.setdefault(waiting.explainer.runtime.id, []).append((waiting, due))
        self._waiting = deque()
        for members in by_runtime.values():
            rivals = rivals_of([waiting.case for waiting, _ in members])
            for index, (waiting, due) in enumerate(members):
                if due:
                    explained.append(self._explain(waiting, rivals, index))
                else:
                    self._waiting.append(waiting)
        self._forget_those_that_left()
        return sorted(explained, key=lambda slow: (slow.start_ns + slow.duration_ns, slow.id))

    def _explain(self, waiting: _Waiting, rivals: Rivals, index: int) -> SlowInference:
        explainer = waiting.explainer
        case = waiting.case
        # The count that proves a first inference may have come while it waited.
        if not self._beginnings.is_first(explainer.runtime.id, explainer.network, case.start_ns):
            case = case._replace(is_first=False)
        slow = explainer.explain(case, rivals, index)
        if case.is_first and not slow.causes:  # nothing is known yet to compare it with
            slow = replace(slow, causes={Cause.FIRST_RUN: 0})
        if not len(waiting.layers):
            return slow
        return replace(slow, layers=explainer.layers(case, waiting.layers))

    def _forget_those_that_left(self) -> None:
        for runtime in [key for key, each in self._runtimes.items() if each.has_left]:
            del self._runtimes[runtime]
            self._machine.forget(runtime)
            self._beginnings.forget(runtime)
            for network, recent in list(self._networks.items()):
                if recent.runtime.id == runtime:
                    del self._networks[network]


def _ids_for_layers(cases: list[Case], usual: Usual) -> Ints:
    """The inferences whose layers are needed to explain some cases."""
    peers = {id(each): each for each in (usual.overall, *(case.peers for case in cases))}
    sample = usual.overall.table
    ids = [each.with_layers[Fact.ID] for each in peers.values()]
    if any(usual.is_specially_profiled(case.table, case.row) for case in cases):
        ids.append(sample[Fact.ID][sample[Fact.PROFILED] == 1])
    return np.concatenate([*ids, [case.table.fact(Fact.ID, case.row) for case in cases]])


def _drop_old(recent: _Recent) -> None:
    needless = _block(recent.judged)[0] - _RECENT - recent.dropped
    if needless > 0:
        recent.table = recent.table.rows(np.arange(needless, len(recent.table)))
        recent.layers = recent.layers.rows(np.isin(recent.layers.owner, recent.table[Fact.ID]))
        recent.dropped += needless
