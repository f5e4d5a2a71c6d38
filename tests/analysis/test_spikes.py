"""Which stretches of a stream become captures. The stream is made up, and so is its clock."""

import itertools
from pathlib import Path

import pytest

import protocol as p
from profiling_daemon.analysis.causes.live import Threshold
from profiling_daemon.analysis.model import Loss
from profiling_daemon.analysis.spikes.episodes import Caught, LeftOut
from profiling_daemon.analysis.spikes.watch import SpikeWatch, Trigger
from profiling_daemon.client.history import Excerpt, History
from profiling_daemon.client.stream import Decoder
from protocol import extension as x
from tests.peers import directory, packets_of
from tests.recorded import RECORDINGS
from tests.reports import inference_count, layer_counts, networks, report_of
from tests.scripts import Script, Span

MS = 10**6
SECOND = 10**9
BOOT_NS = 1000 * SECOND
USUAL = 2  # milliseconds
OVER_50_MS = Threshold(ns=50 * MS)


class Stream:
    """Speaks as a daemon with one runtime, to a `SpikeWatch`."""

    def __init__(self, before=3, after=2, threshold=OVER_50_MS, **options):
        self.watch = SpikeWatch(Trigger(threshold, before * SECOND, after * SECOND), **options)
        self.outcomes = []
        self.greet()

    def greet(self):
        self.now = BOOT_NS
        self.script = Script()
        info = x.RuntimeInfo(1, 42, "app_42", "app", timeline=True, connected_ns=1)
        self.send(p.Metadata(1, "daemon", x.DAEMON_INFO), self.clock(), x.Machine("board", "A72", 4, "Linux"))
        self.send(info, directory("load"), x.Source(1), self.script.timeline())

    def clock(self):
        return x.Clock(self.now, self.now + 10**18, instance=1)

    def send(self, *packets):
        for packet in packets:
            self.outcomes += self.watch.feed(packet if isinstance(packet, bytes) else p.encode(packet))

    def second(self, *milliseconds):
        """One second passes, in which inferences of these lengths end."""
        for index, length in enumerate(milliseconds):
            end = self.now + 900 * MS + index
            start = end - length * MS
            self.script.run(Span("net", start, end, thread=index, children=[Span("conv", start, end, thread=index)]))
        self.now += SECOND
        self.send(self.script.take(), p.PeriodicCapture(self.now, ((0, 7),)), self.clock())

    def calm(self, seconds, rate=16):
        for _ in range(seconds):
            self.second(*[USUAL] * rate)

    def finish(self):
        self.outcomes += self.watch.finish()

    def all(self, kind):
        return [outcome for outcome in self.outcomes if isinstance(outcome, kind)]


def report(caught):
    Path("caught").write_bytes(b"".join(caught.stream))
    return report_of(Path("caught"))


def longest_ms(caught):
    return max(network["inferences"]["max_ns"] for network in networks(report(caught))) // MS


def test_a_capture_has_the_seconds_around_its_spike_and_the_names_from_long_before():
    stream = Stream(before=3, after=2)
    stream.send(x.Refusal("disk", "it is asleep"), x.Refusal("fan", "it is off"), x.Refusal("fan", ""))
    stream.calm(10)
    stream.second(80)
    stream.calm(2)
    assert stream.outcomes == []
    stream.calm(5)
    [caught] = stream.outcomes
    assert (caught.spikes.count, caught.starts_late, caught.ends_early) == (1, False, False)
    assert caught.spikes.slowest.unix_ns == 10**18 + BOOT_NS + 10_820 * MS
    result = report(caught)
    assert result["complete"]
    assert result["duration_ns"] == 6 * SECOND
    assert layer_counts(result) == {"conv": 3 * 16 + 1 + 2 * 16}
    assert [(counter["name"], counter["samples"]) for counter in result["counters"]] == [("load", 6)]
    assert result["origin"]["host"] == "board"
    assert result["notes"] == ["disk: it is asleep."]
    [network] = networks(result)
    assert (network["name"], network["inferences"]["first_is_cold"]) == ("net", False)
    assert network["inferences"]["max_ns"] == 80 * MS


@pytest.mark.parametrize("recording", ["conv.pipe", "conv-late.pipe", "tflite.pipe"])
def test_arm_nns_names_are_restated_too(recording):
    history = History(1 << 20)
    decoder = Decoder()
    metadata, _, *timeline = packets_of(recording)
    [info] = Decoder().feed(metadata)
    greeting = [p.Metadata(1, "daemon", x.DAEMON_INFO), x.Clock(1, 1, 1), info, p.CounterDirectory(), x.Source(1)]
    last_inference = timeline[-3:]
    clocks = [p.encode(x.Clock(time_ns, 1, 1)) for time_ns in (2, 3)]
    for data in [*map(p.encode, greeting), *timeline[:-3], clocks[0], *last_inference, clocks[1]]:
        [placed] = decoder.packets(data)
        if history.add(placed.packet, data):
            history.seal()
    Path("excerpt").write_bytes(b"".join(Excerpt(history.since(2))))
    excerpt = report_of(Path("excerpt"))
    assert excerpt["complete"]
    assert layer_counts(excerpt) == dict.fromkeys(layer_counts(report_of(RECORDINGS / recording)), 1)


