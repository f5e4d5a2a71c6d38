"""Explains the slow inferences of a whole capture, in one reading and in bounded memory.

What is usual is known only at the end, so some inferences are kept until then:

    the slowest                              to be explained
    the slowest of each size of input        so that long ones do not crowd out a short one's stall
    a sample, and a few of each size         to say what is usual

Each group is the top of a fixed order, and the sample's order is a hash. So the same ones are left
however often the rest are dropped, and wherever batches end. Of a network with very many layers,
only the first few of each group keep theirs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.causes.explain import Case, Explainer, rivals_of
from profiling_daemon.analysis.causes.inferences import (
    Fact,
    Inferences,
    Key,
    Tabulator,
    columns_by_network,
)
from profiling_daemon.analysis.causes.layer_times import NO_LAYERS, LayerGatherer, LayerTimes
from profiling_daemon.analysis.causes.surroundings import Machine, Rivals
from profiling_daemon.analysis.causes.tail import Tail, in_turns
from profiling_daemon.analysis.causes.usual import Usual, least_excess
from profiling_daemon.analysis.model import NONE, Executions, Finding, Ints, Layer, Network
from protocol.extension import RuntimeInfo

_GROUP = 500  # inferences, of the slowest and of the sample
_OF_EACH_SIZE = 16
_LAYERS_OF_GROUP = 1 << 18
_FEWEST_WITH_LAYERS = 5
_LISTED = 100
# So much may gather before the rest is dropped again.
_SPARE_INFERENCES = 1 << 13
_SPARE_LAYERS = 1 << 17
_SPARE_TABLES = 64
_BY_TIME = (Fact.START, Fact.DURATION, Fact.ID)


class Latency(NamedTuple):
    """What the summary of a capture knows of a network's inferences."""

    inferences: int
    median_ns: int
    first_is_cold: bool


class _Choice(NamedTuple):
    """Each inference's place in each group. It is a member if that is below `_GROUP`."""

    slowest: Ints
    sample: Ints
    varied: Ints  # the sample, and a few of each size


class _Kept:
    """The inferences of one network that may yet matter, with their layers."""

    def __init__(self) -> None:
        self.tabulator = Tabulator()
        self.known_layers: set[Layer] = set()
        self._tables: list[Inferences] = []
        self._layers: list[LayerTimes] = []
        self._new_inferences = 0
        self._new_layers = 0
        self._first: tuple[int, int, int] = (NONE, NONE, NONE)  # its start, duration and id

    @property
    def first_id(self) -> int:
        return self._first[-1]

    def add(self, table: Inferences, layers: LayerTimes) -> None:
        self._tables.append(table)
        self._layers.append(layers)
        self._new_inferences += len(table)
        self._new_layers += len(layers)
        earliest = np.flatnonzero(table[Fact.START] == table[Fact.START].min())
        row = int(earliest[table[Fact.DURATION][earliest].argmin()])
        start, duration, first_id = (table.fact(fact, row) for fact in _BY_TIME)
        self._first = min(self._first, (start, duration, first_id))
        if (
            self._new_inferences > _SPARE_INFERENCES
            or self._new_layers > max(_SPARE_LAYERS, len(self._layers[0]))
            or len(self._tables) > _SPARE_TABLES
        ):
            self.settle()

    def settle(self) -> tuple[Inferences, LayerTimes, _Choice]:
        """Drops what no longer matters, and gives the rest in the sample's order."""
        table = Inferences.joined(self._tables)
        table = table.rows(np.argsort(_scrambled(table[Fact.ID]), kind="stable"))
        choice = _choose(table)
        places = np.minimum(choice.slowest, choice.varied)
        places[table[Fact.ID] == self.first_id] = 0
        with_layers = max(_LAYERS_OF_GROUP // (len(self.known_layers) + 1), _FEWEST_WITH_LAYERS)
        table[Fact.BETWEEN_LAYERS][places >= with_layers] = NONE
        keep = places < _GROUP
        table = table.rows(keep)
        layered_ids = table[Fact.ID][table[Fact.BETWEEN_LAYERS] != NONE]
        layers = LayerTimes.joined(self._layers).of(layered_ids)
        self._tables = [table]
        self._layers = [layers]
        self._new_inferences = 0
        self._new_layers = 0
        return table, layers, _Choice(*(group[keep] for group in choice))


def _scrambled(ids: Ints) -> Ints:
    """A different number for each id, in an order that follows no rhythm of the program."""
    mixed = ids.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x9E37_79B9_7F4A_7C15)
    return mixed.astype(np.int64)


