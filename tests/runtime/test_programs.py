"""The library in programs that patch the interpreter, wait for signals and start children."""

import signal
import subprocess
import sys

import pytest

from tests.processes import cli
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.waiting import TIMEOUT, wait_until

PATCHES = {
    "gevent": "from gevent import monkey, spawn; monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import eventlet; from eventlet import spawn\n"
    "eventlet.monkey_patch()",
}
IMPORT = "from profiling_daemon import Runtime"
CREATE = "runtime = Runtime(timeline=True)"


def totals(report, name):
    return sum(counter["total"] for counter in report["counters"] if counter["name"] == name)


def run(home, source, *arguments):
    (home / "program.py").write_text(source)
    result = cli("run", "-o", "capture", sys.executable, "program.py", *arguments)
    return result, report_of(home / "capture")


@pytest.mark.parametrize("place", range(3), ids=["patched first", "imported first", "running first"])
@pytest.mark.parametrize("library", PATCHES)
def test_green_threads_keep_their_nesting_and_their_signals(daemon, processes, library, place):
    opening = [IMPORT, CREATE]
    opening.insert(place, PATCHES[library])
    source = """
import os, time
def serve():
    with runtime.span("request"):
        time.sleep(0.001)
        with runtime.span("model"):
            runtime.counter("web", "Requests").add()
for task in [spawn(serve) for _ in range(5)]:
    task.get() if hasattr(task, "get") else task.wait()
while not runtime.connected:
    pass  # no green thread gets a turn
Runtime().close()
print(open("/proc/thread-self/status").read(), flush=True)
time.sleep(60)
"""
    recorder = record(processes)
    program = processes.python("\n".join([*opening, source]))
    wait_until(lambda: program.out() or program.poll() is not None)
    assert "SigBlk:\t0000000000000000" in program.out(), program.err()
    wait_until(lambda: any(runtime["timeline_bytes"] > 3000 for runtime in daemon.status()["runtimes"]))
    program.terminate()
    assert (program.wait(TIMEOUT), program.err()) == (-signal.SIGTERM, "")
    report = stop(recorder)
    assert (inference_count(report), layer_counts(report)) == (5, {"model": 5})


def test_a_backends_subprocess_has_the_programs_signal_mask_and_the_thread_takes_no_signal(processes):
    source = """
import os, signal, subprocess, threading, profiling_daemon
called = threading.Event()
class Tool(profiling_daemon.BackendContext):
    def register_counters(self, registry):
        subprocess.run(["grep", "SigBlk", "/proc/self/status"])
        called.set()
runtime = profiling_daemon.Runtime()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
runtime.add_backend(Tool())
called.wait()
os.kill(os.getpid(), signal.SIGHUP)
signal.sigwait([signal.SIGHUP])
"""
    program = processes.python(source)
    assert (program.wait(TIMEOUT), program.out()) == (0, "SigBlk:\t0000000000000001\n")


POOL = """
import functools, multiprocessing, signal, sys, profiling_daemon
method, made = sys.argv[1:]
runtime = functools.cache(profiling_daemon.Runtime)
if made != "in the task":
    runtime()
if made == "and used at import":
    runtime().counter("pool", "Imports").add()
def job(_):
    with runtime().span("job"), runtime().span("step"), runtime().span("part"):
        pass
    runtime().counter("pool", "Jobs").add()
    return signal.getsignal(signal.SIGTERM)
if __name__ == "__main__":
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert set(pool.map(job, range(40))) == {signal.SIG_DFL}
"""


@pytest.mark.parametrize(
    ("method", "made"),
    [
        ("fork", "at import"),
        ("fork", "in the task"),
        ("spawn", "at import"),
        ("spawn", "in the task"),
        ("forkserver", "at import"),
    ],
)
def test_a_pools_workers_deliver_everything_before_they_are_killed(daemon, home, method, made):
    _, report = run(home, POOL, method, made)
    assert (report["losses"], inference_count(report), totals(report, "Jobs")) == ([], 40, 40)
    assert layer_counts(report) == {"step": 40, "part": 40}


def test_a_worker_that_recorded_while_it_imported_still_delivers_its_tasks(daemon, home):
    _, report = run(home, POOL.replace("Pool(2)", "Pool(1)"), "spawn", "and used at import")
    assert (report["losses"], inference_count(report), totals(report, "Imports")) == ([], 40, 2)


def test_a_worker_that_is_killed_inside_a_task_leaves_a_loss(daemon, home):
    source = """
import multiprocessing, os, profiling_daemon
runtime = profiling_daemon.Runtime()
def job(last):
    with runtime.span("job"):
        pass
    if last:
        os.kill(os.getpid(), 15)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply(job, [False])
    [worker] = multiprocessing.active_children()
    pool.apply_async(job, [True])
    multiprocessing.connection.wait([worker.sentinel])
"""
    _, report = run(home, source)
    [loss] = report["losses"]
    assert "the program ended before it had flushed" in loss["message"]


def test_a_pool_waits_for_a_stalled_daemon_only_once(daemon, processes):
    daemon.process.send_signal(signal.SIGSTOP)
    source = POOL.replace("range(40)", "range(400), chunksize=1")
    program = processes.start([sys.executable, "-c", source, "fork", "at import"])
    assert (program.wait(TIMEOUT), program.err()) == (0, "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_that_recorded_nothing_have_lost_nothing(daemon, home, method):
    source = """
import multiprocessing, os, sys, time, profiling_daemon
runtime = profiling_daemon.Runtime()
if __name__ == "__main__":
    with runtime.span("parent"):
        if not os.fork():
            time.sleep(0.2)
            os.execvp("true", ["true"])
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
            pool.map(time.sleep, [0.2, 0.2])
"""
    _, report = run(home, source, method)
    assert (report["losses"], len(report["runtimes"]), inference_count(report)) == ([], 1, 1)


def test_a_childs_first_span_reaches_a_client_that_asked_for_timelines(daemon, processes):
    source = """
import os, sys, profiling_daemon
runtime = profiling_daemon.Runtime()
if not os.fork():
    with runtime.span("first"):
        sys.exit()
os.wait()
"""
    recorder = record(processes, "--timeline")
    subprocess.run([sys.executable, "-c", source], check=True, timeout=TIMEOUT)
    assert [network["name"] for network in networks(stop(recorder))] == ["first"]
