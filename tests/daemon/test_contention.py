"""The daemon's evidence of a wait for a core, with unmodified Arm NN, real neighbours and a real limit."""

import itertools
import json
import os

import psutil
import pytest

import protocol as p
from profiling_daemon.analysis.model import Selection, is_wait_for_a_core
from profiling_daemon.analysis.selection import read_selected
from profiling_daemon.backends import cgroups, threads
from profiling_daemon.backends.process import ProcessContext
from profiling_daemon.client.events import Sample
from profiling_daemon.service.context import CounterRegistry
from protocol import extension as x
from tests.limits import Neighbour, limit_above
from tests.processes import cli, cli_json, require
from tests.release import Release
from tests.timelines import Loop
from tests.waiting import wait_until

HOUR_US = 3600 * 10**6
ODD_NAME = b"a) \x1b[2J\n\xff("


def test_a_brief_neighbour_on_its_core_is_named_and_one_elsewhere_is_not(armnn, classifier, processes, raw, home):
    cores = sorted(os.sched_getaffinity(0))
    require(len(cores) > 1, "it takes two cores")
    rival = Neighbour(processes, ODD_NAME, cores[0])
    stranger = Neighbour(processes, b"stranger", cores[1])
    os.sched_setaffinity(0, cores[:1])  # from its start, or its first waits would be for any core
    try:
        program = classifier(timeline=1, size=32, pause_us=0)
    finally:
        os.sched_setaffinity(0, cores)
    follower = raw(x.FollowTimelines(), x.FollowCounters(HOUR_US, ()))
    watcher = raw(x.FollowCounters(HOUR_US, ()))

    def is_named():
        rival.spin(0.06)
        stranger.spin(0.06)
        program.run(3)
        follower.sync()
        return any(each.pid == rival.pid for shortage in follower.all(x.Shortage) for each in shortage.neighbours)

    wait_until(is_named)
    program.finish()
    armnn.runtimes(0)
    follower.sync()
    watcher.sync()
    shortages = follower.all(x.Shortage)
    named = {each.pid: each.name for shortage in shortages for each in shortage.neighbours}
    assert named[rival.pid] == ODD_NAME.decode(errors="replace")
    assert not named.keys() & {stranger.pid, program.pid}
    assert all(before.end_ns <= after.start_ns for before, after in itertools.pairwise(shortages))

    # Whoever follows no timeline gets the same total at their own period, and learns of no other process.
    assert watcher.sums()[x.WAIT_FOR_A_CORE] == follower.sums()[x.WAIT_FOR_A_CORE] > 2000
    assert len(watcher.all(p.PeriodicCapture)) < len(follower.all(p.PeriodicCapture))
    assert watcher.all(x.Shortage) == []

    cli("record", "--last", "1m", "-o", "past")
    past = list(read_selected(home / "past", Selection(from_ns=1)))
    assert [each for each in past if isinstance(each, x.Shortage)] == shortages
    waits = [each.value for each in past if isinstance(each, Sample) and is_wait_for_a_core(each.counter)]
    assert sum(waits) == pytest.approx(follower.sums()[x.WAIT_FOR_A_CORE] / 1e6)
    listing = cli("dump", "past").stdout
    assert rf"'a) \x1b[2J\n�(', pid {rival.pid}, ran for " in listing
    assert "\x1b" not in listing

    (home / "release").mkdir()
    released = json.loads(Release(home / "release").output("-m", "profiling_daemon", "report", "past", "--json"))
    assert released["losses"] == cli_json("report", "past")["losses"]


def test_a_limit_above_its_cgroup_shows_as_throttled_time(armnn, classifier, processes, raw):
    program = classifier(timeline=1, size=32, pause_us=0)
    with limit_above(program.pid) as set_quota:
        follower = raw(x.FollowTimelines(), x.FollowCounters(HOUR_US, ()))
        follower.expect(p.PeriodicCapture, lambda _: x.THROTTLED_TIME in follower.sums())
        program.run(3)
        follower.sync()
        assert follower.sums()[x.THROTTLED_TIME] == 0
        set_quota(5000)

        def is_throttled():
            program.run(1)
            follower.sync()
            return min(follower.sums()[name] for name in (x.THROTTLED_TIME, x.WAIT_FOR_A_CORE)) > 100_000

        wait_until(is_throttled)


def test_the_flight_recorder_has_evidence_with_no_client_and_then_the_daemon_sleeps(daemon, fake, raw):
    loop = Loop()
    runtime = fake(process=None)
    runtime.send(loop.opening, loop.directory, loop.structure)
    process = psutil.Process(daemon.process.pid)
    switches = []

    def has_slept_for_a_while():
        switches.append(process.num_ctx_switches())
        return switches[-60:] == switches[-1:] * 60

    daemon.runtimes(1, timeline="application")
    wait_until(has_slept_for_a_while)
    client = raw(x.ReplayRequest(60 * 10**9))
    client.expect(x.ReplayEnd)
    assert x.WAIT_FOR_A_CORE in client.sums()


def test_neighbours_can_be_kept_private(serve, raw, processes):
    serve(config="name_neighbours = false")
    core = min(os.sched_getaffinity(0))
    rival = Neighbour(processes, b"secret", core)
    follower = raw(x.FollowTimelines(), x.FollowCounters(HOUR_US, ()))
    source = f"""
import os, profiling_daemon
os.sched_setaffinity(0, [{core}])
with profiling_daemon.Runtime(timeline=True) as runtime:
    while True:
        with runtime.span("spin"):
            sum(range(100_000))
"""
    program = processes.python(source)

    def has_waited():
        rival.spin(0.02)
        follower.sync()
        return follower.sums()[x.WAIT_FOR_A_CORE] > 150_000

    follower.expect(p.TimelineRun)
    wait_until(has_waited)
    program.kill()
    follower.expect(x.RuntimeLeft)
    assert follower.all(x.Shortage) == []


@pytest.mark.parametrize(("module", "lost"), [(threads, x.WAIT_FOR_A_CORE), (cgroups, x.THROTTLED_TIME)])
def test_a_hidden_source_costs_only_its_own_counter(monkeypatch, module, lost):
    def names():
        registry = CounterRegistry()
        ProcessContext("me", os.getpid()).register_counters(registry)
        return {counter.name for counter in registry.directory().counters}

    def refuse(path):
        raise PermissionError

    everything = names()
    monkeypatch.setattr(module, "read_proc", refuse)
    assert everything - names() == {lost}
