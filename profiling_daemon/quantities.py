"""Durations and sizes as people write them."""

import re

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


def _parse(text: str, units: dict[str, float] | dict[str, int], expected: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+)\s*(\S+)\s*", text.lower())
    if not match or match[2] not in units or not float(match[1]):
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]


def parse_duration(text: str) -> float:
    """In seconds."""
    return _parse(text, _SECONDS, "a duration above zero, such as 10ms, 2s or 5m")


def parse_size(text: str) -> int:
    """In bytes."""
    return round(_parse(text, _BYTES, "a size above zero, such as 512KiB or 32MiB"))


def parse_percentage(text: str) -> float:
    """As a fraction. The sign is required, since a bare 0.1 could mean either."""
    if not (match := re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*%\s*", text)):
        raise ValueError(f"{text!r} is not a percentage, such as 10%")
    return float(match[1]) / 100


def format_duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(nanoseconds) >= size * 0.9995:
            return f"{format_number(nanoseconds / size)} {unit}"
    return f"{nanoseconds:.0f} ns"


def format_size(size: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if abs(size) >= _BYTES[unit.lower()]:
            return f"{format_number(size / _BYTES[unit.lower()])} {unit}"
    return f"{size:.0f} B"


def format_number(value: float) -> str:
    """Three significant digits, and every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_value(value: float, units: str | None) -> str:
    """A counter's value."""
    if units == "bytes":
        return format_size(value)
    if units == "seconds":
        return format_duration(value * 1e9)
    if units == "hertz":
        return f"{format_number(value / 1e6)} MHz"
    return f"{format_number(value)} {units or ''}".rstrip()


def format_rate(rate: float, units: str | None) -> str:
    """Seconds a second are a share of the time."""
    return f"{rate:.1%}" if units == "seconds" else f"{format_value(rate, units)}/s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
