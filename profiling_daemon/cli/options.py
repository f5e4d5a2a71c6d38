"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from profiling_daemon.address import CLIENT_VARIABLE, TLS_VARIABLE, Address
from profiling_daemon.quantities import parse_duration, parse_offset

if TYPE_CHECKING:
    from profiling_daemon.analysis.model import Selection

T = TypeVar("T")
_SHORTEST_PERIOD_SECONDS = 1e-6
_LONGEST_PERIOD_SECONDS = 3600


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser so that the user sees its `ValueError`, whose message Typer would replace."""

    def parser(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


def duration_option(help: str) -> Any:
    return typer.Option(parser=checked(parse_duration), metavar="DURATION", help=help)


def number_option(least: int, most: int | None, metavar: str, help: str) -> Any:
    """A whole number within limits. Typer's own `min` and `max` put a formula into the help."""
    limits = f"of {least} or more" if most is None else f"from {least} to {most}"

    def parse(given: str | int) -> int:
        text = str(given).strip()  # a default comes as a number
        if text.isdecimal() and int(text) >= least and (most is None or int(text) <= most):
            return int(text)
        raise ValueError(f"{text!r} is not a whole number {limits}")

    return typer.Option(parser=checked(parse), metavar=metavar, help=help)


def address_option(*names: str, help: str, envvar: str | None = None) -> Any:
    return typer.Option(
        *names, parser=checked(Address.parse), metavar="ADDRESS", help=help, envvar=envvar
    )


def _parse_period(text: str) -> float:
    seconds = parse_duration(text)
    if not _SHORTEST_PERIOD_SECONDS <= seconds <= _LONGEST_PERIOD_SECONDS:
        raise ValueError(f"{text!r} is out of range: a period is between 1us and 1h")
    return seconds


Connect = Annotated[
    Address | None,
    address_option(
        "--connect",
        help="The daemon: unix:PATH, tcp:HOST:PORT or tls:HOST:PORT. "
        "By default your own, then the system's.",
        envvar=CLIENT_VARIABLE,
    ),
]
Tls = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", envvar=TLS_VARIABLE, help="The client's certificates, from `certs`."
    ),
]
Period = Annotated[
    float,
    typer.Option(
        parser=checked(_parse_period),
        metavar="DURATION",
        help="Time between samples, such as 10ms or 2s.",
    ),
]
Duration = Annotated[float | None, duration_option("Stop after this long, such as 30s or 5m.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the output if it exists.")]
CaptureFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A capture from `record`, `run` or Arm NN itself.")
]
ProfileFile = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="A capture, or a JSON profile from Arm NN or ONNX Runtime."
    ),
]
Skip = Annotated[
    int | None, number_option(0, None, "N", "Leave out each network's first N inferences.")
]
From = Annotated[
    int | None,
    typer.Option(
        "--from",
        parser=checked(parse_offset),
        metavar="DURATION",
        help="Begin this long after the capture's start, such as 2s.",
    ),
]
To = Annotated[
    int | None,
    typer.Option(
        parser=checked(parse_offset),
        metavar="DURATION",
        help="End this long after the capture's start.",
    ),
]


def selection_of(skip: int | None, from_ns: int | None, to_ns: int | None) -> "Selection":
    from profiling_daemon.analysis.model import Selection

    try:
        return Selection(skip or 0, from_ns or 0, to_ns)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--to'") from None


def as_typed(text: str) -> Any:
    """A default value as a user would type it, which the help shows and the option then parses."""
    return text
