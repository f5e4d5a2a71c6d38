"""Real Arm NN is counted exactly, and is never harmed."""

import json
import signal
import socket

import pytest

from protocol import extension as x
from tests.builds import ARMNN_23_08, INSTALLED, on_both_releases
from tests.processes import cli, cli_json
from tests.waiting import TIMEOUT, wait_until

INFERENCES = "Inferences run"


def totals(watcher):
    """Inferences by category, from what `watch --json` has printed."""
    sums = {}
    for line in watcher.out().splitlines(keepends=True):
        if line.endswith("\n") and (sample := json.loads(line))["type"] == "sample":
            sums[sample["category"]] = sums.get(sample["category"], 0) + sample["value"]
    return sums


@on_both_releases
def test_two_runtimes_and_two_clients_count_every_inference(armnn, classifier, processes):
    watchers = [processes.cli("watch", INFERENCES, "--json", "--period", period) for period in ("10ms", "700ms")]
    wait_until(lambda: all("no counter matches" in watcher.err() for watcher in watchers))
    one, other = classifier(), classifier()
    one.begin(300), other.begin(170)
    one.wait(), other.wait()
    expected = {f"classifier_{one.pid}_ArmNN_Runtime": 300, f"classifier_{other.pid}_ArmNN_Runtime": 170}
    wait_until(lambda: all(totals(watcher) == expected for watcher in watchers))
    one.finish(), other.finish()
    for watcher in watchers:
        watcher.terminate()
        assert (watcher.wait(TIMEOUT), totals(watcher)) == (0, expected)


def test_two_runtimes_in_one_process_stay_distinct(armnn, classifier):
    program = classifier(runtimes=2)
    armnn.runtimes(2, counters=5)
    categories = [c["category"] for c in cli_json("counters") if c["name"] == INFERENCES]
    assert categories == [f"classifier_{program.pid}{suffix}_ArmNN_Runtime" for suffix in ("", "_2")]
    program.finish()


def test_watch_shows_inferences_beside_cpu_and_memory(armnn, classifier, processes):
    program, watcher = classifier(), processes.cli("watch", "--period", "100ms")
    program.run(20)
    wanted = [f"classifier_{program.pid}_ArmNN_Runtime/{INFERENCES}", "host/CPU busy [cpu", "_process/Resident memory"]
    wait_until(lambda: all(text in watcher.out() for text in [*wanted, "host/Memory used"]))


@pytest.mark.parametrize(
    ("build", "name"),
    [*((INSTALLED, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")), (ARMNN_23_08, "SIGKILL")],
    ids=str,
)
def test_a_program_finishes_normally_whatever_ends_the_daemon(armnn, classifier, raw, name):
    program, client = classifier(), raw(x.FollowCounters(10_000, ()))
    program.begin(300)
    client.read_until(INFERENCES, 1)
    keeper = armnn.status()["keeper_pid"]
    assert armnn.stop(signal.Signals[name]) == (-signal.SIGKILL if name == "SIGKILL" else 0)
    program.wait()
    program.run(50)

    assert armnn.start().status()["keeper_pid"] == keeper
    newcomer = classifier()
    armnn.runtimes(2, counters=5)
    program.finish()
    armnn.runtimes(1)
    client = raw(x.FollowCounters(10_000, ()))
    newcomer.run(40)
    assert client.read_until(INFERENCES, 40) == 40
    newcomer.finish()


@on_both_releases
def test_no_inference_goes_uncounted_while_the_daemon_is_stopped(armnn, classifier, raw):
    program = classifier()
    program.run(30)
    armnn.stop()
    program.run(12)
    armnn.start()
    assert raw(x.FollowCounters(10_000, ())).read_until(INFERENCES, 42) == 42


@pytest.mark.parametrize(("inferences", "overflows"), [(5, False), (500, True)])
def test_counts_that_overflow_a_paused_daemons_socket_are_reported_as_a_gap(
    armnn, classifier, raw, inferences, overflows
):
    program, client = classifier(pause_us=10_000), raw(x.FollowCounters(10_000, ()))
    program.run(1)
    client.read_until(INFERENCES, 1)
    armnn.process.send_signal(signal.SIGSTOP)
    program.run(inferences)
    armnn.process.send_signal(signal.SIGCONT)
    client.sync()
    assert ["socket filled" in gap.cause for gap in client.all(x.Gap)] == [True] * overflows
    assert overflows or client.read_until(INFERENCES, 6) == 6


def test_a_program_over_a_limit_runs_to_its_end(serve, namespace, classifier):
    daemon = serve(namespace=namespace, config="[limits]\ncounters_per_runtime = 2")
    program = classifier(timeline=1)
    daemon.runtimes(1, state="held")
    program.run(200)
    program.finish()


def test_a_taken_socket_name_is_explained(processes, namespace):
    bind = "import socket, signal; s = socket.socket(%d); s.bind(b'\\0gatord_namespace'.ljust(108, b'\\0'))"
    script = bind % socket.AF_UNIX + "; print('bound', flush=True); signal.pause()"
    wait_until(processes.start(namespace.command("python3", "-c", script)).out)
    assert "already taken, probably by gatord" in cli("serve", prefix=namespace.command(), status=1).stderr
