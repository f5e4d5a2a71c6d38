"""Other work on the machine, which takes every core for a while and then leaves."""

import contextlib
import os
import random
import threading

from tests.limits import Neighbour

MEAN_SECONDS = 8  # of a stay, and of an absence. It thus comes or goes about twice in 20 pairs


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
