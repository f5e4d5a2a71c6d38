"""A network's inferences, with evidence and counters that a test writes."""

import itertools

from profiling_daemon.analysis.causes.live import LiveCauses
from profiling_daemon.analysis.model import Attribute, Executions, Layer, Network, SingleExecution, ValueType
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.events import Counter, Sample
from protocol.extension import THROTTLED_TIME, WAIT_FOR_A_CORE, Neighbour, RuntimeInfo, Shortage
from protocol.vocabulary import Evidence
from tests.reports import networks

MS = 10**6
START_NS = 1000 * MS
PERIOD_NS = 100 * MS
APP = RuntimeInfo(1, 42, "app_42", "app", timeline=True)


def thread(cpu=5, wait=0, system=0, gc=0, own_gc=0, slack=0, faults=0, major=0, slept=0, preempted=0, shared=0):
    """What the library would have read. Times are in milliseconds, and None is a hidden source."""
    times = {
        Evidence.CPU: cpu,
        Evidence.CPU_WAIT: wait,
        Evidence.SYSTEM: system,
        Evidence.GC: gc,
        Evidence.OWN_GC: own_gc,
        Evidence.SLACK: slack,
    }
    return {
        **{kind: round(ms * MS) for kind, ms in times.items() if ms is not None},
        Evidence.MINOR_FAULTS: faults,
        Evidence.MAJOR_FAULTS: major,
        Evidence.VOLUNTARY_SWITCHES: slept,
        Evidence.INVOLUNTARY_SWITCHES: preempted,
        Evidence.SHARED: shared,
    }


def counter(name, category="app_42_process"):
    return Counter(category, name, "", "seconds", 1, False, None, None, None, APP.id, APP)


class Run:
    """Inferences run one after another, 1 ms apart. Times are given in milliseconds."""

    def __init__(self, runtime=APP):
        self.runtime = runtime
        self.network = Network("1", "net")
        self.now = START_NS
        self.others = []  # findings
        self._ids = itertools.count()
        self._layers = {}
        self._rows = []
        self._counted = {}

    def infer(self, ms=5, evidence=None, layers=None, *, waited=None, stopped=None, beside=None, **attributes):
        """Adds one, and returns its start. `waited` and `stopped` are what the daemon's counters get from it."""
        inference = next(self._ids)
        start = position = self.now
        for name, layer_ms in (layers or {}).items():
            layer = self._layers.setdefault(name, Layer(self.network, name, order=len(self._layers)))
            ns = round(layer_ms * MS)
            self._rows.append(SingleExecution(layer, next(self._ids), position, ns, ns, inference))
            position += ns
        end = start + round(ms * MS)
        values = {Attribute.of_evidence(kind): value for kind, value in (evidence or {}).items()}
        for name, value in attributes.items():
            values[Attribute(name, ValueType.TEXT if isinstance(value, str) else ValueType.NUMBER)] = value
        self._rows.append(
            SingleExecution(self.network, inference, start, end - start, end - position, attributes=values)
        )
        for name, counted_ms in ((WAIT_FOR_A_CORE, waited), (THROTTLED_TIME, stopped)):
            if counted_ms is not None:
                self._counted.setdefault(name, []).append((end, counted_ms / 1000))
        if beside:
            self.others.append(Shortage(self.runtime.id, start, end, (Neighbour(*beside, end - start),)))
        self.now = end + MS
        return start

    def repeat(self, count, ms=5, *args, **kwargs):
        """Adds ordinary ones, which differ by up to 2%."""
        for number in range(count):
            self.infer(ms * (1 + number % 3 / 100), *args, **kwargs)

    def findings(self, batch_size=None, sampled_until=None):
        found = [self.runtime, *self.others]
        for end in range(START_NS + PERIOD_NS, sampled_until or self.now + PERIOD_NS, PERIOD_NS):
            for name, amounts in self._counted.items():
                seconds = sum(amount for time, amount in amounts if end - PERIOD_NS < time <= end)
                found.append(Sample(counter(name), end, seconds, PERIOD_NS))
        size = batch_size or len(self._rows)
        for first in range(0, len(self._rows), size):
            found.append(Executions.from_list(self.runtime, self._rows[first : first + size], first))
        return found

    def report(self, **options):
        """Its network in the report."""
        [network] = networks(document(Summary(self.findings(**options))))
        return network

    def live(self, threshold=None, **options):
        causes = LiveCauses(threshold)
        for finding in self.findings(**options):
            causes.add(finding)
        return [slow.document() for slow in causes.take_all()]


def in_ms(item):
    """An item's causes, to the nearest millisecond."""
    return {cause: round(ns / MS) for cause, ns in item["causes"].items() if round(ns / MS)}
