"""`run`, around real Arm NN."""

import pytest

from protocol import extension as x
from tests.builds import AARCH64, ARMNN_23_08, on, on_both_releases
from tests.processes import CLI, Classifier, cli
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


@on(ARMNN_23_08)
@pytest.mark.parametrize("timeline", [0, 1], ids=["run turns the timeline on", "the program does"])
def test_a_program_that_uses_the_asynchronous_execute_survives_and_shows_no_latency(
    armnn, namespace, classifier_command, processes, raw, home, timeline
):
    command = namespace.command(*CLI, "run", "-o", "kept", "--", *classifier_command)
    run = Classifier(processes, command, timeline=timeline, wait_to_load=1, **{"async": 1})
    wait_until(lambda: armnn.runtimes(1)[0]["timeline_bytes"])
    run.load()
    client = raw(x.FollowCounters(10_000, ()))
    run.run(1)
    armnn.runtimes(1, timeline=None)
    # Counters are suspended while a timeline flows, so this shows that Arm NN has obeyed.
    client.read_until("Network loads", 1)
    run.run(50)  # under a timeline, the 16th aborts
    run.finish()

    printed = run.process.out() + run.process.err()
    assert "asynchronous Execute" in printed
    assert "Latency" not in printed
    assert "dropped timeline packets" not in printed
    assert networks(report_of(home / "kept")) == []


def test_run_says_what_a_program_must_set(run):
    assert "m_EnableProfiling" in run("--profiling", 0, "--inferences", 1).stderr
