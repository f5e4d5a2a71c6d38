"""Other work on the machine, which takes every core for a while and then leaves."""

import contextlib
import os
import random
import threading

from tests.limits import Neighbour

MEAN_SECONDS = 2  # of a stay, and of an absence. That is some runs long, so it often changes within a pair


@contextlib.contextmanager
def coming_and_going(processes):
    spinners = [Neighbour(processes, b"neighbour", core) for core in os.sched_getaffinity(0)]
    done = threading.Event()

    def visit():
        while not done.wait(random.expovariate(1 / MEAN_SECONDS)):
            stay = random.expovariate(1 / MEAN_SECONDS)
            for spinner in spinners:
                spinner.spin(stay)
            done.wait(stay)

    thread = threading.Thread(target=visit)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
