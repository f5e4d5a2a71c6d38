"""The two promises, held against the release itself: its programs keep working, and its captures keep opening."""

import json
import signal
import subprocess
import sys

import pytest

from tests.processes import cli
from tests.recorded import RECORDINGS
from tests.release import Release
from tests.reports import inference_count, layer_counts, record, report_of, stop
from tests.waiting import TIMEOUT, wait_until

# It makes three inferences for each line of its input.
PROGRAM = """
import sys
from profiling_daemon import CpuTimer, Runtime

with Runtime(name="camera", timeline=True) as runtime:
    frames = runtime.counter("camera", "Frames")
    for line in sys.stdin:
        for number in range(3):
            with runtime.span("detect", [CpuTimer()]) as span, runtime.span("model"), runtime.span("conv"):
                frames.add()
                {extra}
"""
SIGNATURES = """
import inspect, json, profiling_daemon, protocol

def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [(p.name, p.kind.name, p.default is p.empty and "VAR" not in p.kind.name) for p in found]

surface = {}
for title, package in (("profiling_daemon", profiling_daemon), ("protocol", protocol)):
    for name in package.__all__:
        thing = getattr(package, name)
        surface[f"{title}.{name}"] = parameters(thing)
        for member in dir(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_"):
                surface[f"{title}.{name}.{member}"] = parameters(getattr(thing, member))
print(json.dumps(surface))
"""
FLAGS = """
import json, typer.main
from profiling_daemon.cli.app import app
commands = typer.main.get_command(app).commands
flags = [(name, flag) for name in commands for option in commands[name].params for flag in option.opts]
print(json.dumps([f"{name} {flag}" for name, flag in flags if flag.startswith("-")]))
"""
REPORTS = """
import json, pathlib, sys
from profiling_daemon.analysis.report import document, summarize
print(json.dumps({path: document(summarize(pathlib.Path(path))) for path in sys.argv[1:]}))
"""
CLIENT = """
import asyncio
from profiling_daemon import Sample, connect

async def main():
    async with connect() as client:
        client.watch("Frames", period=0.05)
        total = 0
        async for event in client:
            total += event.value if isinstance(event, Sample) else 0
            if total >= 3:
                return print(total, (await client.status())["runtimes"][0]["process"])

asyncio.run(main())
"""
# The release gave this one's inferences a latency of 3 µs, which was wrong.
CORRECTED_FILES = {"armnn-23.08-async.pipe"}
# These have losses or a pause of the timeline, and the release kept that time in the rate's divisor.
CORRECTED_RATES = {"lossy.pipe", "off-on.pipe"}
FILES = [path for path in sorted(RECORDINGS.iterdir()) if path.suffix in (".pipe", ".capture")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def released_reports(release):
    return json.loads(release.output("-P", "-c", REPORTS, *FILES))


# What the release lacks: evidence, collections, attributes, a layer's type, and an execution that was timed elsewhere.
NEWER_CALLS = "; ".join(
    [
        "import datetime, gc, time, profiling_daemon",
        "gc.collect()",
        "span.set(id=f'request {number}', tokens=-number, queued=datetime.timedelta(seconds=1))",
        "now = time.monotonic_ns()",
        "inner = profiling_daemon.Execution('gemm', now, now, backend='NPU', type='Gemm', attributes={'tile': 'a'})",
        "runtime.record(profiling_daemon.Execution('npu', now, now + 1, layers=[inner]))",
    ]
)


def start(processes, python, extra="pass"):
    return processes.start([*python, "-c", PROGRAM.format(extra=extra)], stdin=subprocess.PIPE)


def infer(program):
    print(file=program.stdin, flush=True)


def finish(program):
    program.stdin.close()
    assert program.wait(TIMEOUT) == 0, program.err()


def both(release, source):
    """What the source prints with the release, and with today's code."""
    today = subprocess.check_output([sys.executable, "-c", source], text=True)
    return json.loads(release.output("-c", source)), json.loads(today)


def differences(old, new, place=""):
    """Where `new` lacks or contradicts something of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [found for key in old for found in differences(old[key], new.get(key, "absent"), f"{place}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [found for pair in zip(old, new, strict=True) for found in differences(*pair, place)]
    return [] if new == (pytest.approx(old, rel=1e-12) if isinstance(old, float) else old) else [(place, old, new)]


def test_the_release_is_not_todays_code(release):
    assert release.output("-c", "import profiling_daemon as p; print(p.__file__)").startswith(str(release.folder))


def test_every_public_name_takes_the_arguments_that_it_took(release):
    released, today = both(release, SIGNATURES)
    assert released.keys() - today.keys() == set()
    del released["profiling_daemon.Client"]  # only `connect` makes one, from a private class
    for name, parameters in released.items():
        kept, added = today[name][: len(parameters)], today[name][len(parameters) :]
        assert [p[:2] for p in kept] == [p[:2] for p in parameters], name
        assert not any(required for _, _, required in added), name


def test_every_command_keeps_its_flags(release):
    released, today = both(release, FLAGS)
    assert "record --last" in released
    assert set(released) <= set(today)


@pytest.mark.parametrize("path", [path for path in FILES if path.name not in CORRECTED_FILES], ids=lambda p: p.name)
def test_a_stored_file_opens_with_the_figures_that_the_release_gave(released_reports, path):
    today = json.loads(json.dumps(report_of(path)))
    found = differences(released_reports[str(path)], today)
    corrected = ["/runtimes/networks/inferences/rate_per_s"] if path.name in CORRECTED_RATES else []
    assert [place for place, _, _ in found] == corrected, found


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "joining late"])
def test_the_released_client_reads_todays_library(release, daemon, processes, late):
    program = start(processes, [sys.executable], NEWER_CALLS)
    if late:
        infer(program)
        assert release.output("-c", CLIENT) == "3 camera\n"
        wait_until(lambda: daemon.runtimes(1)[0]["timeline_bytes"] > 2000)
    recorder = processes.start(release.cli("record", "-o", "kept"))
    wait_until(lambda: "recording to" in recorder.err())
    infer(program)
    finish(program)
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(TIMEOUT) == 0
    report = json.loads(subprocess.check_output(release.cli("report", "kept", "--json")))
    assert (report["losses"], inference_count(report)) == ([], 3)
    assert layer_counts(report) == {"model": 3, "conv": 3, "npu": 3, "gemm": 3}
    [network] = report["runtimes"][0]["networks"]
    assert [measurement["name"] for measurement in network["inferences"]["measurements"]] == ["CpuTimer/CPU time"]


def test_the_released_library_and_keeper_work_with_todays_daemon(release, serve, processes, home, monkeypatch):
    keeper = processes.start([sys.executable, "-I", "-S", release.keeper, "--control", home / "keeper"])
    monkeypatch.setenv("PROFILING_DAEMON_KEEPER", f"{home}/keeper")
    daemon = serve()
    program = start(processes, release.python())
    infer(program)
    [before] = daemon.runtimes(1, timeline="application")
    wait_until(
        lambda: (
            cli("record", "-o", "past", "--last", "1m", "--force") and inference_count(report_of(home / "past")) == 3
        )
    )

    daemon.restart(signal.SIGKILL)
    daemon.runtimes(1, id=before["id"], state="profiled")
    recorder = record(processes)
    infer(program)
    finish(program)
    report = stop(recorder)
    assert (inference_count(report), layer_counts(report)) == (3, {"model": 3, "conv": 3})
    assert [counter["total"] for counter in report["counters"] if counter["name"] == "Frames"] == [6]
    assert daemon.status()["keeper_pid"] == keeper.pid
