"""What a comparison concludes, and how it says so, on runs whose every time the test chose."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from profiling_daemon.analysis.comparison import Criteria, compare, pairing
from profiling_daemon.analysis.comparison.digest import digest
from profiling_daemon.analysis.comparison.pairing import Identity, pair_networks
from profiling_daemon.analysis.model import Culprit, Loss, Origin
from profiling_daemon.cli import diff_view
from profiling_daemon.cli.app import app
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports.comparison_grids import layer_grid
from profiling_daemon.exports.comparison_text import findings, headline
from profiling_daemon.runtime.execution import Execution
from tests.analysis.spikes import MS, Run, thread
from tests.synthetic import write_executions, write_inferences

GATE = Criteria(0.1)


def command(*args, status=0):
    result = CliRunner().invoke(app, ["diff", *map(str, args)], catch_exceptions=False, env={"COLUMNS": "80"})
    assert result.exit_code == status, result.output
    return result


def unwrapped(result):
    return " ".join(result.stdout.split())


def detector(home, mode, count=200):
    """Two networks. `tail` stalls every tenth inference, `calls` runs `b` thrice, and `missing` lacks `track`."""
    executions = []
    for number in range(count):
        start = 10**9 + number * 100 * MS
        end = start + (52 if mode == "tail" and number % 10 == 0 else 2) * MS
        layers = [Execution("a", start, end)]
        for _ in range(3 if mode == "calls" else 1):
            layers.append(Execution("b", end, end + MS))
            end += MS
        executions.append(Execution("detect", start, end, layers=layers))
        if mode != "missing":
            executions.append(Execution("track", end, end + MS))
    return write_executions(home / mode, executions)


def steady(ms, count=40, *args, name="net", others=(), **options):
    run = Run()
    run.network.name = name
    run.others += others
    run.repeat(count, ms, *args, **options)
    return digest(run.findings(), "run")


def timed(milliseconds):
    run = Run()
    for ms in milliseconds:
        run.infer(ms)
    return digest(run.findings(), "run")


def of_layers(layers, types=None, name="net", count=10):
    run = Run()
    run.network.name = name
    for _ in range(count):
        run.infer(sum(layers.values()), layers=layers)
    found = run.findings()
    for subject in found[-1].subjects:
        if subject is not run.network:
            subject.type = (types or {}).get(subject.name)
    return digest(found, "run")


def inferences(result):
    [network] = result["networks"]
    return network["inferences"]


def test_a_tail_is_always_mentioned_and_gates_on_request(home):
    sides = [detector(home, "base"), detector(home, "tail"), "--fail-over", "10%"]
    assert "The tail moved. detect: p99 went from 3 ms to 53 ms" in unwrapped(command(*sides))
    assert "REGRESSION: p99" in command(*sides, "--on", "p99", status=3).stdout
    result = json.loads(command(*sides, "--on", "mean", "--on", "P50", "--json", status=3).stdout)
    row = result["networks"][0]["inferences"]
    assert (result["on"], row["status"], row["mean"]["new_ns"]) == (["p50", "mean"], "same", 8 * MS)


def test_a_layer_that_runs_more_often_is_named_with_its_counts(home):
    shown = unwrapped(command(detector(home, "base", 20), detector(home, "calls", 20), "--fail-over", "10%", status=3))
    assert "1 to 3 more calls" in shown
    assert "detect, layer b: calls in an inference went from 1 to 3." in shown


def test_a_network_that_vanished_cannot_be_judged(home):
    base = detector(home, "base", 20)
    missing = detector(home, "missing", 20)
    with pytest.raises(ProfilingError, match="track has inferences only on the old side"):
        command(base, missing, "--fail-over", "10%")
    assert "CANNOT BE JUDGED" in command(base, missing).stdout
    assert "track is only on the new side" in command(missing, base, "--fail-over", "10%").stdout


def test_without_a_threshold_it_says_whether_anything_changed():
    assert compare([steady(5)], [steady(5)], Criteria())["verdict"] == "same"
    result = compare([steady(5)], [steady(4)], Criteria())
    assert (result["verdict"], findings(result)) == ("changed", ["net: p50 went from 5.05 ms to 4.04 ms (-20.0%)."])


def test_a_pool_of_workers_may_shrink():
    one = steady(5)
    assert compare([replace(one, networks=one.networks * 3)], [one], GATE)["verdict"] == "passed"


@pytest.mark.parametrize("names", [("toy", "resnet"), (None, None)])
def test_networks_that_share_next_to_nothing_are_not_paired(names):
    toy = of_layers({"input": 1, "fc": 1}, name=names[0])
    large = of_layers({"input": 1} | {f"conv{n}": 5 for n in range(20)}, name=names[1])
    result = compare([toy], [large], GATE)
    assert (result["verdict"], result["regression"]) == ("unjudged", False)
    assert "no network in common" in result["why_unjudged"]


def test_a_network_of_which_nothing_is_known_is_not_taken_for_a_named_one():
    assert compare([steady(1, name=None)], [of_layers({"conv": 50})], GATE)["verdict"] == "unjudged"


def test_a_renamed_network_is_known_by_its_layers():
    result = compare([of_layers({"a": 1, "b": 1}, name="v1")], [of_layers({"a": 2, "b": 1}, name="v2")], GATE)
    assert inferences(result)["change"] == 0.5


@pytest.mark.parametrize("runs", [1, 8])
@pytest.mark.parametrize("name", ["net", None])
def test_types_compare_when_layers_were_fused_and_renamed(name, runs):
    old = of_layers({"c1": 4, "c2": 4, "r": 3}, {"c1": "Conv", "c2": "Conv", "r": "Relu"}, name)
    new = of_layers({"n1": 5, "n2": 5}, {"n1": "Conv", "n2": "Conv"}, name)
    result = compare([old] * runs, [new] * runs, GATE, paired=True)
    [network] = result["networks"]
    types = {row["type"]: (row["status"], row["old_p50_ns"], row["new_p50_ns"]) for row in network["types"]}
    assert types == {"Conv": ("slower", 8 * MS, 10 * MS), "Relu": ("removed", 3 * MS, None)}
    assert (result["verdict"], result["warnings"]) == ("passed", [])
    assert findings(result)[-1].endswith(": 2 layers added, and 3 removed.")


def test_a_type_of_many_small_layers_gates_over_several_runs():
    small = [f"norm{n}" for n in range(10)]
    types = dict.fromkeys(small, "Norm")
    old, new = (of_layers({"conv": 90} | dict.fromkeys(small, ms), types) for ms in (1, 1.5))
    result = compare([old] * 8, [new] * 8, GATE, paired=True)
    assert findings(result) == ["net, type Norm: p50 went from 10 ms to 15 ms (+50.0%)."]
    assert result["regression"]


def test_several_times_slower_is_never_within_noise():
    wild = np.repeat([1, 40, 2, 90, 16, 1, 70, 16], 10)
    row = inferences(compare([timed([1] * 80)], [timed(wild)], GATE))
    assert row["noise_ns"] > row["new_p50_ns"] - row["old_p50_ns"] == 15 * MS
    assert (row["status"], row["regression"], row["mean"]["status"]) == ("slower", True, "slower")


@pytest.mark.parametrize(("count", "slow", "verdict"), [(50, 5, "unjudged"), (200, 3, "inconclusive")])
def test_a_tail_of_too_few_inferences_is_inconclusive(count, slow, verdict):
    result = compare([timed([5] * count)], [timed([5] * (count - slow) + [50] * slow)], Criteria(0.1, ("p99",)))
    assert (result["verdict"], result["inconclusive"], inferences(result)["p99"]["doubt"]) == (verdict, True, "few")


def test_the_verdict_names_what_grew_and_leads_with_it():
    result = compare([steady(5)], [steady(10)], Criteria(0.1, ("p50", "p99")))
    assert headline(result) == "REGRESSION: p50 grew by more than 10%."
    assert findings(result)[:2] == [
        "net: p50 went from 5.05 ms to 10.1 ms (+100.0%).",
        "Not judged: p99 takes 100 inferences of a network on each side.",
    ]
    result = compare([steady(5, 100)], [steady(10, 100)], Criteria(0.1, ("p50", "p99", "mean")))
    assert headline(result) == "REGRESSION: p50, p99 and mean grew by more than 10%."


@pytest.mark.parametrize("statistic", ["mean", "p99"])
def test_a_mean_or_tail_passes_only_if_its_interval_does(statistic):
    criteria = Criteria(0.1, ("p50", statistic))
    spiky = timed([5] * 150 + [500] + [5] * 49)
    result = compare([spiky], [spiky], criteria)
    assert inferences(result)[statistic]["high"] > 0.1
    assert headline(result) == f"INCONCLUSIVE: {statistic} may have grown by more than 10%."
    assert compare([steady(5, 200)], [steady(5, 200)], criteria)["verdict"] == "passed"


def test_a_median_under_the_threshold_passes_however_wide_its_interval():
    wandering = timed(np.repeat([4, 8, 5, 7, 6, 9, 3, 6], 10))
    result = compare([wandering], [wandering], GATE)
    assert (result["verdict"], inferences(result)["p50"]["high"] > 0.1) == ("passed", True)


def test_short_runs_have_no_tail_however_many_they_are():
    result = compare([steady(5)] * 8, [steady(9)] * 8, Criteria(0.1, ("p99",)), paired=True)
    assert (result["verdict"], result["clear"]) == ("unjudged", True)
    assert "100 inferences" in result["why_unjudged"]


@pytest.mark.parametrize(
    "trouble", [{"evidence": thread(wait=5)}, {"waited": 5.5}, {"stopped": 5.5}], ids=["thread", "process", "throttled"]
)
def test_waiting_makes_a_slowdown_of_its_size_inconclusive(trouble):
    old = steady(5, layers={"conv": 5})
    result = compare([old], [steady(10, layers={"conv": 10}, **trouble)], GATE)
    assert (result["verdict"], inferences(result)["p50"]["doubt"]) == ("inconclusive", "waited")
    assert "profiling-daemon compare" in findings(result)[-1]
    assert "the new inferences waited for a core" in result["warnings"][0]
    assert compare([old], [steady(20, **trouble)], GATE)["regression"]


def test_paired_runs_are_warned_of_only_if_one_side_waited_more():
    busy = [steady(10, 40, thread(wait=5))] * 8
    assert compare(busy, busy, GATE, paired=True)["warnings"] == []
    [warning] = compare([steady(5)] * 8, busy, GATE, paired=True)["warnings"]
    assert warning.endswith("0% of their time in a usual old run, and 50% in a new one")


def test_the_old_sides_wait_counts_too():
    assert compare([steady(10, 40, thread(wait=5))], [steady(13)], GATE)["verdict"] == "inconclusive"


def test_waiting_does_not_excuse_a_small_layer_that_multiplied():
    old = steady(10, layers={"conv": 9, "norm": 0.1})
    new = steady(15, 40, thread(wait=5), {"conv": 13, "norm": 1.6})
    [network] = compare([old], [new], GATE)["networks"]
    assert {row["name"]: row["regression"] for row in network["layers"]} == {"conv": False, "norm": True}


def test_a_few_waits_excuse_the_tail_and_not_the_median():
    run = Run()
    for number in range(200):
        wait = 50 if number % 10 == 0 else 0
        run.infer(7 + wait, thread(wait=wait))
    row = inferences(compare([steady(5, 200)], [digest(run.findings(), "new")], Criteria(0.1, ("p50", "p99"))))
    assert (row["p50"]["regression"], row["p99"]["regression"], row["p99"]["doubt"]) == (True, False, "waited")


def test_other_machines_shapes_and_losses_are_warned_of():
    old = steady(5, input_shapes="1x32", others=[Origin("ci", "Cortex-A72", 4)])
    loss = Loss(Culprit.FILE, "cut short", None, [0])
    new = steady(5, input_shapes="1x40", others=[Origin("ci", "Cortex-A76", None), loss])
    assert compare([old], [old], GATE)["warnings"] == []
    result = compare([old], [new], GATE)
    assert not result["complete"]
    assert result["warnings"] == [
        "run: cut short",
        "the machines differ: CPU Cortex-A72, then Cortex-A76",
        "app, net: the input shapes differ: 1x32, then 1x40",
    ]


def test_the_verdict_stands_out_among_hundreds_of_layers(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    layers = {f"model.encoder.layers.{n}.attention.output.dense\x1b[2J": 1 for n in range(300)}
    result = compare([of_layers(layers | {"[red]": 1})], [of_layers(layers | {"[red]": 16})], GATE)
    diff_view.show(result, top=None)
    shown = capsys.readouterr().out
    lines = shown.splitlines()
    assert (len(lines) < 25, max(map(len, lines)) <= 80, "\x1b" in shown) == (True, True, False)
    assert lines[-2:] == [
        "REGRESSION: p50 grew by more than 10%.",
        "- net, layer [red]: p50 went from 1 ms to 16 ms (+1,500%).",
    ]
    assert len(layer_grid(result["networks"][0], result, top=0).rows) == 301


def test_both_distributions_hold_every_inference():
    [network] = compare([timed([1] * 9 + [3])] * 3, [timed([2] * 5)] * 3, GATE)["networks"]
    edges, old, new = network["distribution"].values()
    assert old == np.histogram([MS] * 27 + [3 * MS] * 3, edges)[0].tolist()
    assert new == np.histogram([2 * MS] * 15, edges)[0].tolist()
    assert (sum(old), sum(new)) == (30, 15)


def test_a_digest_does_not_grow_with_its_capture():
    short, long = (len(pickle.dumps(steady(5, count, layers={"conv": 4}))) for count in (200, 6000))
    assert long < 1.1 * short


def folders(home, new_ms, runs=8, new_prefix=""):
    """The machine's speed doubles over the runs, and each run begins with two slow inferences."""
    for side, ms, prefix in (("old", 10, ""), ("new", new_ms, new_prefix)):
        (home / side).mkdir()
        for run in range(runs):
            ns = round(ms * MS * (1 + run / runs))
            write_inferences(home / side / f"{prefix}{run}", [[("conv", 9 * ns)]] * 2 + [[("conv", ns)]] * 8)
    return home / "old", home / "new"