def test_a_multiple_is_of_the_recent_median():
    stream = Stream(threshold=Threshold(times=5))
    stream.calm(3)
    stream.second(9, 11)
    stream.finish()
    [caught] = stream.outcomes
    assert (caught.spikes.count, caught.spikes.slowest.slow.duration_ns) == (1, 11 * MS)


def test_spikes_within_the_time_after_share_a_capture_and_a_later_one_has_its_own():
    stream = Stream(after=2)
    for pause, length in [(5, 60), (1, 90), (1, 70), (2, 80)]:
        stream.calm(pause)
        stream.second(length)
    stream.calm(5)
    assert [(caught.spikes.count, longest_ms(caught)) for caught in stream.outcomes] == [(3, 90), (1, 80)]
    assert stream.outcomes[0].spikes.slowest.slow.duration_ns == 90 * MS


def test_the_time_before_counts_from_the_start_of_a_long_inference():
    stream = Stream(before=3, after=2)
    stream.calm(20)
    stream.second(60)
    stream.calm(1)
    stream.second(12_000)  # began before the other's capture does
    stream.calm(5)
    _, of_long = stream.outcomes
    assert report(of_long)["duration_ns"] == 18 * SECOND


def test_rare_inferences_still_have_others_to_be_compared_with():
    stream = Stream(before=1, after=0)
    stream.calm(50, rate=1)
    stream.second(80)
    stream.finish()
    assert 32 <= inference_count(report(*stream.outcomes)) <= 34


def test_a_runtime_that_has_left_keeps_its_names_and_later_captures_do_not_have_it():
    stream = Stream()
    stream.send(x.Refusal("app_42_process", "hidden"), x.Refusal("app_421", "another's"))
    stream.calm(8)
    stream.second(80)
    stream.script = Script()
    stream.send(x.RuntimeLeft(1), x.RuntimeInfo(2, 43, "app_43", "app"), x.Source(2), stream.script.timeline())
    stream.calm(8)
    stream.second(90)
    stream.finish()
    first, second = map(report, stream.outcomes)
    assert set(layer_counts(first)) == set(layer_counts(second)) == {"conv"}
    assert [[runtime["pid"] for runtime in each["runtimes"]] for each in (first, second)] == [[42, 43], [43]]
    assert second["notes"] == ["app_421: another's."]


def test_a_lost_daemon_ends_the_capture_and_the_next_may_have_an_earlier_clock():
    stream = Stream()
    stream.calm(10)
    stream.second(80)
    stream.send(x.Gap(0, "the connection was lost"))
    [caught] = stream.outcomes
    assert [loss["message"] for loss in report(caught)["losses"]] == ["the connection was lost"]
    stream.greet()
    stream.calm(1)
    stream.second(70)
    stream.calm(4)
    later = report(stream.outcomes[1])
    assert (later["complete"], layer_counts(later)) == (True, {"conv": 16 + 1 + 2 * 16})


def test_a_runtimes_own_loss_is_passed_on():
    stream = Stream()
    stream.calm(1)
    stream.script.drop_spans(5)
    stream.calm(1)
    assert [loss.spans for loss in stream.all(Loss)] == [5]


def test_an_unbroken_storm_is_cut_into_captures_of_a_minute():
    stream = Stream(before=1, after=2)
    for _ in range(130):
        stream.second(80)
    stream.finish()
    assert [caught.spikes.count for caught in stream.outcomes] == [61, 61, 8]


def test_frequent_spikes_are_rationed_and_every_one_is_accounted_for():
    stream = Stream(before=0, after=0)
    for second in range(200):
        stream.second({100: 150, 150: 400}.get(second, 80))
    stream.finish()
    caught, left_out = stream.all(Caught), stream.all(LeftOut)
    assert len(caught) == 20 + 3  # the burst, and one a minute
    assert len(left_out) == 4
    assert sum(each.spikes.count for each in caught + left_out) == 200
    assert max(each.spikes.slowest.slow.duration_ns for each in left_out) == 150 * MS
    assert 400 * MS in [each.spikes.slowest.slow.duration_ns for each in caught]

    stream.greet()
    stream.outcomes = []
    stream.now += 3600 * SECOND
    for length in (USUAL, 80, 80):
        stream.second(length)
    stream.finish()
    assert len(stream.all(Caught)) == 2


@pytest.mark.parametrize(
    ("before", "after", "flags"), [(600, 1, (True, False)), (1, 600, (False, True))], ids=["before", "after"]
)
def test_memory_and_a_capture_have_a_greatest_size_and_a_cut_is_told(before, after, flags):
    stream = Stream(before, after, history_size=20_000)
    stream.calm(20)
    stream.second(80)
    stream.calm(25)
    [caught] = stream.outcomes
    assert (caught.starts_late, caught.ends_early) == flags
    assert report(caught)["complete"]
    assert longest_ms(caught) == 80
    assert report(caught)["duration_ns"] < 26 * SECOND


def test_a_spike_that_is_judged_after_its_time_was_forgotten_is_told_of():
    stream = Stream(threshold=Threshold(times=5), history_size=5000)
    for length in itertools.chain([80], [USUAL] * 10):  # it takes eight to know the median
        stream.second(length)
    [left_out] = stream.outcomes
    assert left_out.were_forgotten
