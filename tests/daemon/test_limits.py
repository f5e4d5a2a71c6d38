"""Everything that a peer can make the daemon hold is bounded, and no bound closes a runtime's socket."""

import resource
import signal

import psutil
import pytest

import protocol as p
from protocol import extension as x
from tests.peers import directory
from tests.processes import cli, limit
from tests.timelines import Player
from tests.waiting import wait_until


@pytest.mark.parametrize(
    ("setting", "offend", "reason"),
    [
        ("packet_size = 4096", lambda r: r.send(p.UnknownPacket(0x7C00_0000, bytes(4097))), "the limit is 4096"),
        ("counters_per_runtime = 2", lambda r: r.send(directory("a", "b", "c")), "limits.counters_per_runtime (2)"),
        ("counters_per_runtime = 2", lambda r: r.send(directory("a" * 9000)), "limits.counters_per_runtime allows"),
        ("structure_per_runtime = 4096", Player, "limits.structure_per_runtime"),
    ],
)
def test_a_runtime_over_a_limit_is_held_and_drained(serve, fake, setting, offend, reason):
    daemon = serve(config=f"[limits]\n{setting}")
    runtime = fake("a")
    offend(runtime)
    [held] = daemon.runtimes(1, state="held")
    assert reason in held["reason"]
    runtime.send(bytes(1 << 20))
    daemon.runtimes(1, discarded_bytes=held["discarded_bytes"] + (1 << 20))
    daemon.restart(signal.SIGKILL).runtimes(1)
    assert not runtime.closed


@pytest.mark.parametrize("key", ["runtimes", "runtimes_per_user"])
def test_a_runtime_too_many_is_acknowledged_and_held(serve, fake, key):
    daemon = serve(config=f"[limits]\n{key} = 2")
    first, _, third = fake("a"), fake("a"), fake("a")
    assert daemon.runtimes(1, state="held")[0]["reason"].endswith(f"limits.{key}")
    first.sock.close()
    daemon.runtimes(2)
    fake("a")
    daemon.runtimes(2, state="profiled")
    assert not third.closed


def test_a_held_runtime_still_counts_toward_the_limits(serve, fake):
    daemon = serve(config="[limits]\nruntimes = 1\nstructure_per_runtime = 4096")
    Player(fake())
    daemon.runtimes(1, state="held")
    fake()
    assert daemon.runtimes(2, state="held")[1]["reason"].endswith("limits.runtimes")


def test_the_flight_recorder_does_not_keep_departed_runtimes_in_memory(cold_daemon, fake):
    daemon = cold_daemon
    declared = p.encode(directory(*map(str, range(100)), description="x" * 400))

    def memory_after(visits):
        for _ in range(visits):
            with fake() as runtime:
                runtime.send(declared)
                daemon.runtimes(1, counters=100)
            daemon.runtimes(0)
        return psutil.Process(daemon.process.pid).memory_info().rss

    before = memory_after(60)  # until the garbage collector has found its level
    # A runtime that is kept costs three times its directory. The holes that one leaves in the heap cost half of it.
    assert memory_after(100) - before < 100 * 2 * len(declared)


@pytest.mark.parametrize("words", [b"", b"GET / HTTP/1.1\r\n\r\n"])
def test_only_a_peer_that_never_sent_metadata_is_closed(serve, fake, words):
    serve(config="[limits]\nhandshake_time = '300ms'")
    quiet, stranger = fake(), fake(process=None)
    stranger.send(words)
    assert stranger.next() is None
    assert not quiet.closed


def test_a_client_too_many_is_told_so(serve, raw):
    serve(config="[limits]\nclients = 1")
    raw().sync()
    assert "has 1 clients already, which is limits.clients" in cli("status", status=1).stderr


def test_a_period_is_raised_to_the_shortest(serve, raw):
    serve(config="[limits]\nshortest_period = '50ms'")
    assert raw(x.FollowCounters(1, ())).expect(p.PeriodicSelection).period_us == 50_000


def test_a_client_that_asks_and_never_reads_is_dismissed(serve, raw):
    daemon = serve(config="[limits]\nclient_backlog = '64KiB'\nflight_recorder = 0")
    raw(*[x.StatusRequest()] * 8000)
    [line] = wait_until(lambda: daemon.log("closed a client's connection"))
    assert "limits.client_backlog" in line["cause"]


def test_a_flood_of_log_lines_is_cut_and_counted(serve, fake):
    daemon = serve(config="[limits]\nlog_lines_per_minute = 3")
    for _ in range(10):
        fake()
    daemon.runtimes(10, state="profiled")
    assert len(daemon.log("runtime connected")) == 3
    assert daemon.status()["totals"]["suppressed_log_lines"] == 7


def test_a_runtime_that_never_reads_gets_only_whole_commands_and_then_the_latest(daemon, fake, raw):
    runtime, client = fake(*(f"c{k}" for k in range(900))), raw()
    daemon.runtimes(1, counters=900)
    for period in range(10_000, 10_150):
        client.send(x.FollowCounters(period, ()))
    client.sync()
    runtime.expect(p.PeriodicSelection, lambda selection: selection.period_us == 10_149)
    assert len(runtime.all(p.PeriodicSelection)) < 150
    assert runtime.all(p.Malformed) == []


def test_running_out_of_descriptors_is_survived(serve, fake):
    daemon = serve(preexec_fn=limit(resource.RLIMIT_NOFILE, 64))
    crowd = [fake(process=None) for _ in range(100)]
    for runtime in crowd:
        runtime.send(p.Metadata(1, "crowd"))
    wait_until(lambda: any("cannot" in line["event"] or "out of" in line["event"] for line in daemon.log()))
    assert not any(runtime.closed for runtime in crowd)
    for runtime in crowd[:-3]:
        runtime.sock.close()
    for runtime in crowd[-3:]:
        runtime.expect(p.Acknowledgement)
    daemon.runtimes(3, state="profiled")


def test_runtimes_and_clients_leave_no_descriptor_behind(daemon, fake, raw):
    processes = [psutil.Process(pid) for pid in (daemon.process.pid, daemon.status()["keeper_pid"])]
    before = [process.num_fds() for process in processes]
    for _ in range(50):
        with fake("a") as runtime, raw(x.FollowCounters(10_000, ()), p.ActivateTimeline()):
            runtime.selected()
    wait_until(lambda: all(process.num_fds() <= count for process, count in zip(processes, before, strict=True)))
