"""How often the sending thread looks for spans, on a made-up clock."""

import pytest

from profiling_daemon.runtime.looks import Looks, pile_size

ROOMY = 65536


def pauses(rates, capacity=ROOMY):
    """The pause after each look, if spans came at these rates before them."""
    now = 0
    looks = Looks(now)
    found = []
    for rate in rates:
        now += looks.pause_seconds + 1e-6
        looks.note(round(rate * looks.pause_seconds), capacity, now)
        found.append(looks.pause_seconds)
    return found


@pytest.mark.parametrize(("capacity", "longest"), [(ROOMY, 0.1), (1000, 0.02)])
def test_few_spans_are_looked_for_seldom(capacity, longest):
    assert pauses([100] * 10, capacity)[-1] == longest


@pytest.mark.parametrize("capacity", [ROOMY, 1000])
@pytest.mark.parametrize("rate", [20_000, 200_000])
def test_a_steady_rate_fills_each_look_without_making_a_pile(rate, capacity):
    for pause in pauses([rate] * 30, capacity)[10:]:
        assert 0.5 < rate * pause / pile_size(capacity) < 1


def test_a_pile_cuts_the_pause_and_it_grows_back_slowly():
    assert pauses([0] * 5 + [10**6] + [0] * 3)[4:] == [0.1, 0.001, 0.002, 0.004, 0.008]


def test_looks_that_come_early_add_up():
    looks = Looks(0)
    for milliseconds in range(1, 22):
        looks.note(100, ROOMY, milliseconds / 1000)
    assert looks.pause_seconds == pytest.approx(768 / 100_000)
