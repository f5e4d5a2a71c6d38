"""Explains the inferences of one network, from all that is known of it and around it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.causes.explanation import (
    Cause,
    Circumstance,
    LayerExcess,
    SlowInference,
    largest_first,
)
from profiling_daemon.analysis.causes.inferences import Fact, Inferences
from profiling_daemon.analysis.causes.layer_times import LayerTimes, layer_excesses
from profiling_daemon.analysis.causes.reasoning import Counters, Division, divide
from profiling_daemon.analysis.causes.surroundings import Rivals, Surroundings, UsualRates
from profiling_daemon.analysis.causes.usual import Peers, Usual, least_excess
from profiling_daemon.analysis.model import NONE, Network
from protocol.extension import Neighbour, RuntimeInfo
from protocol.vocabulary import Evidence

_LEAST_PAUSE_NS = 250_000_000
_PAUSE_FACTOR = 10  # times the usual time between inferences
_NOTABLE_PART = 0.1  # of the excess; a smaller one names no neighbour
_NEIGHBOURS_PART = 0.25  # of a wait; if they used less, it mostly waited for its own threads
_NOISE_PART = 0.01  # of the excess; a smaller one is no finding


class Case(NamedTuple):
    """An inference that is to be explained, as a row of a table."""

    table: Inferences
    row: int
    peers: Peers
    is_first: bool

    @property
    def start_ns(self) -> int:
        return self.table.fact(Fact.START, self.row)

    @property
    def duration_ns(self) -> int:
        return self.table.fact(Fact.DURATION, self.row)

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    @property
    def is_usual_for_peers(self) -> bool:
        return self.duration_ns < self.peers.limit_ns

    def claim(self) -> tuple[int, int, int, int]:
        """Its line of `Rivals`."""
        readings = self.table.readings(self.row)
        excess_ns = max(self.duration_ns - self.peers.expected_ns, 0)
        waited_ns = readings.evidence.get(Evidence.CPU_WAIT, 0) if readings.has_own_thread else 0
        waited_ns -= self.peers.readings.evidence.get(Evidence.CPU_WAIT, 0)
        waited_ns = min(max(waited_ns, 0), excess_ns)
        return self.start_ns, self.end_ns, waited_ns, excess_ns - waited_ns


def rivals_of(cases: list[Case]) -> Rivals:
    """The claims of one runtime's slow inferences on its counters."""
    return Rivals(*np.array([case.claim() for case in cases], np.int64).reshape(-1, 4).T)


