"""`--skip`, `--from` and `--to`."""

import csv
import json
import os
import random

import pytest
from typer.testing import CliRunner

from profiling_daemon.analysis import selection as selecting
from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    Culprit,
    Executions,
    Layer,
    Loss,
    Network,
    Outage,
    RuntimeEnd,
    Selection,
    SingleExecution,
    ValueType,
)
from profiling_daemon.analysis.report import document, summarize
from profiling_daemon.cli.app import app
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.errors import CaptureError, ProfilingError
from protocol.extension import Clock, ReplayEnd, RuntimeInfo
from tests.recorded import RECORDINGS
from tests.reports import inference_count, layer_counts, networks, report_of
from tests.synthetic import write_inferences

START = 10**9
MS = 10**6
RUNTIME = RuntimeInfo(1, 42, "app_42", "app", connected_ns=START + 1)
REQUEST = Attribute("request", ValueType.TEXT)


@pytest.fixture
def source(home, monkeypatch):
    """Stands in for a file's reader. Like one, it makes new subjects for each reading."""

    def stand_in(findings):
        monkeypatch.setattr(selecting, "read_file", lambda *_: iter(findings()))
        (home / "file").touch()
        return home / "file"

    return stand_in


def report(path, **selection):
    return document(summarize(path, selection=Selection(**selection)))


def capture(*findings, inferences=(), runtime=RUNTIME):
    """It lasts for 1 s. Each inference is a start and a duration, in milliseconds."""
    network = Network("1", "net")
    rows = [
        SingleExecution(network, number, START + start * MS, duration * MS, duration * MS)
        for number, (start, duration) in enumerate(inferences)
    ]
    batches = [Executions.from_list(runtime, rows)] if rows else []
    return [Clock(START, START, 1), runtime, *findings, *batches, Clock(2 * START, 2 * START, 1), RuntimeEnd(runtime)]


def overlapping_inferences(seed):
    """Two networks' inferences, four deep, in the order in which they end. An id's tens name its inference."""
    chance = random.Random(seed)
    nets = [Network("1", "a"), Network("2", "b")]
    layers = {net: [Layer(net, f"depth {depth}") for depth in range(3)] for net in nets}
    rows = []
    for number in range(1, 41):
        net, parent = chance.choice(nets), NONE
        start = START + chance.randrange(30) * 20 * MS
        end = start + chance.randrange(100, 400) * MS
        for depth, subject in enumerate([net, *layers[net]]):
            id = number * 10 + depth
            rows.append(SingleExecution(subject, id, start, end - start, 0, parent, 0, {REQUEST: f"r{id}"}))
            parent, start, end = id, start + (end - start) // 4, end - (end - start) // 4
    return sorted(rows, key=lambda row: row.start + row.duration)


