import os
import shutil
import subprocess
import sys

import pytest

from protocol import extension as x
from tests.processes import ROOT, alive, cli, cli_json
from tests.reports import inference_count, record, stop
from tests.timelines import Player
from tests.viewers import perfetto
from tests.waiting import wait_until

MODULE = """
import ctypes, os, time
from profiling_daemon import BackendContext, CounterValues

class Plugin(BackendContext):
    def __init__(self, fault="pass"):
        self.fault = fault

    def register_counters(self, registry):
        registry.counter("npu", "Jobs")

    def report_counter_values(self):
        exec(self.fault)
        return [CounterValues({0: 1})]

    def enable_timeline(self, enabled):
        if enabled:
            timeline = self.service.timeline
            job, now = timeline.entity("DMA job"), time.monotonic_ns()
            timeline.event(job, "start_of_life", now - 5000)
            timeline.event(job, "end_of_life", now)
"""


@pytest.fixture
def installed(home, monkeypatch):
    (home / "npu.py").write_text(MODULE)
    (info := home / "npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[profiling_daemon.backends]\nnpu = npu:Plugin\n")
    monkeypatch.setenv("PYTHONPATH", str(home), prepend=os.pathsep)


def backend(daemon, name):
    return next((each for each in daemon.status()["backends"] if each["name"] == name), {})


def test_the_example_installs_and_streams(serve, home, monkeypatch, raw):
    install = ["install", "--no-index", "--no-build-isolation", "--target", home / "site", ROOT / "examples/plugin"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(home / "site"))
    daemon = serve(config=f"[backends.disk]\npath = '{home}/data'")
    with raw(x.FollowCounters(10_000, ("disk/*",))) as client:
        assert client.expect(x.Refusal) == x.Refusal("disk", f"{home}/data does not exist")
    (home / "data").mkdir()
    wait_until(lambda: not backend(daemon, "disk")["reason"])
    client = raw(x.FollowCounters(10_000, ("disk size",)))
    assert client.read_until("Disk size", 1) == shutil.disk_usage(home).total >> 20
    assert [c["device"] for c in cli_json("counters") if c["category"] == "disk"] == [f"{home}/data"] * 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("fault = '1 / 0'", "ZeroDivisionError: division by zero"),
        ("fault = 'time.sleep(999)'", "it blocked for more than 500 ms"),
        ("fault = 'ctypes.PyDLL(None).pause()'", "it blocked for more than 500 ms"),
        ("fault = 'os.abort()'", "it was ended by 'Aborted'"),
        ("colour = 'red'", "unexpected keyword argument 'colour'"),
    ],
)
def test_a_plugin_that_fails_is_set_aside_and_costs_nothing_else(installed, serve, fake, processes, options, reason):
    patience = "500ms" if "blocked" in reason else "1m"
    daemon = serve(config=f"[limits]\nbackend_time = '{patience}'\n[backends.npu]\n{options}")
    recorder, player = record(processes), Player(fake())
    played = 0
    while not (backend(daemon, "npu").get("reason") or "").startswith("set aside"):
        player.infer(10)
        played += 10
    assert reason in backend(daemon, "npu")["reason"]
    report = stop(recorder)
    assert (report["losses"], inference_count(report)) == ([], played)


def test_a_plugins_timeline_gets_a_track_of_its_own(installed, serve, processes):
    daemon = serve(config="[backends.npu]")
    wait_until(lambda: backend(daemon, "npu").get("counters"))
    recorder = record(processes, "--timeline")
    wait_until(lambda: "DMA job" in cli("report", recorder.path).stdout)
    [entity] = stop(recorder)["runtimes"][0]["entities"]
    assert (entity["name"], entity["total_ns"]) == ("DMA job", 5000)
    with perfetto(recorder.path) as query:
        assert query("select t.name, dur from slice s join track t on s.track_id = t.id") == [("DMA job", 5000)]


def test_a_plugin_ends_with_a_killed_daemon(installed, serve, raw):
    daemon = serve(config="[backends.npu]")
    pid = raw(x.Hello()).expect(x.RuntimeInfo).pid
    daemon.process.kill()
    wait_until(lambda: not alive(pid))


def test_a_misspelt_plugin_is_named(installed, home):
    (home / "config").write_text("[backends.mpu]")
    assert "did you mean 'npu'?" in cli("serve", "--config", "config", status=1).stderr