@dataclass
class Explainer:
    """One network, as it usually is."""

    runtime: RuntimeInfo
    network: Network
    usual: Usual
    surroundings: Surroundings

    def standing_out(self, table: Inferences, first_id: int | None) -> list[Case]:
        """The inferences that took much longer than usual, or than others like them."""
        median_ns = self.usual.median_ns
        rows = np.flatnonzero(table[Fact.DURATION] >= median_ns + least_excess(median_ns))
        cases = [self.case(table, row, first_id) for row in rows.tolist()]
        return [case for case in cases if self._stands_out(case)]

    def case(self, table: Inferences, row: int, first_id: int | None) -> Case:
        """`first_id` is that of the first inference that the network ever ran, if it was seen."""
        peers = self.usual.peers(table, row)
        if self.usual.is_specially_profiled(table, row):
            profiled = self.usual.profiled_peers(table, row)
            if profiled and profiled.expected_ns > peers.expected_ns:
                peers = profiled
        return Case(table, row, peers, is_first=table.fact(Fact.ID, row) == first_id)

    def explain(self, case: Case, rivals: Rivals, index: int) -> SlowInference:
        """Explains a case, which is one of the rivals. `layers` adds its layers."""
        table = case.table
        excess_ns = max(case.duration_ns - self.usual.median_ns, 0)
        division = self._divide(case, rivals, index, excess_ns)
        parts = {cause: ns for cause, ns in division.parts.items() if ns >= _NOISE_PART * excess_ns}
        parts.pop(Cause.UNKNOWN, None)
        causes = largest_first({**parts, Cause.UNKNOWN: excess_ns - sum(parts.values())})

        attribute = case.peers.attribute if Cause.INPUT in causes else None
        return SlowInference(
            self.runtime,
            self.network,
            id=table.fact(Fact.ID, case.row),
            thread=table.fact(Fact.THREAD, case.row),
            start_ns=case.start_ns,
            duration_ns=case.duration_ns,
            usual_ns=self.usual.median_ns,
            attributes=table.attributes(case.row),
            causes=causes,
            estimated_causes=tuple(cause for cause in causes if cause in division.estimated),
            input=attribute.name if attribute else None,
            is_usual_for_input=attribute is not None and case.is_usual_for_peers,
            notes=self._notes(case),
            neighbours=self._neighbours(case, causes),
        )

    def layers(self, case: Case, times: LayerTimes) -> tuple[LayerExcess, ...]:
        """Where a case's excess fell. Beside lost data, a missing layer would mislead."""
        if self.surroundings.lost_data(case.start_ns, case.end_ns):
            return ()
        is_profiled = self.usual.is_specially_profiled(case.table, case.row)
        peers = self.usual.profiled_peers(case.table, case.row) if is_profiled else None
        # A stall shows best against equal inputs, and an input's cost against the usual one.
        if not is_profiled:
            stall_ns = case.duration_ns - case.peers.expected_ns
            input_ns = case.peers.expected_ns - self.usual.median_ns
            is_stall = stall_ns > input_ns and not case.peers.is_trend
            peers = case.peers if is_stall else self.usual.overall
        return layer_excesses(times, case.table, case.row, peers.with_layers) if peers else ()

    def _stands_out(self, case: Case) -> bool:
        is_profiled = self.usual.is_specially_profiled(case.table, case.row)
        if is_profiled and case.peers.attribute is None:
            return not case.is_usual_for_peers
        return case.duration_ns >= min(case.peers.limit_ns, self.usual.overall.limit_ns)

    @functools.cached_property
    def _usual_rates(self) -> UsualRates:
        sample = self.usual.overall.table
        return self.surroundings.usual_rates(sample[Fact.START] + sample[Fact.DURATION])

    def _divide(self, case: Case, rivals: Rivals, index: int, excess_ns: int) -> Division:
        peers = case.peers
        readings = case.table.readings(case.row)
        if case.is_first:
            division = Division({Cause.FIRST_RUN: excess_ns})
        else:
            counters = Counters()
            if self.network.has_starts:
                counters = self.surroundings.counters(rivals, index, self._usual_rates)
            division = divide(readings, peers.readings, counters)
            if self._may_hide_work(case):
                division.parts.pop(Cause.WORK, None)

        input_ns = 0
        if peers.attribute:
            input_ns = min(max(peers.expected_ns - self.usual.median_ns, 0), excess_ns)
        if peers.is_trend and not case.is_first:
            # A line may overshoot, and must not hide a stall that was measured.
            measured = divide(readings, self.usual.overall.readings, Counters()).parts
            stalls = {cause: ns for cause, ns in measured.items() if cause is not Cause.WORK}
            stalls.pop(Cause.PAGE_FAULTS, None)
            stalls.pop(Cause.BLOCKED, None)
            for cause, part_ns in stalls.items():
                division.parts[cause] = max(division.parts.get(cause, 0), part_ns)
            input_ns = min(input_ns, max(excess_ns - sum(stalls.values()), 0))
        division.fit(excess_ns - input_ns)
        division.give(Cause.INPUT, input_ns, is_estimated=peers.is_trend)
        return division

    def _neighbours(self, case: Case, causes: dict[Cause, int]) -> tuple[Neighbour, ...]:
        """The processes that ran meanwhile, if they used enough to have made it wait."""
        waited_ns = causes.get(Cause.CPU_WAIT, 0)
        if waited_ns <= max(_NOTABLE_PART * sum(causes.values()), causes.get(Cause.THROTTLED, 0)):
            return ()
        neighbours = self.surroundings.neighbours(case.start_ns, case.end_ns)
        used_ns = sum(neighbour.cpu_ns for neighbour in neighbours)
        return neighbours if used_ns >= _NEIGHBOURS_PART * waited_ns else ()

    def _may_hide_work(self, case: Case) -> bool:
        """Whether extra CPU time may be the profiler's, or that of an input whose size was lost."""
        is_profiled = self.usual.is_specially_profiled(case.table, case.row)
        if is_profiled and not (case.peers.table[Fact.PROFILED] == 1).all():
            return True
        lacks_number = any(case.table[each][case.row] == NONE for each in case.table.numbers())
        return lacks_number and self.surroundings.lost_data(case.start_ns, case.end_ns)

    def _notes(self, case: Case) -> tuple[Circumstance, ...]:
        table = case.table
        row = case.row
        around = self.surroundings
        span = (case.start_ns, case.end_ns)
        idle_ns = table.fact(Fact.IDLE, row)
        was_idle = max(_LEAST_PAUSE_NS, _PAUSE_FACTOR * self.usual.idle_ns) <= idle_ns < NONE
        is_after_pause = was_idle and not around.lost_data(case.start_ns - idle_ns, case.start_ns)
        has_peers = case.peers.attribute is not None and not case.peers.is_trend
        holds = {
            Circumstance.AFTER_PAUSE: is_after_pause,
            Circumstance.NEW_SHAPE: table[Fact.NEW_SHAPE][row] == 1,
            Circumstance.UNMATCHED_INPUT: not has_peers and self.usual.is_unmatched(table, row),
            Circumstance.FREQUENCY_DROP: around.frequency_dropped(*span, self._usual_rates),
            Circumstance.SHARED_THREAD: table.readings(row).is_shared,
            Circumstance.PROFILED: self.usual.is_specially_profiled(table, row),
            Circumstance.LOST_DATA: around.lost_data(*span),
        }
        return tuple(note for note, is_so in holds.items() if is_so)
