from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.errors import ProfilingError, RefusalError, UnknownCounterError
from profiling_daemon.service.context import BackendContext, CaptureData, CounterStatus, CounterValues
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.ids import CounterIdMap, IdPool
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.service import ProfilingService
from profiling_daemon.service.sums import encode_values
from protocol.extension import matcher

MS = 1_000_000


class World:
    def __init__(self):
        self.now = 1000 * MS
        self.service = ProfilingService(Schedule(lambda: self.now))

    def advance(self, milliseconds, lateness=0):
        end, schedule = self.now + milliseconds * MS, self.service.schedule
        while (due := schedule.next_due) is not None and due <= end:
            self.now = max(self.now, due + lateness)
            schedule.run_one()
        self.now = max(self.now, end)

    def add(self, name, **options):
        context = Ticker(name)
        context.backend = self.service.add(context, **options)
        return context


class Ticker(BackendContext):
    """Counter 7 grows by `step` in each sample; gauge 9 is the number of samples."""

    def __init__(self, name):
        self.name, self.step, self.samples, self.calls, self.timeline, self.enabled = name, 1, 0, [], [], []

    def register_counters(self, registry):
        self.highest = registry.highest_global_id
        registry.counter(self.name, "ticks", id=7)
        registry.counter(self.name, "level", id=9, absolute=True)

    def activate_counters(self, period_us, counter_ids):
        self.calls.append((period_us, list(counter_ids)))

    def report_counter_values(self):
        self.samples += 1
        return [CounterValues({uid: {7: self.step, 9: self.samples}[uid] for uid in self.calls[-1][1]})]

    def enable_timeline(self, enabled):
        self.timeline.append(enabled)

    def enable_profiling(self, enabled):
        self.enabled.append(enabled)


class Viewer:
    """A host that reads every value through the directory that it was last sent."""

    def __init__(self, world, owner_filter=None):
        self.ready, self.packets, self.refusals, self.names, self.values = True, [], [], {}, []
        self.host = p.Host()
        list(self.host.receive(p.encode(p.Metadata(1, "x"))))
        self.session = world.service.attach(self, owner_filter)

    def write(self, data):
        for packet in self.host.receive(data):
            self.packets.append(packet)
            if isinstance(packet, p.CounterDirectory):
                self.names = {c.uid: f"{k.name}/{c.name}" for k in packet.categories for c in k.counters}
            elif isinstance(packet, p.PeriodicCapture):
                self.values += [(self.names[uid], packet.timestamp, value) for uid, value in packet.values]

    def refused(self, backend_id, reason):
        self.refusals.append((backend_id, reason))

    def select(self, milliseconds, *names):
        uids = tuple(uid for uid, name in self.names.items() if name in names)
        self.session.handle(p.PeriodicSelection(milliseconds * 1000, uids))

    def series(self, name):
        return [value for found, _, value in self.values if found == name]


@pytest.fixture
def world():
    return World()


def test_a_selection_is_split_translated_and_routed_only_where_it_changed(world):
    a, b = world.add("a"), world.add("b")
    viewer = Viewer(world)
    viewer.select(10, "a/ticks", "b/level")
    assert viewer.packets[-1] == p.PeriodicSelection(10_000, (0, 3))
    viewer.select(10, "a/ticks", "b/level", "b/ticks")
    assert (a.highest, b.highest) == (-1, 1)
    assert a.calls == [(10_000, [7])]
    assert b.calls == [(10_000, [9]), (10_000, [7, 9])]
    assert a.service.capture_data == CaptureData(10_000, frozenset({0, 2, 3}), frozenset("ab"))
    assert a.service.active_counters() == [CounterStatus(7, 0, True, 10_000)]
    assert a.service.counter_status(9) == CounterStatus(9, 1, False, 0)


def test_the_echo_says_what_was_applied(world):
    world.add("a")
    viewer = Viewer(world)
    viewer.session.handle(p.PeriodicSelection(5, (1, 1, 500)))
    assert viewer.packets[-1] == p.PeriodicSelection(1000, (1,))


