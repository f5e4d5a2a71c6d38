"""Counters: many runtimes and clients, the steadiness of the period, and doing nothing."""

import contextlib
import itertools
import time
from statistics import mean

import psutil

import protocol as p
from benchmarks.harness import Row, cpu_seconds, medians, memory_mb
from protocol import extension as x
from protocol.codec import encode_capture
from tests.peers import FakeRuntime, RawClient, directory
from tests.processes import Daemon

CLIENTS, TICKS, PERIOD = 20, 500, 0.01
COUNTERS = "abcde"  # as many as Arm NN has


def drain(sock):
    """What has arrived. It is decoded after the run, which it would otherwise disturb."""
    chunks = []
    with contextlib.suppress(BlockingIOError):
        while True:
            chunks.append(sock.recv(1 << 18))
    return chunks


def crowd(bench):
    def side(count):
        with bench.scene() as (processes, _), contextlib.ExitStack() as stack:
            daemon, home = Daemon(processes).start(), processes.home
            runtimes = [stack.enter_context(FakeRuntime(home / "runtimes", *COUNTERS)) for _ in range(count)]
            daemon.runtimes(count, counters=len(COUNTERS))
            follow = x.FollowCounters(round(PERIOD * 1e6), ("*_test/*",))
            clients = {stack.enter_context(RawClient(home / "clients", follow)): [] for _ in range(CLIENTS)}
            for client in clients:
                client.sync()
            for peer in (*runtimes, *clients):
                peer.sock.setblocking(False)  # a runtime that found its socket full would raise

            start, before = time.monotonic(), cpu_seconds(daemon.process.pid)
            for tick in range(TICKS):
                time.sleep(max(0, start + tick * PERIOD - time.monotonic()))
                packet = encode_capture(time.monotonic_ns(), [(uid, 1) for uid in range(len(COUNTERS))])
                for runtime in runtimes:
                    runtime.sock.send(packet)
                for client, chunks in clients.items():
                    chunks += drain(client.sock)
            daemon.runtimes(count, received_bytes=daemon.status()["runtimes"][0]["received_bytes"])
            share = (cpu_seconds(daemon.process.pid) - before) / (TICKS * PERIOD)
            peak = memory_mb(daemon.process.pid, "VmHWM")

            for client, chunks in clients.items():
                client.sock.setblocking(True)
                client.take(b"".join(chunks))
                client.sync()
                assert client.sums() == dict.fromkeys(COUNTERS, count * TICKS)
                client.received.clear()
            return share, peak

    (cpu, memory), (few_cpu, few_memory) = medians(lambda: side(200), lambda: side(20), runs=3)
    work = f"200 runtimes at 10 ms and {CLIENTS} clients, each delta counted"
    yield Row(
        f"{work}: CPU for one second of values",
        f"{cpu:.2f} s",
        f"20 runtimes, {few_cpu:.2f} s",
        cpu / few_cpu,
        "≤ 12×",
        cpu <= 12 * few_cpu,
    )
    yield Row(
        "The same: memory",
        f"{memory:.0f} MB",
        f"{few_memory:.0f} MB",
        memory / few_memory,
        "≤ 12×",
        memory <= 12 * few_memory,
    )


def declaring(bench):
    declared = p.encode(directory(*(f"Counter {k}" for k in range(1000)), description="What it counts", units="frames"))

    def side():
        with bench.scene() as (processes, _):
            daemon = Daemon(processes).start()
            with FakeRuntime(processes.home / "runtimes") as runtime:
                daemon.runtimes(1, state="profiled")
                before = cpu_seconds(daemon.process.pid)
                runtime.send(declared)
                daemon.runtimes(1, counters=1000)
                return (cpu_seconds(daemon.process.pid) - before,)

    [[seconds]] = medians(side)
    yield Row("Taking in a directory of 1,000 counters", f"{1000 * seconds:.0f} ms")


def period(bench):
    def side():
        with bench.scene() as (processes, _):
            Daemon(processes).start()
            with RawClient(processes.home / "clients", x.FollowCounters(10_000, ("memory used",))) as client:
                stamps = [client.expect(p.PeriodicCapture).timestamp for _ in range(1001)]
        periods = [(after - before) / 1e6 for before, after in itertools.pairwise(stamps)]
        return mean(periods), max(periods)

    [[milliseconds, longest]] = medians(side)
    yield Row(
        "Mean of 1,000 periods of 10 ms",
        f"{milliseconds:.4f} ms (longest {longest:.1f} ms)",
        target="within 0.1%",
        met=abs(milliseconds - 10) <= 0.01,
    )


def idle(bench):
    with bench.scene() as (processes, _):
        daemon = Daemon(processes).start()
        pids = daemon.process.pid, daemon.status()["keeper_pid"]

        def wakeups(pid):
            return sum(sum(psutil.Process(thread.id).num_ctx_switches()) for thread in psutil.Process(pid).threads())

        time.sleep(2)
        before = list(map(wakeups, pids))
        time.sleep(20)
        for name, pid, earlier, most in zip(("daemon", "keeper"), pids, before, (40, 12), strict=True):
            memory, woken = memory_mb(pid), wakeups(pid) - earlier
            yield Row(
                f"Idle {name}",
                f"{memory:.1f} MB, {woken} wake-ups in 20 s",
                target=f"{most} MB, none",
                met=memory <= most and not woken,
            )
