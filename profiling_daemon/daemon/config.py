"""The daemon's settings, and the TOML file that holds them."""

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
_MAX_FILE_SIZE = 1 << 20


def nearest(word: str, choices: Collection[str]) -> str:
    """The end of a sentence that says what is valid."""
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def _typed(value: object, kind: type[T], expected: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r} is not {expected}")
    return value


def _ranged(
    parse: Callable[[Any], float], low: float, high: float, show: Callable[[float], str]
) -> Callable[..., Any]:
    def check(value: object) -> float:
        if not low <= (number := parse(value)) <= high:
            raise ValueError(
                f"{value!r} is out of range; the nearest valid value is {show(min(max(number, low), high))}"
            )
        return number

    return check


def _count(high: int = 1_000_000) -> Callable[..., Any]:
    return _ranged(lambda value: _typed(value, int, "a whole number without quotes"), 1, high, str)


def _size(low: int, high: int) -> Callable[..., Any]:
    return _ranged(
        lambda value: value if type(value) is int else parse_size(str(value)),
        low,
        high,
        format_size,
    )


def _duration(low: float, high: float) -> Callable[..., Any]:
    return _ranged(
        lambda value: parse_duration(str(value)),
        low,
        high,
        lambda seconds: format_duration(seconds * 1e9),
    )


def _addresses(value: object) -> tuple[Address, ...]:
    texts = value if isinstance(value, list) else [value]
    return tuple(Address.parse(_typed(text, str, "an address in quotes")) for text in texts)


def _level(value: object) -> str:
    if (level := str(value).lower()) not in LEVELS:
        raise ValueError(f"{value!r} is not a log level; {nearest(level, LEVELS)}")
    return level


def _backends(value: object) -> dict[str, dict[str, Any]]:
    expected = "a table; write [backends.NAME] for each plug-in"
    return {
        name: _typed(options, dict, expected)
        for name, options in _typed(value, dict, expected).items()
    }


def _setting(default: T, parse: Callable[[Any], Any]) -> T:
    return field(default_factory=lambda: default, metadata={"parse": parse})


@dataclass(frozen=True, slots=True)
class Limits:
    """`docs/configuration.md` gives each one's reason, and what happens past it."""

    packet_size: int = _setting(1 << 20, _size(4096, 16 << 20))
    counters_per_runtime: int = _setting(
        1024, _count(2000)
    )  # a selection of more would not fit one command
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
    listen: tuple[Address, ...] = _setting((), _addresses)
    runtime_sockets: tuple[Address, ...] = _setting((), _addresses)
    tls: Path | None = _setting(
        None, lambda value: Path(_typed(value, str, "a path in quotes")).expanduser()
    )
    counters_with_timeline: bool = _setting(
        False, lambda value: _typed(value, bool, "true or false, without quotes")
    )
    log_level: str = _setting("info", _level)
    limits: Limits = _setting(
        Limits(), lambda value: _build(Limits, _typed(value, dict, "a table"), "limits.")
    )
    backends: dict[str, dict[str, Any]] = field(default_factory=dict, metadata={"parse": _backends})


_KEYS = [f.name for f in dataclasses.fields(Config)] + [
    f"limits.{f.name}" for f in dataclasses.fields(Limits)
]


def _build(kind: Any, table: dict[str, Any], prefix: str = "") -> Any:
    parsers = {setting.name: setting.metadata["parse"] for setting in dataclasses.fields(kind)}
    values = {}
    for key, value in table.items():
        if key not in parsers:
            places = [known for known in _KEYS if known.rpartition(".")[2] == key]
            if places:
                where = "under [limits]" if "." in places[0] else "above the first [table]"
                raise ProfilingError(f"the key {prefix + key!r} is misplaced: it belongs {where}")
            raise ProfilingError(f"unknown key {prefix + key!r}; {nearest(prefix + key, _KEYS)}")
        try:
            values[key] = parsers[key](value)
        except ValueError as error:
            raise ProfilingError(f"{prefix}{key}: {error}") from None
    return kind(**values)


def load(path: Path) -> Config:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_SIZE + 1)
        if len(text) > _MAX_FILE_SIZE:
            raise ProfilingError(f"it is larger than {format_size(_MAX_FILE_SIZE)}")
        config: Config = _build(Config, tomllib.loads(text))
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
    return dataclasses.replace(config, tls=config.tls and path.absolute().parent / config.tls)