def test_a_slower_client_gets_sums_and_the_latest_absolute_value(world):
    world.add("a")
    fast, slow = Viewer(world), Viewer(world)
    fast.select(10, "a/ticks")
    slow.select(50, "a/ticks", "a/level")
    world.advance(100)
    assert fast.series("a/ticks") == [1] * 10
    assert slow.series("a/ticks") == [1, 4, 5]
    assert slow.series("a/level") == [1, 5, 10]


def test_sampling_does_not_drift_and_stops_when_nobody_watches(world):
    a = world.add("a")
    viewer = Viewer(world)
    viewer.select(10, "a/ticks")
    world.advance(10_000, lateness=3 * MS)
    assert a.samples == 1000
    viewer.session.close()
    assert a.calls[-1] == (0, [])
    assert a.enabled == [True, False]
    assert world.service.schedule.next_due is None


def test_a_sum_past_32_bits_goes_out_as_several_captures_with_one_timestamp(world):
    world.add("a").step = 2**31
    viewer = Viewer(world)
    viewer.select(10, "a/ticks")
    viewer.ready = False
    world.advance(50)
    viewer.ready = True
    viewer.session.flush()
    assert viewer.series("a/ticks") == [2**32 - 1, 2**32 - 1, 2**31 + 2]
    assert len({timestamp for _, timestamp, _ in viewer.values}) == 1


@given(st.dictionaries(st.integers(0, 9), st.integers(0, 2**38), min_size=1))
def test_split_sums_add_up(values):
    sums = Counter()
    for capture in p.Host().receive(p.encode(p.Metadata(1, "a")) + encode_values(5, values)):
        for uid, value in getattr(capture, "values", ()):
            sums[uid] += value
    assert dict(sums) == values


def test_a_first_delta_leaves_out_a_history_that_is_too_large_to_send(world):
    a = world.add("a")
    for _ in range(1000):
        a.service.push(CounterValues({7: 2**43}))
    viewer = Viewer(world)
    viewer.select(10, "a/ticks")
    world.advance(10)
    assert viewer.series("a/ticks") == [1]


def test_last_values_come_before_the_directory_that_drops_them(world):
    a = world.add("a")
    fast, slow = Viewer(world), Viewer(world)
    fast.select(10, "a/ticks")
    slow.select(5000, "a/ticks")
    world.advance(70)
    world.service.remove(a.backend)
    assert sum(slow.series("a/ticks")) == 7
    assert slow.packets[-1] == p.CounterDirectory()


def test_a_stalled_client_has_at_most_one_directory_pending(world):
    viewer = Viewer(world)
    viewer.ready = False
    for number in range(20):
        world.add(f"c{number}")
        world.advance(100)
    viewer.ready = True
    viewer.session.flush()
    assert [len(packet.categories) for packet in viewer.packets] == [0, 20]


@pytest.mark.parametrize(
    ("method", "error", "reason"),
    [
        ("activate_counters", RefusalError("only two at once"), "only two at once"),
        ("report_counter_values", OSError("bus error"), "OSError: bus error"),
    ],
)
def test_a_failing_context_is_reported_and_costs_the_others_nothing(world, method, error, reason):
    def fail(*_):
        raise error

    bad, _ = world.add("bad"), world.add("good")
    setattr(bad, method, fail)
    viewer = Viewer(world)
    viewer.select(10, "bad/ticks", "good/ticks")
    world.advance(50)
    late = Viewer(world)
    late.select(10, "bad/ticks")
    assert viewer.refusals == late.refusals == [("bad", reason)]
    assert viewer.series("good/ticks") == [1] * 5
    delattr(bad, method)
    viewer.select(10, "bad/level")
    assert viewer.refusals[-1] == ("bad", "")


@pytest.mark.parametrize("values", [{7: -1}, {9: 2**32}, {7: 1.5}, {8: 1}])
def test_a_value_that_would_be_shown_wrongly_is_refused(world, values):
    a = world.add("a")
    viewer = Viewer(world)
    viewer.select(10, "a/ticks", "a/level")
    a.service.push(CounterValues(values))
    assert len(viewer.refusals) == 1
    assert not viewer.values


