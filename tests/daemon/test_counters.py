"""Counters, from runtimes to clients."""

import os
import struct
import time

import pytest

import protocol as p
from profiling_daemon.daemon.clock import RuntimeClock
from protocol import extension as x
from tests.peers import directory, packets_of
from tests.processes import cli, cli_json
from tests.recorded import EXPECTED
from tests.waiting import wait_until

FOLLOW_ALL = x.FollowCounters(10_000, ())


def test_a_host_that_knows_only_standard_pipe_gets_counters_and_nothing_else(daemon, fake, raw):
    runtime = fake("Frames", process="my camera")
    daemon.runtimes(1, counters=1)
    host = raw()
    categories = {category.name: category for category in host.expect(p.CounterDirectory).categories}
    prefix = f"my_camera_{os.getpid()}"
    assert {"host", f"{prefix}_test", f"{prefix}_process"} <= categories.keys()

    selection = p.PeriodicSelection(20_000, (categories[f"{prefix}_test"].counters[0].uid,))
    host.send(selection)
    assert host.expect(p.PeriodicSelection) == selection
    assert runtime.selected() == p.PeriodicSelection(20_000, (0,))
    runtime.count(7)
    runtime.sock.close()
    assert host.read_until("Frames", 7) == 7
    while categories.keys() != {"host"}:  # its two contexts may leave in one directory or in two
        categories = {category.name: category for category in host.expect(p.CounterDirectory).categories}
    assert not [packet for packet in host.received if type(packet).__module__ == x.__name__]


@pytest.mark.parametrize("order", "<>")
def test_clients_at_different_periods_each_get_every_delta(daemon, fake, raw, order):
    runtime = fake("Frames", order=order)
    fast, slow = raw(FOLLOW_ALL), raw(x.FollowCounters(60_000_000, ("frames",)))
    slow.sync()
    runtime.selected()
    for _ in range(300):
        runtime.count(2**31)
    assert fast.read_until("Frames", 300 * 2**31) == 300 * 2**31
    runtime.sock.close()
    slow.expect(x.RuntimeLeft)
    assert slow.sums() == {"Frames": 300 * 2**31}


def test_a_runtime_is_asked_for_100_ms_at_most_and_for_nothing_once_nobody_watches(daemon, fake, raw):
    runtime, client = fake("a", "b"), raw(x.FollowCounters(2_000_000, ("b",)))
    assert runtime.selected() == p.PeriodicSelection(100_000, (1,))
    client.sock.close()
    assert runtime.expect(p.PeriodicSelection).uids == ()


def test_a_daemon_that_stops_first_undoes_what_it_asked_for(daemon, fake, raw):
    runtime, client = fake("a"), raw(FOLLOW_ALL, p.ActivateTimeline())
    runtime.selected()
    assert daemon.stop() == 0
    assert runtime.expect(p.DeactivateTimeline)
    assert runtime.expect(p.PeriodicSelection).uids == ()
    assert client.rest()[-1] == x.Goodbye("the daemon is stopping")
    assert not runtime.closed


def test_two_runtimes_of_one_process_stay_distinct(daemon, fake):
    fake("a"), fake("a")
    names = [runtime["name"] for runtime in daemon.runtimes(2, counters=1)]
    assert names == [f"fake_{os.getpid()}", f"fake_{os.getpid()}_2"]
    assert [c["category"] for c in cli_json("counters") if c["name"] == "a"] == [f"{name}_test" for name in names]


def test_a_narrow_list_of_counters_keeps_categories_whole(daemon, fake, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    fake("a")
    [runtime] = daemon.runtimes(1, counters=1)
    lines = cli("counters").stdout.splitlines()
    heading = lines.index(f"{runtime['name']}_test")
    assert lines[heading + 2].split()[0] == "a"


def test_a_rich_directory_keeps_its_devices_cores_and_multipliers(daemon, fake, raw):
    client, runtime = raw(FOLLOW_ALL), fake(process=None)
    client.sync()
    runtime.send(*packets_of("rich-directory.pipe"))
    sums = EXPECTED["rich-directory.pipe"]["counter_sums_by_uid"]
    cycles = sum(sums[uid] for uid in "5678")
    assert client.read_until("Active cycles", cycles) == cycles
    listed = [c for c in cli_json("counters") if c["category"].endswith("Demo_NPU")]
    assert [(c["device"], c["core"]) for c in listed if c["name"] == "Active cycles"] == [("npu0", k) for k in range(4)]
    assert [(c["multiplier"], c["units"]) for c in listed if c["name"] == "Temperature"] == [(0.001, "degC")]


@pytest.mark.parametrize("stamp", [time.monotonic_ns, lambda: time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW), int])
def test_timestamps_reach_clients_on_the_daemons_clock(daemon, fake, raw, stamp):
    runtime, client = fake("a"), raw(x.FollowCounters(10_000, ("a",)))
    runtime.selected()
    before = time.monotonic_ns()
    runtime.send(p.PeriodicCapture(stamp(), ((0, 1),)))
    assert before - 1_000_000 <= client.expect(p.PeriodicCapture).timestamp <= time.monotonic_ns()


