"""What the daemon's evidence of a wait for a core costs it, also among thousands of threads or processes."""

import contextlib
import os
import time

from benchmarks.harness import Row, cpu_seconds, medians
from protocol import extension as x
from tests.limits import Neighbour
from tests.peers import RawClient
from tests.processes import Daemon
from tests.waiting import wait_until

CROWD = 2000
SETTLE_SECONDS = 1.5  # in which the daemon spends the CPU time that it may save up
SECONDS = 3
PROGRAM = """
import os, threading, time, profiling_daemon
os.sched_setaffinity(0, [{core}])
threading.stack_size(1 << 18)
for _ in range({threads}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
with profiling_daemon.Runtime(timeline=True) as runtime:
    while True:
        with runtime.span("infer"):
            sum(range(300_000))
        time.sleep(0.02)
"""


def contention(bench):
    core = min(os.sched_getaffinity(0))

    def side(has_evidence, threads=0, sleepers=0, is_short=False):
        with bench.scene() as (processes, _), contextlib.ExitStack() as stack:
            # The flight recorder would have the evidence taken, whatever the client selects.
            daemon = Daemon(processes, config=None if has_evidence else "limits.flight_recorder = 0").start()
            crowd = processes.start(["sh", "-c", f"for _ in $(seq {sleepers}); do sleep 99 & done; echo; wait"])
            wait_until(crowd.out)
            environment = {**os.environ, "PROFILING_DAEMON_RUNTIME_ADDRESS": f"unix:{processes.home}/runtimes"}
            processes.python(PROGRAM.format(core=core, threads=threads), env=environment)
            daemon.runtimes(1, timeline="application")
            evidence = (x.WAIT_FOR_A_CORE, x.THROTTLED_TIME) if has_evidence else ()
            counters = x.FollowCounters(100_000, ("CPU time", *evidence))
            client = stack.enter_context(RawClient(processes.home / "clients", x.FollowTimelines(), counters))
            if is_short:
                Neighbour(processes, b"rival", core).spin(SETTLE_SECONDS + SECONDS)
            time.sleep(SETTLE_SECONDS)
            before = cpu_seconds(daemon.process.pid)
            time.sleep(SECONDS)
            share = (cpu_seconds(daemon.process.pid) - before) / SECONDS
            client.sync()
            assert client.all(x.Shortage) or not is_short
            return (share,)

    cases = {
        "a calm machine": {},
        f"{CROWD:,} sleeping threads": {"threads": CROWD},
        "a busy neighbour": {"is_short": True},
        f"a busy neighbour and {CROWD:,} processes": {"is_short": True, "sleepers": CROWD},
    }
    sides = [lambda case=case: side(True, **case) for case in cases.values()]
    [without], *results = medians(lambda: side(False), *sides, runs=1)
    for work, [share] in zip(cases, results, strict=True):
        yield Row(
            f"A timeline and its evidence, with {work}",
            f"{share:.1%} of a core",
            f"no evidence, {without:.1%}",
            target="≤ 15% more",
            met=share - without <= 0.15,
        )
