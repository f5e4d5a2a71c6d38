"""`run`: one program, recorded from its start to its end.

The steps are to reach a daemon (`launch.py`), subscribe, start the program (`program.py`), record
until it ends, and report. Subscribing comes first, so that the program's first inference is seen.
The daemon tells the program's runtimes from others by their descent from this process, or by a
token in their environment.

Once the program has started, no failure of ours stops it or changes its exit status.
"""

import os
import secrets
import signal
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from profiling_daemon.address import RUN_VARIABLE, TIMELINE_VARIABLE, Address
from profiling_daemon.cli import hook, loop
from profiling_daemon.cli.executable import NotStartedError, find
from profiling_daemon.cli.inheritance import Inheritance
from profiling_daemon.cli.launch import reach_daemon
from profiling_daemon.cli.notices import notice
from profiling_daemon.cli.output import check_not_input
from profiling_daemon.cli.program import PASSED_ON, Program
from profiling_daemon.cli.text import say, silence_stdout
from profiling_daemon.client.events import StreamEvent
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.errors import CaptureError
from protocol.extension import Refusal, RuntimeInfo, Scope

PERIOD = 0.1  # seconds between samples
_NO_INFERENCE = "No inference was recorded."
_NO_ARMNN_INFERENCE = f"{_NO_INFERENCE} If some ran, set m_TimelineEnabled in the program."
_TIMELINE_LEFT_OFF = "No inference was recorded, because of --no-timeline."


@dataclass(frozen=True, slots=True)
class Request:
    """What the user asked `run` to do."""

    command: list[str]
    output: Path | None
    force: bool
    timeline: bool
    adapters: bool
    saves_command: bool
    address: Address | None
    tls: Path | None


@dataclass(frozen=True, slots=True)
class _Outcome:
    returncode: int  # negative for a signal
    capture: Path
    timelines: list[RuntimeInfo]  # each runtime as it last was with its timeline on

    @property
    def status(self) -> int:
        """The exit status, as a shell would give it."""
        return 128 - self.returncode if self.returncode < 0 else self.returncode


def run(request: Request) -> int:
    """Runs and reports on the program. Returns its exit status, as a shell would give it."""
    inheritance = prepare_to_start(request.adapters)
    stop_signals = [number for number in loop.stop_signals() if number not in inheritance.ignored]
    try:
        with tempfile.TemporaryDirectory(prefix="profiling-daemon-") as scratch:
            outcome = loop.run(_record(request, inheritance, Path(scratch)), stop_signals)
            _conclude(request, outcome)
    except NotStartedError as error:
        say(f"error: {error}")
        return error.status
    except KeyboardInterrupt:
        die_of_interrupt()
    if outcome.returncode == -signal.SIGINT:
        die_of_interrupt()
    return outcome.status


def prepare_to_start(adapters: bool) -> Inheritance:
    """Readies this process to wait for programs, and returns what they are to inherit."""
    inheritance = Inheritance.read()
    if adapters:
        environment = hook.added_to(inheritance.environment)
    else:
        environment = hook.removed_from(inheritance.environment)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, Linux discards exit statuses
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    return replace(inheritance, environment=environment)


def new_scope() -> tuple[Scope, dict[str, str]]:
    """The scope of one run, and the variable that puts a program in it."""
    token = secrets.token_hex(8)
    tokens = [*os.environ.get(RUN_VARIABLE, "").split(), token]
    return Scope(os.getpid(), descendants=True, run_token=token), {RUN_VARIABLE: " ".join(tokens)}


