"""A gigabyte of real Arm NN's timeline, read by `report` and by a loop that only decodes it."""

import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Row, medians
from benchmarks.relay import c_host, infer
from tests.processes import CLI

# A child's peak memory starts at its parent's, so a small process stands between.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
assert status == 0
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def command(*words):
    """Its seconds of CPU, and its peak MB."""
    output = subprocess.check_output(
        [sys.executable, "-c", MEASURE, *CLI, *words], stderr=subprocess.DEVNULL, text=True
    )
    return [float(word) for word in output.splitlines()[-1].split()]


def bare_loop(path):
    start = time.process_time()
    data, position = path.read_bytes(), 0
    header, tag = struct.Struct("<II").unpack_from, struct.Struct("<I").unpack_from
    layouts = [(s.unpack_from, s.size) for s in map(struct.Struct, ("<IQI", "<IQ", "<IQQ", "<IIQQQQ", "<IQIQ"))]
    while position < len(data):
        kind, length = header(data, position)
        position += 8
        end = position + length
        while kind == 0x0401_0000 and position < end:
            (number,) = tag(data, position)
            unpack, size = layouts[number]
            record = unpack(data, position)
            position += size if number else size + (record[2] + 3 & ~3)
        position = end
    return (time.process_time() - start,)


def report(bench):
    path = Path(bench.name, "gigabyte")
    with c_host(bench) as (namespace, _):
        infer(bench, namespace, timeline=1, chain=5, pause_us=0, inferences=425_000, capture_file=path)
    (cpu, peak), [baseline] = medians(lambda: command("report", path), lambda: bare_loop(path), runs=3)
    work = f"`report` on {path.stat().st_size / 1e9:.2f} GB"
    met = cpu <= baseline and peak < 300
    yield Row(
        work,
        f"{cpu:.1f} s, {peak:.0f} MB",
        f"bare `struct` loop, {baseline:.1f} s",
        cpu / baseline,
        "≤ 1×, 300 MB",
        met,
    )
    for format in ("perfetto", "csv", "parquet"):
        cpu, peak = command("export", path, "-o", os.devnull, "--format", format)
        yield Row(
            f"`export` of the same to {format}, one run", f"{cpu:.1f} s, {peak:.0f} MB", target="300 MB", met=peak < 300
        )
    path.unlink()
