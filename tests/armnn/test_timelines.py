"""Real Arm NN's timeline, from activation to the report."""

import signal
from pathlib import Path

import pytest

from protocol import extension as x
from tests.builds import on_both_releases
from tests.processes import cli_json
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.timelines import LAYERS
from tests.waiting import wait_until


@on_both_releases
def test_the_report_equals_that_of_armnns_own_capture_file(armnn, classifier, processes, home):
    recorder = record(processes)
    program = classifier(timeline=1, threads=2, capture_file=home / "own")
    program.run_in_step(20, armnn)
    program.finish()
    ours, own = stop(recorder), report_of(home / "own")
    assert (inference_count(ours), ours["complete"]) == (40, True)
    assert [network["layers"] for network in networks(ours)] == [network["layers"] for network in networks(own)]


@on_both_releases
@pytest.mark.parametrize("options", [{}, {"chain": 12}, {"runtimes": 2}], ids=str)
def test_a_timeline_activated_after_the_load_names_every_layer(armnn, classifier, processes, build, options):
    program, runtimes = classifier(**options), options.get("runtimes", 1)
    program.run(3)
    recorder = record(processes, "--timeline")
    wait_until(lambda: all(runtime["timeline_bytes"] > 3000 for runtime in armnn.status()["runtimes"]))
    program.run_in_step(10, armnn)
    program.finish()
    report = stop(recorder)
    names = ["input", "output", *(f"relu{k}" for k in range(12))] if "chain" in options else build.layers
    assert layer_counts(report) == dict.fromkeys(names, 10 * runtimes)
    assert report["losses"] == []


@on_both_releases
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
def test_a_restarted_daemon_names_the_layers_of_a_program_that_runs_on(armnn, classifier, processes, number):
    program = classifier(timeline=1)
    for _ in range(2):
        program.run_in_step(1, armnn)
        program.begin(400)
        armnn.restart(number)
        program.wait()
    recorder = record(processes)
    program.run_in_step(15, armnn)
    program.finish()
    assert layer_counts(stop(recorder)) == dict.fromkeys(LAYERS, 15)


@pytest.mark.parametrize("runtimes", [1, 2])
def test_what_the_runtime_dropped_is_stated(armnn, classifier, processes, runtimes):
    recorder, program = record(processes), classifier(timeline=1, runtimes=runtimes)
    program.run_in_step(10, armnn)
    armnn.process.send_signal(signal.SIGSTOP)
    program.run(200)
    armnn.process.send_signal(signal.SIGCONT)
    armnn.status()
    program.run_in_step(10, armnn)
    program.finish()
    report = stop(recorder)
    assert 20 < inference_count(report) / runtimes < 220
    assert {loss["source"] for loss in report["losses"]} == {"runtime"}
    assert sum(loss["records"] for loss in report["losses"]) == pytest.approx(
        71 * (220 * runtimes - inference_count(report)), abs=71 * runtimes
    )


@on_both_releases
def test_the_example_retries_an_inference_that_exhausts_armnns_buffers(armnn, classifier):
    program = classifier(timeline=1, chain=1, pause_us=0)

    def has_retried():
        program.run(1000)
        return not program.process.out().endswith(" 0 retried\n")

    wait_until(has_retried)
    program.finish()


def test_diff_gates_on_a_real_slowdown():
    """The example wrote these files, with `--timeline 1 --inferences 16 --size N --capture-file FILE`."""
    small, large = (Path(__file__).with_name(f"size-{size}.pipe") for size in (8, 32))
    [network] = cli_json("diff", small, large, "--fail-over", "10%", status=3)["networks"]
    assert (network["layers"][0]["name"], network["layers"][0]["regression"]) == ("conv1", True)
    assert not cli_json("diff", large, small, "--fail-over", "10%")["regression"]
