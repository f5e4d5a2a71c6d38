"""Counters' names and units, by Prometheus's conventions."""

import re
import zlib

from profiling_daemon.client.events import Counter

_PREFIXES = {
    "": 1,
    "nano": 1e-9,
    "micro": 1e-6,
    "milli": 1e-3,
    "kilo": 1e3,
    "mega": 1e6,
    "giga": 1e9,
}
_SYMBOL_PREFIXES = {
    "": 1,
    "n": 1e-9,
    "u": 1e-6,
    "µ": 1e-6,
    "m": 1e-3,
    "k": 1e3,
    "K": 1e3,
    "M": 1e6,
    "G": 1e9,
}
_SYMBOLS = {
    "s": "seconds",
    "B": "bytes",
    "Hz": "hertz",
    "W": "watts",
    "J": "joules",
    "V": "volts",
    "A": "amperes",
}
_BASE_UNITS: dict[str, tuple[str, float]] = {
    **{
        prefix + unit: (unit, factor)
        for unit in _SYMBOLS.values()
        for prefix, factor in _PREFIXES.items()
    },
    **{
        p + symbol: (unit, factor)
        for symbol, unit in _SYMBOLS.items()
        for p, factor in _SYMBOL_PREFIXES.items()
    },
    **{f"{prefix}iB": ("bytes", 1024**power) for power, prefix in enumerate("KMG", 1)},
    **dict.fromkeys(["%", "percent"], ("ratio", 0.01)),
    **dict.fromkeys(["celsius", "°C"], ("celsius", 1)),
    "bits": ("bytes", 1 / 8),
    "minutes": ("seconds", 60),
}
_RESERVED_FIRST_WORDS = ("daemon", "timeline")  # the exporter's own metrics start so
_RESERVED_LAST_WORDS = ("total", "count", "sum", "bucket", "created", "info")
# Prometheus's checker takes such a word for a type, or for a unit that is no base unit. It is joined to the one before.
_MISLEADING_WORD = re.compile(
    r"_(counter|gauge|histogram|summary|untyped|[mun]?s|sec|[kmgtp]?b|[mhd]"
    r"|(pico|nano|micro|milli|centi|deci|deca|hecto|kilo|kibi|mega|mibi|giga|gibi|tera|tebi|peta|pebi)[a-z]+s"
    r"|minutes|hours|days|weeks|kelvins?|fahrenheit|rankine|inches|yards|miles|bits|calories|pounds|ounces)(?=_|$)"
)
_MAX_WORDS_SIZE = 80
_MAX_LABEL = 200


def metric_name(counter: Counter) -> tuple[str, float]:
    """Without `_total`, and what takes a value to base units. Names may collide; the label `counter` does not."""
    units = counter.units or ""
    unit, factor = _BASE_UNITS.get(units) or _BASE_UNITS.get(
        units.lower() if len(units) > 3 else "", ("", 1)
    )
    spaced = re.sub(
        r"(?<=[a-z])(?=[A-Z])", " ", counter.name[:_MAX_WORDS_SIZE].replace("I/O", "IO")
    )
    words = [
        word
        for word in re.findall("[a-z0-9]+", spaced.lower())
        if not unit or word not in (unit, units.lower())
    ]
    if not counter.absolute and words[-1:] == ["total"]:
        words.pop()
    if not words or words[0] in _RESERVED_FIRST_WORDS or _MISLEADING_WORD.fullmatch(f"_{words[0]}"):
        words.insert(0, "custom")
    if unit or words[-1] in _RESERVED_LAST_WORDS:
        words.append(unit or "value")
    return _MISLEADING_WORD.sub(r"\1", "_".join(["profiling", *words])), factor


def label_value(text: object) -> str:
    """A long text is cut, and stays distinct."""
    text = str(text)
    return (
        text if len(text) <= _MAX_LABEL else f"{text[:_MAX_LABEL]}…{zlib.crc32(text.encode()):08x}"
    )
