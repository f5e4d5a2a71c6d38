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
from profiling_daemon.runtime.evidence import Witness, thread_evidence
from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.spans import Span
from tests.processes import Daemon
from tests.waiting import wait_until

WARM_UP_SECONDS = 4  # in which the budget's credit is spent
SECONDS = 4
EXCESS_SECONDS = 0.03  # of a slow inference
TARGET = 0.01
TIMED = [(Witness, "renew"), (Span, "_observe"), (Encoder, "_add_evidence"), (Encoder, "collections")]


class Inferences:
    """Counts them, makes every so often a slow one, and keeps the spans of those."""

    def __init__(self, runtime, usual_seconds, run_seconds):
        self.count = 0
        self.slow = []
        self._runtime = runtime
        self._usual_seconds = usual_seconds
        self._end = time.monotonic() + run_seconds
        self._next_slow = 0

    def __iter__(self):
        """Each one's span, and how long it is to take."""
        while (now := time.monotonic()) < self._end:
            self.count += 1
            span = self._runtime.span("detect")
            if now < self._next_slow:
                yield span, self._usual_seconds
            else:
                self._next_slow = now + SECONDS / 20
                self.slow.append(span)
                yield span, self._usual_seconds + EXCESS_SECONDS


def compute(span, seconds):
    with span:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass


def back_to_back(inferences):
    for inference in inferences:
        compute(*inference)


def with_pauses(inferences):
    for inference in inferences:
        compute(*inference)
        time.sleep(0.008)


def in_new_threads(inferences):
    for inference in inferences:
        request = threading.Thread(target=compute, args=inference)
        request.start()
        request.join()


def in_tasks(inferences):
    async def serve():
        for span, seconds in inferences:
            with span:
                await asyncio.sleep(seconds)

    async def main():
        await asyncio.gather(*(serve() for _ in range(100)))

    asyncio.run(main())


PROGRAMS = [
    (0.1, "back to back", back_to_back),
    (1.1, "back to back", back_to_back),
    (5, "back to back", back_to_back),
    (30, "back to back", back_to_back),
    (2, "8 ms apart", with_pauses),
    (1.5, "each in a new thread", in_new_threads),
    (20, "in 100 tasks", in_tasks),
]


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

        for milliseconds, how, program in PROGRAMS:
            with connected() as runtime, timing() as spent:
                program(Inferences(runtime, milliseconds / 1000, WARM_UP_SECONDS))
                for calls in spent.values():
                    calls.clear()
                inferences = Inferences(runtime, milliseconds / 1000, SECONDS)
                start = time.monotonic()
                program(inferences)
                seconds = time.monotonic() - start
                share = (sum(map(sum, spent.values())) + inferences.count * every_inference_ns) / 1e9 / seconds
            read = sum(bool(span._observation and thread_evidence(span._observation)) for span in inferences.slow)
            yield Row(
                f"Evidence, {inferences.count / seconds:,.0f} a second of {milliseconds} ms, {how}",
                f"{share:.2%} of a core; {read} of {len(inferences.slow)} slow ones have it",
                target=f"< {TARGET:.0%}",
                met=share < TARGET,
            )

    [watched], [plain] = medians(lambda: collection_ns(True), lambda: collection_ns(False), runs=21)
    yield Row("Evidence, for each garbage collection", f"{watched - plain:,.0f} ns")
