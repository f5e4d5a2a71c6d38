"""What the library tells a host, and when: its greeting, and attributes only if the host may have them."""

import contextlib
import os
import socket
import uuid

import pytest

import protocol as p
from profiling_daemon import Runtime, address
from profiling_daemon.runtime import sender, trust
from protocol import extension as x
from protocol.producer import Ability, Producer
from tests.processes import require
from tests.waiting import TIMEOUT, wait_until

SECRET = "hunter2"
STRANGER, SERVICE, DYNAMIC, NOBODY = 4242, 999, 62000, 65534


@pytest.fixture
def default_address(monkeypatch):
    """Moves the default address to an abstract name of this test's own."""
    ours = address.Address("unix", f"@test-{uuid.uuid4()}")
    monkeypatch.delenv(address.RUNTIME_VARIABLE, raising=False)
    monkeypatch.setattr("profiling_daemon.runtime.runtime.runtime_address", lambda: ours)
    return ours


@contextlib.contextmanager
def listening(where, uid=None, backlog=8):
    """The kernel notes who called `listen`, so a child does that as `uid`."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(where.unix_name)
        if uid is None:
            server.listen(backlog)
        else:
            require(os.geteuid() == 0, "this needs root")
            pid = os.fork()
            if not pid:
                try:
                    os.setuid(uid)
                    server.listen(backlog)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0
        server.settimeout(TIMEOUT)
        yield server


def accept(server):
    sock, _ = server.accept()
    sock.settimeout(TIMEOUT)
    return sock


def acknowledge(server):
    sock = accept(server)
    sock.sendall(p.encode(p.Acknowledgement()) + p.encode(x.Hello()))
    return sock


def read_all(sock):
    with sock, sock.makefile("rb") as stream:
        return stream.read()


def test_the_greeting_is_sent_before_the_thread_has_run(default_address, monkeypatch):
    with listening(default_address) as server:
        unstarted = []
        start_thread = sender.thread.start_new_thread
        monkeypatch.setattr(sender.thread, "start_new_thread", lambda *arguments: unstarted.append(arguments))
        with Runtime(name="brief"), accept(server) as sock:
            [greeting] = p.Host().receive(sock.recv(4096))
            start_thread(*unstarted.pop())
    assert greeting.process == "brief"
    assert {f"can={ability}" for ability in Ability} <= set(greeting.hardware.split())
    assert Producer.from_metadata(greeting).abilities == set(Ability)


def test_a_host_with_a_full_backlog_does_not_hold_the_program_up(default_address):
    with listening(default_address, backlog=0) as server, socket.socket(socket.AF_UNIX) as earlier:
        earlier.connect(default_address.unix_name)
        with Runtime() as runtime:
            accept(server).close()
            with acknowledge(server):
                wait_until(lambda: runtime.connected)


def test_a_hello_counts_whenever_it_comes(default_address):
    with listening(default_address) as server:
        with Runtime(timeline=True) as runtime:
            sock = accept(server)
            sock.sendall(p.encode(p.Acknowledgement()))
            wait_until(lambda: runtime.connected)
            sock.sendall(p.encode(x.Hello()))
            wait_until(lambda: runtime._station.sender.agent.connection.extended)
            runtime.counter("camera", "Frames").add()
        kinds = {type(packet) for packet in p.Host().receive(read_all(sock))}
    assert {x.OwnTimeline, x.Goodbye} <= kinds


@pytest.mark.parametrize(
    ("uid", "named_by", "trusted"),
    [
        (None, None, True),
        (SERVICE, None, True),
        (DYNAMIC, None, True),
        (DYNAMIC + 1, None, False),  # in systemd's range, but not lent by it
        (1000, None, False),
        (NOBODY, None, False),
        (STRANGER, "argument", True),
        (STRANGER, "variable", True),
    ],
)
def test_attributes_go_only_to_a_trusted_host(default_address, monkeypatch, tmp_path, uid, named_by, trusted):
    (tmp_path / str(DYNAMIC)).touch()
    monkeypatch.setattr(trust, "_DYNAMIC_USER_LOCKS", tmp_path)
    if named_by == "variable":
        monkeypatch.setenv(address.RUNTIME_VARIABLE, str(default_address))
    with listening(default_address, uid) as server:
        with Runtime(str(default_address) if named_by == "argument" else None, timeline=True) as runtime:
            sock = acknowledge(server)
            with runtime.span("request", password=SECRET):
                pass
        data = read_all(sock)
    assert b"request" in data
    assert (SECRET.encode() in data, b"password" in data) == (trusted, trusted)


@pytest.mark.parametrize(("own", "host", "trusted"), [(1000, 1000, True), (1000, 0, True), (NOBODY, NOBODY, False)])
def test_whom_an_ordinary_user_trusts(monkeypatch, own, host, trusted):
    monkeypatch.setattr(os, "geteuid", lambda: own)
    assert trust.is_trusted_user(host) == trusted


@pytest.mark.parametrize(("first", "second", "trusted"), [(0, STRANGER, False), (STRANGER, 0, True)])
def test_spans_that_wait_through_a_reconnection_are_judged_by_the_new_host(default_address, first, second, trusted):
    with contextlib.ExitStack() as program:
        with listening(default_address, first) as server:
            runtime = program.enter_context(Runtime(timeline=True))
            first_host = acknowledge(server)
            wait_until(lambda: runtime.connected)
        with runtime.span("open", password=SECRET + "open"):
            first_host.close()
            wait_until(lambda: not runtime.connected)
        with runtime.span("queued", password=SECRET + "queued"):
            pass
        with listening(default_address, second) as server:
            second_host = acknowledge(server)
    data = read_all(second_host)
    assert b"queued" in data
    assert data.count(SECRET.encode()) == (2 if trusted else 0)
