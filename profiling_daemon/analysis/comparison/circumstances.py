"""What a run's inferences were given, and how long they waited for a core.

Either may explain a change that is not the program's. A wait is known from the inference's own
thread, where the producer measured that. The process's sampled counters give an estimate for other
threads, for Arm NN, and for a CPU limit. The largest of these counts.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from profiling_daemon.analysis.causes.surroundings import Machine, Surroundings
from profiling_daemon.analysis.model import NONE, Executions, Finding, Ints, Network
from profiling_daemon.analysis.shape_groups import INPUT_SHAPES
from protocol.vocabulary import Evidence

_MAX_SAMPLED = 4096  # inferences of a network
_MAX_SHAPES = 32


class _Sampled:
    """A fair sample of a network's inferences: the start, duration and own wait of each."""

    def __init__(self) -> None:
        self.rows: Ints = np.empty((0, 3), np.int64)
        self._tickets = np.empty(0)  # the lowest stay; every n-th one could miss a periodic wait
        self._random = np.random.default_rng(0)

    def add(self, rows: Ints) -> None:
        tickets = np.concatenate([self._tickets, self._random.random(len(rows))])
        kept = np.argsort(tickets, kind="stable")[:_MAX_SAMPLED]
        self.rows = np.concatenate([self.rows, rows])[kept]
        self._tickets = tickets[kept]


class Circumstances:
    """Let it watch every finding, and then ask about each network."""

    def __init__(self) -> None:
        self._machine = Machine()
        self._sampled: defaultdict[Network, _Sampled] = defaultdict(_Sampled)
        self._shapes: defaultdict[Network, list[str]] = defaultdict(list)

    def watch(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Passes the findings on."""
        for finding in findings:
            if isinstance(finding, Executions):
                self._add_inferences(finding)
                self._add_shapes(finding)
            else:
                self._machine.add(finding)
            yield finding

    def shapes(self, network: Network) -> frozenset[str]:
        """Its distinct input shapes, or of very many the first in the alphabet."""
        return frozenset(self._shapes[network])

    def waited(self, runtime_id: int, network: Network) -> dict[str, float]:
        """The share of each statistic that would be gone, had no inference waited."""
        rows = self._sampled[network].rows
        if not len(rows):
            return {}
        starts, durations, own_waits = rows.T
        surroundings = self._machine.of(runtime_id)
        median_ns = float(np.median(durations))
        estimates = [
            _estimated_wait(surroundings, start_ns, duration_ns, median_ns)
            for start_ns, duration_ns in zip(starts.tolist(), durations.tolist(), strict=True)
        ]
        waits = np.maximum(own_waits, estimates).clip(max=durations)
        without_waits = _statistics(durations - waits)
        return {
            statistic: 1 - without_waits[statistic] / whole_ns if whole_ns else 0
            for statistic, whole_ns in _statistics(durations).items()
        }

    def _add_inferences(self, batch: Executions) -> None:
        for subject, part in batch.groups():
            if isinstance(subject, Network):
                waits = batch.evidence_in(part)[Evidence.CPU_WAIT]
                waits[waits == NONE] = 0
                rows = np.column_stack([batch.start[part], batch.duration[part], waits])
                self._sampled[subject].add(rows)

    def _add_shapes(self, batch: Executions) -> None:
        for column in batch.attributes:
            if isinstance(column.subject, Network) and column.attribute.name == INPUT_SHAPES:
                shapes = {*self._shapes[column.subject], *map(str, column.values)}
                self._shapes[column.subject] = heapq.nsmallest(_MAX_SHAPES, shapes)


def _statistics(durations: Ints) -> dict[str, float]:
    p50_ns, p99_ns = np.percentile(durations, [50, 99], method="inverted_cdf").tolist()
    return {"p50": p50_ns, "p99": p99_ns, "mean": float(durations.mean())}


def _estimated_wait(
    surroundings: Surroundings, start_ns: int, duration_ns: int, median_ns: float
) -> float:
    """The most of an inference that the process's counters can explain."""
    windows = {
        name: history.window(start_ns, start_ns + duration_ns)
        for name, history in surroundings.histories.items()
    }
    cpu = windows.pop("cpu", None)
    # Threads that work together all stand still while one waits, so they count as one.
    running = min(cpu.rate, 1) if cpu else 0
    estimate_ns = 0.0
    for window in filter(None, windows.values()):
        spread_evenly_ns = duration_ns * window.rate / max(window.rate + running, 1)
        as_one_stall_ns = min(window.total, duration_ns - median_ns)
        estimate_ns = max(estimate_ns, spread_evenly_ns, as_one_stall_ns)
    return estimate_ns