def test_folders_are_paired_and_lose_their_warm_up(home):
    sides = [*folders(home, 13), "--fail-over", "10%", "--json"]
    result = json.loads(command(*sides, status=3).stdout)
    row = inferences(result)
    assert (result["paired"], result["clear"], result["warnings"], row["new_count"]) == (True, True, [], 64)
    assert 0.28 < row["p50"]["low"] < 0.3 < row["p50"]["high"] < 0.32
    assert inferences(json.loads(command(*sides, "--skip", 0, status=3).stdout))["new_count"] == 80


def test_few_runs_of_other_names_are_warned_of(home):
    shown = command(*folders(home, 13, runs=4, new_prefix="x"), "--fail-over", "10%")
    assert "INCONCLUSIVE" in shown.stdout
    assert "not paired" in shown.stderr
    assert "fewer than 8 runs" in shown.stderr


def test_a_network_that_most_new_runs_lack_cannot_be_judged():
    alone = steady(5)
    both = replace(alone, networks=[*steady(1, name="track").networks, *alone.networks])
    assert compare([both] * 8, [both] * 7 + [alone], GATE, paired=True)["verdict"] == "passed"
    result = compare([both] * 8, [alone] * 7 + [both], GATE, paired=True)
    assert result["why_unjudged"] == "app, track has inferences in only 1 run of the new side"


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--on", "p95"], "'p95' is not"), (["--on", "p50,"], "'' is not"), (["--json", "--markdown"], "only one")],
)
def test_bad_options_are_explained(options, message):
    assert message in command("a", "b", *options, status=2).stderr


@pytest.mark.parametrize("name", ["net", None])
def test_matching_looks_at_a_few_candidates_for_each_network(monkeypatch, name):
    def networks(process, numbers):
        return [Identity(name, f"{process}{n}", frozenset({"in", f"conv{n}"}), frozenset()) for n in numbers]

    looks = []
    likeness = pairing._likeness
    monkeypatch.setattr(pairing, "_likeness", lambda *pair: looks.append(pair) or likeness(*pair))
    partners = pair_networks(networks("old", range(200)), networks("new", reversed(range(200))))
    assert partners == {n: 199 - n for n in range(200)}
    assert len(looks) <= 16 * 200


def test_copies_of_a_network_are_all_paired_and_by_their_processes():
    def copies(processes):
        return [Identity("net", process, frozenset({"conv"}), frozenset()) for process in processes]

    assert pair_networks(copies(["camera-1", "lidar-1"]), copies(["lidar-2", "camera-2"])) == {0: 1, 1: 0}
    assert sorted(pair_networks(copies("a" * 100), copies("b" * 100)).values()) == list(range(100))
