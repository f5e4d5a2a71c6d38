"""Runtimes are read during any job. Here a job lasts until the test lets it end, so no speed matters."""

import contextlib
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

import protocol as p
from protocol import extension as x
from protocol.structure import Structure
from tests.peers import directory
from tests.processes import Daemon
from tests.timelines import LAYERS, Player, wide_network
from tests.waiting import TIMEOUT, wait_until

# Makes one function of the daemon spin for as long as the file `hold` exists.
STALL = """
import os, pkgutil
owner, name = pkgutil.resolve_name({owner!r}), {name!r}
original = getattr(owner, name)

def stalled(*args):
    if os.path.exists("hold"):
        open("held", "w").close()
    while os.path.exists("hold"):
        pass
    return original(*args)

setattr(owner, name, stalled)
import profiling_daemon.cli.serve
profiling_daemon.cli.serve.serve({{"listen": ["unix:" + os.path.abspath("clients")], "runtime_socket": [{runtimes!r}]}})
"""
SOCKETFULS = 300  # inferences: four times what a socket holds

# For each job: the function that stalls, and how a client or another runtime sets it off.
JOBS = {
    "restating": ("protocol.structure:Structure.restate", lambda raw, other: raw(x.FollowTimelines())),
    "replaying": (
        "profiling_daemon.daemon.clients.flight_recorder:FlightRecorder.replay",
        lambda raw, other: raw(x.ReplayRequest(10**9)),
    ),
    "status": ("profiling_daemon.daemon.hub:Hub.status", lambda raw, other: raw(x.StatusRequest())),
    "selecting": ("profiling_daemon.service.session:Session.follow", lambda raw, other: raw(x.FollowCounters(1, ()))),
    "sampling": (
        "profiling_daemon.service.schedule:Schedule.run_one",
        lambda raw, other: raw(x.FollowCounters(10_000, ())),
    ),
    "declaring": ("profiling_daemon.service.catalog:Catalog.replace", lambda raw, other: other.send(directory("b"))),
    "digesting": ("protocol.structure:Structure.read", lambda raw, other: other.send(wide_network(3))),
}


@pytest.fixture
def stalling(processes, home):
    """Starts a daemon in which one function can be `held`."""

    def start(function):
        owner, _, name = function.rpartition(".")
        daemon = Daemon(processes)
        daemon.process = processes.python(
            STALL.format(owner=owner, name=name, runtimes=f"unix:{home}/runtimes"), start_new_session=True
        )
        wait_until(lambda: '"listening"' in daemon.process.err())
        return daemon

    return start


@contextlib.contextmanager
def held(set_off):
    Path("hold").touch()
    set_off()
    wait_until(Path("held").exists)
    yield
    Path("hold").unlink()


def playing(daemon, runtime):
    player = Player(runtime)
    player.infer(100)
    daemon.runtimes(1, timeline_bytes=player.sent)
    return player


def timelines_by_runtime(client):
    """One runtime's packets can come between another's."""
    timelines = defaultdict(bytearray)
    for packet in client.received:
        if isinstance(packet, x.Source):
            runtime = packet.runtime
        elif isinstance(packet, p.TimelineRun):
            timelines[runtime] += packet.data
    return timelines.values()


@pytest.mark.parametrize("job", JOBS)
def test_a_runtime_is_read_in_the_middle_of_a_job(job, stalling, fake, raw):
    function, set_off = JOBS[job]
    daemon = stalling(function)
    follower = raw(x.FollowTimelines())
    follower.sync()
    other, runtime = fake("a"), fake()
    player = playing(daemon, runtime)
    follower.sync()
    expected = player.loop.inferences(SOCKETFULS)
    with held(lambda: set_off(raw, other)):
        runtime.send(expected)  # times out unless the daemon reads
    follower.sync()
    assert any(expected in timeline for timeline in timelines_by_runtime(follower))
    assert follower.all(x.Gap) == []


def test_a_daemon_that_is_killed_in_a_job_leaves_the_names_that_it_read_meanwhile(stalling, fake, raw):
    daemon = stalling(JOBS["status"][0])
    runtime = fake()
    daemon.runtimes(1, state="profiled")
    with held(lambda: raw(x.StatusRequest())):
        Player(runtime).infer(SOCKETFULS)
        daemon.stop(signal.SIGKILL)
    daemon.start().runtimes(1, state="profiled")
    daemon.restart(signal.SIGKILL).runtimes(1, state="profiled")
    client = raw(x.FollowTimelines())
    client.sync()
    structure = Structure()
    for run in client.all(p.TimelineRun):
        for packet in run.packets():
            structure.read(p.decode_records(packet[8:], "<", 4))
    assert tuple(structure.property_of(layer, "name") for layer in structure.layers) == LAYERS


def test_what_is_read_during_a_job_is_bounded_and_the_rest_waits(stalling, fake, raw):
    daemon = stalling(JOBS["status"][0])
    runtime = fake()
    player = playing(daemon, runtime)
    data = player.loop.inferences(5000)
    with held(lambda: raw(x.StatusRequest())):
        runtime.send(data[: 8 << 20])
        runtime.sock.settimeout(0.2)
        sent = 8 << 20
        with contextlib.suppress(TimeoutError):
            while sent < len(data):
                sent += runtime.sock.send(data[sent:])
    assert sent < 9 << 20 < len(data)
    runtime.sock.settimeout(TIMEOUT)
    runtime.send(data[sent:])
    daemon.runtimes(1, timeline_bytes=player.sent + len(data))


def test_no_timer_is_left_running_after_a_job(daemon):
    daemon.status()
    process = psutil.Process(daemon.process.pid)

    def sleeps_through():
        before = process.num_ctx_switches()
        time.sleep(0.2)
        return process.num_ctx_switches() == before

    wait_until(sleeps_through)


COLLECTING = """
import gc, sys
from profiling_daemon.daemon.collector import Collector
kept = []
collector = Collector(is_harmless=lambda: {harmless}, departed_bytes=lambda: {departed_in_round} * len(kept))
before, full = sys.getallocatedblocks(), gc.get_stats()[2]["collections"]
while gc.get_stats()[2]["collections"] == full and len(kept) < 1000:
    kept.append([[] for _ in range(1000)])
    collector.collect_if_due()
print(sys.getallocatedblocks() / before)
"""


@pytest.mark.parametrize(
    ("harmless", "departed_in_round", "least", "most"),
    [(True, 0, 1.2, 1.5), (False, 0, 1.95, 2.3), (False, 40 << 20, 1, 1.15)],
)
def test_beside_a_timeline_a_full_collection_waits_until_memory_calls_for_it(harmless, departed_in_round, least, most):
    program = COLLECTING.format(harmless=harmless, departed_in_round=departed_in_round)
    assert least < float(subprocess.check_output([sys.executable, "-c", program])) < most
