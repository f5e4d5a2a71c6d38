"""Student's t distribution, for whole degrees of freedom.

For those it has a closed form in the angle whose tangent is `t / sqrt(freedom)`, so it needs no
special function, and thus no SciPy.
"""

import functools
import math

_HALVINGS = 60  # of a right angle, which is then known as well as a float can hold it


@functools.cache
def critical_value(risk: float, freedom: int) -> float:
    """The t that chance exceeds, in either direction, with probability `risk`."""
    low = 0.0
    high = math.pi / 2
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if _probability_within(middle, freedom) < 1 - risk:
            low = middle
        else:
            high = middle
    return math.sqrt(freedom) * math.tan(high)


def _probability_within(angle: float, freedom: int) -> float:
    """The probability that t lies between those of `-angle` and `angle`."""
    cosine = math.cos(angle)
    is_odd = freedom % 2 == 1
    term = cosine if is_odd else 1.0
    series = 0.0
    for power in range(freedom % 2, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    if is_odd:
        return (angle + math.sin(angle) * series) * 2 / math.pi
    return math.sin(angle) * series
