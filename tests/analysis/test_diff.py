import itertools

import numpy as np
import pytest

from profiling_daemon.analysis.compare import compare
from profiling_daemon.analysis.report import summarize
from tests.processes import cli, cli_json
from tests.recorded import RECORDINGS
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
    runs = [summarize(capture(BASE, wander=wander)) for _ in range(8)]
    assert not any(compare(old, new, 0.05)["regression"] for old, new in itertools.permutations(runs, 2))


@pytest.mark.parametrize("options", [{"wander": 1.0}, {"count": 4}], ids=["noisy", "short"])
def test_a_slowdown_that_cannot_be_proved_is_not_passed_in_silence(capture, options):
    old, new = summarize(capture(BASE, **options)), summarize(capture({"conv": 4_000_000}, **options))
    result = compare(old, new, 0.1)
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


def test_armnn_networks_are_matched_by_their_layers():
    result = cli_json("diff", RECORDINGS / "two-threads.pipe", RECORDINGS / "two-threads.pipe")
    assert [{layer["change"] for layer in network["layers"]} for network in result["networks"]] == [{0}, {0}]
