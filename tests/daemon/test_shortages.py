"""When the machine is scanned, and what is then said of a wait. The machine is scripted, in steps of 10 ms."""

import itertools
from types import SimpleNamespace

import pytest

from profiling_daemon.backends.neighbours import CpuUser, Interval
from profiling_daemon.backends.threads import Wait
from profiling_daemon.daemon.runtimes import shortages
from profiling_daemon.daemon.runtimes.shortages import Neighbourhood, ShortageWatch
from profiling_daemon.service.schedule import Schedule

MS = 10**6
START = 3600_000 * MS
OURS = 7


def user(name, pid, ms=10, cores=(0,)):
    return CpuUser(name, pid, int(ms * MS), cores)


class Machine:
    """It has four cores, of which our process may use `cores`."""

    def __init__(self, monkeypatch):
        self.cores = {0, 1, 2, 3}
        self.now = START
        self.scans = 0
        self.shortages = []
        self.schedule = Schedule(lambda: self.now)
        system = SimpleNamespace(cpu_count=lambda: 4, sched_getaffinity=lambda pid: set(self.cores))
        monkeypatch.setattr(shortages, "os", system)
        monkeypatch.setattr(shortages, "time", SimpleNamespace(monotonic_ns=lambda: self.now))
        monkeypatch.setattr(shortages, "count_runnable", lambda: self._runnable)
        monkeypatch.setattr(shortages, "pid_of", lambda proc_id: proc_id)
        monkeypatch.setattr(shortages, "Census", self._census)
        self.watch = ShortageWatch(Neighbourhood(self.schedule), 1, OURS, self.shortages.append)

    def _census(self):
        times = []

        def scan(find_cores):
            yield
            self.scans += 1
            times.append(self.now)
            users = [each if find_cores else each._replace(cores=()) for each in self._users]
            return Interval(*times[-2:], users) if len(times) > 1 else None

        return SimpleNamespace(scan=scan)

    def step(self, *users, runnable=1, waited=0, throttled=0, times=1):
        for _ in range(times):
            self.now += 10 * MS
            self._users, self._runnable = users, runnable
            self.watch.observe(self.now - 10 * MS, self.now, Wait(OURS, waited * MS), throttled * MS)
            while self.schedule.run_one():
                pass

    def told(self):
        """Lets it calm down. Returns each shortage's start, end and neighbours, in ms."""
        self.step(times=30)
        assert self.schedule.next_due is None
        return [
            ((s.start_ns - START) / MS, (s.end_ns - START) / MS, {n.name: n.cpu_ns / MS for n in s.neighbours})
            for s in self.shortages
        ]


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_a_calm_machine_is_never_scanned(machine):
    machine.step(user("busy", 9), runnable=4, waited=1, times=50)
    assert (machine.told(), machine.scans) == ([], 0)


def test_a_crowd_that_costs_the_process_nothing_is_not_reported(machine):
    machine.step(user("busy", 9), runnable=9, times=50)
    assert machine.told() == []


def test_a_passing_crowd_costs_a_few_scans(machine):
    machine.step(user("busy", 9), runnable=9)
    assert (machine.told(), machine.scans) == ([], 4)


def test_scans_outlast_a_crowd_until_a_long_sample_can_show_the_wait(machine):
    ffmpeg = user("ffmpeg", 9)
    machine._runnable = 9
    machine.watch.observe(START - 60 * MS, START, None, 0)
    machine.step(ffmpeg, times=5)
    machine.step(ffmpeg, waited=40)
    assert machine.told() == [(10, 60, {"ffmpeg": 50})]


def test_a_throttled_process_blames_nobody(machine):
    machine.step(user("busy", 9), waited=80, throttled=80)
    machine.step(user("busy", 9), throttled=80)
    machine.step(user("busy", 9), waited=80)
    assert (machine.told(), machine.scans) == ([], 0)


def test_a_wait_that_shows_only_at_its_end_is_explained_by_who_ran_during_it(machine):
    machine.step(user("earlier", 8), runnable=5, times=10)
    machine.step(user("ffmpeg", 9), user("slight", 10, ms=0.3), runnable=5, times=3)
    machine.step(user("ffmpeg", 9, ms=5), user("ours", OURS), waited=30)
    machine.step(user("later", 11), times=5)
    assert machine.told() == [(100, 140, {"ffmpeg": 35})]


def test_a_pinned_process_is_short_of_its_own_cores_only(machine):
    machine.cores = {1}
    others = user("rival", 8, ms=5, cores=(1,)), user("far", 9, cores=(2,)), user("wide", 10, ms=8, cores=(0, 1, 2, 3))
    machine.step(*others, runnable=2)
    machine.step(*others, waited=7)
    assert machine.told() == [(10, 20, {"rival": 5, "wide": 2})]


def test_a_long_shortage_is_told_in_parts_that_fit_together_and_name_a_few(machine):
    machine.step(*(user(f"job {n}", 100 + n, ms=n) for n in range(1, 10)), waited=5, times=100)
    told = machine.told()
    assert (told[0][0], told[-1][1]) == (10, 1000)
    assert all(before[1] == after[0] for before, after in itertools.pairwise(told))
    assert max(end - start for start, end, _ in told) <= 100
    assert list(told[0][2]) == ["job 9", "job 8", "job 7", "job 6", "job 5"]


def test_a_runtime_that_leaves_is_told_of_first(machine):
    machine.step(user("ffmpeg", 9), waited=5, times=3)
    machine.watch.finish()
    assert len(machine.shortages) == 1
    assert machine.told() == [(10, 30, {"ffmpeg": 20})]
