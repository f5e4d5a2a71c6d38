"""Reads the daemon's settings from a TOML file.

Each setting is a field of `Config` or `Limits`, declared with its default and its parser. A parser
takes the value from the file, and returns the setting or raises `ValueError`. To add one, add a
field here, a row to `docs/configuration.md`, and a line to `systemd/config.toml`.
"""

import dataclasses
import difflib
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from profiling_daemon.address import Address
from profiling_daemon.daemon.logs import LEVELS
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration, format_size, parse_duration, parse_size

T = TypeVar("T")
_Parser = Callable[[object], Any]
_MAX_FILE_SIZE = 1 << 20


def nearest(word: str, choices: Collection[str]) -> str:
    """Returns advice to end an error message with: the closest choice, or else all of them."""
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def _typed(value: object, kind: type[T], expected: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r} is not {expected}")
    return value


def _within(
    parse: Callable[[object], float], low: float, high: float, show: Callable[[float], str]
) -> _Parser:
    """Adds a check of the range to a number's parser. `show` formats a bound for the error."""

    def parse_and_check(value: object) -> float:
        number = parse(value)
        if not low <= number <= high:
            bound = show(min(max(number, low), high))
            raise ValueError(f"{value!r} is out of range; the nearest valid value is {bound}")
        return number

    return parse_and_check


def _count(high: int = 1_000_000) -> _Parser:
    def parse(value: object) -> int:
        return _typed(value, int, "a whole number without quotes")

    return _within(parse, 1, high, str)


def _size(low: int, high: int) -> _Parser:
    """Makes a parser of bytes, given as a number or as a text such as "16MiB"."""

    def parse(value: object) -> int:
        return value if type(value) is int else parse_size(str(value))

    return _within(parse, low, high, format_size)


def _duration(low: float, high: float) -> _Parser:
    """Makes a parser of seconds, given as a text such as "10ms"."""

    def parse(value: object) -> float:
        return parse_duration(str(value))

    return _within(parse, low, high, lambda seconds: format_duration(seconds * 1e9))


def _boolean(value: object) -> bool:
    return _typed(value, bool, "true or false, without quotes")


def _path(value: object) -> Path:
    return Path(_typed(value, str, "a path in quotes")).expanduser()


def _addresses(value: object) -> tuple[Address, ...]:
    texts = value if isinstance(value, list) else [value]
    return tuple(Address.parse(_typed(text, str, "an address in quotes")) for text in texts)


def _level(value: object) -> str:
    level = str(value).lower()
    if level not in LEVELS:
        raise ValueError(f"{value!r} is not a log level; {nearest(level, LEVELS)}")
    return level


def _backends(value: object) -> dict[str, dict[str, Any]]:
    expected = "a table; write [backends.NAME] for each plug-in"
    return {
        name: _typed(options, dict, expected)
        for name, options in _typed(value, dict, expected).items()
    }


def _limits(value: object) -> "Limits":
    return _parse_table(Limits, _typed(value, dict, "a table"), prefix="limits.")


def _setting(default: T, parse: _Parser) -> T:
    """Declares a field that the file may set."""
    return field(default_factory=lambda: default, metadata={"parse": parse})


@dataclass(frozen=True, slots=True)
class Limits:
    """The `[limits]` table, in bytes and seconds. `docs/configuration.md` explains each."""

    packet_size: int = _setting(1 << 20, _size(4096, 16 << 20))
    # A selection of more than 2000 counters would not fit one command.
    counters_per_runtime: int = _setting(1024, _count(2000))
    structure_per_runtime: int = _setting(32 << 20, _size(4096, 1 << 30))
    runtimes: int = _setting(1024, _count())
    runtimes_per_user: int = _setting(256, _count())
    runtime_memory: int = _setting(512 << 20, _size(64 << 10, 1 << 40))
    user_share: int = _setting(50, _count(100))  # in percent
    clients: int = _setting(64, _count())
    handshake_time: float = _setting(10.0, _duration(0.1, 3600))
    shortest_period: float = _setting(0.001, _duration(0.001, 60))
    client_queue: int = _setting(16 << 20, _size(64 << 10, 4 << 30))
    client_backlog: int = _setting(64 << 20, _size(64 << 10, 4 << 30))
    flight_recorder: int = _setting(32 << 20, _size(0, 4 << 30))
    backend_time: float = _setting(5.0, _duration(0.1, 3600))
    log_lines_per_minute: int = _setting(120, _count())


@dataclass(frozen=True, slots=True)
class Config:
    """All of the daemon's settings."""

    listen: tuple[Address, ...] = _setting((), _addresses)
    runtime_sockets: tuple[Address, ...] = _setting((), _addresses)
    tls: Path | None = _setting(None, _path)
    counters_with_timeline: bool = _setting(False, _boolean)
    name_neighbours: bool = _setting(True, _boolean)
    log_level: str = _setting("info", _level)
    limits: Limits = _setting(Limits(), _limits)
    # Each plug-in's options, by its name.
    backends: dict[str, dict[str, Any]] = field(default_factory=dict, metadata={"parse": _backends})


_Table = TypeVar("_Table", Config, Limits)
_TOP_KEYS = [setting.name for setting in dataclasses.fields(Config)]
_LIMIT_KEYS = [setting.name for setting in dataclasses.fields(Limits)]


def _unknown_key_error(key: str, prefix: str) -> ProfilingError:
    name = prefix + key
    if key in _TOP_KEYS:
        return ProfilingError(f"the key {name!r} is misplaced: it belongs above the first [table]")
    if key in _LIMIT_KEYS:
        return ProfilingError(f"the key {name!r} is misplaced: it belongs under [limits]")
    known = _TOP_KEYS + [f"limits.{limit}" for limit in _LIMIT_KEYS]
    return ProfilingError(f"unknown key {name!r}; {nearest(name, known)}")


def _parse_table(kind: type[_Table], table: dict[str, Any], prefix: str = "") -> _Table:
    """Parses one table of the file. `prefix` goes before its keys in error messages."""
    parsers = {setting.name: setting.metadata["parse"] for setting in dataclasses.fields(kind)}
    settings = {}
    for key, value in table.items():
        if key not in parsers:
            raise _unknown_key_error(key, prefix)
        try:
            settings[key] = parsers[key](value)
        except ValueError as error:
            raise ProfilingError(f"{prefix}{key}: {error}") from None
    return kind(**settings)


def load(path: Path) -> Config:
    """Reads a configuration file, or raises a `ProfilingError` that says how to mend it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_SIZE + 1)
        if len(text) > _MAX_FILE_SIZE:
            raise ProfilingError(f"it is larger than {format_size(_MAX_FILE_SIZE)}")
        config = _parse_table(Config, tomllib.loads(text))
    except OSError as error:
        raise ProfilingError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ProfilingError(
            f"{path} is not UTF-8 text, which TOML must be; save it as UTF-8"
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ProfilingError(f"{path} is not valid TOML: {error}") from None
    except ProfilingError as error:
        raise ProfilingError(f"{path}: {error}") from None
    if config.tls is None:
        return config
    # A relative path starts from the file's folder.
    return dataclasses.replace(config, tls=path.absolute().parent / config.tls)
