"""What `run` and `exec` add to the start of a program that imports no framework."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Row, medians
from profiling_daemon.cli import hook
from tests.adapters.environments import Environment

RUNS = 41
TARGET_MS = 10


def startup(bench):
    python = [Environment(Path(bench.name, "bare")).python, "-c", "pass"]
    hooked = hook.added_to(dict(os.environ))
    through_exec = [Path(sys.executable).with_name("profiling-daemon"), "exec", "--", *python]
    [plain], [ours], [whole] = medians(
        lambda: _wall_ms(python, os.environ),
        lambda: _wall_ms(python, hooked),
        lambda: _wall_ms(through_exec, os.environ),
        runs=RUNS,
    )
    baseline = f"without us, {plain:.1f} ms"
    added = ours - plain
    target = f"< {TARGET_MS} ms more"
    yield Row("a Python that imports no framework", f"{added:.1f} ms more", baseline, None, target, added < TARGET_MS)
    yield Row("`exec` itself, once", f"{whole - ours:.0f} ms")


def _wall_ms(command, environment):
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return ((time.perf_counter() - start) * 1000,)