@pytest.mark.parametrize("late_layers", [False, True])
@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize(
    "selection", [Selection(skip=3), Selection(0, 200 * MS, 400 * MS), Selection(6, 100 * MS, 500 * MS)]
)
def test_an_inference_is_kept_or_left_out_whole(source, selection, batch_size, late_layers):
    def findings():
        rows = overlapping_inferences(batch_size)
        if late_layers:
            rows.sort(key=lambda row: row.id % 10 == 3)
        batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)]
        return capture(*(Executions.from_list(RUNTIME, batch) for batch in batches))

    rows = overlapping_inferences(batch_size)
    wanted = set()
    for name in "ab":
        inferences = sorted((row.start - START, row.id) for row in rows if row.subject.name == name)
        wanted |= {
            id // 10
            for start, id in inferences[selection.skip :]
            if selection.from_ns <= start < (selection.to_ns or NONE)
        }
    assert 0 < len(wanted) < 40

    found = []
    for batch in selecting.read_selected(source(findings), selection):
        if isinstance(batch, Executions):
            found += [(subject.name, id) for subject, part in batch.groups() for id in batch.id[part].tolist()]
            requests = {batch.id[index]: text for column in batch.attributes for index, text in column.items()}
            assert requests == {id: f"r{id}" for id in batch.id}
    assert sorted(found) == sorted((row.subject.name, row.id) for row in rows if row.id // 10 in wanted)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_layers_whose_parents_are_lost_or_lead_in_a_circle_go_by_their_own_time(source, batch_size):
    def findings():
        layer = Layer(Network("1", "net"), "conv")
        rows = [SingleExecution(layer, id, START + id * 100 * MS, 1, 1, parent) for id, parent in links]
        return capture(*(Executions.from_list(RUNTIME, rows[at : at + batch_size]) for at in range(0, 6, batch_size)))

    links = [(1, 99), (6, 7), (7, 8), (8, 6), (9, 99), (2, 2)]
    assert layer_counts(report(source(findings), from_ns=500 * MS)) == {"conv": 4}


def test_rates_and_durations_are_those_of_the_stretch(source):
    inferences = [(start, 5) for start in [*range(0, 500, 10), *range(500, 1000, 50)]]
    result = report(source(lambda: capture(inferences=inferences)), from_ns=500 * MS, to_ns=802 * MS)
    [network] = networks(result)
    assert (network["inferences"]["count"], network["inferences"]["rate_per_s"]) == (7, 20)
    assert (result["started"], result["duration_ns"]) == ("1970-01-01T00:00:01.500+00:00", 302 * MS)
    assert result["runtimes"][0]["last_inference"]["age_ns"] == 0
    assert result["notes"] == ["Selected 7 of 60 inferences: from 500 ms to 802 ms."]


def test_a_replay_is_counted_from_where_its_past_begins(source):
    path = source(lambda: [*capture(inferences=[(-900, 1), (-500, 1), (-100, 1)]), ReplayEnd(START, 1)])
    assert inference_count(report(path, from_ns=300 * MS, to_ns=500 * MS)) == 1


def test_a_file_without_starts_has_no_stretch(source):
    def findings():
        network = Network("1", "net", has_starts=False)
        return capture(Executions.from_list(RUNTIME, [SingleExecution(network, n, START + n, 1, 1) for n in range(3)]))

    assert inference_count(report(source(findings), skip=1)) == 2
    with pytest.raises(CaptureError, match="but not when"):
        report(source(findings), to_ns=MS)


def test_counters_have_the_figures_of_the_stretch(source):
    frames, heat = (
        Counter("c", str(level), "", None, 1, level, None, None, None, 1, RUNTIME) for level in (False, True)
    )
    samples = [Sample(frames, START + 100 * MS, 1000, None, since_ns=START // 2)]
    for step in range(2, 10):
        samples += [Sample(counter, START + step * 100 * MS, step, 100 * MS) for counter in (frames, heat)]
    result = report(source(lambda: capture(*samples)), from_ns=350 * MS, to_ns=750 * MS)
    figures = {counter["kind"]: counter for counter in result["counters"]}
    assert [figures["absolute"][key] for key in ("min", "mean", "last")] == [4, 5.5, 7]
    keys = ("total_in_capture", "counted_ns", "min_per_s", "mean_per_s", "total")
    assert [figures["delta"][key] for key in keys] == [5 + 6 + 7, 300 * MS, 50, 60, 1000 + sum(range(2, 8))]


def dropped(*places):
    """Each place is a time in milliseconds, with the number of spans."""
    sizes = [size for _, size in places]
    return Loss(Culprit.RUNTIME, "full", RUNTIME, [START + at * MS for at, _ in places], spans=sum(sizes), sizes=sizes)


@pytest.mark.parametrize(
    ("findings", "spans", "left_out"),
    [
        ([dropped((100, 1), (450, 20), (900, 300))], [20], 2),
        ([dropped((100, 5)), Outage(RUNTIME, [(START + 100 * MS, START + 410 * MS)])], [5], 0),
        ([dropped((800, 5)), Outage(RUNTIME, [(START + 590 * MS, START + 800 * MS)])], [5], 0),
        ([dropped((650, 5), (720, 60))], [5], 1),
        ([Loss(Culprit.FILE, "cut", None, [2 * START])], [None], 0),
        ([Loss(Culprit.RUNTIME, "backwards", RUNTIME, [2 * START], spans=2, dated=False)], [2], 0),
    ],
    ids=["some places", "reaches in", "told later", "in a kept inference", "damage", "undated"],
)
def test_a_loss_is_listed_if_it_may_touch_the_selection(source, findings, spans, left_out):
    path = source(lambda: capture(*findings, inferences=[(0, 300), (550, 150), (950, 10)]))
    result = report(path, from_ns=400 * MS, to_ns=600 * MS)
    assert [loss["spans"] for loss in result["losses"]] == spans
    assert result["selection"]["losses_left_out"] == left_out
    assert ("data was lost" in result["notes"][0]) == bool(left_out)


def test_a_loss_that_nothing_follows_may_last_to_the_end(source):
    path = source(lambda: capture(dropped((100, 5)), inferences=[(0, 50)]))
    assert not report(path, from_ns=400 * MS)["complete"]


def test_real_losses_are_shared_out_exactly():
    path = RECORDINGS / "lossy.pipe"
    whole = report_of(path)
    half = whole["duration_ns"] // 2
    parts = [report(path, to_ns=half), report(path, from_ns=half)]
    assert sum(map(inference_count, parts)) == inference_count(whole)
    assert sum(sum(layer_counts(part).values()) for part in parts) == sum(layer_counts(whole).values())
    for part in parts:
        assert sum(loss["places"] for loss in part["losses"]) + part["selection"]["losses_left_out"] == sum(
            loss["places"] for loss in whole["losses"]
        )


@pytest.mark.parametrize("name", ["version-1.capture", "lossy.pipe", "two-threads.pipe"])
def test_a_stretch_that_holds_all_changes_no_figure(name):
    whole, selected = report_of(RECORDINGS / name), report(RECORDINGS / name, to_ns=10**15)
    for key in ("started", "duration_ns", "complete", "runtimes", "counters"):
        assert selected[key] == whole[key]


@pytest.mark.parametrize(
    ("selection", "connected_ns", "is_cold"),
    [
        ({}, START + 1, True),
        ({"to_ns": 250 * MS}, START + 1, True),
        ({"from_ns": 50 * MS}, START + 1, True),
        ({"skip": 1}, START + 1, False),
        ({"from_ns": 150 * MS}, START + 1, False),
        ({}, START - 1, False),
    ],
)
def test_the_first_inference_is_cold_only_if_none_came_before(source, selection, connected_ns, is_cold):
    runtime = RuntimeInfo(1, 42, "app_42", "app", connected_ns=connected_ns)
    path = source(lambda: capture(inferences=[(100, 50), (200, 5), (300, 5)], runtime=runtime))
    inferences = networks(report(path, **selection))[0]["inferences"]
    assert inferences["first_is_cold"] == is_cold
    assert inferences["steady"]["count"] == inferences["count"] - is_cold


def command(*args, status=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_three_commands_take_a_selection(home):
    old = write_inferences(home / "old", [[("conv", MS)]] * 20)
    new = write_inferences(home / "new", [[("conv", 2 * MS)]] * 14 + [[("conv", MS)]] * 6)
    assert (
        "Selected 6 of 20 inferences: without each network's first 14." in command("report", new, "--skip", 14).stdout
    )
    for options, status in [([], "slower"), (["--skip", 14], "same")]:
        [network] = json.loads(command("diff", old, new, "--json", *options).stdout)["networks"]
        assert network["inferences"]["status"] == status
    assert "Selected 3 of 20" in command("export", old, "-o", "part.csv", "--from", "0", "--to", "2.5ms").stderr
    with open("part.csv") as file:
        assert sorted(row["kind"] for row in csv.DictReader(file)) == ["inference"] * 3 + ["layer"] * 3


def test_a_selection_that_is_empty_or_wrong_is_explained(home):
    path = write_inferences(home / "short", [[("conv", MS)]] * 3)
    assert "The selection leaves out every inference" in command("report", path, "--skip", 3).stdout
    with pytest.raises(ProfilingError, match="The selection leaves out every inference"):
        command("diff", path, path, "--skip", 3)
    with pytest.raises(CaptureError, match="lasts 3 ms, and the stretch begins at 2 s"):
        command("export", path, "-o", "none.csv", "--from", "2s")
    assert not os.path.exists("none.csv")
    assert "(1 s) must be after `from` (2 s)" in command("report", path, "--from", "2s", "--to", "1s", status=2).stderr
    assert "such as 500ms" in command("report", path, "--from", "2", status=2).stderr
    assert "0 or more" in command("report", path, "--skip", "-1", status=2).stderr
    os.mkfifo("pipe")
    with pytest.raises(CaptureError, match="Save it to a file first"):
        command("report", "pipe", "--skip", 1)
