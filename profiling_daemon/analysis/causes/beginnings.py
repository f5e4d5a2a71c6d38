"""Tells whether the first inference that was seen of a network is the first that it ever ran.

It is not if the timeline came on late, or its beginning was lost. Whoever asks must also know that
the runtime is no older than the stream.
"""

from dataclasses import dataclass, field

from profiling_daemon.analysis.model import (
    NONE,
    Culprit,
    Finding,
    Loss,
    Network,
    RuntimeEnd,
    Topic,
    counted_network,
)
from profiling_daemon.client.events import Sample

_MAX_NETWORKS = 4096
_COUNTED_EARLY_NS = 1_000_000  # an inference is counted just before its start


@dataclass(slots=True)
class _Runtime:
    first_counted_ns: dict[str, int] = field(default_factory=dict)  # by network
    first_loss_ns: int = NONE
    began_late: bool = False


class Beginnings:
    """Gathers the signs of inferences that ran unseen."""

    def __init__(self) -> None:
        self._runtimes: dict[int, _Runtime] = {}
        self._first_loss_ns = NONE  # of those that name no runtime

    def add(self, finding: Finding) -> None:
        match finding:
            case Sample() if finding.value and finding.counter.runtime_id is not None:
                name = counted_network(finding.counter)
                if name is not None:
                    counted = self._of(finding.counter.runtime_id).first_counted_ns
                    if len(counted) < _MAX_NETWORKS:
                        counted.setdefault(name, finding.timestamp_ns)
            case Loss(runtime=None) if finding.times and finding.culprit is not Culprit.RUNTIME:
                self._first_loss_ns = min(self._first_loss_ns, *finding.times)
            case Loss() if finding.runtime and finding.times:
                runtime = self._of(finding.runtime.id)
                runtime.first_loss_ns = min(runtime.first_loss_ns, *finding.times)
            case RuntimeEnd() if any(note.topic is Topic.LATE_START for note in finding.notes):
                self._of(finding.runtime.id).began_late = True

    def forget(self, runtime: int) -> None:
        self._runtimes.pop(runtime, None)

    def may_have_run_before(self, runtime: int, network: Network, start_ns: int) -> bool:
        signs = self._runtimes.get(runtime, _Runtime())
        counted_ns = signs.first_counted_ns.get(network.name or "", NONE)
        was_counted = counted_ns < start_ns - _COUNTED_EARLY_NS
        was_lost = min(signs.first_loss_ns, self._first_loss_ns) < start_ns
        return was_counted or was_lost or signs.began_late

    def _of(self, runtime: int) -> _Runtime:
        if runtime not in self._runtimes:
            self._runtimes[runtime] = _Runtime()
        return self._runtimes[runtime]