def test_timelines_are_routed_by_scope_and_undone_with_the_last_client(world):
    mine, other = world.add("mine", owner=1), world.add("other", owner=2)
    first, second = (Viewer(world, lambda owner: owner == 1) for _ in range(2))
    for viewer in (first, second):
        viewer.session.handle(p.ActivateTimeline())
    later = world.add("later", owner=1)
    first.session.close()
    assert (mine.timeline, later.timeline, other.timeline) == ([True], [True], [])
    second.session.handle(p.DeactivateTimeline())
    assert mine.timeline == later.timeline == [True, False]


def test_categories_are_prefixed_and_kept_distinct(world):
    world.add("a-b", prefix="cam_1_")
    world.add("a.b", prefix="cam_1_")
    assert {name.split("/")[0] for name in Viewer(world).names.values()} == {"cam_1_a_b", "cam_1_a_b_2"}


def test_counters_keep_their_ids_when_a_context_declares_more(world):
    a = world.add("a")
    viewer = Viewer(world)
    viewer.select(10, "a/ticks")
    world.advance(30)
    a.register_counters = lambda registry: (registry.counter("a", "new", id=1), Ticker.register_counters(a, registry))
    a.service.counters_changed()
    world.advance(30)
    assert viewer.names == {2: "a/new", 0: "a/ticks", 1: "a/level"}
    assert (sum(viewer.series("a/ticks")), len(a.calls)) == (6, 1)


steps = st.tuples(st.sampled_from(["period", "stall", "wait", "churn"]), st.integers(0, 2), st.integers(1, 90))


@given(st.lists(steps, max_size=40))
def test_every_clients_deltas_add_up_exactly(steps):
    world = World()
    contexts, viewers = [world.add("c0")], [Viewer(world) for _ in range(3)]
    for viewer in viewers:
        viewer.session.follow(10_000, matcher(["TICKS"]))
    for action, who, amount in steps:
        viewer = viewers[who]
        if action == "period":
            viewer.session.follow(amount * 1000, matcher(["c*/ticks"]))
        elif action == "stall":
            viewer.ready = not viewer.ready
            viewer.session.flush()
        elif action == "churn":
            world.service.remove(contexts[-1].backend)
            contexts.append(world.add(f"c{len(contexts)}"))
        else:
            world.advance(amount)
    for viewer in viewers:
        viewer.session.flush(force=True)
        sums = Counter()
        for name, _, value in viewer.values:
            sums[name] += value
        assert sums == Counter({f"{context.name}/ticks": context.samples for context in contexts})


def test_id_map():
    ids = CounterIdMap()
    ids.register(5, "npu", 0)
    assert (ids.global_id("npu", 0), ids.backend_id(5)) == (5, ("npu", 0))
    ids.reset()
    with pytest.raises(UnknownCounterError, match="global id 5"):
        ids.backend_id(5)
    with pytest.raises(UnknownCounterError, match="'npu' has no counter 0"):
        ids.global_id("npu", 0)


def test_the_id_freed_longest_ago_is_reused_first():
    pool = IdPool()
    pool.take(65536)
    for first, count in [(900, 1), (20, 2), (7, 1), (22, 2)]:
        pool.free(first, count)
    assert [pool.take(), pool.take(3), pool.take(), pool.take()] == [900, 20, 7, 23]
    with pytest.raises(ProfilingError):
        pool.take()


def test_the_service_outlives_its_ids(world):
    class Wide(BackendContext):
        def register_counters(self, registry):
            registry.counter("wide", "lanes", cores=1000)

    for _ in range(200):
        backend = world.service.add(Wide())
        assert (backend.refusal, len(backend.declared.global_ids)) == ("", 1000)
        world.service.remove(backend)
    assert not world.service.catalog.listed_since


def test_guids():
    guids = GuidGenerator()
    assert [guids.next(), guids.next()] == [0, 1]
    assert guids.static("layer") == 0xA9DD81395572C13D  # the same in every process and release
