"""Networks of which only some inferences have layers, and layers that only time a launch, in every view."""

import pytest

from profiling_daemon import Counter, Sample
from profiling_daemon.analysis.comparison import Criteria, compare, read_run
from profiling_daemon.analysis.recent import Recent
from profiling_daemon.analysis.report import document, summarize
from profiling_daemon.cli.diff import Output, diff
from profiling_daemon.cli.report import report
from profiling_daemon.exports.page import render
from protocol.extension import RuntimeInfo
from tests.processes import cli
from tests.reports import networks
from tests.scripts import Script, Span, daemon_stream, events_of
from tests.traces import slices

APP = RuntimeInfo(1, 42, "app_42", "app", timeline=True)


def scripted(with_layers=10, conv_ns=600):
    """200 inferences of 1,000 ns."""
    script = Script()
    for number in range(200):
        start = 2000 * (number + 1)
        layers = [Span("conv", start, start + conv_ns, backend="CUDA launch")] if number < with_layers else []
        script.run(Span("net", start, start + 1000, children=layers))
    return script


def saved(path, **options):
    path.write_bytes(scripted(**options).file())
    return path


def test_the_report_takes_shares_over_the_inferences_with_layers(home, capsys):
    path = saved(home / "new")
    [network] = networks(document(summarize(path)))
    between = network["between_layers"]
    assert (network["inferences"]["count"], network["inferences_with_layers"]) == (200, 10)
    assert (network["layers"][0]["share"], between["share"], between["count"]) == (0.6, 0.4, 10)
    report(path, as_json=False, html=None, force=False)
    for text in (capsys.readouterr().out, render(summarize(path), "new")):
        assert "cover 10 of the 200 inferences" in text
        assert "CUDA launch" in text


def test_exports_mark_launch_times(home):
    for name in ("out.pftrace", "out.csv"):
        cli("export", saved(home / "new"), "-o", name)
    assert {name for name, *_ in slices((home / "out.pftrace").read_bytes())} == {"net", "conv (CUDA launch)"}
    assert (home / "out.csv").read_text().count(",conv,CUDA launch,") == 10


def test_diff_weighs_a_layer_by_the_inferences_that_have_it(home, capsys):
    old = saved(home / "old")
    new = saved(home / "new", conv_ns=800)
    assert diff(old, new, Criteria(0.05), Output()) == 3
    shown = capsys.readouterr().out
    assert "conv (CUDA launch)" in shown
    assert "The new layers cover 10 of 200 inferences." in shown


def test_diff_calls_no_layer_removed_if_none_was_recorded(home):
    result = compare([read_run(saved(home / "old"))], [read_run(saved(home / "new", with_layers=0))], Criteria(0.05))
    assert [layer["status"] for layer in result["networks"][0]["layers"]] == ["unrecorded"]


def count(recent, network, inferences, now, category="network_inferences"):
    counter = Counter(f"app_42_{category}", network, "", None, 1, False, None, None, None, APP.id, APP)
    recent.feed(Sample(counter, now * 10**9, inferences, 10**9), now)


@pytest.mark.parametrize(
    ("with_layers", "rows"), [(10, [("conv", 10, 6000), ("net", 10, 4000)]), (0, [("net", 200, 200_000)])]
)
def test_top_has_undiluted_shares_and_counts_each_inference_once(with_layers, rows):
    recent = Recent(1)
    for event in events_of(daemon_stream({APP: scripted(with_layers).timeline()})):
        recent.feed(event, 1)
    count(recent, "net", 200, now=2)
    recent.tick(2)
    runtime = recent.runtimes[APP.id]
    assert [(row.subject.name, row.count, row.own_ns) for row in runtime.subjects()] == rows
    assert runtime.rate == 200


def test_top_takes_rates_from_counters_over_its_window_while_the_timeline_is_off():
    recent = Recent(0)
    recent.feed(RuntimeInfo(1, 42, "app_42", "app"), 0)
    for now in range(1, 11):
        count(recent, "slow", now % 5 == 2, now)
        count(recent, "fast", 30 if now > 5 else 1000, now)
        count(recent, "Failed", 7, now, category="inferences")  # the program's own, and no network
    runtime = recent.runtimes[APP.id]
    assert [(network.name, network.rate) for network in runtime.networks()] == [("fast", 30), ("slow", 0.2)]
    assert runtime.rate == 30.2
