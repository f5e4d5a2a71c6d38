"""The commands that start a program to be profiled, or make a capture."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from profiling_daemon.cli.options import (
    Connect,
    Duration,
    Force,
    Period,
    Tls,
    as_typed,
    checked,
    duration_option,
    number_option,
)
from profiling_daemon.quantities import parse_duration, parse_offset

Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND", help="The program and its arguments.")
]
NoAdapters = Annotated[
    bool, typer.Option("--no-adapters", help="Leave Python's frameworks, and PYTHONPATH, alone.")
]
HideCommand = Annotated[
    bool,
    typer.Option(
        "--hide-command", help="Keep the command line, with any secret in it, out of the capture."
    ),
]

_DEFAULT_BEFORE_NS = 5 * 10**9
_DEFAULT_AFTER_NS = 2 * 10**9
_DEFAULT_KEEP = 100
_LONGEST_MARGIN_NS = 600 * 10**9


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
    no_adapters: NoAdapters = False,
    hide_command: HideCommand = False,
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
        profiling-daemon run -o first.capture -- ./classifier --inferences 200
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


@dataclass(frozen=True, slots=True)
class _Slowness:
    """`--slower-than`, as the fields of a `Threshold`, whose module is too slow to import here."""

    ns: int | None = None
    times: float | None = None


def _parse_slowness(text: str) -> _Slowness:
    multiple = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)x", text.strip().lower())
    if multiple and float(multiple[1]) > 1:
        return _Slowness(times=float(multiple[1]))
    with contextlib.suppress(ValueError):
        return _Slowness(ns=max(round(parse_duration(text) * 1e9), 1))
    raise ValueError(f"{text!r} is neither a duration such as 100ms nor a multiple above 1x")


def _parse_margin(text: str) -> int:
    with contextlib.suppress(ValueError):
        if parse_offset(text) <= _LONGEST_MARGIN_NS:
            return parse_offset(text)
    raise ValueError(f"{text!r} is not a duration from 0s to 10m")


def _margin_option(help: str) -> Any:
    return typer.Option(parser=checked(_parse_margin), metavar="DURATION", help=help)


def record(
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="The capture to write. With --slower-than, a folder for captures.",
        ),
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
    slower_than: Annotated[
        _Slowness | None,
        typer.Option(
            parser=checked(_parse_slowness),
            metavar="LIMIT",
            help="Save only the time around each inference that takes longer than this: "
            "a duration such as 100ms, or a multiple of the recent median such as 5x.",
        ),
    ] = None,
    before: Annotated[
        int | None, _margin_option("Time to save before a slow inference. By default 5s.")
    ] = None,
    after: Annotated[
        int | None, _margin_option("Time to save after a slow inference. By default 2s.")
    ] = None,
    keep: Annotated[
        int | None,
        number_option(1, None, "N", "Keep this many captures of slow inferences. By default 100."),
    ] = None,
    force: Force = False,
    connect: Connect = None,
    tls: Tls = None,
) -> None:
    """Save counters and every flowing timeline to a file.

    With --slower-than it runs until it is stopped, saves a capture around each slow inference,
    and prints a line with the cause and the file.

    Examples:
        profiling-daemon record -o busy.capture --timeline --duration 30s
        profiling-daemon record -o spike.capture --last 10s
        profiling-daemon record -o spikes --slower-than 5x --timeline
    """
    if last and (timeline or duration or counter):
        raise typer.BadParameter(
            "--last saves what has already flowed; it takes no --timeline, --duration or --counter"
        )
    if slower_than and (last or force):
        raise typer.BadParameter(
            "--slower-than saves new files from now on; it takes no --last or --force"
        )
    if not slower_than and (before, after, keep) != (None, None, None):
        raise typer.BadParameter("--before, --after and --keep need --slower-than")
    from profiling_daemon.cli import loop, record
    from profiling_daemon.client.recorder import Recorder
    from protocol.extension import Scope

    patterns = tuple(counter or ())
    scope = Scope(pid or 0)
    if slower_than:
        from profiling_daemon.analysis.causes.live import Threshold
        from profiling_daemon.analysis.spikes.watch import Trigger
        from profiling_daemon.cli.record_spikes import SpikeRecorder
        from profiling_daemon.cli.spike_folder import SpikeFolder

        trigger = Trigger(
            Threshold(slower_than.ns, slower_than.times),
            before_ns=_DEFAULT_BEFORE_NS if before is None else before,
            after_ns=_DEFAULT_AFTER_NS if after is None else after,
        )
        folder = SpikeFolder(output, keep or _DEFAULT_KEEP)
        spike_recorder = SpikeRecorder(folder, trigger, connect, tls, scope)
        loop.run(spike_recorder.run(patterns, period, timeline, duration))
    elif last:
        loop.run(record.save_past(Recorder(output, force, connect, tls, scope), last))
    else:
        recorder = Recorder(output, force, connect, tls, scope)
        loop.run(record.record(recorder, patterns, period, timeline, pid, duration))
