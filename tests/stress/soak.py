"""Everything at once, for a long time: `pytest -s tests/stress/soak.py`, for SOAK_SECONDS (600)."""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import protocol as p
from protocol import extension as x
from tests.peers import FakeRuntime, RawClient
from tests.timelines import Player
from tests.waiting import TIMEOUT, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
CONFIG = "[limits]\nclient_queue = '2MiB'\nflight_recorder = '8MiB'\nhandshake_time = '2s'"
PYTHON = """
import profiling_daemon, time
runtime = profiling_daemon.Runtime(timeline=True)
for _ in range(200):
    with runtime.span("detect"), runtime.span("resize"):
        runtime.counter("camera", "Frames").add()
        time.sleep(0.002)
"""


class Crowd:
    """Each method is one visitor, and is repeated on a thread of its own. A client may lose its daemon at any time."""

    def __init__(self, home, classifier):
        self.home, self.classifier = home, classifier

    def armnn(self):
        options = ["--inferences", "100", "--size", "8", "--pause-us", "3000", "--timeline", random.choice("01")]
        subprocess.run([*self.classifier, *options], check=True, capture_output=True, timeout=TIMEOUT)

    def python(self):
        subprocess.run([sys.executable, "-c", PYTHON], check=True, timeout=TIMEOUT)

    def flood(self):
        with FakeRuntime(self.home / "runtimes", "a") as runtime:
            player = Player(runtime)
            for _ in range(10):
                player.infer(100)
                runtime.count(1)
            assert not runtime.closed

    def broken_runtime(self):
        with FakeRuntime(self.home / "runtimes", process=random.choice(["broken", None])) as runtime:
            runtime.send(random.randbytes(random.randrange(5000)))

    def broken_client(self):
        with contextlib.suppress(OSError), RawClient(self.home / "clients", random.randbytes(100)):
            time.sleep(0.1)

    def stalled_client(self):
        commands = x.FollowCounters(10_000, ()), x.FollowTimelines(), x.ReplayRequest(10**9)
        with contextlib.suppress(OSError), RawClient(self.home / "clients", *commands):
            time.sleep(random.uniform(0, 5))


def audit(home, seconds):
    """Between two statuses, a client that stalls is sent, or told that it lost, every timeline byte that came."""
    with RawClient(home / "clients", x.FollowTimelines(), x.StatusRequest()) as client:
        first = client.expect(x.Status).document["totals"]
        time.sleep(seconds)
        client.sync()
        client.send(x.StatusRequest())
        last = client.expect(x.Status).document["totals"]
    dropped = sum(gap.bytes for gap in client.all(x.Gap) if "too slow" in gap.cause)
    assert client.timeline_bytes() + dropped == last["timeline_bytes"] - first["timeline_bytes"]
    return Counter(audits=1, delivered_bytes=client.timeline_bytes(), dropped_bytes=dropped)


@pytest.mark.timeout(2 * SECONDS + 120)
def test_soak(serve, namespace, classifier, classifier_path, home):
    """Kills fill the first half. In the second, one daemon runs throughout, so that a leak would show."""
    daemon, crowd = serve(namespace=namespace, config=CONFIG), Crowd(home, namespace.command(classifier_path))
    residents = [classifier(timeline=1, pause_us=5000), classifier(pause_us=5000)]
    for program in residents:
        program.begin(10**9)
    tally, usage, over = Counter(), [], threading.Event()

    def repeat(name):
        while not over.wait(random.uniform(0, 1)):
            getattr(crowd, name)()
            tally[name] += 1

    visitors = [name for name in vars(Crowd) if not name.startswith("_")]
    with ThreadPoolExecutor(len(visitors)) as pool, contextlib.ExitStack() as stack:
        stack.callback(over.set)
        visits, start = [pool.submit(repeat, name) for name in visitors], time.monotonic()
        while (elapsed := time.monotonic() - start) < SECONDS and not any(visit.done() for visit in visits):
            tally.update(audit(home, random.uniform(0, 4)))
            if elapsed < SECONDS / 2:
                tally[(number := random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])).name] += 1
                daemon.restart(number)
            else:
                both = [psutil.Process(pid) for pid in (daemon.process.pid, daemon.status()["keeper_pid"])]
                usage.append([figure for each in both for figure in (each.memory_info().rss / 1e6, each.num_fds())])
    for visit in visits:
        visit.result()

    print(f"\n{dict(tally)}")
    assert [program.process.poll() for program in residents] == [None, None]
    wait_until(lambda: [runtime["state"] for runtime in daemon.status()["runtimes"]] == ["profiled"] * 2)
    with RawClient(home / "clients", x.FollowCounters(10_000, ("inferences run",))) as client:
        client.expect(p.PeriodicCapture)
    third = len(usage) // 3
    names = ("daemon MB", "daemon descriptors", "keeper MB", "keeper descriptors")
    for name, values, slack in zip(names, zip(*usage, strict=True), (3, 4, 0.5, 4), strict=True):
        middle, last = statistics.median(values[third : 2 * third]), statistics.median(values[2 * third :])
        print(f"{name}: {middle:.1f}, then {last:.1f}")
        assert last <= middle + slack
