import itertools

import numpy as np
import pytest

from profiling_daemon.analysis.comparison import Criteria, compare, read_run
from tests.processes import cli, cli_json
from tests.recorded import RECORDINGS
from tests.scripts import Script, Span
from tests.synthetic import write_inferences

BASE = {"conv": 900_000, "pool": 300_000, "tiny": 1000}


@pytest.fixture
def capture(home):
    """A run with jitter, slow outliers, and a speed that wanders as a real machine's does."""
    seeds = itertools.count()

    def make(layers, count=200, wander=0.02):
        random = np.random.default_rng(seed := next(seeds))
        speeds = np.repeat(random.lognormal(0, wander, 8), -(-count // 8))[:count]
        speeds *= np.where(random.random(count) < 0.03, 5, 1)
        runs = [[(name, int(ns * s * random.lognormal(0, 0.05))) for name, ns in layers.items()] for s in speeds]
        return write_inferences(home / f"run-{seed}", runs)

    return make


def test_a_planted_slowdown_fails_the_gate_and_is_named(capture):
    old, new = capture(BASE), capture(BASE | {"pool": 390_000})
    [network] = cli_json("diff", old, new, "--fail-over", "10%", status=3)["networks"]
    [slower] = [layer for layer in network["layers"] if layer["regression"]]
    assert (slower["name"], slower["change"]) == ("pool", pytest.approx(0.3, abs=0.04))
    assert "REGRESSION" in cli("diff", old, new, "--fail-over", "10%", status=3).stdout
    cli("diff", old, new, "--fail-over", "50%")
    cli("diff", new, old, "--fail-over", "10%")
    cli("diff", old, new)


@pytest.mark.parametrize("wander", [0.02, 0.3])
def test_equal_runs_pass_the_gate_however_noisy(capture, wander):
    runs = [read_run(capture(BASE, wander=wander)) for _ in range(8)]
    assert not any(compare([old], [new], Criteria(0.05))["regression"] for old, new in itertools.permutations(runs, 2))


@pytest.mark.parametrize("options", [{"wander": 1.0}, {"count": 4}], ids=["noisy", "short"])
def test_a_slowdown_that_cannot_be_proved_is_not_passed_in_silence(capture, options):
    old, new = read_run(capture(BASE, **options)), read_run(capture({"conv": 2_000_000}, **options))
    result = compare([old], [new], Criteria(0.1))
    assert (result["regression"], result["inconclusive"]) == (False, True)
    assert "INCONCLUSIVE" in cli("diff", "run-0", "run-1", "--fail-over", "10%", status=int("count" in options)).stdout


def test_layers_without_names_are_not_called_removed():
    [network] = cli_json("diff", RECORDINGS / "conv.pipe", RECORDINGS / "late-ack.pipe")["networks"]
    assert {layer["status"] for layer in network["layers"]} == {"unnamed"}


def test_a_layer_too_small_to_matter_does_not_fail_the_gate(capture):
    cli("diff", capture(BASE), capture(BASE | {"tiny": 2000}), "--fail-over", "10%")


def test_added_and_removed_layers(capture):
    [network] = cli_json("diff", capture(BASE), capture({"conv": 900_000, "tiny": 1000, "norm": 5000}))["networks"]
    statuses = {layer["name"]: layer["status"] for layer in network["layers"]}
    assert statuses == {"conv": "same", "tiny": "same", "pool": "removed", "norm": "added"}


def test_a_gate_that_cannot_judge_does_not_pass(capture):
    short = capture(BASE, count=2)
    assert "nothing could be judged" in cli("diff", short, short, "--fail-over", "10%", status=1).stderr
    assert "has no inferences" in cli("diff", short, RECORDINGS / "counters.pipe", status=1).stderr


def unnamed_networks(path, *networks):
    """Arm NN's networks have no name. Each is given as its layers' durations, by name and backend."""
    script = Script()
    for number in range(5):
        for network, layers in enumerate(networks):
            start = 10**9 + 10**6 * (number * len(networks) + network)
            children = [Span(name, start, start + ns, backend=backend) for (name, backend), ns in layers.items()]
            script.run(Span(network, start, start + 10**5, children=children))
    path.write_bytes(script.file())
    return read_run(path)


def medians(network):
    return {(row["name"], row["backend"]): (row["old_p50_ns"], row["new_p50_ns"]) for row in network["layers"]}


def test_armnn_networks_are_matched_by_their_layers(home):
    """They come in another order, and share a layer, so neither order nor any overlap at all will do."""
    old = unnamed_networks(
        home / "old", {("input", "CPU"): 1, ("conv", "CPU"): 10}, {("input", "CPU"): 2, ("lstm", "CPU"): 20}
    )
    new = unnamed_networks(
        home / "new", {("input", "CPU"): 3, ("lstm", "CPU"): 30}, {("input", "CPU"): 4, ("conv", "CPU"): 40}
    )
    assert [medians(network) for network in compare([old], [new], Criteria())["networks"]] == [
        {("input", "CPU"): (2, 3), ("lstm", "CPU"): (20, 30)},
        {("input", "CPU"): (1, 4), ("conv", "CPU"): (10, 40)},
    ]


def test_one_name_on_two_backends_is_compared_backend_by_backend(home):
    old = unnamed_networks(home / "old", {("conv", "CPU"): 900, ("conv", "NPU"): 100, ("pool", "CPU"): 50})
    new = unnamed_networks(home / "new", {("conv", "NPU"): 101, ("conv", "CPU"): 901, ("pool", "NPU"): 5})
    [network] = compare([old], [new], Criteria())["networks"]
    assert medians(network) == {("conv", "CPU"): (900, 901), ("conv", "NPU"): (100, 101), ("pool", "NPU"): (50, 5)}
    output = cli("diff", "old", "new").stdout
    assert all(title in output for title in ("conv (CPU)", "conv (NPU)", "pool (CPU to NPU)"))
