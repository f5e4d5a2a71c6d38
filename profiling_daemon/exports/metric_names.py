"""Counters' names and units, by Prometheus's conventions."""

import re
import zlib
from typing import NamedTuple

from profiling_daemon.client.events import Counter

_WORD_PREFIXES = {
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
_LONGEST_SYMBOL = 3  # case matters in a symbol (mB, MB), and not in a word


class _BaseUnit(NamedTuple):
    name: str
    factor: float  # takes a value to this unit


def _base_units() -> dict[str, _BaseUnit]:
    """The base unit for each way in which a counter may spell its units."""
    units = {
        "%": _BaseUnit("ratio", 0.01),
        "percent": _BaseUnit("ratio", 0.01),
        "celsius": _BaseUnit("celsius", 1),
        "°C": _BaseUnit("celsius", 1),
        "bits": _BaseUnit("bytes", 1 / 8),
        "KiB": _BaseUnit("bytes", 1024),
        "MiB": _BaseUnit("bytes", 1024**2),
        "GiB": _BaseUnit("bytes", 1024**3),
        "minutes": _BaseUnit("seconds", 60),
    }
    for symbol, word in _SYMBOLS.items():
        for prefix, factor in _WORD_PREFIXES.items():
            units[prefix + word] = _BaseUnit(word, factor)
        for prefix, factor in _SYMBOL_PREFIXES.items():
            units[prefix + symbol] = _BaseUnit(word, factor)
    return units


_BASE_UNITS = _base_units()
_NO_UNIT = _BaseUnit("", 1)
_RESERVED_FIRST_WORDS = ("daemon", "timeline")  # the exporter's own metrics start so
_RESERVED_LAST_WORDS = ("total", "count", "sum", "bucket", "created", "info")
# Prometheus's checker takes such a word for a type, or for a unit that is no base unit.
# It is therefore joined to the word before it.
_MISLEADING_WORD = re.compile(
    r"""_(
        counter|gauge|histogram|summary|untyped
        |[mun]?s|sec|[kmgtp]?b|[mhd]
        |(pico|nano|micro|milli|centi|deci|deca|hecto
          |kilo|kibi|mega|mibi|giga|gibi|tera|tebi|peta|pebi)[a-z]+s
        |minutes|hours|days|weeks|kelvins?|fahrenheit|rankine
        |inches|yards|miles|bits|calories|pounds|ounces
    )(?=_|$)""",
    re.VERBOSE,
)
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MAX_WORDS_SIZE = 80
_MAX_LABEL = 200


def metric_name(counter: Counter) -> tuple[str, float]:
    """A counter's name without `_total`, and the factor that takes its values to base units.

    Two counters may get one name. Their label `counter` keeps them apart.
    """
    units = counter.units or ""
    spelling = units
    if units not in _BASE_UNITS and len(units) > _LONGEST_SYMBOL:
        spelling = units.lower()
    unit, factor = _BASE_UNITS.get(spelling, _NO_UNIT)
    name = counter.name[:_MAX_WORDS_SIZE].replace("I/O", "IO")
    words = re.findall("[a-z0-9]+", _CAMEL_CASE_BREAK.sub(" ", name).lower())
    if unit:
        words = [word for word in words if word not in (unit, units.lower())]
    if not counter.absolute and words[-1:] == ["total"]:
        words.pop()
    if not words or words[0] in _RESERVED_FIRST_WORDS or _MISLEADING_WORD.fullmatch(f"_{words[0]}"):
        words.insert(0, "custom")
    if unit or words[-1] in _RESERVED_LAST_WORDS:
        words.append(unit or "value")
    return _MISLEADING_WORD.sub(r"\1", "_".join(["profiling", *words])), factor


def label_value(value: object) -> str:
    """A label's text. A long one is cut, and a checksum keeps it distinct."""
    text = str(value)
    if len(text) <= _MAX_LABEL:
        return text
    return f"{text[:_MAX_LABEL]}…{zlib.crc32(text.encode()):08x}"
