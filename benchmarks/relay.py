"""Real Arm NN's timeline, read by the daemon and by a C host."""

import asyncio
import contextlib
import functools
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles

import protocol as p
from benchmarks.harness import Row, alternate, cpu_seconds, medians
from profiling_daemon.client.capture import read_events
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import TimelineData
from protocol import extension as x
from tests.processes import Daemon
from tests.reports import inference_count, record, stop
from tests.waiting import wait_until

SEND = """
import socket, sys, time
with socket.socket(socket.AF_UNIX) as sock, open(sys.argv[1], "rb") as file:
    sock.connect(b"\\0gatord_namespace".ljust(108, b"\\0"))
    print(time.monotonic(), flush=True)
    while data := file.read(1 << 18):
        sock.sendall(data)
    sock.recv(4096)
"""


def infer(bench, namespace, **options):
    """Returns inferences a second."""
    words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    output = subprocess.check_output(namespace.command(bench.classifier, *words), text=True)
    count, seconds = re.match(r"(\d+) inferences in (\S+) s", output).groups()
    return int(count) / float(seconds)


@contextlib.contextmanager
def c_host(bench):
    with bench.scene() as (processes, namespace):
        host = processes.start(namespace.command(bench.c_host))
        wait_until(host.err)
        yield namespace, lambda: host.wait() or [float(word) for word in host.out().split()]


def message_runs(path):
    runs = (event.packets for event in read_events(Path(path)) if isinstance(event, TimelineData))
    return (run for run in runs if isinstance(run, p.TimelineRun))


def message_bytes(path):
    return sum(len(run.data) for run in message_runs(path))


def steady(bench):
    def ours(**options):
        with bench.scene() as (processes, namespace):
            daemon = Daemon(processes, namespace=namespace).start()
            while daemon.status()["flight_recorder_bytes"] < 30 << 20:  # as in a daemon that has run for a while
                infer(bench, namespace, timeline=1, chain=20, pause_us=0, inferences=8000)
            recorder = record(processes)
            before = cpu_seconds(daemon.process.pid)
            rate = infer(bench, namespace, **options)
            return (
                cpu_seconds(daemon.process.pid) - before,
                rate,
                inference_count(stop(recorder)) / options["inferences"],
            )

    def theirs(**options):
        with c_host(bench) as (namespace, result):
            infer(bench, namespace, **options)
            return (result()[2],)

    for layers, pause, count, most, least in ((1, 80, 50_000, 1, 0.999), (20, 1000, 9000, 2, 1)):
        options = {"timeline": 1, "chain": layers, "pause_us": pause, "inferences": count}
        (cpu, rates, kept), (baseline,) = alternate(*(functools.partial(side, **options) for side in (ours, theirs)))
        ratio = median(cpu) / median(baseline)
        yield Row(
            f"Arm NN, a chain of {layers}, {count:,} inferences at {median(rates):,.0f}/s: the daemon's CPU",
            f"{median(cpu):.3f} s, keeping {median(kept):.2%} (worst run {min(kept):.2%})",
            f"C host, {median(baseline):.3f} s",
            ratio,
            f"≤ {most}×, keeping {least:.1%}",
            ratio <= most and median(kept) >= least,
        )


def tight(bench):
    options = {"timeline": 1, "chain": 1, "pause_us": 0, "inferences": 200_000, "capture_file": "own"}

    def ours():
        with bench.scene() as (processes, namespace):
            Daemon(processes, namespace=namespace).start()
            recorder = record(processes)
            rate = infer(bench, namespace, **options)
            stop(recorder)
            return 1 - message_bytes(recorder.path) / message_bytes("own"), rate

    def theirs():
        with c_host(bench) as (namespace, result):
            rate = infer(bench, namespace, **options)
            return 1 - result()[1] / message_bytes("own"), rate

    sides = alternate(ours, theirs, runs=9)
    texts = [
        f"{median(lost):.2%} (from {min(lost):.2%} to {max(lost):.2%}) at {median(rates):,.0f}/s"
        for lost, rates in sides
    ]
    met = median(sides[0][0]) <= median(sides[1][0])
    yield Row("Arm NN in a tight loop: bytes lost", texts[0], f"C host, {texts[1]}", None, "no worse", met)


def replay(bench):
    recording = Path(bench.name, "recording")
    with c_host(bench) as (namespace, _):
        infer(bench, namespace, timeline=1, chain=1, pause_us=0, inferences=300_000, capture_file=recording)

    async def receive(processes, namespace):
        packets = 0
        async with DaemonConnection(None) as link:
            link.subscribe(x.FollowTimelines())
            await link.ask(x.SyncRequest())
            sender = processes.start(namespace.command(sys.executable, "-c", SEND, recording))
            while not isinstance(event := await anext(link), x.RuntimeLeft):
                if isinstance(event, TimelineData) and isinstance(event.packets, p.TimelineRun):
                    packets += len(event.packets.ends)
        return packets / (time.monotonic() - float(sender.out())), packets

    def ours():
        with bench.scene() as (processes, namespace):
            Daemon(processes, namespace=namespace).start()
            return asyncio.run(receive(processes, namespace))

    def theirs():
        with c_host(bench) as (namespace, result):
            start = float(subprocess.check_output(namespace.command(sys.executable, "-c", SEND, recording)))
            packets = result()[0]
            return (packets / (time.monotonic() - start),)

    (rate, delivered), (baseline,) = medians(ours, theirs)
    packets = sum(len(run.ends) for run in message_runs(recording))
    yield Row(
        "A real recording, replayed through to a client",
        f"{rate:,.0f} packets/s, delivering {delivered / packets:.1%}",
        f"C host, {baseline:,.0f}",
        rate / baseline,
        "≥ 2×, delivering all",
        rate >= 2 * baseline and delivered >= packets,
    )


def slowdown(bench):
    def side(recording, **options):
        with bench.scene() as (processes, namespace):
            if recording:
                Daemon(processes, namespace=namespace).start()
                record(processes, *recording)
            return (1e6 / infer(bench, namespace, pause_us=0, **options),)

    for size, count in ((32, 400), (8, 5000)):
        run = functools.partial(side, size=size, inferences=count)
        [plain], *profiled = alternate(
            lambda run=run: run(None, profiling=0),
            lambda run=run: run(["--period", "10ms"]),
            lambda run=run: run(["--period", "100ms"], timeline=1),
            runs=15,
        )
        for what, [each] in zip(("all counters at 10 ms", "its timeline"), profiled, strict=True):
            work = f"One inference of the example at {size}×{size}, recording {what}"
            low, ratio, high = quantiles(own / bare for own, bare in zip(each, plain, strict=True))
            spread = f"{median(each):,.0f} µs (quartiles {low:.2f}× and {high:.2f}×)"
            yield Row(work, spread, f"profiling off, {median(plain):,.0f} µs", ratio)
