"""The wait for a core, summed over threads that come and go."""

import subprocess
from types import SimpleNamespace

import pytest

from profiling_daemon.backends import threads
from profiling_daemon.backends.threads import ThreadWaits
from tests.waiting import wait_until

MS = 10**6
# For each line, three threads fight for one core, say what they waited, and stay until the next line.
RIVALS = """
import hashlib, os, sys, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
data = bytes(8 << 20)

def work(done, leave):
    hashlib.sha512(data)
    waits.append(int(open("/proc/thread-self/schedstat").read().split()[1]))
    done.wait()
    leave.wait()

print(flush=True)
leave = threading.Event()
for line in sys.stdin:
    leave.set()
    waits, done, leave = [], threading.Barrier(4), threading.Event()
    for _ in range(3):
        threading.Thread(target=work, args=(done, leave), daemon=True).start()
    done.wait()
    print(sum(waits), flush=True)
"""


def read(waits):
    """Returns how far the total has grown."""
    before = waits.total_ns
    list(waits.read())
    return waits.total_ns - before


def test_real_threads_waits_are_added_up_and_outlast_them(processes):
    program = processes.python(RIVALS, stdin=subprocess.PIPE)
    wait_until(program.out)
    waits = ThreadWaits(program.pid, program.pid)
    assert read(waits) == 0
    for done in range(1, 4):
        print(file=program.stdin, flush=True)
        wait_until(lambda done=done: len(program.out().split()) == done)
        assert read(waits) >= int(program.out().split()[-1]) > 0
    program.kill()
    program.wait()
    with pytest.raises(FileNotFoundError):
        read(waits)


@pytest.fixture
def kernel(monkeypatch):
    """A process whose `threads` have each run and waited for so many ms. A reading takes no time."""
    kernel = SimpleNamespace(threads={1: [5, 5]}, unlisted=set(), ended_ms=0, now=3600_000, reads=0)

    def schedstat(path):
        kernel.reads += 1
        thread = int(path.split("/")[4])
        if thread not in kernel.threads:
            raise FileNotFoundError
        ran, waited = kernel.threads[thread]
        return f"{ran * MS} {waited * MS} {int(ran > 0)}\n".encode()

    def cpu_time_ns(pid):
        return (kernel.ended_ms + sum(ran for ran, _ in kernel.threads.values())) * MS

    monkeypatch.setattr(threads, "read_proc", schedstat)
    monkeypatch.setattr(threads, "reread_proc", schedstat)
    monkeypatch.setattr(threads, "cpu_time_ns", cpu_time_ns)
    monkeypatch.setattr(threads, "numbered_entries", lambda folder: kernel.threads.keys() - kernel.unlisted)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic_ns=lambda: kernel.now * MS))
    return kernel


def after_10_ms(kernel, waits):
    kernel.now += 10
    return read(waits) / MS


def test_the_sum_neither_falls_nor_jumps(kernel):
    kernel.threads |= {2: [900, 700], 3: [800, 600], 4: [500, 400]}
    kernel.unlisted = {4}
    waits = ThreadWaits(1, 1)
    assert read(waits) == 0

    kernel.ended_ms += kernel.threads.pop(2)[0]
    kernel.threads[5] = [2, 3]
    assert after_10_ms(kernel, waits) == 3  # one has ended, and one is new

    kernel.unlisted = {3}
    kernel.threads |= {3: [801, 604], 6: [1, 0]}
    assert after_10_ms(kernel, waits) == 4  # the listing skips a known thread, and shows an old one at last

    kernel.ended_ms += 801
    kernel.threads |= {3: [1, 2], 4: [501, 405]}
    waits.take_longest()
    assert after_10_ms(kernel, waits) == 2 + 5  # a number is used again
    assert waits.take_longest() == (4, 5 * MS)
    assert waits.take_longest() is None


def test_sleeping_threads_are_not_read_until_one_runs(kernel):
    kernel.threads |= {thread: [1, 1] for thread in range(2, 3000)}
    waits = ThreadWaits(1, 1)
    read(waits)
    kernel.threads[1] = [6, 6]
    assert after_10_ms(kernel, waits) == 1

    kernel.reads = 0
    kernel.threads[1] = [10, 9]
    assert (after_10_ms(kernel, waits), kernel.reads) == (3, 1)

    kernel.threads[2500] = [2, 8]
    assert after_10_ms(kernel, waits) == 7


def test_without_the_processs_clock_every_thread_is_read(kernel, monkeypatch):
    monkeypatch.setattr(threads, "cpu_time_ns", lambda pid: None)
    kernel.threads |= {thread: [1, 1] for thread in range(2, 30)}
    waits = ThreadWaits(1, 1)
    read(waits)
    kernel.threads[20] = [2, 8]
    assert after_10_ms(kernel, waits) == 7


def test_a_kernel_that_keeps_no_statistics_is_not_taken_for_no_wait(kernel):
    kernel.threads[1] = [0, 0]
    with pytest.raises(OSError, match="no scheduling statistics"):
        ThreadWaits(1, 1)
