"""The keeper on a shared machine: each user's share of connections, and who has the runtime socket's name."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import protocol as p
from profiling_daemon.address import ARMNN_ADDRESS, Address
from profiling_daemon.daemon import keeper, keeper_link
from profiling_daemon.daemon.keeper_handshake import CONTROL_VARIABLE
from tests.processes import alive, limit, require
from tests.release import Release
from tests.waiting import TIMEOUT, wait_until

FEW_DESCRIPTORS = limit(resource.RLIMIT_NOFILE, 128)
SHARE = 16
NOBODY = 65534
# Connects as another user, and holds on until its input closes.
CROWD = """
import os, socket, sys
os.setuid({uid})
crowd = [socket.socket(socket.AF_UNIX) for _ in range({count})]
for sock in crowd:
    sock.connect({name!r})
    sock.send({greeting!r})
print("connected", flush=True)
sys.stdin.read()
for sock in crowd:
    sock.send(b"")  # fails if it was closed
"""
CLAIM = f"import os, socket; os.setuid({NOBODY}); socket.socket(socket.AF_UNIX).bind({ARMNN_ADDRESS.unix_name!r})"


@pytest.fixture
def crowd(processes, home):
    require(os.geteuid() == 0, "acting as another user needs root")
    home.chmod(0o755)

    def connect(count, uid=NOBODY):
        source = CROWD.format(uid=uid, count=count, name=f"{home}/runtimes", greeting=p.encode(p.Metadata(1, "crowd")))
        process = processes.python(source, stdin=subprocess.PIPE)
        wait_until(process.out)
        return process

    return connect


@pytest.fixture
def released_keeper(processes, home, monkeypatch, tmp_path_factory):
    release = Release(tmp_path_factory.mktemp("release"))
    process = processes.start([sys.executable, "-I", "-S", release.keeper, "--control", home / "keeper"])
    monkeypatch.setenv(CONTROL_VARIABLE, f"{home}/keeper")
    return process


def leave(crowd):
    crowd.stdin.close()
    assert crowd.wait(TIMEOUT) == 0, crowd.err()


def keepers(processes):
    """With their waiting rooms."""
    found = []
    for process in processes.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if keeper.__file__ in process.cmdline():
                found.append(process.pid)
    return found


def name_is_free(processes, namespace):
    return processes.start(namespace.command(sys.executable, "-c", CLAIM)).wait(TIMEOUT) == 0


def test_one_users_crowd_keeps_nobody_else_out_and_none_of_it_is_closed(serve, fake, crowd, processes):
    daemon = serve(preexec_fn=FEW_DESCRIPTORS)
    many = crowd(600)
    fake("a")
    daemon.runtimes(SHARE, uid=NOBODY)
    assert [line["uid"] for line in daemon.log() if "out of connections" in line["event"]] == [NOBODY]
    daemon.restart(signal.SIGKILL).runtimes(1, uid=0, counters=1)
    fake("b")
    daemon.runtimes(SHARE, uid=NOBODY, state="profiled")
    assert len(keepers(processes)) > 1
    leave(many)
    daemon.runtimes(2)
    wait_until(lambda: keepers(processes) == [daemon.status()["keeper_pid"]])


def test_the_daemon_keeps_to_the_share_beside_the_released_keeper(released_keeper, serve, fake, crowd):
    daemon = serve(preexec_fn=FEW_DESCRIPTORS)
    many, last = crowd(200), crowd(1)
    fake("a")
    before = {runtime["id"] for runtime in daemon.runtimes(SHARE + 1, state="profiled")}
    assert {runtime["id"] for runtime in daemon.restart().runtimes(SHARE + 1, state="profiled")} == before
    leave(many)
    daemon.runtimes(1, pid=last.pid, state="profiled")
    assert daemon.status()["keeper_pid"] == released_keeper.pid


def test_arm_nn_past_its_users_share_is_unharmed_and_is_profiled_in_its_turn(serve, namespace, classifier, crowd):
    daemon = serve(namespace=namespace, preexec_fn=FEW_DESCRIPTORS)
    many = crowd(200, uid=0)
    daemon.runtimes(SHARE)
    program = classifier()
    program.run(20)
    daemon.runtimes(0, pid=program.pid)
    leave(many)
    daemon.runtimes(1, pid=program.pid, counters=5)
    program.run(20)
    program.finish()


def test_those_who_wait_outlive_a_killed_keeper(serve, fake, processes):
    daemon = serve(preexec_fn=FEW_DESCRIPTORS)
    runtimes = [fake() for _ in range(SHARE)] + [fake(process=None)]
    wait_until(lambda: len(keepers(processes)) == 2)
    os.kill(daemon.status()["keeper_pid"], signal.SIGKILL)
    wait_until(lambda: daemon.log("a new keeper has the sockets"))
    assert not any(runtime.closed for runtime in runtimes)
    runtimes[-1].sock.close()
    wait_until(lambda: len(keepers(processes)) == 1)


def test_a_daemon_that_leaves_for_good_frees_the_name_and_no_program(serve, namespace, classifier, processes, raw):
    require(os.geteuid() == 0, "acting as another user needs root")
    daemon = serve("--until-idle", namespace=namespace)
    with raw() as client:
        client.sync()
        program, pid = classifier(), daemon.status()["keeper_pid"]
        assert not name_is_free(processes, namespace)
    assert daemon.process.wait(TIMEOUT) == 0
    assert name_is_free(processes, namespace)
    program.run(20)
    classifier().finish()

    daemon = serve(namespace=namespace)
    daemon.runtimes(1, pid=program.pid, counters=5)
    assert daemon.status()["keeper_pid"] == pid
    program.finish()


def test_the_released_keeper_frees_the_name_too(released_keeper, serve, fake, raw, home):
    daemon = serve("--until-idle")
    with raw() as client:
        client.sync()
        runtime = fake("a")
    assert daemon.process.wait(TIMEOUT) == 0
    assert not (home / "runtimes").exists()
    assert not runtime.closed


def test_a_killed_daemon_that_is_slow_to_return_loses_the_name_but_finds_its_programs(daemon, fake, home):
    runtime, pid = fake("a"), daemon.status()["keeper_pid"]
    daemon.runtimes(1, counters=1)
    daemon.stop(signal.SIGKILL)
    wait_until(lambda: not (home / "runtimes").exists())
    assert alive(pid)
    assert not runtime.closed
    daemon.start().runtimes(1, counters=1)
    fake("b")


def test_giving_the_name_back_closes_nobody_in_the_backlog(processes, home):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with contextlib.ExitStack() as stack, ours, theirs:
        processes.start([sys.executable, keeper.__file__, "--detach", theirs.fileno()], pass_fds=[theirs.fileno()])
        pid = int(keeper.receive(ours)[0][2])
        keeper.send(ours, ["listen", keeper.to_word(f"{home}/runtimes")], [])
        os.close(keeper.receive(ours)[1][0])
        os.kill(pid, signal.SIGSTOP)
        backlog = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(300)]
        for sock in backlog:
            sock.connect(f"{home}/runtimes")
        keeper.send(ours, ["listen"], [])
        os.kill(pid, signal.SIGCONT)
        ours.settimeout(TIMEOUT)
        keys = set()
        while len(keys) < len(backlog):
            words, fds, _ = keeper.receive(ours)
            if words[0] == "runtime":
                keys.add(words[1])
                os.close(fds[0])
        assert not (home / "runtimes").exists()


@contextlib.asynccontextmanager
async def linked(home):
    """A link to the keeper that the environment names, and the keys that it has adopted."""
    adopted = {}

    def adopt(key, sock, journal, returning):
        adopted[key] = sock
        return SimpleNamespace(start=lambda: None, descriptors=lambda: [sock.fileno()])

    link = keeper_link.KeeperLink([Address.parse(f"unix:{home}/runtimes")], adopt)
    await link.open()
    link.start()
    try:
        yield link, adopted
    finally:
        link.for_good = True
        await link.close()
        for sock in adopted.values():
            sock.close()


@pytest.fixture
def own_keeper(processes, home, monkeypatch):
    monkeypatch.setenv(CONTROL_VARIABLE, f"{home}/keeper")
    return processes.start([sys.executable, "-I", "-S", keeper.__file__, "--control", home / "keeper"])


async def test_catching_up_waits_for_programs_that_the_keeper_had_yet_to_accept(own_keeper, home, monkeypatch):
    monkeypatch.setattr(keeper_link, "_CATCH_UP_SECONDS", TIMEOUT)
    async with linked(home) as (link, adopted):
        own_keeper.send_signal(signal.SIGSTOP)
        for _ in range(100):  # more than the keeper accepts in one turn
            with socket.socket(socket.AF_UNIX) as program:
                program.connect(f"{home}/runtimes")
        answer = asyncio.Future()
        link.catch_up(lambda caught_up: answer.set_result((caught_up, len(adopted))))
        own_keeper.send_signal(signal.SIGCONT)
        assert await answer == (True, 100)


async def test_catching_up_gives_up_on_a_stopped_keeper_and_ignores_its_late_answer(own_keeper, home, monkeypatch):
    answers = asyncio.Queue()
    async with linked(home) as (link, _):
        own_keeper.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(keeper_link, "_CATCH_UP_SECONDS", 0.01)
        link.catch_up(answers.put_nowait)
        first = await answers.get()
        own_keeper.send_signal(signal.SIGCONT)
        monkeypatch.setattr(keeper_link, "_CATCH_UP_SECONDS", TIMEOUT)
        link.catch_up(answers.put_nowait)
        assert (first, await answers.get()) == (False, True)
    assert answers.empty()


async def test_catching_up_does_not_wait_for_the_released_keeper(released_keeper, home):
    answers = []
    async with linked(home) as (link, _):
        link.catch_up(answers.append)
        assert answers == [True]
