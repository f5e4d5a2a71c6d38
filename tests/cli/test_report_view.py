"""What `report` prints in a terminal of 80 columns."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from profiling_daemon import Counter, ProfilingError, Sample
from profiling_daemon.analysis.model import Executions, Layer, Network, SingleExecution
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.cli.report import read
from profiling_daemon.cli.report_view import View, show
from profiling_daemon.cli.shorten import shortened
from protocol.extension import Clock, RuntimeInfo, RuntimeLeft
from tests.analysis.spikes import Run, thread
from tests.recorded import RECORDINGS
from tests.reports import networks, report_of
from tests.scripts import Script, Span

APP = RuntimeInfo(1, 42, "app_42", "app", timeline=True)
MS = 10**6


def model(name="net", blocks=40, runtime=APP, runs=3, runs_with_inner=3, backend="CPU"):
    """Block k takes 1 ms itself, around a convolution of k ms. The first run has 100 ms more."""
    network = Network(name, name)
    outer = [Layer(network, f"resnet.encoder.stages.{k}.layers.block", "Block", backend) for k in range(1, blocks + 1)]
    inner = [Layer(network, f"{block.name}.shortcut.convolution", "Conv2d", backend, block) for block in outer]
    ids = itertools.count()
    rows = []
    now = MS
    for run in range(runs):
        inference, start = next(ids), now
        for k, (block, conv) in enumerate(zip(outer, inner, strict=True), 1):
            around = next(ids)
            covered = k * MS if run < runs_with_inner else 0
            if covered:
                rows.append(SingleExecution(conv, next(ids), now, covered, covered, around))
            rows.append(SingleExecution(block, around, now, (k + 1) * MS, (k + 1) * MS - covered, inference))
            now += (k + 1) * MS
        own = 0 if run else 100 * MS
        now += own
        rows.append(SingleExecution(network, inference, start, now - start, own))
    return Executions.from_list(runtime, rows)


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def lines(report, **view):
        show(document(Summary(report)) if isinstance(report, list) else report, View(**view))
        printed = capsys.readouterr().out.splitlines()
        assert max(map(cell_len, printed)) <= 80
        return [line.rstrip() for line in printed]

    return lines


def row(lines, start):
    return next(re.split(r"\s{2,}", line.strip()) for line in lines if line.strip().startswith(start))


def test_the_answer_comes_first_and_the_last_row_sums_the_rest(shown):
    lines = shown([APP, model()])
    assert len(lines) < 35
    assert lines[3:5] == [
        "Latency after the first: p50 860 ms, mean 860 ms, p99 860 ms, max 860 ms",
        "The first inference took 960 ms.",
    ]
    assert row(lines, "Layer") == ["Layer", "Type", "Self", "Share", "p50", "Max"]
    name, *figures = row(lines[7:], "")
    assert re.fullmatch(r".*….*40.*convolution|.*40.*….*convolution", name)
    assert figures == ["Conv2d", "120 ms", "4.5%", "40 ms", "40 ms"]
    assert len({line.split()[0] for line in lines[7:17]}) == 10
    assert row(lines, "(70 more layers)")[1:] == ["1.51 s", "56.5%"]  # 3 * (1 + … + 30 + 40) of 2,680 ms
    assert row(lines, "Conv2d")[1] == "2.46 s"


def test_types_add_up_self_time():
    [network] = networks(document(Summary([APP, model(blocks=2)])))
    assert network["types"] == [
        {"type": "Conv2d", "layers": 2, "count": 6, "self_ns": 9 * MS, "share": 9 / 115},
        {"type": "Block", "layers": 2, "count": 6, "self_ns": 6 * MS, "share": 6 / 115},
    ]


def test_top_0_shows_every_layer_under_a_name_of_its_own(shown):
    lines = shown([APP, model()], top=0, by="layer")
    assert len({line.split()[0] for line in lines if re.search(" (Conv2d|Block) ", line)}) == 80
    assert not any("more" in line for line in lines)


def test_the_tree_keeps_the_heaviest_branches(shown):
    lines = shown([APP, model(blocks=3)], top=3, by="tree")
    first, second, third = (re.match(r" *\S+", line)[0] for line in lines[7:10])
    assert first.endswith(".3.layers.block")
    assert second == "  shortcut.convolution"
    assert third.endswith(".2.layers.block")
    assert lines[4] == "The first inference took 109 ms, 86% of the time below. --skip 1 leaves it out."
    assert row(lines, "(3 more layers)")[1:] == ["12 ms"]


def test_many_runtimes_stay_short_and_none_is_hidden(shown):
    found = []
    for k in range(1, 31):
        runtime = RuntimeInfo(k, k, f"app_{k}", "app")
        found += [runtime, model(f"net{k}", blocks=k, runtime=runtime)]
    lines = shown(found)
    assert len(lines) < 80
    assert [line.split(":")[0] for line in lines if "3 inferences" in line] == ["net29", "net30"]
    assert row(lines, "net28")[1] == "app_28"
    assert row(lines, "(20 more networks)")[1] == "60"
    assert sum("3 inferences" in line for line in shown(found, top=1)) == 30


def test_a_layer_whose_inner_layers_cover_few_runs_says_so(shown):
    text = " ".join(shown([APP, model(blocks=1, runs=10, runs_with_inner=2)]))
    assert "cover 2 of its 10 runs. The other runs, 13% of all the time," in text
    assert "runs" not in " ".join(shown([APP, model(blocks=1)]))


def test_launch_times_stay_marked_in_every_view(shown):
    for by in (None, "type", "tree"):
        lines = shown([APP, model(backend="CUDA launch")], by=by)
        assert "CUDA launch times cover handing work" in " ".join(lines)
        rows = [line for line in lines if "Conv2d" in line or "convolution" in line]
        assert {"CUDA launch" in row for row in rows} == {True}


def cpu_time(seconds):
    counter = Counter("app_42_process", "CPU time", "", "seconds", 1, False, None, None, None, APP.id, APP)
    return Sample(counter, seconds * 10**9, 0.5, 10**9)


@pytest.mark.parametrize(("stays_s", "is_suspect"), [(2, False), (60, True)])
def test_silence_is_told_only_of_a_runtime_that_was_still_there(shown, stays_s, is_suspect):
    found = [Clock(0, 1, 1), APP, model(blocks=1), cpu_time(stays_s), RuntimeLeft(APP.id), Clock(90 * 10**9, 1, 1)]
    assert ("no inference finished in its last 59.9 s" in " ".join(shown(found))) == is_suspect
    assert ("stuck" in " ".join(shown(found))) == is_suspect


def test_a_table_of_types_says_when_there_are_none(shown):
    hint = "Its runtime gives its layers no types. `--by layer` shows them by name."
    assert hint in shown(report_of(RECORDINGS / "conv.pipe"), by="type")
    assert hint not in shown([APP, model()], by="type")


def test_counters_are_sentences_unless_the_table_is_asked_for(shown):
    found = [APP, cpu_time(1), cpu_time(2)]
    assert "app (pid 42) used 0.50 cores on average." in shown(found)
    assert row(shown(found, counter_table=True), "CPU time") == ["CPU time", "1 s", "50.0%", "50.0%"]


def test_an_arm_nn_network_is_headed_by_its_layers_and_keeps_its_title(shown):
    report = report_of(RECORDINGS / "conv.pipe")
    assert shown(report)[2].startswith("conv1 to softmax (7 layers, id 14): 10 inferences")
    assert networks(report)[0]["title"] == "network 14"


def test_an_unknown_attribute_names_those_that_exist(home):
    script = Script()
    script.run(Span("net", 10, 20, attributes={"number:tokens": 3, "text:cache": "hit"}))
    (home / "file").write_bytes(script.file())
    with pytest.raises(ProfilingError, match=r"'token'\. They have: cache, tokens"):
        read(home / "file", group_by="token")
    assert networks(document(read(home / "file", group_by="tokens")))[0]["groups"][0]["value"] == 3


@settings(max_examples=60, deadline=None)
@given(st.lists(st.text("ab1層", max_size=30), max_size=12), st.integers(10, 30))
def test_shortened_names_fit_and_differ(middles, width):
    names = {f"encoder.layers.{middle}.attention.output" for middle in middles} | set(middles)
    short = shortened(sorted(names), width)
    forms = {short.get(name, name) for name in names}
    assert len(forms) == len(names)
    assert all(cell_len(form) <= width for form in forms)


def test_slow_inferences_are_listed_with_causes_layers_and_advice(shown):
    run = Run()
    run.repeat(200, 5, thread(), {"conv": 4})
    for number in range(5):
        hostile = ("\x1b[2J[red]ffmpeg" + "層" * 40, 812)
        run.infer(40 + number, thread(wait=35 + number), {"conv": 39 + number}, beside=hostile, id=f"a\n{number}")
    run.infer(35.05, thread(slept=1), {"conv": 4})
    lines = shown(run.findings())
    assert "\x1b" not in "".join(lines)
    assert len(lines) < 36
    assert row(lines, "At") == ["At", "Took", "Excess", "Why"]
    assert row(lines, "1.425 s") == ["1.425 s", "35 ms", "30 ms", "blocked 30 ms"]
    assert row(lines, "+39 ms") == [r"+39 ms in conv; id=a\n4"]
    advice = lines[lines.index("What usually helps") + 1 :]
    assert [line.split(":")[0].strip() for line in advice[:3]] == ["Waiting for a core", "Blocked", ""]
    assert sum(" in conv" in line for line in shown(run.findings(), top=0)) == 5
