"""Errands keep their period while they are cheap, and to their budget when they are not."""

import itertools
from types import SimpleNamespace

import pytest

from profiling_daemon.daemon.runtimes import errands
from profiling_daemon.daemon.runtimes.errands import Budget, Errand
from profiling_daemon.service.schedule import Schedule

MS = 10**6
STEP_NS = 50_000


class Loop:
    """Time passes only when a job takes a step, or nothing is due."""

    def __init__(self):
        self.now = 3600_000 * MS
        self.cpu_ns = 0
        self.longest_turn_ns = 0
        self.schedule = Schedule(lambda: self.now)
        self._budget = Budget(0.05)

    def start(self, steps):
        """Returns an errand, and the times at which its rounds begin."""
        rounds = []

        def job():
            rounds.append(self.now)
            for _ in range(steps):
                self.now += STEP_NS
                self.cpu_ns += STEP_NS
                yield

        errand = Errand(self.schedule, self._budget, job)
        errand.set_period(10 * MS)
        return errand, rounds

    def run(self, seconds):
        end = self.now + seconds * 1000 * MS
        while self.schedule.next_due < end:
            began = self.now = max(self.now, self.schedule.next_due)
            self.schedule.run_one()
            self.longest_turn_ns = max(self.longest_turn_ns, self.now - began)


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    monkeypatch.setattr(errands, "time", SimpleNamespace(thread_time_ns=lambda: loop.cpu_ns))
    return loop


@pytest.mark.parametrize(("count", "steps"), [(1, 2000), (500, 2)], ids=["many threads", "many programs"])
def test_costly_errands_keep_to_the_budget_and_never_hold_the_loop(loop, count, steps):
    for _ in range(count):
        loop.start(steps)
    loop.run(5)  # spends what was saved up
    loop.cpu_ns = 0
    loop.run(20)
    assert loop.cpu_ns == pytest.approx(1000 * MS, rel=0.11)
    assert loop.longest_turn_ns <= MS


def test_a_costly_errand_leaves_a_cheap_one_its_period(loop):
    loop.start(2000)
    _, rounds = loop.start(2)
    loop.run(10)
    assert max(after - before for before, after in itertools.pairwise(rounds)) <= 12 * MS


def test_a_stopped_errand_leaves_no_timer_even_in_the_middle_of_a_round(loop):
    errand, _ = loop.start(2000)
    loop.schedule.run_one()
    errand.set_period(0)
    assert loop.schedule.next_due is None
