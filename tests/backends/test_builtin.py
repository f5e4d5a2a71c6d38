import os
import resource
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from profiling_daemon.backends.host import HostContext
from profiling_daemon.backends.process import ProcessContext, ancestors
from profiling_daemon.backends.sensors import SensorContext
from profiling_daemon.service.context import CounterRegistry
from tests.waiting import wait_until


def sampler(context):
    """Activates everything, and returns a function that samples it: real values by name, one for each core."""
    registry = CounterRegistry()
    context.register_counters(registry)
    counters = registry.directory().counters
    context.activate_counters(1000, [uid for counter in counters for uid in counter.uids])

    def sample():
        values = {uid: value for report in context.report_counter_values() for uid, value in report.values.items()}
        found = {c.name: [values[uid] * c.multiplier for uid in c.uids if uid in values] for c in counters}
        return {name: cores for name, cores in found.items() if cores}

    return sample


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_host_counters_agree_with_the_system():
    before = psutil.cpu_times()
    sample = sampler(HostContext())
    burn(0.3)
    values, after = sample(), psutil.cpu_times()
    busy = sum(getattr(after, kind) - getattr(before, kind) for kind in ("user", "nice", "system", "irq", "softirq"))
    assert len(values["CPU busy"]) == psutil.cpu_count()
    assert 0.2 <= sum(values["CPU busy"]) <= busy + 0.05 * psutil.cpu_count()
    assert values["Memory used"][0] + values["Memory available"][0] == pytest.approx(
        psutil.virtual_memory().total, abs=2048
    )


def test_process_counters_cover_every_thread():
    sample = sampler(ProcessContext("me", os.getpid(), from_now=True))
    done, finish = threading.Event(), threading.Event()

    def work():
        burn(0.2)
        for _ in range(100):
            finish.wait(0.0001)
        done.set()
        finish.wait()

    before = resource.getrusage(resource.RUSAGE_SELF)
    threading.Thread(target=work).start()
    done.wait()
    values, after = sample(), resource.getrusage(resource.RUSAGE_SELF)
    finish.set()
    assert values["CPU time"][0] == pytest.approx(sum(after[:2]) - sum(before[:2]), abs=0.05)
    assert values["Voluntary context switches"][0] >= 50
    assert values["Resident memory"][0] == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)


def test_a_process_that_has_gone_reports_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert ancestors(child.pid)[0] == os.getpid()
        sample = sampler(ProcessContext("cat", child.pid))
    assert sample() == {}


def test_sensors_where_the_machine_has_them(tmp_path, monkeypatch):
    (tmp_path / "cpu0/cpufreq").mkdir(parents=True)
    (tmp_path / "cpu0/cpufreq/scaling_cur_freq").write_text("1800000\n")
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: {"soc": [SimpleNamespace(label="", current=48.5)]})
    assert wait_until(sampler(SensorContext(tmp_path))) == {"Temperature": [48.5], "CPU frequency": [1.8e9]}
