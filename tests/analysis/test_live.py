"""What `top` and `metrics` make of a stream that never ends."""

import gc
import sys

import pytest

from profiling_daemon.analysis.causes.explanation import Cause
from profiling_daemon.analysis.model import backend_of
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.recent import Peak, Recent
from profiling_daemon.client.stream import Decoder
from profiling_daemon.exports.prometheus import Metrics
from protocol.extension import Gap, RuntimeInfo, RuntimeLeft, Source
from protocol.vocabulary import COLLECTION
from tests import spikes
from tests.scripts import Script, Span, daemon_stream, events_of
from tests.spikes import MS, spiky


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
        self.metrics.tick(now)

    def by_cause(self, name):
        families = [family for family in self.metrics.families(None) if family.name == f"profiling_timeline_{name}"]
        return {sample.labels["cause"]: sample.value for family in families for sample in family.samples}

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


def test_every_cause_starts_at_zero_and_gets_its_seconds():
    script, decoder, exporter = Script(), Decoder(), Exporter()
    script.run(spikes.inference(10**8))
    exporter.read(decoder.feed(script.file()), 1)
    zeros = dict.fromkeys(Cause, 0)
    assert exporter.by_cause("excess_seconds") == exporter.by_cause("slow_inferences") == zeros

    exporter.read(decoder.feed(spiky(script=script).take()), 2)
    exporter.read([], 4)
    assert exporter.by_cause("excess_seconds") == zeros | {"cpu_wait": 0.03, "garbage_collection": 0.02}
    assert exporter.by_cause("slow_inferences") == zeros | {"cpu_wait": 1, "garbage_collection": 1}
    assert exporter.by_cause("estimated_excess_seconds") == zeros


def test_the_last_spikes_of_a_program_are_counted_and_leave_with_it():
    exporter = Exporter()
    exporter.read([*events_of(spiky().file()), RuntimeLeft(1)], 1)
    assert exporter.by_cause("excess_seconds")["cpu_wait"] == 0.03
    exporter.read([], 100)
    assert exporter.by_cause("excess_seconds") == {}


def test_a_spike_outlasts_the_window_and_any_number_of_smaller_ones():
    script, decoder, top = spiky(), Decoder(), Top()
    top.read(decoder.feed(script.file()), 1)
    top.read([Gap(runtime=1, cause="too slow", bytes=1, packets=1)], 2)
    for number in range(40, 1040):
        script.run(spikes.inference(10**9 + number * spikes.PERIOD_NS, wait=0 if number % 10 else 10 * MS))
    top.read(decoder.feed(script.take()), 100)
    top.read([], 200)
    log = top.recent.slow
    assert (log.count, len(log.kept), log.slowest.item["attributes"]) == (102, 26, {"id": "r20"})
    assert {logged.item["duration_ns"] for logged in log.kept} == {35 * MS, 25 * MS, 15 * MS}
    assert list(top.recent.runtimes[1].peaks) == [Peak(35 * MS), Peak(None, True), Peak(15 * MS), Peak()]


@pytest.mark.parametrize("view", [Top, Exporter])
def test_programs_that_come_spike_and_go_do_not_fill_memory(view):
    timeline, reader, blocks = spiky().timeline(), view(), []
    for number in range(1, 46):
        info = RuntimeInfo(number, number, f"app_{number}", "app")
        reader.read([*events_of(daemon_stream({info: timeline})), RuntimeLeft(number)], number * 100)
        if number in (30, 45):
            gc.collect()
            # The decoder caches a bounded number of sources.
            blocks.append(sum(type(each) is not Source for each in gc.get_objects()))
    assert blocks[1] - blocks[0] < 15


def test_a_collection_is_not_shown_as_a_layer():
    script, top = Script(), Top()
    script.entity(COLLECTION, 500, 900)
    script.run(inference(1000))
    top.read(events_of(script.file()), 1)
    assert {name for name, _ in top.counts()} == {"net", "conv"}
