"""The values that a program may attach to an execution.

They are checked whether or not anyone listens, so that a program does not begin to raise when
someone does.
"""

import operator
from collections.abc import Mapping
from datetime import timedelta
from typing import SupportsIndex

MAX_ATTRIBUTES = 32  # of one execution
MAX_TEXT_LENGTH = 256  # characters; a longer text is cut

AttributeValue = SupportsIndex | timedelta | str | None  # as the program gives it
Attributes = dict[str, int | timedelta | str]  # once checked

_NUMBERS = range(-(2**63), 2**63)
_LONGEST_TIME = timedelta(microseconds=2**63 // 1000)


def checked(given: Mapping[str, AttributeValue], earlier: Attributes | None = None) -> Attributes:
    """A new dict of `earlier` and `given`, in which a value of None leaves its attribute out."""
    attributes = dict(earlier) if earlier else {}
    for name, value in given.items():
        if not isinstance(name, str):
            raise TypeError(f"an attribute's name must be a string, not {type(name).__name__}")
        if value is None:
            attributes.pop(name, None)
        elif isinstance(value, str):
            attributes[name] = value[:MAX_TEXT_LENGTH]
        elif isinstance(value, timedelta):
            attributes[name] = _checked_time(name, value)
        else:
            attributes[name] = _checked_number(name, value)
    if len(attributes) > MAX_ATTRIBUTES:
        raise ValueError(
            f"an execution can have {MAX_ATTRIBUTES} attributes at most, not {len(attributes)}"
        )
    return attributes


def _checked_time(name: str, time: timedelta) -> timedelta:
    if not timedelta(0) <= time <= _LONGEST_TIME:
        raise ValueError(f"the attribute {name!r} must be a time from 0 to 292 years, not {time}")
    return time


def _checked_number(name: str, value: SupportsIndex) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"the attribute {name!r} must be a whole number, a timedelta or a string, "
            f"not {type(value).__name__}"
        ) from None
    if number not in _NUMBERS:
        raise ValueError(f"the attribute {name!r} does not fit in 64 bits; give it as a string")
    return number
