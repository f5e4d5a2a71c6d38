"""What `top` and `metrics` make of a stream that never ends."""

import gc
import sys

import pytest

from profiling_daemon.analysis.model import backend_of
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.recent import Recent
from profiling_daemon.client.stream import Decoder
from profiling_daemon.exports.prometheus import Metrics
from tests.scripts import Script, Span, events_of


class Top:
    def __init__(self):
        self.recent = Recent(0)

    def read(self, events, now):
        for event in events:
            self.recent.feed(event, now)
        self.recent.tick(now)

    def counts(self):
        return {
            (each.subject.name, backend_of(each.subject)): each.count for each in self.recent.runtimes[1].subjects()
        }


class Exporter:
    def __init__(self):
        self.reader = PipeReader()
        self.metrics = Metrics(60)

    def read(self, events, now):
        for event in events:
            for finding in self.reader.feed(event):
                self.metrics.add(finding, now)
        for finding in self.reader.catch_up(now):
            self.metrics.add(finding, now)

    def counts(self):
        [family] = [family for family in self.metrics.families(None) if family.name.endswith("layer_executions")]
        return {(sample.labels["layer"], sample.labels["backend"]): sample.value for sample in family.samples}


def inference(start):
    layers = [Span("conv", start, start + 10, backend=backend) for backend in ("CPU", "NPU", "NPU")]
    return Span("net", start, start + 100, children=layers)


@pytest.mark.parametrize("view", [Top, Exporter])
def test_one_name_on_two_backends_is_two_rows(view):
    script, reader = Script(), view()
    script.run(inference(1000))
    reader.read(events_of(script.file()), 1)
    assert reader.counts().items() >= {("conv", "CPU"): 1, ("conv", "NPU"): 2}.items()


@pytest.mark.parametrize("view", [Top, Exporter])
def test_names_that_never_repeat_do_not_fill_memory_or_cost_others_theirs(view):
    script, decoder, reader, blocks = Script(), Decoder(), view(), []
    reader.read(decoder.feed(script.file()), 1)
    for turn in range(1, 9):
        script.run(inference(turn * 1000))
        names = [f"job {turn}.{number}" for number in range(4500)]
        for name in names:
            script.entity(name, 1000, 2000)
        reader.read(decoder.feed(script.take()), turn * 10)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[3] < 4500  # keeping a name takes at least two, and 18,000 came
    named = {"conv", "net", *names} if view is Top else {"conv"}
    assert {name for name, _ in reader.counts()} == named
    assert len(reader.counts()) == len(named) + 1
