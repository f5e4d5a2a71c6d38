"""Every command's arguments and help. The work is done elsewhere."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from profiling_daemon import __version__
from profiling_daemon.address import Address
from profiling_daemon.cli.options import (
    Capture,
    Connect,
    Duration,
    Force,
    Json,
    Period,
    Tls,
    address_option,
    checked,
    default,
    duration_option,
)
from profiling_daemon.quantities import parse_percentage

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"profiling-daemon {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """See where the time goes in neural networks on Linux, live and from another machine.

    Start with `demo`, or with `run -- ./your_program`.
    """


@app.command()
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
            help="Sample Arm NN's own counters even while its timeline flows. That can abort the program."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Print the settings as JSON, and exit.")
    ] = False,
    until_idle: Annotated[bool, typer.Option("--until-idle", hidden=True)] = False,
) -> None:
    """Run the daemon."""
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
    become_daemon({name: value for name, value in flags.items() if value is not None})


@app.command()
def status(json: Json = False, connect: Connect = None, tls: Tls = None) -> None:
    """Show runtimes, clients and drops."""
    from profiling_daemon.cli import loop, status

    loop.run(status.status(connect, tls, json))


@app.command()
def counters(json: Json = False, connect: Connect = None, tls: Tls = None) -> None:
    """List every counter."""
    from profiling_daemon.cli import loop, status

    loop.run(status.counters(connect, tls, json))


@app.command()
def watch(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN", help="Case-blind globs on `name` or `category/name`. By default all."
        ),
    ] = None,
    period: Period = default("1s"),
    duration: Duration = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Stream counter values, following runtimes as they come."""
    from profiling_daemon.cli import loop, watch

    loop.run(watch.watch(connect, tls, tuple(patterns or ()), period, duration, json))


@app.command()
def top(period: Period = default("1s"), connect: Connect = None, tls: Tls = None) -> None:
    """Show runtimes, their slowest layers and the machine, live."""
    from profiling_daemon.cli import loop, top

    loop.run(top.top(connect, tls, period))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="The program and its arguments.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Keep the capture in this file."),
    ] = None,
    force: Force = False,
    no_timeline: Annotated[
        bool,
        typer.Option(
            "--no-timeline", help="Turn no timeline on: record counters, and what flows anyway."
        ),
    ] = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Run a program with its timeline on, and report.

    Only the program and its children are touched. A daemon is started if none runs. The exit status is the program's.

    \b
    Arm NN's timeline has risks for the program, which --no-timeline avoids:
    - inferences of about 1 ms or less can throw BufferExhaustion;
    - turning it on while a network loads crashes about 1 run in 100
      (setting m_TimelineEnabled in the program avoids that);
    - a network of about 500 layers or more fails to load;
    - the asynchronous Execute aborts at its 16th inference, unless the
      daemon has turned the timeline off by then, as it tries to;
    - a layer name that is not ASCII makes LoadNetwork fail;
    - after 15 networks are unloaded, every load and inference fails.
    """
    from profiling_daemon.cli import run

    raise typer.Exit(run.run(run.Request(command, output, force, not no_timeline, connect, tls)))


@app.command()
def record(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The capture to write.")
    ],
    counter: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Counters to save; repeatable. By default all."),
    ] = None,
    period: Period = default("100ms"),
    timeline: Annotated[
        bool,
        typer.Option("--timeline", help="Also turn timelines on. `run --help` lists the risks."),
    ] = False,
    pid: Annotated[
        int | None,
        typer.Option(min=1, max=2**32 - 1, metavar="PID", help="Only this process's runtimes."),
    ] = None,
    duration: Duration = None,
    last: Annotated[
        float | None, duration_option("Save this much of the recent past, and exit.")
    ] = None,
    force: Force = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Save counters and every flowing timeline to a file."""
    if last and (timeline or duration or counter):
        raise typer.BadParameter(
            "--last saves what has already flowed; it takes no --timeline, --duration or --counter"
        )
    from profiling_daemon.cli import loop, record
    from profiling_daemon.client.recorder import Recorder
    from protocol.extension import Scope

    recorder = Recorder(output, force, connect, tls, Scope(pid or 0))
    if last:
        loop.run(record.save_past(recorder, last))
    else:
        loop.run(record.record(recorder, tuple(counter or ()), period, timeline, pid, duration))


@app.command()
def report(
    file: Capture,
    json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write one self-contained page.")
    ] = None,
    force: Force = False,
) -> None:
    """Show where the time went, by layer."""
    from profiling_daemon.cli import report

    report.report(file, json, html, force)


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The capture to compare against.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The capture to judge.")],
    fail_over: Annotated[
        float | None,
        typer.Option(
            parser=checked(parse_percentage),
            metavar="PERCENT",
            help="Exit 3 if a median grew by more than this, such as 10%, and by more than the runs' own noise.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Compare two captures, layer by layer."""
    from profiling_daemon.cli import diff

    raise typer.Exit(diff.diff(old, new, fail_over, json))


class Format(StrEnum):
    PERFETTO = "perfetto"
    CSV = "csv"
    PARQUET = "parquet"


@app.command()
def export(
    file: Capture,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help="The file to write.")
    ],
    format: Annotated[
        Format | None,
        typer.Option(
            help="By default csv or parquet if OUT ends that way, and otherwise perfetto."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Convert a capture for Perfetto, a spreadsheet or a query engine."""
    if str(output) == "-":
        raise typer.BadParameter("for standard output, give -o /dev/stdout")
    if output.suffix.lower() == ".json" and not format:
        raise typer.BadParameter(
            "no export is JSON. End OUT in .pftrace, .csv or .parquet, or see `report --json`"
        )
    from profiling_daemon.cli import export

    by_suffix = {".csv": Format.CSV, ".parquet": Format.PARQUET}.get(
        output.suffix.lower(), Format.PERFETTO
    )
    export.export(file, output, format or by_suffix, force)


@app.command()
def dump(file: Capture) -> None:
    """List a capture's packets and timeline records."""
    from profiling_daemon.cli import dump

    dump.dump(file)


@app.command()
def metrics(
    listen: Annotated[
        Address,
        typer.Option(
            parser=checked(Address.parse_endpoint),
            metavar="HOST:PORT",
            help="Where Prometheus scrapes.",
        ),
    ] = default("127.0.0.1:9464"),
    linger: Annotated[
        float, duration_option("How long a departed runtime's totals stay.")
    ] = default("5m"),
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Serve counters and latencies to Prometheus.

    It samples every second, and never turns a timeline on.
    """
    from profiling_daemon.cli import loop, metrics

    loop.run(metrics.serve(listen, linger, connect, tls))


@app.command()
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
        int, typer.Option(min=1, max=3650, metavar="N", help="How long they are valid.")
    ] = 825,
    force: Force = False,
) -> None:
    """Make the certificates for tls: addresses."""
    if not host and not client:
        raise typer.BadParameter(
            "give --host for a daemon's certificate, or --client for a client's"
        )
    from profiling_daemon.cli import certs

    certs.certs(directory, host or [], client, days, force)


@app.command()
def demo(
    duration: Annotated[float, duration_option("How long the pipeline runs.")] = default("5s"),
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="For the files. By default a temporary one."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Take a tour that needs no Arm NN."""
    from profiling_daemon.cli import demo

    demo.demo(duration, output, force)
