"""`run` gets every program that it started, or is told that it may not have. Strangers raise no alarm."""

import contextlib
import os
import signal
import socket
import sys

import psutil
import pytest

import protocol as p
from profiling_daemon.client.capture import read_events
from profiling_daemon.daemon.runtimes import origin
from protocol import extension as x
from tests.peers import RawClient
from tests.processes import CLI, cli, require
from tests.reports import inference_count, report_of
from tests.waiting import wait_until

ONE_SPAN = "import profiling_daemon\nwith profiling_daemon.Runtime() as r, r.span('quick'): pass\n"
WORKERS = """
import os
from profiling_daemon import Runtime
for _ in range(32):
    if not os.fork():
        with Runtime() as runtime:
            for number in range(900):
                runtime.counter("work", f"c{number}").add(1)
            with runtime.span("work"):
                pass
        os._exit(0)
for _ in range(32):
    assert os.wait()[1] == 0
"""
NEW_PIDS = ["unshare", "--pid", "--fork"]
OURS = x.Scope(descendants=True, run_token="ours")
NOBODY = 65534


@pytest.fixture
def root(home):
    require(os.geteuid() == 0, "this needs root")
    home.chmod(0o755)


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(daemon.process.pid).status() == psutil.STATUS_STOPPED)
    yield
    daemon.process.send_signal(signal.SIGCONT)


def greet_and_exit(home, uid=0, **metadata):
    if not (pid := os.fork()):
        try:
            os.setuid(uid)
            sock = socket.socket(socket.AF_UNIX)
            sock.connect(str(home / "runtimes"))
            sock.sendall(p.encode(p.Metadata(os.getpid(), "brief", **metadata)))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def infos(path):
    return list({event.id: event for event in read_events(path) if isinstance(event, x.RuntimeInfo)}.values())


def assert_whole_or_says_so(report, programs):
    assert len(report["runtimes"]) == programs
    assert report["complete"] == (inference_count(report) == programs)


def test_a_program_that_ends_while_the_daemon_is_stopped_is_not_lost_in_silence(daemon, home):
    script = '"$0" -c "$1"; kill -STOP $2; "$0" -c "$1"; kill -CONT $2; "$0" -c "$1"'
    cli("run", "-o", "kept", "sh", "-c", script, sys.executable, ONE_SPAN, daemon.process.pid)
    assert_whole_or_says_so(report_of(home / "kept"), 3)


def test_a_crowd_of_short_workers_is_not_lost_in_silence(daemon, home):
    cli("run", "-o", "kept", sys.executable, "-c", WORKERS)
    report = report_of(home / "kept")
    assert len(report["runtimes"]) == 32
    assert inference_count(report) == 32 or not report["complete"]


@pytest.mark.parametrize(
    ("program", "seen", "alarm"),
    [
        ({"hardware": "run=outer run=ours"}, True, False),
        ({"hardware": "run=ours", "info": "ArmNN"}, True, True),  # it left before it could be asked for anything
        ({"info": "ArmNN"}, False, True),
        ({"hardware": "parent={us}"}, False, True),
        ({"hardware": "parent={stranger}"}, False, False),
        ({"hardware": "run=theirs"}, False, False),
        ({"info": "ArmNN", "uid": NOBODY}, False, False),
    ],
    ids=["token", "unanswered", "unknown", "cleared environment", "unrelated", "another run", "another user"],
)
def test_a_program_that_is_gone_before_the_daemon_looks(root, daemon, home, program, seen, alarm):
    hardware = program.get("hardware", "").format(us=os.getpid(), stranger=os.getppid())
    with RawClient(home / "clients", p.ActivateTimeline(), scope=OURS) as client:
        client.sync()
        with stopped(daemon):
            greet_and_exit(home, **{**program, "hardware": hardware})
        wait_until(lambda: daemon.log("runtime left"))
        client.sync()
        assert (bool(client.all(x.RuntimeInfo)), bool(client.all(x.Gap))) == (seen, alarm)


