"""What the page works out before a browser sees it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiling_daemon.analysis.model import Origin
from profiling_daemon.analysis.report import document, summarize
from profiling_daemon.analysis.statistics import Point
from profiling_daemon.exports.page import plots, render, ticks
from profiling_daemon.exports.page.layer_tree import layer_tree
from tests.recorded import RECORDINGS
from tests.reports import networks
from tests.synthetic import write_inferences

SECOND = 10**9


@pytest.mark.parametrize(
    ("start", "end", "labels"),
    [
        (0, 10.49, "0, 2 s, 4 s, 6 s, 8 s, 10 s"),
        (7.31, 9.9, "7.5 s, 8.0 s, 8.5 s, 9.0 s, 9.5 s"),
        (100.0005, 100.0042, "100.001 s, 100.002 s, 100.003 s, 100.004 s"),
        (0, 0.0023, "0, 0.5 ms, 1.0 ms, 1.5 ms, 2.0 ms"),
        (0, 601, "0, 2 min, 4 min, 6 min, 8 min, 10 min"),
        (0, 86_400, "0, 6 h, 12 h, 18 h, 24 h"),
    ],
)
def test_time_ticks_are_round(start, end, labels):
    assert ", ".join(tick.label for tick in ticks.time_ticks(int(start * SECOND), int(end * SECOND))) == labels


@given(st.integers(0, 2**62), st.integers(1, 2**62))
def test_any_stretch_has_a_few_ticks_that_differ(start, length):
    marks = ticks.time_ticks(start, start + length)
    assert 2 <= len(marks) <= 7
    assert all(0 <= mark.position <= 1 for mark in marks)
    assert len({mark.label for mark in marks}) == len(marks)


def test_value_ticks_are_round_in_their_unit():
    assert ticks.value_steps(0, 304) == [0, 200, 400]
    assert ticks.value_steps(-3, 10) == [-5, 0, 5, 10]
    assert ticks.value_steps(0, 700e6, binary=True) == [0, 256 << 20, 512 << 20, 768 << 20]
    assert ticks.logarithmic_steps(33, 1300) == [50, 100, 200, 500, 1000]
    assert ticks.logarithmic_steps(77, 260) == [100, 150, 200, 250]


def test_a_line_breaks_where_nothing_was_measured():
    points = [Point(second * SECOND, 1, 1) for second in (0, 1, 2, 98, 99, 100)]
    plot = plots.over_time("", points, plots.TimeAxis(0, 100 * SECOND, None), str)
    assert plot.mean_path == "M0.0 0.0L10.0 0.0L20.0 0.0M980.0 0.0L990.0 0.0L1000.0 0.0"


def test_a_long_start_up_does_not_squeeze_the_inferences():
    busy, whole = plots.TimeAxis(0, 100 * SECOND, (90 * SECOND, 95 * SECOND)).views
    assert (busy.left / whole.width, busy.width / whole.width) == pytest.approx((0.898, 0.054), abs=1e-4)
    assert len(plots.TimeAxis(0, 100 * SECOND, (SECOND, 95 * SECOND)).views) == 1


def test_names_that_are_paths_get_folders_in_the_order_of_running(home):
    names = [
        "/embed/Gather",
        "/enc/layer.1/q/MatMul",
        "/enc/layer.1/Add",
        "Gelu",
        "/enc/layer.0/Add",
        "/enc/layer.0/Mul",
    ]
    summary = summarize(write_inferences(home / "onnx", [[(name, 900) for name in names]]))
    [runtime] = summary.runtimes.values()
    nodes = layer_tree(*networks(document(summary)), *runtime.networks.values()).nodes()
    assert [(node["label"], node["parent"], node["figures"]["branch"][1]) for node in nodes] == [
        ("net", None, "100.0%"),
        ("/embed/Gather", 0, "15.0%"),
        ("/enc/", 0, "60.0%"),
        ("layer.1/", 2, "30.0%"),
        ("q/MatMul", 3, "15.0%"),
        ("Add", 3, "15.0%"),
        ("layer.0/", 2, "30.0%"),
        ("Add", 6, "15.0%"),
        ("Mul", 6, "15.0%"),
        ("Gelu", 0, "15.0%"),
        ("(between layers)", 0, "10.0%"),
    ]


@pytest.mark.parametrize("name", ["handshake.pipe", "counters.pipe", "armnn-23.08-async.pipe"])
def test_a_capture_without_latencies_has_a_page_that_says_why(name):
    summary = summarize(RECORDINGS / name)
    page = render(summary, name)
    assert 'class="callout' in page
    assert "Latency of" not in page


def test_the_page_says_what_was_measured_and_where():
    summary = summarize(RECORDINGS / "conv.pipe")
    summary.origin = Origin("board-7", "4 x Cortex-A76", 4, "Linux 6.1 aarch64", "infer '<b>'")
    page = render(summary, "conv")
    for text in ("board-7", "4 x Cortex-A76", "4", "Linux 6.1 aarch64", "infer &#39;&lt;b&gt;&#39;"):
        assert f">{text}<" in page
