"""The commands that get a user started: the daemon, its certificates and the tour."""

from pathlib import Path
from typing import Annotated

import typer

from profiling_daemon.address import Address
from profiling_daemon.cli.options import (
    Force,
    address_option,
    as_typed,
    duration_option,
    number_option,
)


def serve(
    listen: Annotated[
        list[Address] | None,
        address_option(help="Where clients connect; repeatable. By default a private socket."),
    ] = None,
    runtime_socket: Annotated[
        list[Address] | None,
        address_option(
            help="Where runtimes connect; repeatable. By default Arm NN's, unix:@gatord_namespace."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML; flags override them.")
    ] = None,
    tls: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The daemon's certificates, from `certs`.")
    ] = None,
    counters_with_timeline: Annotated[
        bool | None,
        typer.Option(
            help="Sample Arm NN's own counters even while its timeline flows. "
            "That can abort the program."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Print the settings as JSON, and exit.")
    ] = False,
    until_idle: Annotated[bool, typer.Option("--until-idle", hidden=True)] = False,
) -> None:
    """Run the daemon.

    Examples:
        profiling-daemon serve
        profiling-daemon serve --listen tls:0.0.0.0:7700 --tls certs/board.local
    """
    from profiling_daemon.cli.serve import become_daemon

    flags = {
        "listen": [str(address) for address in listen or ()] or None,
        "runtime_socket": [str(address) for address in runtime_socket or ()] or None,
        "config": config and str(config),
        "tls": tls and str(tls),
        "counters_with_timeline": counters_with_timeline,
        "check": check or None,
        "until_idle": until_idle or None,
    }
    # A flag that was not given is None here, and must not override the settings file.
    become_daemon({name: value for name, value in flags.items() if value is not None})


def certs(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where the files go. Its authority is reused.")
    ],
    host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name or IP address by which clients reach one daemon; repeatable.",
        ),
    ] = None,
    client: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Make a client's certificate. The first run makes `client`."
        ),
    ] = None,
    days: Annotated[
        int, number_option(1, 3650, "N", "How long they are valid, up to 3650 days.")
    ] = 825,
    force: Force = False,
) -> None:
    """Make the certificates for tls: addresses.

    Examples:
        profiling-daemon certs certs --host board.local
        profiling-daemon certs certs --client alice
    """
    if not host and not client:
        raise typer.BadParameter(
            "give --host for a daemon's certificate, or --client for a client's"
        )
    from profiling_daemon.cli import certs

    certs.certs(directory, host or [], client, days, force)


def demo(
    duration: Annotated[float, duration_option("How long the pipeline runs.")] = as_typed("5s"),
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="For the files. By default a temporary one."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Take a tour that needs no model or framework.

    Examples:
        profiling-daemon demo --duration 10s -o tour
    """
    from profiling_daemon.cli import demo

    demo.demo(duration, output, force)
