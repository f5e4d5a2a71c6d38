"""Durations and sizes as people write them."""

import re
from collections.abc import Mapping

_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": 1 << 30,
}
_QUANTITY = r"\s*(?P<number>[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+)\s*(?P<unit>\S+)\s*"
_PERCENTAGE = r"\s*(?P<number>[0-9]{1,6}(?:\.[0-9]+)?)\s*%\s*"
_ROUNDS_TO_ONE = 0.9995  # at three significant digits


def _parse(text: str, units: Mapping[str, float], expected: str) -> float:
    match = re.fullmatch(_QUANTITY, text.lower())
    if not match or match["unit"] not in units or float(match["number"]) == 0:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match["number"]) * units[match["unit"]]


def parse_duration(text: str) -> float:
    """Reads a duration such as `10ms`, and returns seconds."""
    return _parse(text, _SECONDS, "a duration above zero, such as 10ms, 2s or 5m")


def parse_offset(text: str) -> int:
    """Reads a time since some start, such as `1.5s` or `0`, and returns nanoseconds."""
    match = re.fullmatch(_QUANTITY, text.lower())
    if match and match["unit"] in _SECONDS:
        return round(float(match["number"]) * _SECONDS[match["unit"]] * 1e9)
    if text.strip() == "0":
        return 0
    raise ValueError(f"{text!r} is not a time since the start, such as 500ms, 2s or 5m")


def parse_size(text: str) -> int:
    """Reads a size such as `32MiB`, and returns bytes."""
    return round(_parse(text, _BYTES, "a size above zero, such as 512KiB or 32MiB"))


def parse_percentage(text: str) -> float:
    """Reads `10%` as 0.1. The sign is required, since a bare 0.1 could mean either."""
    match = re.fullmatch(_PERCENTAGE, text)
    if not match:
        raise ValueError(f"{text!r} is not a percentage, such as 10%")
    return float(match["number"]) / 100


def format_duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(nanoseconds) >= size * _ROUNDS_TO_ONE:
            return f"{format_number(nanoseconds / size)} {unit}"
    return f"{nanoseconds:.0f} ns"


def format_size(size: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        unit_size = _BYTES[unit.lower()]
        if abs(size) >= unit_size:
            return f"{format_number(size / unit_size)} {unit}"
    return f"{size:.0f} B"


def format_number(value: float) -> str:
    """Writes three significant digits, and every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_value(value: float, units: str | None) -> str:
    """Writes a counter's value with its units."""
    if units == "bytes":
        return format_size(value)
    if units == "seconds":
        return format_duration(value * 1e9)
    if units == "hertz":
        return f"{format_number(value / 1e6)} MHz"
    return f"{format_number(value)} {units or ''}".rstrip()


def format_rate(rate: float, units: str | None) -> str:
    """Writes a counter's change in a second. Seconds a second are shown as a percentage."""
    return f"{rate:.1%}" if units == "seconds" else f"{format_value(rate, units)}/s"


def listed(items: list[str]) -> str:
    """Joins them as a sentence does: `a, b and c`."""
    if len(items) <= 2:
        return " and ".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
