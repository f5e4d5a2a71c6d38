"""The statistics of several runs a side, on simulated runs."""

import itertools
import math

import numpy as np
import pytest

from profiling_daemon.analysis.report import summarize
from profiling_daemon.analysis.runs.folders import WARM_UP, find_runs
from profiling_daemon.analysis.runs.judging import Family, Measure, is_look, judge
from profiling_daemon.analysis.runs.student import critical_value
from profiling_daemon.errors import ProfilingError
from tests.synthetic import write_inferences

MS = 1e6


# Each machine gives the logarithm of its slowness, for runs that follow each other.
def jittery(random, runs):
    return random.normal(0, 0.15, runs)


def drifting(random, runs):
    """Ends at half its speed, and wanders on the way."""
    return np.linspace(0, 0.7, runs) + np.cumsum(random.normal(0, 0.05, runs)) + random.normal(0, 0.03, runs)


def two_modes(random, runs):
    """Each run is fast or slow, by the toss of a coin."""
    return 0.3 * random.integers(2, size=runs) + random.normal(0, 0.01, runs)


def neighbour(random, runs):
    """Is slower by half while a neighbour stays, which is for about five runs."""
    return 0.4 * (np.cumsum(random.random(runs) < 0.2) % 2) + random.normal(0, 0.03, runs)


def second_is_slower(random, runs):
    """The first run of each pair leaves the machine hot."""
    return 0.2 * (np.arange(runs) % 2) + random.normal(0, 0.02, runs)


MACHINES = [jittery, drifting, two_modes, neighbour, second_is_slower]


def in_turns(random, machine, factor=1.0, pairs=20):
    """Each side's times, with a random order in each pair."""
    times = 10 * MS * np.exp(machine(random, 2 * pairs)).reshape(pairs, 2)
    old, new = random.permuted(times, axis=1).T
    return old.tolist(), (new * factor).tolist()


def looks(measures, threshold, limit=20):
    """The verdict at each look, until one is clear."""
    for pairs in [*filter(is_look, range(1, limit)), limit]:
        verdict = judge(
            [Measure(m.family, m.old[:pairs], m.new[:pairs], m.least_ns) for m in measures], True, threshold
        )
        yield verdict
        if verdict.clear:
            return


def fails(measures, threshold):
    *_, last = looks(measures, threshold)
    return any(judgement.regression for judgement in last.judgements)


def inference(old, new, **options):
    return Measure(Family.INFERENCES, old, new, **options)


def judge_one(old, new, threshold=0.1, paired=True):
    return judge([inference(old, new)], paired, threshold).judgements[0]


def covers(judgement, change):
    return judgement.low <= change <= (math.inf if judgement.high is None else judgement.high)


@pytest.mark.parametrize(
    ("risk", "freedom", "tabulated"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 4, 4.604), (0.001, 9, 4.781), (0.01, 19, 2.861), (0.001, 120, 3.373)],
)
def test_critical_values_are_those_of_the_tables(risk, freedom, tabulated):
    assert critical_value(risk, freedom) == pytest.approx(tabulated, abs=0.0005)


def test_a_critical_value_is_right_far_into_the_tail():
    risk = 1e-9
    exact_for_two_degrees = (1 - risk) * math.sqrt(2 / (risk * (2 - risk)))
    assert critical_value(risk, 2) == pytest.approx(exact_for_two_degrees, rel=1e-5)


def test_an_interval_is_the_paired_t_interval_of_the_logarithms():
    differences = [0.1, 0.3] * 10
    old = [MS * 2**run for run in range(20)]
    judgement = judge_one(old, [time * math.exp(each) for time, each in zip(old, differences, strict=True)])
    margin = critical_value(1 - 0.9755, 19) * 0.1 / math.sqrt(19)
    expected = [math.expm1(0.2 + side * margin) for side in (-1, 0, 1)]
    assert [judgement.low, judgement.change, judgement.high] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("machine", MACHINES)
def test_equal_commands_seldom_fail_even_the_strictest_gate(machine):
    random = np.random.default_rng(1)
    alarms = sum(fails([inference(*in_turns(random, machine))], threshold=0) for _ in range(2000))
    assert alarms <= 2000 / 40


@pytest.mark.parametrize("machine", MACHINES)
def test_30_percent_more_work_is_caught_in_20_pairs(machine):
    random = np.random.default_rng(2)
    caught = sum(fails([inference(*in_turns(random, machine, 1.3))], threshold=0.1) for _ in range(200))
    assert caught >= 0.9 * 200


@pytest.mark.parametrize("machine", MACHINES)
def test_intervals_hold_the_true_change_at_all_looks_together(machine):
    random = np.random.default_rng(3)
    misses = 0
    for _ in range(1000):
        old, new = in_turns(random, machine, 1.2, pairs=40)
        misses += not all(covers(judge_one(old[:n], new[:n]), 0.2) for n in filter(is_look, range(1, 41)))
    assert misses <= 0.05 * 1000


def many_layers(random, machine, count, slowed=1.0):
    """Each has noise of its own, which is the worst case. The first may be slowed."""
    factors = itertools.chain([slowed], itertools.repeat(1.0, count - 1))
    return [Measure(Family.LAYERS, *in_turns(random, machine, factor)) for factor in factors]


@pytest.mark.parametrize("machine", [jittery, two_modes])
def test_hundreds_of_layers_do_not_add_up_to_a_false_alarm(machine):
    random = np.random.default_rng(100)
    alarms = sum(fails(many_layers(random, machine, 200), threshold=0) for _ in range(80))
    assert alarms <= 80 / 40


def test_one_slow_layer_among_hundreds_is_named():
    *_, last = looks(many_layers(np.random.default_rng(5), jittery, 300, slowed=2), threshold=0.1)
    assert [index for index, judgement in enumerate(last.judgements) if judgement.regression] == [0]