def _choose(table: Inferences) -> _Choice:
    """Chooses from a table that is in the sample's order."""
    as_sampled = np.arange(len(table))
    by_duration = np.argsort(-table[Fact.DURATION], kind="stable")
    slowest = np.empty_like(as_sampled)
    slowest[by_duration] = as_sampled
    varied = as_sampled
    for sizes in _size_classes(table):
        slowest = np.minimum(slowest, _places_by_class(sizes, by_duration))
        varied = np.minimum(varied, _places_by_class(sizes, as_sampled))
    return _Choice(slowest, as_sampled, varied)


def _size_classes(table: Inferences) -> Iterator[Ints]:
    """For each number that may be a size, a class of each inference: two to a power of two."""
    keys: list[Key] = [Fact.PROFILED, *table.numbers()]
    for key in keys:
        yield (2 * np.log2(table[key].clip(min=0) + 1.0)).astype(np.int16)


def _places_by_class(classes: Ints, order: Ints) -> Ints:
    """Places that bring the first few of each class into a group."""
    rows = order[np.argsort(classes[order], kind="stable")]
    sorted_classes = classes[rows]
    ranks = np.arange(len(rows)) - sorted_classes.searchsorted(sorted_classes)
    places = np.empty_like(rows)
    places[rows] = ranks * _GROUP // _OF_EACH_SIZE
    return places


class _Found(NamedTuple):
    explainer: Explainer
    cases: list[Case]
    layers: LayerTimes
    is_cut: bool


def _tail(found: _Found, rivals: Rivals, first_rival: int, inferences: int) -> Tail:
    explainer = found.explainer
    slow = [
        explainer.explain(case, rivals, first_rival + index)
        for index, case in enumerate(found.cases)
    ]
    ranked = sorted(range(len(slow)), key=lambda at: (-slow[at].duration_ns, slow[at].start_ns))
    listed = in_turns(ranked, _LISTED, lambda at: slow[at].cause)
    for at in listed:
        slow[at] = replace(slow[at], layers=explainer.layers(found.cases[at], found.layers))
    return Tail([slow[at] for at in ranked], [slow[at] for at in listed], inferences, found.is_cut)


class CaptureCauses:
    """Give it every finding, and then ask for each runtime's `tails`."""

    def __init__(self) -> None:
        self._machine = Machine()
        self._gatherers: dict[int, LayerGatherer] = {}  # by runtime
        self._kept: defaultdict[Network, _Kept] = defaultdict(_Kept)

    def add(self, finding: Finding) -> None:
        if isinstance(finding, Executions):
            self._add_executions(finding)
        else:
            self._machine.add(finding)

    def tails(
        self, runtime: RuntimeInfo, latencies: Mapping[Network, Latency]
    ) -> dict[Network, Tail]:
        """The tail of each network in which something stands out."""
        found = [self._find(runtime, network, latency) for network, latency in latencies.items()]
        rivals = rivals_of([case for each in found if each for case in each.cases])
        tails = {}
        first_rival = 0
        for each in filter(None, found):
            network = each.explainer.network
            tails[network] = _tail(each, rivals, first_rival, latencies[network].inferences)
            first_rival += len(each.cases)
        return tails

    def _add_executions(self, batch: Executions) -> None:
        layers_of = self._gatherers.setdefault(batch.runtime.id, LayerGatherer()).add(batch)
        values_of = columns_by_network(batch)
        for subject, part in batch.groups():
            if isinstance(subject, Layer):
                self._kept[subject.network].known_layers.add(subject)
            elif isinstance(subject, Network):
                kept = self._kept[subject]
                layers = layers_of.get(subject, NO_LAYERS)
                values = values_of.get(subject, [])
                table = kept.tabulator.table(batch, part, values, layers.profiled_owners)
                kept.add(table, layers)

    def _find(self, runtime: RuntimeInfo, network: Network, latency: Latency) -> _Found | None:
        kept = self._kept.pop(network)
        table, layers, choice = kept.settle()
        durations = table[Fact.DURATION]
        if int(durations.max()) < latency.median_ns + least_excess(latency.median_ns):
            return None
        first_id = kept.first_id if latency.first_is_cold else None
        is_first = table[Fact.ID] == first_id
        sample = table.rows((choice.sample < _GROUP) & ~is_first)
        varied = table.rows((choice.varied < _GROUP) & ~is_first)
        usual = Usual(sample, varied, latency.median_ns)
        explainer = Explainer(runtime, network, usual, self._machine.of(runtime.id))
        cases = explainer.standing_out(table.rows((choice.slowest < _GROUP) | is_first), first_id)
        outstanding = int((durations >= usual.overall.limit_ns).sum())
        is_cut = latency.inferences > _GROUP and outstanding >= _GROUP
        return _Found(explainer, cases, layers, is_cut) if cases else None
