"""Tells whether the first inference that was seen of a network is the first that it ever ran.

It is not if the timeline's beginning was lost. If a client turned the timeline on, and not the
program itself, that came after the program had begun, and so it takes proof:

    an adapter    counts every inference, and all that it had counted at first were seen
    Arm NN        declared every network as it loaded, which is known only at its end
    spans         have no such proof

Whoever asks must also know that the runtime is no older than the stream.
"""

from dataclasses import dataclass, field

import numpy as np

from profiling_daemon.analysis.model import (
    NONE,
    Culprit,
    Finding,
    Ints,
    Loss,
    Network,
    RuntimeEnd,
    Selected,
    Topic,
    counted_network,
)
from profiling_daemon.client.events import Sample
from protocol.extension import RuntimeInfo
from protocol.producer import Producer

_MAX_NETWORKS = 4096
_MAX_STARTS = 1024
_COUNTED_EARLY_NS = 1_000_000  # an inference is counted just before its start
_SIGNS_OF_LATENESS = (Topic.LATE_START, Topic.UNNAMED_LAYERS)


@dataclass(slots=True)
class _Runtime:
    first_counts: dict[str, Sample] = field(default_factory=dict)  # by network, above zero
    earliest_starts: dict[Network, Ints] = field(default_factory=dict)  # in order
    first_loss_ns: int = NONE
    is_own_timeline: bool = False  # the program turned it on
    is_activated: bool = False  # a client did
    declared_in_time: bool = False
    began_late: bool = False


class Beginnings:
    """Gathers the signs of inferences that ran unseen."""

    def __init__(self) -> None:
        self._runtimes: dict[int, _Runtime] = {}
        self._first_loss_ns = NONE  # of those that name no runtime

    def add(self, finding: Finding) -> None:
        """Takes any finding. Of executions, it needs `add_starts`."""
        match finding:
            case Sample() if finding.value and finding.counter.runtime_id is not None:
                name = counted_network(finding.counter)
                if name is not None:
                    counts = self._of(finding.counter.runtime_id).first_counts
                    if len(counts) < _MAX_NETWORKS:
                        counts.setdefault(name, finding)
            case RuntimeInfo(timeline=True):
                # The daemon may ask for a timeline before it learns that the program has it on.
                runtime = self._of(finding.id)
                runtime.is_activated |= finding.activated
                runtime.is_own_timeline |= not finding.activated
            case Loss(runtime=None) if finding.times and finding.culprit is not Culprit.RUNTIME:
                self._first_loss_ns = min(self._first_loss_ns, *finding.times)
            case Loss() if finding.runtime and finding.times:
                runtime = self._of(finding.runtime.id)
                runtime.first_loss_ns = min(runtime.first_loss_ns, *finding.times)
            case RuntimeEnd():
                self._add_end(finding)
            case Selected():
                for counter, count in finding.counted_before.items():
                    name = counted_network(counter)
                    if count and name is not None:  # the first count is not in the selection
                        self._of(counter.runtime_id or 0).first_counts.pop(name, None)

    def add_starts(self, runtime: int, network: Network, starts: Ints) -> None:
        """Takes the starts of some inferences."""
        earliest = self._of(runtime).earliest_starts
        known = earliest.get(network, starts[:0])
        if len(known) < _MAX_STARTS or starts.min() < known[-1]:
            earliest[network] = np.sort(np.append(known, starts))[:_MAX_STARTS].copy()

    def forget(self, runtime: int) -> None:
        self._runtimes.pop(runtime, None)

    def forget_network(self, runtime: int, network: Network) -> None:
        """From now on, no inference of the runtime is taken for a first."""
        self._of(runtime).earliest_starts.pop(network, None)
        self._of(runtime).began_late = True

    def is_first(self, runtime: int, network: Network, start_ns: int) -> bool:
        """Whether the network had never run before the inference that began at `start_ns`."""
        signs = self._of(runtime)
        if signs.began_late or min(signs.first_loss_ns, self._first_loss_ns) < start_ns:
            return False
        starts = signs.earliest_starts[network]
        count = signs.first_counts.get(network.name or "")
        if starts[0] < start_ns or (count and count.timestamp_ns + _COUNTED_EARLY_NS < start_ns):
            return False
        if signs.is_own_timeline or not signs.is_activated or signs.declared_in_time:
            return True
        if count is None:
            return False
        return count.value <= int(starts.searchsorted(count.timestamp_ns + _COUNTED_EARLY_NS))

    def _add_end(self, end: RuntimeEnd) -> None:
        runtime = self._of(end.runtime.id)
        topics = {note.topic for note in end.notes}
        runtime.began_late |= Topic.LATE_START in topics
        is_armnn = Producer.from_info(end.runtime).is_armnn
        runtime.declared_in_time = is_armnn and topics.isdisjoint(_SIGNS_OF_LATENESS)

    def _of(self, runtime: int) -> _Runtime:
        if runtime not in self._runtimes:
            self._runtimes[runtime] = _Runtime()
        return self._runtimes[runtime]
