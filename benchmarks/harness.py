"""What the benchmarks share."""

import contextlib
import functools
import math
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests.processes import ROOT, Namespace, Processes

RUNS = 5


@dataclass
class Row:
    work: str
    ours: str
    baseline: str = ""
    ratio: float | None = None
    target: str = ""
    met: bool = True

    def __str__(self):
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}×"
        return (
            f"| {self.work} | {self.ours} | {self.baseline} | {ratio} | {self.target}{'' if self.met else ': MISSED'} |"
        )


def alternate(*sides, runs=RUNS):
    """Takes turns between functions that return tuples, and returns each one's runs as a list of columns."""
    results = [[side() for side in sides] for _ in range(runs)]
    return [list(zip(*own, strict=True)) for own in zip(*results, strict=True)]


def medians(*sides, runs=RUNS):
    return [[statistics.median(column) for column in columns] for columns in alternate(*sides, runs=runs)]


def slowdown(plain, ours, pairs):
    """The plain time, the share that an adapter adds, and that share's 95% margin.

    `plain` and `ours` do the same work without and with the adapter, and return their thread's CPU time. A machine's
    speed drifts by far more than is to be measured. So they run in pairs, in alternating order, and the median
    difference counts. The library's thread encodes and wakes in its own time, so `ours` then runs alone, and is also
    charged all that the process's other threads spend meanwhile. That grows with wall time: use a quiet machine.
    """
    times = {plain: [], ours: []}
    ours()  # the first call finds and declares the layers
    for pair in range(pairs):
        for side in (plain, ours) if pair % 2 else (ours, plain):
            times[side].append(side())

    alone = pairs // 2
    others = time.process_time_ns() - time.thread_time_ns()
    for _ in range(alone):
        ours()
    others = time.process_time_ns() - time.thread_time_ns() - others

    plain_ns = statistics.median(times[plain])
    differences = sorted(slower - faster for slower, faster in zip(times[ours], times[plain], strict=True))
    reach = math.ceil(0.98 * math.sqrt(pairs))  # the ranks around a median that hold the true one, 19 times in 20
    margin = (differences[pairs // 2 + reach] - differences[pairs // 2 - reach]) / 2
    return plain_ns, (statistics.median(differences) + others / alone) / plain_ns, margin / plain_ns


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def memory_mb(pid, key="VmRSS"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) * 1024 / 1e6


class Bench(tempfile.TemporaryDirectory):
    def __enter__(self):
        return self

    @functools.cached_property
    def classifier(self):
        return self._build("g++", "examples/armnn/classifier.cpp", "-std=c++17", "-larmnn", "-lpthread")

    @functools.cached_property
    def c_host(self):
        return self._build("gcc", "benchmarks/c_host.c")

    @contextlib.contextmanager
    def scene(self):
        """A directory and a network namespace for one run. Whatever the run started ends with it."""
        with tempfile.TemporaryDirectory(dir=self.name) as home, contextlib.chdir(home):
            variables = {"XDG_RUNTIME_DIR": home, "PROFILING_DAEMON_ADDRESS": f"unix:{home}/clients"}
            with mock.patch.dict(os.environ, variables), contextlib.closing(Processes(Path(home))) as processes:
                yield processes, Namespace(processes)

    def _build(self, compiler, source, *options):
        program = Path(self.name, Path(source).stem)
        subprocess.run([compiler, "-O2", ROOT / source, "-o", program, *options], check=True)
        return program
