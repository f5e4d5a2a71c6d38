"""`run`, around real Arm NN."""

import pytest

from tests.builds import AARCH64, on, on_both_releases
from tests.processes import cli
from tests.reports import layer_counts, networks, report_of
from tests.waiting import wait_until

FEW = 4  # inferences, whose timeline fits in Arm NN's buffers and socket however late they are emptied


@pytest.fixture
def run(namespace, classifier_command, monkeypatch):
    """Runs the example with these options, with no daemon to begin with. The capture is `kept`."""
    monkeypatch.delenv("PROFILING_DAEMON_RUNTIME_ADDRESS")
    return lambda *options: cli("run", "-o", "kept", "--", *classifier_command, *options, prefix=namespace.command())


def backends(report):
    return {layer["backend"] for network in networks(report) for layer in network["layers"]}


@on_both_releases
def test_run_reports_every_inference_and_leaves_nothing_behind(run, build, processes, home):
    result = run("--timeline", 1, "--inferences", FEW)
    assert f"{FEW} inferences" in result.stdout.split("retried")[1]
    report = report_of(home / "kept")
    assert report["complete"]
    assert layer_counts(report) == dict.fromkeys(build.layers, FEW)
    assert backends(report) == {"CpuRef"}
    wait_until(lambda: [process.name() for process in processes.descendants()] == ["sleep"])


@on(AARCH64)
def test_run_reports_the_layers_of_the_neon_backend(run, build, home):
    run("--backend", "CpuAcc", "--timeline", 1, "--inferences", FEW)
    report = report_of(home / "kept")
    assert report["complete"]
    assert layer_counts(report) == dict.fromkeys(build.layers, FEW)
    assert backends(report) == {"CpuAcc"}


def test_run_says_what_a_program_must_set(run):
    assert "m_EnableProfiling" in run("--profiling", 0, "--inferences", 1).stderr