def test_a_known_clock_is_trusted_however_late_the_daemon_reads(monkeypatch):
    clock, stamp = RuntimeClock(), time.monotonic_ns()
    clock.convert(stamp)
    now, read = time.monotonic_ns, time.clock_gettime_ns
    monkeypatch.setattr(time, "monotonic_ns", lambda: now() + 60 * 10**9)
    monkeypatch.setattr(time, "clock_gettime_ns", lambda which: read(which) + 60 * 10**9)
    assert clock.convert(stamp + 1) == pytest.approx(stamp, abs=10**6)
    assert clock.convert(10_000) > stamp + 60 * 10**9


def test_a_runtime_may_declare_more_counters_later(daemon, fake, raw):
    runtime, client = fake("a"), raw(FOLLOW_ALL)
    runtime.selected()
    runtime.count(1)
    runtime.send(directory("a", "b"))
    assert runtime.selected().uids == (0, 1)
    runtime.count(2, 5)
    assert (client.read_until("b", 5), client.sums()["a"]) == (5, 3)


def test_bad_packets_are_skipped_counted_and_logged_once(daemon, fake, raw):
    runtime, client = fake("a"), raw(FOLLOW_ALL)
    runtime.selected()
    malformed = struct.pack("<II", 0x0C00_0000, 3) + b"abc"
    runtime.send(p.UnknownPacket(0x7C00_0000, b"what"), malformed, malformed)
    runtime.count(4)
    assert client.read_until("a", 4) == 4
    daemon.runtimes(1, state="profiled", unknown_packets=1, malformed_packets=2, discarded_bytes=22)
    [line] = daemon.log("skipped a malformed packet")
    assert (line["runtime"], line["cause"]) == (f"fake_{os.getpid()}", "malformed PeriodicCapture: it ends too early")
    assert sum(gap.bytes for gap in client.all(x.Gap)) == 22


def test_a_stream_that_cannot_be_followed_is_drained_and_never_closed(daemon, fake):
    runtime = fake("a")
    runtime.send(struct.pack("<II", 0x0C00_0000, 2**32 - 1), bytes(2 << 20))
    [status] = daemon.runtimes(1, state="held", discarded_bytes=8 + (2 << 20))
    assert status["reason"] == "a packet announces 4294967295 bytes, and the limit is 1048576"
    assert status["reason"] in cli("status").stdout
    assert not runtime.closed


def test_armnn_20_02_is_acknowledged_held_and_named_as_unsupported(daemon, fake):
    runtime = fake(software="Armnn 20.02")
    assert "Arm NN 20.02 is unsupported" in daemon.runtimes(1, state="held")[0]["reason"]
    assert not runtime.closed


def test_a_client_that_talks_nonsense_is_told_why_and_harms_no_other(daemon, raw):
    good, bad = raw(FOLLOW_ALL), raw(x.Hello(), b"GET / HTTP/1.1\r\n\r\n")
    assert "its stream cannot be followed" in bad.rest()[-1].reason
    good.sync()
    assert good.read_until("Memory used", 1)


def test_clients_may_use_loopback_tcp(serve):
    daemon = serve("--listen", "tcp:127.0.0.1:0")
    address = daemon.log("listening")[0]["clients"][1]
    assert cli_json("status", "--connect", address)["pid"] == daemon.process.pid


def test_the_daemon_does_not_load_numpy(cold_daemon, raw):
    raw(FOLLOW_ALL, x.ReplayRequest(10**9)).expect(x.ReplayEnd)
    with open(f"/proc/{cold_daemon.process.pid}/maps") as maps:
        libraries = maps.read()
    assert "uvloop" in libraries
    assert "numpy" not in libraries


def test_a_second_daemon_names_the_first(daemon, home):
    result = cli("serve", "--listen", f"unix:{home}/other", "--runtime-socket", f"unix:{home}/runtimes", status=1)
    assert f"another daemon (pid {daemon.process.pid}) already serves" in result.stderr
    assert wait_until(daemon.status)["pid"] == daemon.process.pid