@pytest.mark.parametrize("keeper_returns", [True, False])
def test_a_last_sync_does_not_overtake_a_program_in_the_keepers_backlog(daemon, home, keeper_returns):
    keeper = psutil.Process(daemon.status()["keeper_pid"])
    with RawClient(home / "clients", scope=OURS) as client:
        client.sync()
        keeper.suspend()
        try:
            wait_until(lambda: keeper.status() == psutil.STATUS_STOPPED)
            greet_and_exit(home, uid=os.getuid(), hardware="run=ours")
            client.received.clear()
            client.send(x.SyncRequest(), x.StatusRequest())
            client.expect(x.Status)  # so the daemon has seen the request to sync
            if keeper_returns:
                keeper.resume()
            if not client.all(x.Clock):
                client.expect(x.Clock)
        finally:
            keeper.resume()
    gave_up = any("the keeper did not answer" in gap.cause for gap in client.all(x.Gap))
    # On a very busy machine, even a keeper that returns can be too late.
    assert gave_up or (keeper_returns and client.all(x.RuntimeInfo))


def test_a_program_that_is_not_admitted_is_not_lost_in_silence(serve, fake, home):
    serve(config="[limits]\nruntimes = 1")
    fake()
    cli("run", "-o", "kept", sys.executable, "-c", ONE_SPAN)
    [loss] = report_of(home / "kept")["losses"]
    assert "limits.runtimes" in str(loss)


def test_arm_nn_is_known_by_its_environment(armnn, classifier, home, monkeypatch):
    monkeypatch.setenv("PROFILING_DAEMON_RUN", "outer ours")
    pid = classifier().pid
    lineage = origin.find_lineage(pid, os.geteuid(), p.Metadata(pid, "classifier"))
    assert lineage.is_within(x.Scope(armnn.process.pid, True, "ours"))
    assert not lineage.is_within(x.Scope(armnn.process.pid, True, "theirs"))


def test_ancestors_and_counters_are_right_under_the_proc_of_an_outer_namespace(root, home):
    program = ["env", "-u", "PROFILING_DAEMON_RUN", sys.executable, "-c", "held = b'x' * 10**8\n" + ONE_SPAN]
    cli("run", "-o", "kept", *program, prefix=NEW_PIDS)
    report = report_of(home / "kept")
    assert (inference_count(report), report["complete"]) == (1, True)
    [memory] = [counter for counter in report["counters"] if counter["name"] == "Resident memory"]
    assert 10**8 < memory["max"] < 2 * 10**8


@pytest.fixture
def contained(root, processes, home):
    """A daemon in a pid namespace of its own, from which no client or runtime can be seen."""
    sockets = ["--listen", f"unix:{home}/clients", "--runtime-socket", f"unix:{home}/runtimes"]
    daemon = processes.start([*NEW_PIDS, "--mount-proc", *CLI, "serve", *sockets])
    wait_until(lambda: '"listening"' in daemon.err())


def test_programs_that_are_each_pid_1_are_found_and_told_apart(contained, home):
    twice = ONE_SPAN + ONE_SPAN
    cli("run", "-o", "kept", "sh", "-c", '"$@"; "$@"', "sh", *NEW_PIDS, sys.executable, "-c", twice)
    report = report_of(home / "kept")
    assert (inference_count(report), report["complete"]) == (4, True)
    found = infos(home / "kept")
    assert [info.pid for info in found] == [1] * 4
    assert {info.process_key for info in found[:2]}.isdisjoint(info.process_key for info in found[2:])


def test_a_runtime_that_cannot_be_seen_and_has_no_token_is_in_doubt(contained, fake, home):
    with RawClient(home / "clients", scope=OURS) as client:
        client.sync()
        fake(info="ArmNN")
        assert "outside the daemon's pid namespace" in client.expect(x.Gap).cause


def test_the_runtimes_of_a_process_share_a_key_that_outlasts_the_daemon(daemon, fake, raw):
    fake(), fake()
    keys = []
    for _ in range(2):
        daemon.runtimes(2, state="profiled")
        client = raw(x.Hello())
        client.sync()
        keys += [info.process_key for info in client.all(x.RuntimeInfo)]
        daemon.restart()
    assert keys[0]
    assert keys == [keys[0]] * 4


def test_keys_on_a_kernel_without_pidfds_for_sockets(monkeypatch):
    monkeypatch.setattr(origin, "_SO_PEERPIDFD", 9999)
    with socket.socket(socket.AF_UNIX) as sock:
        keys = [origin.process_key(sock, pid, n) for n, pid in enumerate([os.getpid(), os.getpid(), 1, 0, 0], 1)]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4