def test_layers_and_rows_that_are_only_shown_do_not_widen_the_inference_s_interval():
    random = np.random.default_rng(6)
    old, new = in_turns(random, jittery)
    others = [*many_layers(random, jittery, 50), inference(old, [3 * time for time in new], gates=False)]
    verdict = judge([inference(old, new), *others], True, 0.1)
    assert verdict.judgements[0] == judge_one(old, new)
    assert (verdict.judgements[-1].status, verdict.judgements[-1].regression) == ("slower", False)


def test_hundreds_of_rows_that_are_only_shown_are_not_called_changed_by_chance():
    random = np.random.default_rng(8)
    shown = [Measure(Family.LAYERS, *in_turns(random, jittery), gates=False) for _ in range(1000)]
    assert {judgement.status for judgement in judge(shown, True, 0.1).judgements} == {"same"}


@pytest.mark.parametrize(
    ("noise", "factor", "threshold", "outcome"),
    [
        (0.01, 1.0, 0.1, (1, True, False, False)),
        (0.01, 1.3, 0.1, (1, True, True, False)),
        (0.01, 1.04, 0.1, (1, True, False, False)),
        (0.01, 1.1, 0.099, (3, False, True, False)),
        (0.3, 1.0, 0.1, (3, False, False, True)),
        (0.01, 1.0, None, (1, True, False, False)),
        (0.01, 0.8, None, (1, True, False, False)),
        (0.3, 1.0, None, (3, False, False, False)),
    ],
)
def test_it_goes_on_until_the_answer_is_clear(noise, factor, threshold, outcome):
    new = [MS * factor * math.exp(noise * (-1) ** run) for run in range(20)]
    verdicts = list(looks([inference([MS] * 20, new)], threshold))
    [judgement] = verdicts[-1].judgements
    assert (len(verdicts), verdicts[-1].clear, judgement.regression, judgement.inconclusive) == outcome


def test_a_layer_too_small_to_matter_is_slower_but_no_regression():
    verdict = judge([Measure(Family.LAYERS, [1000] * 5, [2000] * 5, least_ns=5000)], True, 0.1)
    assert (verdict.judgements[0].status, verdict.judgements[0].regression, verdict.clear) == ("slower", False, True)


@pytest.mark.parametrize(("old_runs", "new_runs"), [(3, 20), (20, 3), (8, 12)])
def test_unpaired_runs_of_unequal_number_and_noise_get_sound_intervals(old_runs, new_runs):
    random = np.random.default_rng(7)
    misses = 0
    for _ in range(500):
        old = MS * random.lognormal(0, 0.2, old_runs)
        new = MS * 1.2 * random.lognormal(0, 0.02, new_runs)
        misses += not covers(judge_one(old.tolist(), new.tolist(), paired=False), 0.2)
    assert misses <= 5
    assert judge_one([MS] * old_runs, [1.3 * MS] * new_runs, paired=False).regression


def test_runs_that_lack_a_row_are_left_out_with_their_partners():
    judgement = judge_one([MS, None, MS, 9 * MS, MS], [2 * MS, MS, 2 * MS, None, 2 * MS])
    assert (judgement.old_ns, judgement.new_ns, judgement.status) == (MS, 2 * MS, "slower")
    too_few = judge_one([MS, None, None], [2 * MS] * 3)
    assert (too_few.status, too_few.low, too_few.inconclusive) == ("unjudged", None, True)
    added = judge_one([None] * 3, [MS] * 3)
    assert (added.old_ns, added.new_ns, added.change) == (None, MS, None)


def test_extreme_figures_give_no_false_certainty_and_no_overflow():
    assert judge_one([1000] * 3, [1001] * 3, threshold=0).status == "same"
    assert judge_one([0] * 5, [0] * 5).change == 0
    wild = judge([Measure(Family.LAYERS, [1, 1e12, 1], [1e12, 1, 1])] * 1000, True, 0.1).judgements[0]
    assert (wild.low, wild.high) == (-1, None)


def folder(path, names):
    path.mkdir(parents=True)
    for name in names.split():
        (path / name).touch()
    return path


def test_files_of_the_same_names_are_paired(home):
    old = folder(home / "old", "c a b .hidden")
    (old / "more").mkdir()
    sides = find_runs(old, folder(home / "new", "a b c"))
    assert ([run.name for run in sides.old], sides.paired) == (["a", "b", "c"], True)
    sides = find_runs(old, folder(home / "other", "a b c d"))
    assert (len(sides.new), sides.paired) == (4, False)
    assert find_runs(old / "a", folder(home / "one", "x")).new == [home / "one/x"]


def test_folders_that_cannot_be_compared_say_why(home):
    old = folder(home / "kept/old", "a b c")
    new = folder(home / "kept/new", "a b")
    for side, message in [
        (new, "has 3 runs, and .* has 2.* 3 or more on each side"),
        (new / "a", "has 3 runs, and .* has 1"),
        (home / "kept", "holds both sides"),
        (folder(home / "empty", ""), "has no capture"),
    ]:
        with pytest.raises(ProfilingError, match=message):
            find_runs(old, side)


@pytest.mark.parametrize(("count", "left_out"), [(1, 0), (2, 1), (12, 3), (200, 10)])
def test_warm_up_is_the_first_fifth_up_to_ten(home, count, left_out):
    capture = write_inferences(home / "run", [[("conv", 1000 * (count - number))] for number in range(count)])
    [runtime] = summarize(capture, selection=WARM_UP).runtimes.values()
    [network] = runtime.networks.values()
    [layer] = network.layers.values()
    assert (layer.durations.count, layer.durations.percentile(100)) == (count - left_out, 1000 * (count - left_out))
