"""The commands that start a program to be profiled, or make a capture."""

from pathlib import Path
from typing import Annotated

import typer

from profiling_daemon.cli.options import (
    Connect,
    Duration,
    Force,
    Period,
    Tls,
    as_typed,
    duration_option,
    number_option,
)

Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND", help="The program and its arguments.")
]


def run(
    command: Command,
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
    no_adapters: Annotated[
        bool,
        typer.Option("--no-adapters", help="Leave Python's frameworks, and PYTHONPATH, alone."),
    ] = False,
    hide_command: Annotated[
        bool,
        typer.Option(
            "--hide-command",
            help="Keep the command line, with any secret in it, out of the capture.",
        ),
    ] = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Profile a PyTorch, ONNX Runtime, LiteRT or Arm NN program.

    \b
    With no edit, in any Python 3.11 or later that the command starts:
    - PyTorch: each inference, and each module in it;
    - ONNX Runtime: each run, and the nodes of some;
    - LiteRT: each invocation;
    - pyarmnn: each inference, and each layer.
    Also Arm NN programs that set m_EnableProfiling, and the spans of a
    Python program that makes a profiling_daemon.Runtime().

    Only the program and its children are touched. A daemon is started if none runs. The report
    follows the program's end, and the exit status is the program's.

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

    Examples:
        profiling-daemon run -- python app.py
        profiling-daemon run -o first.capture -- ./classifier --model net.tflite
    """
    from profiling_daemon.cli import run

    request = run.Request(
        command,
        output,
        force,
        timeline=not no_timeline,
        adapters=not no_adapters,
        saves_command=not hide_command,
        address=connect,
        tls=tls,
    )
    raise typer.Exit(run.run(request))


def exec(
    command: Command,
    timeline: Annotated[
        bool,
        typer.Option(
            "--timeline", help="Record layers from the start, without waiting for a client to ask."
        ),
    ] = False,
) -> None:
    """Become a service's program, with its frameworks profiled.

    PyTorch, ONNX Runtime and LiteRT then show in `top`, `record` and `metrics`, whenever a daemon
    runs. The program keeps this process's id, signals and descriptors. No daemon is started, and
    nothing is recorded or printed.

    Examples:
        profiling-daemon exec -- python -m camera
    """
    from profiling_daemon.cli.become import become

    raise typer.Exit(become(command, timeline))


def record(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The capture to write.")
    ],
    counter: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Counters to save; repeatable. By default all."),
    ] = None,
    period: Period = as_typed("100ms"),
    timeline: Annotated[
        bool,
        typer.Option("--timeline", help="Also turn timelines on. `run --help` lists the risks."),
    ] = False,
    pid: Annotated[
        int | None,
        number_option(1, 2**32 - 1, "PID", "Only this process's runtimes."),
    ] = None,
    duration: Duration = None,
    last: Annotated[
        float | None, duration_option("Save this much of the recent past, and exit.")
    ] = None,
    force: Force = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Save counters and every flowing timeline to a file.

    Examples:
        profiling-daemon record -o busy.capture --timeline --duration 30s
        profiling-daemon record -o spike.capture --last 10s
    """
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
