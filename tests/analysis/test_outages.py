"""What is lost, or was never timed, gives no wrong rate and no wrong latency."""

import numpy as np
import pytest

import protocol as p
from profiling_daemon.analysis.pipe.child_time import ChildTime
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.recent import Recent
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.stream import Decoder
from profiling_daemon.exports.prometheus import Metrics
from protocol import extension as x
from tests.peers import packets_of
from tests.processes import cli
from tests.recorded import RECORDINGS
from tests.reports import inference_count, networks
from tests.scripts import Script, Span, daemon_stream, events_of

ASYNCHRONOUS = "armnn-23.08-async.pipe"
INFO = x.RuntimeInfo(1, 42, "app_42", "app", timeline=True)


def report_of_chunks(*chunks):
    return document(Summary(PipeReader().read(events_of(*chunks))))


def seconds_at_100_a_second(loss):
    """The stream of each of 6 seconds, of which the third and the fourth are lost."""
    script = Script()
    yield daemon_stream({INFO: script.timeline()})
    for second in range(1, 7):
        if second == 5 and loss == "dropped spans":
            script.drop_spans(200)
        if second not in (3, 4) or loss != "dropped spans":
            for start in range(second * 10**9, (second + 1) * 10**9, 10**7):
                script.run(Span("net", start, start + 3 * 10**6))
        data = script.take()
        notice = {"gap": p.encode(x.Gap(1, "too slow")), "timeline off": p.encode(p.TimelineDirectory())}
        yield b"" if second == 3 else notice.get(loss, b"") if second == 4 else data


LOSSES = pytest.mark.parametrize("loss", ["dropped packets", "dropped spans", "gap", "timeline off"])


@LOSSES
def test_the_reports_rate_leaves_out_lost_time(loss):
    [network] = networks(report_of_chunks(*seconds_at_100_a_second(loss)))
    assert (network["inferences"]["count"], network["inferences"]["rate_per_s"]) == (400, pytest.approx(100))


@LOSSES
def test_tops_rate_leaves_out_lost_time_as_soon_as_data_flows_again(loss):
    recent, decoder, rates = Recent(100), Decoder(), []
    for now, chunk in enumerate(seconds_at_100_a_second(loss), 100):
        for event in decoder.feed(chunk):
            recent.feed(event, now)
        recent.tick(now)
        rates.append(recent.runtimes[1].rate)
    assert rates[-2:] == pytest.approx([100, 100])


def test_asynchronous_inferences_have_no_latency_in_any_view(home):
    events = events_of(*packets_of(ASYNCHRONOUS))
    report = report_of_chunks(*packets_of(ASYNCHRONOUS))
    [loss] = report["losses"]
    assert (networks(report), report["runtimes"][0]["last_inference"], loss["spans"]) == ([], None, 15)
    assert "asynchronous Execute" in loss["message"]

    assert "asynchronous Execute" in cli("export", RECORDINGS / ASYNCHRONOUS, "-o", "out.csv").stderr
    assert {line.split(",")[0] for line in (home / "out.csv").read_text().splitlines()} <= {"kind", "gap", "counter"}

    recent, metrics = Recent(0), Metrics(60)
    for event in events:
        recent.feed(event, 1)
    recent.tick(2)
    assert (recent.runtimes[1].latency, recent.runtimes[1].rate) == (None, None)
    assert "asynchronous Execute" in recent.last_loss.cause
    for finding in PipeReader().read(events):
        metrics.add(finding, 0)
    assert [family.name for family in metrics.families(None) if "timeline" in family.name] == [
        "profiling_timeline_gaps"
    ]


@pytest.mark.parametrize("apart", [False, True], ids=["one packet", "two packets"])
def test_an_inference_whose_layers_were_lost_keeps_its_latency(apart):
    packets = packets_of("conv.pipe")
    records = [p.encode_record(record, "<", 4) for record in p.decode_records(packets[13][8:], "<", 4)]
    bodies = [records[:5], records[-2:]] if apart else [records[:5] + records[-2:]]
    cut = [p.encode(p.TimelineMessages(b"".join(body))) for body in bodies]
    whole, lossy = report_of_chunks(*packets), report_of_chunks(*packets[:13], *cut, *packets[14:])
    assert networks(lossy)[0]["inferences"]["total_ns"] == networks(whole)[0]["inferences"]["total_ns"]
    assert ["dropped timeline packets" in loss["message"] for loss in lossy["losses"]] == [True]


def test_a_python_inference_without_layers_keeps_its_latency():
    script = Script()
    script.run(Span("net", 1000, 4000))
    report = report_of_chunks(script.file())
    assert (inference_count(report), networks(report)[0]["inferences"]["p50_ns"], report["complete"]) == (1, 3000, True)


def test_armnn_runtimes_that_are_each_pid_1_do_not_excuse_each_others_holes():
    packets = packets_of("conv.pipe")[2:]
    first, second = (x.RuntimeInfo(n, 1, f"app{n}", "app", "Armnn 22.0", process_key=n) for n in (1, 2))
    stream = daemon_stream({first: b"".join(packets), second: b"".join(packets[:9] + packets[12:])})
    assert [loss["runtime"] for loss in report_of_chunks(stream)["losses"]] == ["app2"]


def test_self_time_is_exact_with_more_children_than_are_kept():
    child_time, none = ChildTime(), np.empty(0, np.int64)
    for starts in np.split(np.arange(0, 4_000_000, 10), 8):
        child_time.add(np.ones_like(starts), starts, starts + 3)
        child_time.add(np.ones_like(starts), starts + 1, starts + 4)
        child_time.take(none, none, none)
    covered, _ = child_time.take(np.array([1]), np.array([0]), np.array([4_000_000]))
    assert covered.tolist() == [1_600_000]
