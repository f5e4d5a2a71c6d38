import os
import resource
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from profiling_daemon.backends import host, switches
from profiling_daemon.backends.host import HostContext
from profiling_daemon.backends.process import ProcessContext, ancestors
from profiling_daemon.service.context import CounterRegistry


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


def test_every_counter_that_the_host_declares_has_a_value():
    registry = CounterRegistry()
    HostContext().register_counters(registry)
    assert set(sampler(HostContext())()) == {counter.name for counter in registry.directory().counters}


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


def test_many_threads_switches_are_read_over_several_samples(monkeypatch):
    monkeypatch.setattr(switches, "_THREADS_PER_SAMPLE", 1)
    finish = threading.Event()
    for _ in range(3):
        threading.Thread(target=finish.wait, daemon=True).start()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    sample = sampler(ProcessContext("me", os.getpid(), from_now=True))
    for _ in range(20):
        finish.wait(0.001)
    counts = [sample().get("Voluntary context switches") for _ in range(psutil.Process().num_threads())]
    most = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    finish.set()
    assert counts[:3] == [None] * 3
    assert 10 <= sum(count[0] for count in counts if count) <= most


def test_a_process_that_has_gone_reports_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert ancestors(child.pid)[0] == os.getpid()
        sample = sampler(ProcessContext("cat", child.pid))
    assert sample() == {}


@pytest.fixture
def scripted_cores(monkeypatch):
    """Starts the host's counters on two cores. Then `sample(elapsed, seconds)` has those online busy for so long."""
    busy = {0: 5000}
    now_ns = 10**9
    read_proc, sysconf = host.read_proc, os.sysconf

    def stat():
        rows = [f"cpu{core} {round(seconds * sysconf('SC_CLK_TCK'))} 0 0 0 0 0 0" for core, seconds in busy.items()]
        return "\n".join(["cpu", *rows]).encode()

    monkeypatch.setattr(host, "read_proc", lambda path: stat() if path == "/proc/stat" else read_proc(path))
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic_ns=lambda: now_ns))
    monkeypatch.setattr(os, "sysconf", lambda name: 2 if name == "SC_NPROCESSORS_CONF" else sysconf(name))
    sample_now = sampler(HostContext())

    def sample(elapsed, seconds):
        nonlocal busy, now_ns
        busy = seconds
        now_ns += round(elapsed * 1e9)
        return sample_now()

    return sample


def test_a_core_is_never_busy_for_longer_than_the_time_that_passed(scripted_cores):
    ticking = [5000.02, 5000.02, 5000.04, 5000.04, 5000.04]
    assert [scripted_cores(0.01, {0: total})["CPU busy"][0] for total in ticking] == pytest.approx([0.01] * 4 + [0])
    leaping = [scripted_cores(1, {0: 6000})["CPU busy"][0] for _ in range(3)]
    assert leaping == pytest.approx([1, 0.05, 0])


def test_a_core_counts_only_what_it_ran_since_it_was_first_seen(scripted_cores):
    assert scripted_cores(10, {0: 5001, 1: 9000})["CPU busy"] == [1, 0]
    assert scripted_cores(10, {0: 5002})["CPU busy"] == [1]
    assert scripted_cores(10, {0: 5003, 1: 9002})["CPU busy"] == [1, 2]

    seconds = dict.fromkeys(range(8), 10**6)  # more cores than were declared, whose numbers are other counters' ids
    values = scripted_cores(10**6, seconds)
    assert all(values[name][0] < 1000 for name in values if "pressure" in name)
