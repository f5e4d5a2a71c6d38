"""The commands that show what a running daemon sees."""

from typing import Annotated

import typer

from profiling_daemon.address import Address
from profiling_daemon.cli.options import (
    Connect,
    Duration,
    Json,
    Period,
    Tls,
    as_typed,
    checked,
    duration_option,
)


def status(json: Json = False, connect: Connect = None, tls: Tls = None) -> None:
    """Show runtimes, clients and drops.

    Examples:
        profiling-daemon status
        profiling-daemon status --json --connect unix:/tmp/board.sock
    """
    from profiling_daemon.cli import loop, status

    loop.run(status.status(connect, tls, json))


def counters(json: Json = False, connect: Connect = None, tls: Tls = None) -> None:
    """List every counter.

    Examples:
        profiling-daemon counters
    """
    from profiling_daemon.cli import loop, status

    loop.run(status.counters(connect, tls, json))


def watch(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN", help="Case-blind globs on `name` or `category/name`. By default all."
        ),
    ] = None,
    period: Period = as_typed("1s"),
    duration: Duration = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Stream counter values, following runtimes as they come.

    Examples:
        profiling-daemon watch 'CPU*' 'Memory used' --period 100ms
        profiling-daemon watch --json --duration 30s
    """
    from profiling_daemon.cli import loop, watch

    loop.run(watch.watch(connect, tls, tuple(patterns or ()), period, duration, json))


def top(period: Period = as_typed("1s"), connect: Connect = None, tls: Tls = None) -> None:
    """Show runtimes, their slowest layers and the machine, live.

    Examples:
        profiling-daemon top
        profiling-daemon top --connect tls:board.local:7700 --tls certs/client
    """
    from profiling_daemon.cli import loop
    from profiling_daemon.cli.top import app

    loop.run(app.top(connect, tls, period))


def metrics(
    listen: Annotated[
        Address,
        typer.Option(
            parser=checked(Address.parse_endpoint),
            metavar="HOST:PORT",
            help="Where Prometheus scrapes.",
        ),
    ] = as_typed("127.0.0.1:9464"),
    linger: Annotated[
        float, duration_option("How long a departed runtime's totals stay.")
    ] = as_typed("5m"),
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Serve counters and latencies to Prometheus.

    It samples every second, and never turns a timeline on.

    Examples:
        profiling-daemon metrics --listen 0.0.0.0:9464
    """
    from profiling_daemon.cli import loop, metrics

    loop.run(metrics.serve(listen, linger, connect, tls))
