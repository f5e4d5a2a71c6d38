"""What inferences' evidence costs, at several rates.

A hundredth of the time is lost in the noise between two runs. So the work is timed where it is
done, on its thread's CPU clock: the readings, and their encoding. To that is added, for every
inference, what an outermost span costs more than an inner one.
"""

import asyncio
import contextlib
import gc
import threading
import time
from unittest import mock

from benchmarks.harness import Row, medians
from profiling_daemon import Runtime
from profiling_daemon.runtime.encoder import Encoder
from profiling_daemon.runtime.evidence import Witness
from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.spans import Span
from tests.processes import Daemon
from tests.waiting import wait_until

WARM_UP_SECONDS = 3  # in which the budget's credit is spent
SECONDS = 4
TARGET = 0.01
TIMED = [(Witness, "_renew"), (Span, "_observe"), (Encoder, "_add_evidence"), (Encoder, "collections")]


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def in_a_loop(work, pause=0):
    def run(runtime, until):
        count = 0
        while time.monotonic() < until:
            with runtime.span("detect"):
                compute(work)
            count += 1
            if pause:
                time.sleep(pause)
        return count

    return run


def in_new_threads(runtime, until):
    def serve():
        with runtime.span("detect"):
            compute(0.0015)

    count = 0
    while time.monotonic() < until:
        request = threading.Thread(target=serve)
        request.start()
        request.join()
        count += 1
    return count


def in_tasks(runtime, until):
    async def serve():
        count = 0
        while time.monotonic() < until:
            with runtime.span("detect"):
                await asyncio.sleep(0.02)
            count += 1
        return count

    async def main():
        return sum(await asyncio.gather(*(serve() for _ in range(100))))

    return asyncio.run(main())


PROGRAMS = {
    "0.1 ms each, back to back": in_a_loop(0.0001),
    "1.1 ms each, back to back": in_a_loop(0.0011),
    "5 ms each, back to back": in_a_loop(0.005),
    "30 ms each, back to back": in_a_loop(0.03),
    "2 ms each, 8 ms apart": in_a_loop(0.002, pause=0.008),
    "1.5 ms each, in a new thread": in_new_threads,
    "20 ms each, in 100 tasks": in_tasks,
}


@contextlib.contextmanager
def timing():
    """Gives the nanoseconds of each call of the functions that make and encode evidence, by their names."""
    spent = {name: [] for _, name in TIMED}

    def timed(function):
        def call(*args):
            start = time.thread_time_ns()
            result = function(*args)
            spent[function.__name__].append(time.thread_time_ns() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in TIMED:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def span_ns(runtime, around):
    with around:
        start = time.thread_time_ns()
        for _ in range(1000):
            with runtime.span("detect"):
                pass
        return ((time.thread_time_ns() - start) / 1000,)


def collection_ns(watched):
    """The CPU time of an empty collection, with what it takes to put it in the history."""
    collections = Collections()
    collections.allow(watched)
    collections.watch()
    start = time.thread_time_ns()
    for _ in range(1000):
        gc.collect(0)
    collections.take_long_ones()
    spent = time.thread_time_ns() - start
    collections.allow(False)
    return (spent / 1000,)


def evidence(bench):
    with bench.scene() as (processes, _):
        Daemon(processes).start()

        @contextlib.contextmanager
        def connected():
            with Runtime(f"unix:{processes.home}/runtimes", timeline=True) as runtime:
                wait_until(lambda: runtime.connected)
                yield runtime

        with connected() as runtime:
            sides = lambda: span_ns(runtime, contextlib.nullcontext()), lambda: span_ns(runtime, runtime.span("all"))
            [outermost], [inner] = medians(*sides, runs=101)
        every_inference_ns = max(0, outermost - inner)
        yield Row("Evidence, for an inference too short to get any", f"{every_inference_ns:,.0f} ns")

        for work, program in PROGRAMS.items():
            with connected() as runtime, timing() as spent:
                program(runtime, time.monotonic() + WARM_UP_SECONDS)
                for calls in spent.values():
                    calls.clear()
                start = time.monotonic()
                count = program(runtime, start + SECONDS)
                seconds = time.monotonic() - start
                share = (sum(map(sum, spent.values())) + count * every_inference_ns) / 1e9 / seconds
            figure = f"{share:.2%} of a core at {count / seconds:,.0f}/s"
            yield Row(f"Evidence, {work}", figure, target=f"< {TARGET:.0%}", met=share < TARGET)

    [watched], [plain] = medians(lambda: collection_ns(True), lambda: collection_ns(False), runs=21)
    yield Row("Evidence, for each garbage collection", f"{watched - plain:,.0f} ns")
