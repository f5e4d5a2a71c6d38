"""Whether reports and traces grow faster than their captures. Each is made at one and ten times a size."""

import os
import sys
from pathlib import Path

from benchmarks.harness import Row, medians
from benchmarks.reading import command
from tests.processes import cli
from tests.scripts import Script, Span
from tests.traces import slices

LAYERS = 50_000
INFERENCES = 3
VIEWS = {
    "report": [],
    "report --top 0": ["--top", "0"],
    "report --by tree --top 0": ["--by", "tree", "--top", "0"],
    "report --json": ["--json"],
    "report --html": ["--html", os.devnull],
}
# How many layers are directly inside each.
SHAPES = {"side by side": LAYERS, "ten inside each": 10, "each inside the last": 1}

REQUESTS = 865
THREAD_FOR_EACH = """
import sys, threading, time
from profiling_daemon import Runtime
runtime = Runtime()
at_once = threading.Semaphore(4)
def serve():
    with runtime.span("request"), runtime.span("model"):
        time.sleep(0.002)
    at_once.release()
for _ in range(int(sys.argv[1])):
    at_once.acquire()
    threading.Thread(target=serve).start()
"""

TASKS = 5_000
TASK_FOR_EACH = """
import asyncio, sys
from profiling_daemon import Runtime
count = int(sys.argv[1])
runtime = Runtime(buffer=4 * count)
async def serve(all_started):
    with runtime.span("request"), runtime.span("model"):
        await all_started.wait()
async def main():
    all_started = asyncio.Barrier(count)
    await asyncio.gather(*(serve(all_started) for _ in range(count)))
    await asyncio.sleep(count / 10_000)  # for the spans to leave
asyncio.run(main())
"""


def growth(bench):
    yield from layers(bench)
    yield from threads(bench)
    yield from tasks(bench)


def layers(bench):
    small, large = Path(bench.name, "small"), Path(bench.name, "large")
    for shape, width in SHAPES.items():
        small.write_bytes(network(LAYERS // 10, width))
        large.write_bytes(network(LAYERS, width))
        for view, options in VIEWS.items():
            small_cpu, small_peak = command("report", small, *options)
            cpu, peak = command("report", large, *options)
            yield Row(
                f"`{view}`, {LAYERS:,} layers, {shape}",
                f"{cpu:.1f} s, {peak:.0f} MB",
                f"{LAYERS // 10:,} layers, {small_cpu:.1f} s, {small_peak:.0f} MB",
                cpu / small_cpu,
                "10 s, 300 MB",
                cpu <= 10 and peak <= 300,
            )


def network(count, width):
    """A capture of `count` layers. It is scripted, since neither the library nor Arm NN sends so many."""
    sys.setrecursionlimit(count + 1000)  # `Script` follows the nesting
    script = Script()
    for inference in range(INFERENCES):
        spans = [Span("network", 0, 0)] + [Span(f"model.blocks.{number}.conv", 0, 0) for number in range(count)]
        for number, span in enumerate(spans[1:]):
            spans[number // width].children.append(span)
        set_times(spans[0], (inference + 1) * 10**9)
        script.run(spans[0])
    return script.file()


def set_times(span, now):
    """Puts the span's layers one after another, and returns its end."""
    span.start = now
    for child in span.children:
        now = set_times(child, now + 1000)
    span.end = now + 1000
    return span.end


def threads(bench):
    small, large = (track_count(record(bench, THREAD_FOR_EACH, count), count) for count in (REQUESTS, 10 * REQUESTS))
    yield Row(
        f"Perfetto's tracks for {10 * REQUESTS:,} requests, a thread for each, 4 at once",
        f"{large} tracks",
        f"{REQUESTS} requests, {small} tracks",
        large / small,
        "≤ 16 tracks",
        max(small, large) <= 16,
    )


def tasks(bench):
    def exporting(count):
        capture = record(bench, TASK_FOR_EACH, count)
        assert track_count(capture, count) == count, "the tasks were not all running at once"
        return lambda: command("export", capture, "-o", os.devnull, "--format", "perfetto")

    (start, _), (small, small_peak), (large, peak) = medians(*map(exporting, (1, TASKS, 10 * TASKS)))
    ratio = (large - start) / (small - start)
    yield Row(
        f"`export` to Perfetto, {10 * TASKS:,} tasks at once, less the time for one",
        f"{large - start:.2f} s, {peak:.0f} MB",
        f"{TASKS:,} tasks, {small - start:.2f} s, {small_peak:.0f} MB",
        ratio,
        "≤ 12×",
        ratio <= 12,
    )


def record(bench, program, requests):
    capture = Path(bench.name, f"{requests}.capture")
    with bench.scene() as (_, namespace):
        cli("run", "-o", capture, "--force", "--", sys.executable, "-c", program, requests, prefix=namespace.command())
    return capture


def track_count(capture, requests):
    trace = capture.with_suffix(".pftrace")
    cli("export", capture, "-o", trace, "--force")
    tracks = [track for name, *_, track in slices(trace.read_bytes()).elements() if name == "request"]
    assert len(tracks) == requests, "requests were lost"
    return len(set(tracks))