def die_of_interrupt() -> NoReturn:
    """Ends this process by SIGINT.

    A shell leaves its loop or script only if the command died of the Ctrl-C. No exit status does.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
    sys.exit(128 + signal.SIGINT)  # pid 1 cannot die of its own signal


async def _record(request: Request, inheritance: Inheritance, scratch: Path) -> _Outcome:
    path = request.output or scratch / "run.capture"
    check_not_input(path, [find(request.command[0]), *map(Path, request.command[1:])])
    scope, membership = new_scope()
    recorder, variables = await reach_daemon(
        lambda address: Recorder(path, request.force, address, request.tls, scope),
        request.address,
        scratch,
    )
    variables |= membership
    if request.timeline:
        variables[TIMELINE_VARIABLE] = "1"
    timelines: dict[int, RuntimeInfo] = {}

    def on_event(event: StreamEvent) -> None:
        if isinstance(event, RuntimeInfo) and event.timeline:
            timelines[event.id] = event
        message = notice(recorder.connection, event)
        if message and not isinstance(event, Refusal):  # the report has the refusals
            say(message)

    program = None
    try:
        async with recorder:
            if request.saves_command:
                recorder.save_command(request.command)
            await recorder.begin((), PERIOD, activate=request.timeline)
            program = Program(request.command, inheritance, variables)
            await recorder.follow(program.ended, on_event, hurry=program.told_to_stop)
            for info in recorder.connection.decoder.runtimes.values():
                who = f"{info.process} (pid {info.pid})"
                say(f"warning: {who} is still running, and is recorded no further")
    except CaptureError as error:
        if program is None:
            raise
        if program.ended.is_set():
            say(f"error: {error}")
        else:
            say(f"error: {error}. The program runs on, unrecorded")
    finally:
        if program is None:
            recorder.writer.discard()
    await program.ended.wait()
    return _Outcome(program.returncode, recorder.writer.location, list(timelines.values()))


def _conclude(request: Request, outcome: _Outcome) -> None:
    """Tells the user how it went. Nothing that fails here changes the exit status."""
    if outcome.returncode < 0:
        say(f"the program was ended by a signal: {signal.strsignal(-outcome.returncode)}")
    if not outcome.capture.is_file():
        say(f"there is no report, since {outcome.capture} cannot be read back")
        return
    try:
        _report(request, outcome)
    except (OSError, CaptureError) as error:
        silence_stdout()
        if not isinstance(error, BrokenPipeError):
            say(f"error: cannot print the report: {error}")
    if request.output:
        say(f"saved {outcome.capture}")


def _report(request: Request, outcome: _Outcome) -> None:
    from profiling_daemon.analysis.report import NO_TIMELINE, ONLY_COUNTED, document
    from profiling_daemon.cli.blame import blame_timeline
    from profiling_daemon.cli.report import read, warn_of_losses
    from profiling_daemon.cli.report_view import show

    result = document(read(outcome.capture))
    if not result["runtimes"]:
        warn_of_losses(result)
        say_what_was_looked_for("run", request.adapters)
        return
    blame = blame_timeline(outcome.status, outcome.timelines, result)
    for advice in {NO_TIMELINE, ONLY_COUNTED}.intersection(result["notes"]):
        result["notes"].remove(advice)
        if not blame:
            result["notes"].append(_why_no_inference(request, result["runtimes"]))
    show(result)
    sys.stdout.flush()
    for line in blame:
        say(line)


def _why_no_inference(request: Request, runtimes: list[dict[str, Any]]) -> str:
    if not request.timeline:
        return _TIMELINE_LEFT_OFF
    has_armnn = any((runtime["software"] or "").startswith("Armnn") for runtime in runtimes)
    return _NO_ARMNN_INFERENCE if has_armnn else _NO_INFERENCE


def say_what_was_looked_for(command: str, adapters: bool) -> None:
    from profiling_daemon.adapters.frameworks import FRAMEWORKS

    frameworks = ", ".join(dict.fromkeys(title for title, _, _ in FRAMEWORKS.values()))
    say(f"no runtime connected. `{command}` looked for:")
    if adapters:
        say(f"- a Python, 3.11 or later, that imports one of: {frameworks}")
        say("  (it cannot get into one that is started with -I, -E or -S, or a new PYTHONPATH)")
    say("- a Python program that makes a profiling_daemon.Runtime()")
    say("- an Arm NN program that sets CreationOptions.m_ProfilingOptions.m_EnableProfiling")
    if not adapters:
        say(f"Because of --no-adapters, it did not look for: {frameworks}")
