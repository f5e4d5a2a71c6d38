"""A gigabyte of real Arm NN's timeline, read by `report` and by a loop that only decodes it."""

import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Row, medians
from benchmarks.relay import c_host, infer
from protocol.layouts import ID, LABEL, LAYOUTS, joined
from protocol.packets import HEADER_SIZE, Header
from tests.processes import CLI

ARMNN_THREAD_ID_SIZE = 4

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
    """The seconds of CPU that it takes to unpack every record, and do nothing with it."""
    start = time.process_time()
    data = path.read_bytes()
    read_header = struct.Struct("<II").unpack_from
    read_id = struct.Struct("<" + ID.struct_code()).unpack_from
    structs = [joined(layout, thread_id_size=ARMNN_THREAD_ID_SIZE) for layout in LAYOUTS]
    readers = [(each.unpack_from, each.size) for each in structs]
    # Constants are locals, so that the loop is as fast as plain Python can be.
    timeline_messages = int(Header.TIMELINE_MESSAGES)
    label_id = LABEL.id
    text_length = [field.name for field in LABEL.fields].index("length")
    position = 0
    while position < len(data):
        header, length = read_header(data, position)
        position += HEADER_SIZE
        end = position + length
        while header == timeline_messages and position < end:
            (record_id,) = read_id(data, position)
            unpack, size = readers[record_id]
            record = unpack(data, position)
            position += size + (record[text_length] + 3 & ~3) if record_id == label_id else size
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
