"""Which track each execution gets in a trace."""

import io
import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from profiling_daemon.analysis.model import Executions, Layer, Network, RuntimeEnd, SingleExecution
from profiling_daemon.exports import threads, trace
from profiling_daemon.exports.free_lanes import FreeLanes
from profiling_daemon.exports.trace import write_perfetto
from protocol.extension import RuntimeInfo
from tests.traces import slices
from tests.viewers import open_trace

MS = 10**6
NETWORK = Network("1", "request")
LAYER = Layer(NETWORK, "model")
DRAWN = """
    select ts, dur, depth, coalesce(tid, extract_arg(s.arg_set_id, 'debug.thread id')) thread, t.name, tid
    from slice s join track t on s.track_id = t.id
    left join thread_track on thread_track.id = t.id left join thread using (utid)
"""


def findings(requests, runtime_id=1, batch_size=100):
    """Each request is (thread, start, duration), and has one layer."""
    runtime = RuntimeInfo(runtime_id, 42, "server_42", "server")
    rows = []
    for number, (thread, start, duration) in enumerate(sorted(requests, key=lambda each: each[1] + each[2])):
        rows.append(SingleExecution(LAYER, 2 * number + 1, start + 1, duration - 2, 0, 2 * number, thread))
        rows.append(SingleExecution(NETWORK, 2 * number, start, duration, 2, thread=thread))
    yield runtime
    for first in range(0, len(rows), batch_size):
        yield Executions.from_list(runtime, rows[first : first + batch_size], first)
    yield RuntimeEnd(runtime)


def in_perfetto(path):
    with open_trace(path) as query:
        return query(DRAWN)


def as_written(path):
    drawn = []
    for _, start, end, arguments, depth, (_, name, tid) in slices(path.read_bytes()).elements():
        thread = tid or dict(arguments).get("thread id") or int(name.split()[1])
        drawn.append((start, end - start, depth, thread, name, tid))
    return drawn


def tracks(home, requests, found=None, read=as_written):
    """The threads with tracks of their own, and the other tracks' names. Checks every slice on the way."""
    with (home / "trace").open("wb") as file:
        write_perfetto(found or findings(requests), file)
    drawn = read(home / "trace")
    expected = [(start, duration, 0, thread) for thread, start, duration in requests]
    expected += [(start + 1, duration - 2, 1, thread) for thread, start, duration in requests]
    assert sorted(row[:4] for row in drawn) == sorted(expected)
    return {tid for *_, tid in drawn if tid}, {name for *_, name, tid in drawn if not tid}


def shared(count):
    return {f"short-lived threads {number + 1}" for number in range(count)}


def thread_for_each(count):
    """Three run at once."""
    return [(1000 + number, (1 + number) * MS, 3 * MS) for number in range(count)]


def test_a_thread_for_each_request_gives_a_few_tracks_and_lasting_threads_keep_theirs(home):
    main = [(42, 400 * MS, MS)]
    worker = [(50, start * MS, MS) for start in range(300, 800, 100)]
    assert tracks(home, thread_for_each(865) + main + worker, read=in_perfetto) == ({1000, 42, 50}, shared(3))


def test_a_few_brief_threads_and_a_large_pool_keep_their_own(home):
    few = [(100 + number, (1 + 100 * number) * MS, MS) for number in range(8)]
    assert tracks(home, few) == (set(range(100, 108)), set())
    pool = [(100 + number % 32, (1 + number) * MS, MS) for number in range(320)]
    assert tracks(home, pool) == (set(range(100, 132)), set())


def test_shared_tracks_stay_right_past_what_can_be_held_and_when_ids_come_round_again(home, monkeypatch):
    monkeypatch.setattr(threads, "_MAX_HELD_THREADS", 20)
    choose = random.Random(1)
    requests = [
        (1000 + number % 200, number * MS + choose.randint(1, MS), choose.randint(10, 2 * MS))
        for number in range(600)
        for _ in range(choose.randint(1, 3))  # which may overlap, as tasks do
    ]
    own, others = tracks(home, requests)
    assert len(own) == 1
    assert len(others) < 15


def test_a_thread_that_starts_late_gets_its_own_track_once_it_has_lasted(home, monkeypatch):
    monkeypatch.setattr(threads, "MAX_HELD_SLICES", 100)
    late = [(50, start * MS, MS) for start in range(400, 800, 10)]
    own, _ = tracks(home, thread_for_each(800) + late)
    assert own == {1000, 50}


def test_runtimes_that_follow_each_other_share_too(home):
    requests = [(1000 + number, (1 + number) * MS, MS // 2) for number in range(50)]
    runtimes = [findings([request], number) for number, request in enumerate(requests, 1)]
    assert tracks(home, requests, itertools.chain(*runtimes)) == (set(range(1000, 1008)), shared(1))


def test_concurrent_tasks_get_a_lane_each_and_later_ones_reuse_them(home):
    waves = [(42, wave * MS + task, MS // 2) for wave in (1, 2) for task in range(1000)]
    assert tracks(home, waves) == ({42}, {f"thread 42 (overlapping, {number})" for number in range(1, 1000)})


def test_many_runtimes_together_hold_no_more_than_two_could(home, monkeypatch):
    monkeypatch.setattr(trace, "MAX_HELD_SLICES", 100)
    monkeypatch.setattr(trace, "_PACKETS_PER_WRITE", 1)
    runtimes = [list(findings(thread_for_each(40), number)) for number in range(1, 11)]
    file = io.BytesIO()

    def all_at_once():
        for *running, _ in runtimes:
            yield from running
        assert file.getvalue().count(b"request") >= 300
        yield from (end for *_, end in runtimes)

    write_perfetto(all_at_once(), file)
    assert slices(file.getvalue()).total() == 800


@given(st.lists(st.tuples(st.integers(-5, 50), st.integers(0, 30)), max_size=60))
def test_the_first_free_lane_is_the_one_that_a_plain_search_finds(intervals):
    lanes = FreeLanes()
    busy_until = {}
    for start, duration in intervals:
        expected = next(number for number in itertools.count() if busy_until.get(number, start) <= start)
        busy_until[expected] = start + duration
        assert lanes.take(start, start + duration) == expected
