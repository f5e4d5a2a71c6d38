import pytest

from profiling_daemon.daemon.runtimes.pace import CAPACITY, Pace


def simulate(pace, rate, start=0.0):
    """A second of a steady runtime. Returns what the kernel would have had to hold at each read."""
    now, pause, fills = start, 0, []
    while now < start + 1:
        waited = max(pause, 20e-6)
        now += waited
        fills.append(rate * waited)
        pause = pace.after(min(fills[-1], CAPACITY), now)
    return fills


@pytest.mark.parametrize("rate", [1e5, 1e7, 2e8])
def test_a_steady_runtime_is_read_seldom_and_never_fills_half_its_socket(rate):
    fills = simulate(Pace(), rate)
    assert min(CAPACITY / 3, rate / 101) < fills[-1] <= max(fills) < CAPACITY / 2


def test_a_runtime_that_speeds_up_overflows_one_read_at_most():
    pace = Pace()
    simulate(pace, 1e5)
    assert sum(fill > CAPACITY for fill in simulate(pace, 2e8, start=1)) == 1


def test_a_burst_after_a_calm_is_read_at_once():
    pace = Pace()
    simulate(pace, 1e5)
    pace.rest()
    assert max(simulate(pace, 2e8, start=9)) < CAPACITY / 2


def test_a_long_job_leaves_the_pace_as_it_was():
    pace = Pace()
    steady = simulate(pace, 2e7)[-1] / 2e7
    for _ in range(100):
        assert pace.after_rescue(2e7 * 0.001) == pytest.approx(steady)
    assert pace.after(2e7 * steady, 1.1 + steady) == pytest.approx(steady, rel=0.1)
