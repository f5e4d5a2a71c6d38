"""How long the daemon's heaviest jobs keep it from reading, and what they cost real Arm NN.

A pause is the CPU time that the daemon spends while a probe's packet lies unread, so other programs' work is no part of
it. The probe shares the daemon's core, because the kernel settles a process's CPU time only when it leaves the core.
"""

import contextlib
import fcntl
import os
import signal
import struct
import sys
import termios
import time
from statistics import median

import protocol as p
from benchmarks.harness import RUNS, Row, cpu_seconds
from benchmarks.relay import message_bytes
from protocol import extension as x
from tests.peers import FakeRuntime, RawClient, directory
from tests.processes import ROOT, Classifier, Daemon
from tests.timelines import Player, wide_network
from tests.waiting import wait_until

TARGET_MS = 2.5
NAMES = 4000
CROWD = 200
LARGE_DIRECTORY = p.encode(directory(*(f"Counter {k}" for k in range(1000)), description="What it counts"))
PROBE = "import sys, benchmarks.pauses; benchmarks.pauses.probe(sys.argv[1], int(sys.argv[2]))"


def probe(path, daemon_pid):
    """Keeps one packet in a runtime's socket. On SIGINT it prints the longest pause, in milliseconds."""
    packet = p.encode(p.PeriodicSelection())
    schedstat = os.open(f"/proc/{daemon_pid}/schedstat", os.O_RDONLY)
    with contextlib.suppress(PermissionError):  # without it, the probe is sometimes late and sees less
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))

    def daemon_cpu():
        return int(os.pread(schedstat, 100, 0).split()[0])

    def is_unread(sock):
        return struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0] > 0

    longest = 0
    with FakeRuntime(path, process="probe") as runtime, contextlib.suppress(KeyboardInterrupt):
        Player(runtime).infer(100)  # the daemon takes more care while a timeline is on
        time.sleep(0.2)
        sent_at = daemon_cpu()
        print("probing", file=sys.stderr, flush=True)
        while True:
            now = daemon_cpu()
            if is_unread(runtime.sock):
                longest = max(longest, now - sent_at)
            else:
                runtime.send(packet)
                sent_at = daemon_cpu()
            time.sleep(0.0001)
    print(longest / 1e6)


class Stage:
    """A daemon, and the peers that load it. Each load prepares itself, and returns the job to be measured."""

    def __init__(self, processes, namespace, stack):
        self.processes = processes
        self.daemon = Daemon(processes, namespace=namespace).start()
        self._stack = stack

    def runtime(self, *counters):
        return self._stack.enter_context(FakeRuntime(self.processes.home / "runtimes", *counters))

    def ask(self, *commands):
        """Reads the answer to its end without decoding it, which would take a core from the others."""
        with RawClient(self.processes.home / "clients", *commands, x.StatusRequest()) as client:
            tail = b""
            while b'"suppressed_log_lines"' not in tail:
                data = client.sock.recv(1 << 20)
                assert data
                tail = tail[-32:] + data

    def settle(self):
        """Waits for work that the daemon does in the background."""

        def is_idle():
            before = cpu_seconds(self.daemon.process.pid)
            time.sleep(0.1)
            return cpu_seconds(self.daemon.process.pid) - before < 0.02

        wait_until(is_idle)


def joining(stage):
    stage.runtime().send(wide_network(NAMES))
    return lambda: stage.ask(x.FollowTimelines())


def replaying(stage):
    Player(stage.runtime()).infer(15_000)
    stage.ask(x.SyncRequest())
    stage.runtime().send(wide_network(NAMES))
    return lambda: stage.ask(x.ReplayRequest(3600 * 10**9))


def declaring(stage):
    runtime = stage.runtime()

    def job():
        runtime.send(LARGE_DIRECTORY)
        stage.ask(x.SyncRequest())

    return job


def naming(stage):
    runtime, names = stage.runtime(), wide_network(NAMES)

    def job():
        runtime.send(names)
        stage.ask(x.SyncRequest(), x.FollowTimelines())

    return job


def selecting(stage):
    for _ in range(10):
        stage.runtime().send(LARGE_DIRECTORY)
    for _ in range(CROWD - 10):
        stage.runtime("a")
    stage.ask(x.SyncRequest())
    return lambda: stage.ask(x.FollowCounters(1_000_000, ()))


LOADS = {
    f"A recorder joins beside {NAMES:,} layer names": joining,
    f"`record --last` of a full flight recorder, with {NAMES:,} names": replaying,
    "A directory of 1,000 counters arrives": declaring,
    f"{NAMES:,} layer names arrive": naming,
    f"A client selects 10,000 counters of {CROWD} runtimes, and asks for the status": selecting,
}


def longest_pause(bench, load):
    """The longest pause, and the CPU time of the whole job, in milliseconds."""
    with bench.scene() as (processes, namespace), contextlib.ExitStack() as stack:
        stage = Stage(processes, namespace, stack)
        pid = stage.daemon.process.pid
        job = load(stage)
        stage.settle()
        prober = processes.start([sys.executable, "-c", PROBE, processes.home / "runtimes", pid], cwd=ROOT)
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(pid, core)
        os.sched_setaffinity(prober.pid, core)
        wait_until(prober.err)
        before = cpu_seconds(pid)
        job()
        cost = cpu_seconds(pid) - before
        prober.send_signal(signal.SIGINT)
        assert prober.wait() == 0, prober.err()
        return float(prober.out()), 1000 * cost


def armnn_loss(bench, load):
    """The share of its timeline that the daemon did not get, of two seconds that begin with the job."""
    with bench.scene() as (processes, namespace), contextlib.ExitStack() as stack:
        stage = Stage(processes, namespace, stack)
        job = load(stage)
        stage.settle()
        options = {"timeline": 1, "chain": 20, "pause_us": 1000, "capture_file": "own"}
        program = Classifier(processes, namespace.command(bench.classifier), **options)
        program.run(100)
        program.begin(1700)
        job()
        program.wait()
        stage.settle()
        [status] = stage.daemon.runtimes(1, pid=program.pid)
        program.finish()
        sent = message_bytes("own") + len(p.encode(p.TimelineDirectory(4)))
        return 1 - status["timeline_bytes"] / sent


def pauses(bench):
    for work, load in LOADS.items():
        longest, costs = zip(*(longest_pause(bench, load) for _ in range(RUNS)), strict=True)
        lost = [armnn_loss(bench, load) for _ in range(RUNS)]
        yield Row(
            f"{work}: the longest pause in reading",
            f"{median(longest):.1f} ms (worst run {max(longest):.1f}); "
            f"Arm NN lost {median(lost):.2%} (worst run {max(lost):.2%})",
            f"the whole job, {median(costs):.0f} ms",
            target=f"≤ {TARGET_MS} ms, none lost",
            met=median(longest) <= TARGET_MS and median(lost) == 0,
        )
