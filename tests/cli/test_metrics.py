import contextlib
import math
import os
import select
import signal
import socket
import threading
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import protocol as p
from profiling_daemon import Counter, Sample
from profiling_daemon.exports.prometheus import Metrics
from tests.peers import directory
from tests.scraping import Exporter, promtool
from tests.scripts import Script
from tests.spikes import inference, spiky
from tests.timelines import Player
from tests.waiting import wait_until


@pytest.fixture
def exporter(daemon, processes):
    return Exporter(processes, "--linger", "3s")


def test_values_are_multiplied_in_base_units_and_labelled(exporter, fake):
    runtime = fake()
    records = (
        p.CounterRecord(0, 1, "Busy time", units="ms", multiplier=0.5, device=1),
        p.CounterRecord(2, 2, "Heap", units="KiB", counter_class=p.CounterClass.ABSOLUTE),
    )
    runtime.send(p.CounterDirectory((p.Device(1, "npu", 2),), (), (p.Category("test", records),)))
    runtime.selected()
    runtime.count(1000, 3000, 9)
    runtime.count(1000, 3000, 2)
    labels = {"process": "fake", "pid": str(os.getpid()), "device": "npu"}
    wait_until(lambda: exporter.values("profiling_busy_time_seconds_total", core="1", **labels) == [3])
    assert exporter.values("profiling_heap_bytes") == [2048]
    assert runtime.all(p.ActivateTimeline) == []


def test_odd_and_colliding_names_stay_valid_and_distinct(exporter, fake):
    names = ["Frames in", "frames-in", "FramesIn", "Frames in total", 'a"b\\c\nd', "кадры", "帧", "9", "daemon up"]
    names += ["Error count", "Request sum", "x" * 300, "x" * 301, "Latency ms", "Queue gauge", "Size in kilobytes"]
    names += ["Counter", "Plan b"]
    runtime = fake(process='my "app"')
    runtime.send(directory(*names))
    runtime.selected()
    runtime.count(*range(1, len(names) + 1))

    def ours():
        samples = (sample for family in text_string_to_metric_families(exporter.text()) for sample in family.samples)
        return sorted(sample.value for sample in samples if sample.labels.get("category") == "test")

    assert wait_until(ours) == list(range(1, len(names) + 1))
    promtool("check", "metrics", input=exporter.text())


def test_a_departed_runtime_stays_for_a_last_scrape_and_then_goes(exporter, fake):
    runtime = fake("Inferences run")
    runtime.selected()
    runtime.count(4)
    Player(runtime).infer(25)
    runtime.sock.close()
    wait_until(lambda: exporter.values("profiling_timeline_inference_duration_seconds_count") == [25])
    assert exporter.values("profiling_inferences_run_total") == [4]
    assert exporter.values("profiling_resident_memory_bytes") == []
    wait_until(lambda: 'process="fake"' not in exporter.text())


def test_totals_stay_monotonic_across_a_restart_and_health_is_shown(exporter, daemon, fake):
    runtime = fake("Frames")
    runtime.selected()
    runtime.count(4)
    runtime.send(p.UnknownPacket(0x0C00_0000, b"bad"))
    wait_until(lambda: exporter.values("profiling_daemon_malformed_packets_total") == [1])
    wait_until(lambda: exporter.values("profiling_frames_total") == [4])
    daemon.stop(signal.SIGKILL)
    wait_until(lambda: exporter.values("profiling_daemon_up") == [0])
    assert exporter.values("profiling_memory_used_bytes") == []
    daemon.start()
    runtime.selected()
    runtime.count(3)
    wait_until(lambda: exporter.values("profiling_frames_total") == [7])
    wait_until(lambda: exporter.values("profiling_daemon_runtimes") == [1])


def test_the_first_inference_seen_of_an_older_program_is_not_its_first_run(daemon, processes, fake):
    runtime = fake()
    daemon.runtimes(1)
    exporter = Exporter(processes)
    wait_until(lambda: "follows" in [client["timeline"] for client in daemon.status()["clients"]])
    script, start = Script(), time.monotonic_ns() - 60 * 10**9
    script.run(inference(start - 10**8, collection=50_000_000))
    runtime.send(spiky(start, script).timeline())
    wait_until(lambda: sum(exporter.values("profiling_timeline_slow_inferences_total")) == 3)
    assert exporter.values("profiling_timeline_slow_inferences_total", cause="garbage_collection") == [2]


@contextlib.contextmanager
def narrow_link(home):
    """An address that leads to the daemon, and carries only the first 64 KiB that it sends on each connection."""
    listener = socket.create_server(str(home / "narrow"), family=socket.AF_UNIX)
    stopping = threading.Event()

    def carry(sockets):
        peers, allowances = {}, {}
        while not stopping.is_set():
            sources = [source for source in peers if allowances[source] > 0]
            for source in select.select([listener, *sources], [], [], 0.01)[0]:
                if source is listener:
                    client = sockets.enter_context(listener.accept()[0])
                    daemon = sockets.enter_context(socket.socket(socket.AF_UNIX))
                    daemon.connect(str(home / "clients"))
                    peers |= {client: daemon, daemon: client}
                    allowances |= {client: math.inf, daemon: 64 << 10}
                else:
                    data = source.recv(4096)
                    allowances[source] -= len(data)
                    peers[source].sendall(data)

    with listener, contextlib.ExitStack() as sockets:
        thread = threading.Thread(target=carry, args=[sockets])
        thread.start()
        try:
            yield f"unix:{home}/narrow"
        finally:
            stopping.set()
            thread.join()


def test_drops_are_shown_however_far_behind_the_timeline_is(serve, processes, fake, home):
    daemon = serve(config='[limits]\nclient_queue = "1MiB"\n')
    with narrow_link(home) as address:
        exporter = Exporter(processes, "--connect", address)
        wait_until(lambda: "follows" in [client["timeline"] for client in daemon.status()["clients"]])
        player = Player(fake())
        while player.sent < 6 << 20:
            player.infer(100)
        daemon.runtimes(1, timeline_bytes=player.sent)
        dropped = daemon.status()["totals"]["dropped_bytes"]
        assert dropped > 1 << 20
        wait_until(lambda: exporter.values("profiling_daemon_dropped_bytes_total") == [dropped])
        wait_until(lambda: exporter.values("profiling_daemon_clients") == [1])


def test_series_are_bounded_and_what_is_left_out_is_counted():
    metrics = Metrics(linger=1, most=10)
    for number in range(25):
        metrics.add(Sample(Counter("a", f"c{number}", "", None, 1, False, None, None, None, None, None), 1, 1, None), 0)
    samples = {sample.name: sample.value for family in metrics.families(None) for sample in family.samples}
    assert (len(samples), samples["profiling_daemon_refused_updates_total"]) == (12, 15)
