"""A new daemon takes runtimes back from the keeper, and a new keeper takes them from the daemon."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import protocol as p
from profiling_daemon.client.capture import read_events
from profiling_daemon.client.events import Sample
from profiling_daemon.daemon import keeper
from protocol import extension as x
from tests.peers import directory
from tests.processes import alive, cli, require
from tests.reports import layer_counts, record, stop
from tests.timelines import LAYERS, Player
from tests.waiting import TIMEOUT, wait_until

BOTH_WAYS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])


@BOTH_WAYS
def test_a_runtime_comes_back_with_its_metadata_counters_and_layer_names(daemon, fake, raw, processes, number):
    runtime = fake("Frames", software="fake 1.0")
    player = Player(runtime)
    player.infer(500)
    [before] = daemon.runtimes(1, timeline_bytes=player.sent)
    daemon.restart(number)

    [after] = daemon.runtimes(1, state="profiled")
    same = ("id", "name", "pid", "software", "counters", "timeline")
    assert [after[key] for key in same] == [before[key] for key in same]
    client, recorder = raw(x.FollowCounters(10_000, ("frames",))), record(processes)
    runtime.selected()
    runtime.count(9)
    player.infer(10)
    assert client.read_until("Frames", 9) == 9
    assert layer_counts(stop(recorder)) == dict.fromkeys(LAYERS, 10)


def test_what_waited_in_the_socket_stays_on_its_clock(daemon, fake, raw, home):
    runtime = fake("Frames")
    earliest = time.monotonic_ns()
    runtime.count(1)
    raw().sync()
    doubt = time.monotonic_ns() - earliest  # clocks that differ by less than a packet's delay cannot be told apart
    daemon.stop()
    runtime.send(p.PeriodicCapture(stamp := time.monotonic_ns() - 2 * 10**9, ((0, 7),)))
    daemon.start()
    cli("record", "--last", "1m", "-o", "past")
    [sample] = [event for event in read_events(home / "past") if isinstance(event, Sample)]
    assert sample.timestamp_ns == pytest.approx(stamp, abs=10**6 + doubt)


def test_a_python_built_without_memfd_create_keeps_a_journal_too(serve, fake, home, monkeypatch):
    (home / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    monkeypatch.setenv("PYTHONPATH", str(home))
    daemon = serve()
    fake("Frames")
    daemon.runtimes(1, counters=1)
    daemon.restart().runtimes(1, state="profiled", counters=1)


def test_a_daemon_killed_inside_a_packet_loses_that_packet_and_says_so(daemon, fake, processes):
    runtime = fake()
    player = Player(runtime)
    player.infer(100)
    data = player.loop.inferences(11)
    runtime.send(data[:1000])
    daemon.runtimes(1, timeline_bytes=player.sent + 2 * 164)
    daemon.stop(signal.SIGKILL)
    runtime.send(data[1000:])
    daemon.start().runtimes(1, discarded_bytes=len(data) // 11 - 1000)

    cli("record", "--last", "1m", "-o", "past")
    report = cli("report", "past").stdout
    assert "10 inferences" in report
    assert "LOST DATA" in report
    assert "the daemon restarted in the middle of a packet" in report


@BOTH_WAYS
def test_a_program_that_starts_while_no_daemon_runs_is_served_by_the_next(daemon, fake, number):
    daemon.stop(number)
    runtime = fake(process=None)
    runtime.send(p.Metadata(1, "early"))
    daemon.start()
    runtime.expect(p.Acknowledgement)
    runtime.send(directory("a"))
    daemon.runtimes(1, process="early", counters=1)


def test_the_next_daemon_undoes_what_a_killed_one_left_on(daemon, fake, raw):
    runtime = fake("a")
    raw(x.FollowCounters(10_000, ()), p.ActivateTimeline())
    runtime.expect(p.ActivateTimeline)
    daemon.restart(signal.SIGKILL)
    assert runtime.expect(p.PeriodicSelection).uids == ()
    assert runtime.expect(p.DeactivateTimeline)
    daemon.runtimes(1, timeline=None)


@BOTH_WAYS
def test_record_reconnects_and_marks_the_gap(daemon, fake, processes, number):
    player, recorder = Player(fake()), record(processes)
    daemon.restart(number)
    wait_until(lambda: "reconnected" in recorder.err() and any(c["timeline"] for c in daemon.status()["clients"]))
    player.infer(5)
    report = stop(recorder)
    assert len(report["runtimes"]) == 1
    assert layer_counts(report) == dict.fromkeys(LAYERS, 5)
    assert not report["complete"]
    assert "the connection to the daemon was lost" in report["losses"][0]["message"]


def test_a_keeper_that_dies_is_replaced_and_given_the_sockets(daemon, fake):
    runtime = fake("a")
    daemon.runtimes(1, counters=1)
    os.kill(old := daemon.status()["keeper_pid"], signal.SIGKILL)
    wait_until(lambda: daemon.log("a new keeper has the sockets"))
    assert daemon.status()["keeper_pid"] not in (old, None)
    fake("b")
    daemon.runtimes(2, counters=1)
    daemon.restart(signal.SIGKILL).runtimes(2, counters=1)
    assert not runtime.closed


def test_the_keeper_outlasts_signals_while_it_holds_a_runtime_and_then_exits(daemon, fake, home):
    runtime, pid = fake("a"), daemon.status()["keeper_pid"]
    assert os.getsid(pid) != os.getsid(daemon.process.pid)
    daemon.stop(signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        os.kill(pid, number)
    assert daemon.start().status()["keeper_pid"] == pid
    daemon.stop()
    runtime.sock.close()
    wait_until(lambda: not alive(pid))
    assert not (home / "runtimes").exists()


def test_an_idle_keeper_exits_by_itself(daemon):
    pid = daemon.status()["keeper_pid"]
    daemon.stop()
    wait_until(lambda: not alive(pid))


def test_a_keeper_of_a_newer_release_is_refused_with_its_version(processes, home):
    with keeper.listen(keeper.control_name(f"{home}/runtimes"), 0o600, socket.SOCK_SEQPACKET) as control:
        control.settimeout(TIMEOUT)
        daemon = processes.cli("serve", "--runtime-socket", f"unix:{home}/runtimes")
        with control.accept()[0] as channel:
            channel.send(b"keeper 99 1234 more")
            assert daemon.wait(TIMEOUT) == 1
    assert "is of a newer release, with hand-over version 99" in daemon.err()


def test_the_keeper_hands_nothing_to_another_user(daemon, fake, home):
    require(os.geteuid() == 0, "acting as another user needs root")
    fake("a")
    daemon.stop()
    ask = (
        "import os, socket, sys; os.setuid(65534); s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); "
        "s.connect('\\0' + sys.argv[1]); print(s.recv(100))"
    )
    name = keeper.control_name(f"{home}/runtimes")[1:]
    assert subprocess.check_output([sys.executable, "-c", ask, name], timeout=TIMEOUT) == b"b''\n"
