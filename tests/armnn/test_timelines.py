"""Real Arm NN's timeline, from activation to the report."""

import signal

import pytest

from protocol import extension as x
from tests.processes import cli, cli_json
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.timelines import LAYERS
from tests.waiting import wait_until


@pytest.fixture
def run(processes, namespace, classifier_path, monkeypatch):
    """`run`, with no daemon to begin with."""
    monkeypatch.delenv("PROFILING_DAEMON_RUNTIME_ADDRESS")
    return lambda *args, **options: cli("run", *args, prefix=namespace.command(), **options)


def test_run_reports_every_inference_and_leaves_nothing_behind(run, classifier_path, processes, home):
    result = run("-o", "kept", "--", classifier_path, "--timeline", 1, "--inferences", 25)
    assert "25 inferences" in result.stdout.split("retried")[1]
    report = report_of(home / "kept")
    assert (report["complete"], layer_counts(report)) == (True, dict.fromkeys(LAYERS, 25))
    assert networks(report)[0]["layers"][0]["name"] == "conv1"
    assert {layer["backend"] for layer in networks(report)[0]["layers"]} == {"CpuRef"}
    wait_until(lambda: [process.name() for process in processes.descendants()] == ["sleep"])


def test_run_says_what_a_program_must_set(run, classifier_path):
    assert "m_EnableProfiling" in run("--", classifier_path, "--profiling", 0, "--inferences", 1).stderr


def test_the_report_equals_that_of_armnns_own_capture_file(armnn, classifier, processes, home):
    recorder = record(processes)
    program = classifier(timeline=1, threads=2, capture_file=home / "own")
    program.run(50)
    program.finish()
    ours, own = stop(recorder), report_of(home / "own")
    assert (inference_count(ours), ours["complete"]) == (100, True)
    assert [network["layers"] for network in networks(ours)] == [network["layers"] for network in networks(own)]


@pytest.mark.parametrize("options", [{}, {"chain": 12}, {"runtimes": 2}], ids=str)
def test_a_timeline_activated_after_the_load_names_every_layer(armnn, classifier, processes, options):
    program, runtimes = classifier(**options), options.get("runtimes", 1)
    program.run(3)
    recorder = record(processes, "--timeline")
    wait_until(lambda: all(runtime["timeline_bytes"] > 3000 for runtime in armnn.status()["runtimes"]))
    program.run(30)
    program.finish()
    report = stop(recorder)
    names = ["input", "output", *(f"relu{k}" for k in range(12))] if "chain" in options else LAYERS
    assert layer_counts(report) == dict.fromkeys(names, 30 * runtimes)
    assert report["losses"] == []


def test_counters_resume_with_nothing_lost_once_the_timeline_is_off(armnn, classifier, processes, raw):
    program, client = classifier(), raw(x.FollowCounters(10_000, ()))
    program.run(10)
    recorder = record(processes, "--timeline")
    assert "suspended" in client.expect(x.Refusal).reason
    armnn.runtimes(1, timeline="daemon")
    program.run(20)
    stop(recorder)
    assert client.read_until("Inferences run", 30) == 30
    program.finish()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restarted_daemon_names_the_layers_of_a_program_that_never_paused(armnn, classifier, processes, number):
    program = classifier(timeline=1)
    program.begin(1500)
    for _ in range(3):
        wait_until(lambda: armnn.runtimes(1)[0]["timeline_bytes"])
        armnn.restart(number)
    program.wait()
    recorder = record(processes)
    program.run(15)
    program.finish()
    assert layer_counts(stop(recorder)) == dict.fromkeys(LAYERS, 15)


@pytest.mark.parametrize("runtimes", [1, 2])
def test_what_the_runtime_dropped_is_stated(armnn, classifier, processes, runtimes):
    recorder, program = record(processes), classifier(timeline=1, runtimes=runtimes)
    program.run(10)
    armnn.process.send_signal(signal.SIGSTOP)
    program.run(200)
    armnn.process.send_signal(signal.SIGCONT)
    armnn.status()
    program.run(10)
    program.finish()
    report = stop(recorder)
    assert 20 < inference_count(report) / runtimes < 220
    assert {loss["source"] for loss in report["losses"]} == {"runtime"}
    assert sum(loss["records"] for loss in report["losses"]) == pytest.approx(
        71 * (220 * runtimes - inference_count(report)), abs=71 * runtimes
    )


def test_diff_gates_on_a_real_slowdown(armnn, classifier, processes):
    for name, size in (("small", 8), ("large", 32)):
        recorder, program = record(processes, name=name), classifier(timeline=1, size=size)
        program.run(60)
        program.finish()
        stop(recorder)
    [network] = cli_json("diff", "small", "large", "--fail-over", "10%", status=3)["networks"]
    assert (network["layers"][0]["name"], network["layers"][0]["regression"]) == ("conv1", True)
