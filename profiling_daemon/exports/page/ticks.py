"""Round numbers for the axes of plots.

A tick is round in the unit that its label has. So memory is marked at 256 MiB and not at
250,000,000 bytes, and ten minutes are marked every 2 min and not every 100 s.
"""

import math
from decimal import Decimal
from typing import NamedTuple

_SECOND = 10**9
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_CLOCK_STEPS = (
    *(seconds * _SECOND for seconds in (15, 30)),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
)
_MOST_TIME_STEPS = 6  # as many labels as a phone has room for
_MOST_LOGARITHMIC_TICKS = 6


class Tick(NamedTuple):
    position: float  # from 0 at the axis's low end to 1 at its high end
    label: str


def round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20… (or 0.5, 0.2…) that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * digit for digit in (1, 2, 5, 10, 20) if power * digit >= least)


def value_steps(low: float, high: float, binary: bool = False) -> list[float]:
    """A few evenly spaced round values, from `low` or below to `high` or above."""
    least = high / 3 - low / 3
    step = 2.0 ** max(0, math.ceil(math.log2(least))) if binary else round_step(least)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def time_ticks(start_ns: int, end_ns: int) -> list[Tick]:
    """Ticks for a stretch of a capture. Times count from the capture's start."""
    length_ns = end_ns - start_ns
    step_ns = _time_step(max(1, length_ns / _MOST_TIME_STEPS))
    first_ns = -(-start_ns // step_ns) * step_ns
    return [
        Tick((time_ns - start_ns) / length_ns, _time_label(time_ns, step_ns, end_ns))
        for time_ns in range(first_ns, end_ns + 1, step_ns)
    ]


def _time_step(least_ns: float) -> int:
    if least_ns <= 10 * _SECOND:
        return round(round_step(least_ns))
    if least_ns <= _CLOCK_STEPS[-1]:
        return next(step_ns for step_ns in _CLOCK_STEPS if step_ns >= least_ns)
    return round(round_step(max(1, least_ns / _DAY))) * _DAY


def _time_label(time_ns: int, step_ns: int, end_ns: int) -> str:
    """Gives all of an axis's labels one unit, and enough digits to tell them apart."""
    if not time_ns:
        return "0"
    for unit, size in (("d", _DAY), ("h", _HOUR), ("min", _MINUTE)):
        if step_ns >= size:
            return f"{time_ns // size} {unit}"
    units = (("s", _SECOND), ("ms", 10**6), ("µs", 10**3), ("ns", 1))
    unit, size = next((unit, size) for unit, size in units if end_ns >= size)
    decimals = max(0, len(str(size)) - len(str(step_ns)))
    return f"{Decimal(time_ns) / size:,.{decimals}f} {unit}"


def logarithmic_steps(low: float, high: float) -> list[float]:
    """Round values between two positive ones, as many as fit a logarithmic axis."""
    if high < 5 * low:
        step = max(1, round_step((high - low) / 6))
        return [step * count for count in range(math.ceil(low / step), int(high // step) + 1)]
    powers = [10.0**exponent for exponent in range(math.ceil(math.log10(high)) + 1)]
    for digits in ((1, 2, 5), (1, 3), (1,)):
        values = [power * digit for power in powers for digit in digits]
        values = [value for value in values if low <= value <= high]
        if len(values) <= _MOST_LOGARITHMIC_TICKS:
            break
    return values[:: math.ceil(len(values) / _MOST_LOGARITHMIC_TICKS)]
