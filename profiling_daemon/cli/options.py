"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from profiling_daemon.address import CLIENT_VARIABLE, TLS_VARIABLE, Address
from profiling_daemon.quantities import parse_duration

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


def as_typed(text: str) -> Any:
    """A default value as a user would type it, which the help shows and the option then parses."""
    return text
