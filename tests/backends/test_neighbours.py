"""Scans of the real machine."""

import os

from profiling_daemon.backends.neighbours import Census
from tests.waiting import wait_until

# The main thread sleeps on one core, while another spins on the last.
SPINNER = """
import os, threading
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, cores[:1])

def spin():
    os.sched_setaffinity(0, cores[-1:])
    print(flush=True)
    while True:
        pass

threading.Thread(target=spin).start()
"""


def scan(census):
    steps = census.scan(find_cores=True)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def test_a_process_is_found_on_the_core_of_its_busy_thread(processes):
    spinner = processes.python(SPINNER)
    wait_until(spinner.out)
    census = Census()
    assert scan(census) is None

    def find():
        return [user for user in scan(census).users if user.pid == spinner.pid]

    last_core = max(os.sched_getaffinity(0))
    wait_until(lambda: [user for user in find() if user.cores == (last_core,)])
    [user] = wait_until(find)
    assert user.cpu_ns_on({last_core}) == user.cpu_ns > 0
    assert user.cpu_ns_on({last_core + 1}) == 0
