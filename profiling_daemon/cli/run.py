"""`run`: one program, recorded from its start to its end."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from profiling_daemon.address import (
    RUN_VARIABLE,
    RUNTIME_VARIABLE,
    TIMELINE_VARIABLE,
    Address,
    runtime_address,
    user_address,
)
from profiling_daemon.cli import loop
from profiling_daemon.cli.launch import open_or_start
from profiling_daemon.cli.notices import notice
from profiling_daemon.cli.output import drafted
from profiling_daemon.cli.text import say, silence_stdout
from profiling_daemon.client.events import Event
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.errors import CaptureError, ProfilingError
from protocol.extension import Refusal, Scope

_PERIOD = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell
_NO_RUNTIME = (
    "no runtime connected. An Arm NN program must set CreationOptions.m_ProfilingOptions.m_EnableProfiling, "
    "and a Python program must make a profiling_daemon.Runtime()"
)


class _NotStartedError(ProfilingError):
    def __init__(self, program: str, cause: str | None, status: int) -> None:
        super().__init__(f"cannot run {program}: {cause}")
        self.status = status


def run(command: list[str], output: Path | None, force: bool, address: Address | None, tls: Path | None) -> int:
    with tempfile.TemporaryDirectory(prefix="profiling-daemon-") as scratch:
        path = output or Path(scratch, "run.capture")
        try:
            status = loop.run(_record(command, path, force, address, tls))
        except _NotStartedError as error:
            say(f"error: {error}")
            return error.status
        if path.is_file():
            try:
                _report(path)
            except BrokenPipeError:
                silence_stdout()
            if output:
                say(f"saved {output}")
        else:
            say(f"there is no report, since {output} cannot be read back")
    return status


def _find(program: str) -> Path:
    if found := shutil.which(program):
        return Path(found)
    if "/" in program and os.path.exists(program):
        raise _NotStartedError(program, "it is not executable", _NOT_EXECUTABLE)
    raise _NotStartedError(program, "there is no such program", _NOT_FOUND)


def _report(path: Path) -> None:
    from profiling_daemon.analysis.report import NO_TIMELINE, document
    from profiling_daemon.cli.report import read, show, warn_of_losses

    result = document(read(path))
    if not result["runtimes"]:
        warn_of_losses(result)
        return say(_NO_RUNTIME)
    if NO_TIMELINE in result["notes"]:
        result["notes"].remove(NO_TIMELINE)
        result["notes"].append("No inference was recorded. If some ran, set m_TimelineEnabled in the program.")
    return show(result)


async def _record(command: list[str], path: Path, force: bool, address: Address | None, tls: Path | None) -> int:
    """The file takes its name only once the program has started, so that a failure replaces nothing."""

    def tell(event: Event) -> None:
        if not isinstance(event, Refusal) and (message := notice(link, event)):  # the report has the refusals
            say(message)

    try:
        runtime_socket = runtime_address()
    except ValueError as error:
        raise ProfilingError(f"{RUNTIME_VARIABLE}: {error}") from None
    program = None
    token = secrets.token_hex(8)
    scope = Scope(os.getpid(), descendants=True, run_token=token)
    try:
        async with contextlib.AsyncExitStack() as stack:
            with drafted(path, force, [_find(command[0]), *map(Path, command[1:])]) as draft:
                recorder = Recorder(draft, True, address, tls, scope)
                link = recorder.link
                await open_or_start(link, address or user_address(), runtime_socket)
                await stack.enter_async_context(recorder)
                await recorder.begin((), _PERIOD, activate=True)
                environment = {**os.environ, TIMELINE_VARIABLE: "1"}
                environment[RUN_VARIABLE] = " ".join([*os.environ.get(RUN_VARIABLE, "").split(), token])
                if str(runtime_socket) not in (sockets := (await link.status())["runtime_sockets"]):
                    environment.setdefault(RUNTIME_VARIABLE, sockets[0])
                program = _Program(command, environment)
            recorder.writer.path = path
            await recorder.follow(program.ended, tell)
            for info in link.decoder.runtimes.values():
                say(f"warning: {info.process} (pid {info.pid}) is still running, and is recorded no further")
    except CaptureError as error:
        if program is None:
            raise
        say(f"error: {error}. The program runs on, unrecorded")
    await program.ended.wait()
    return program.status


class _Program:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.ended = asyncio.Event()
        self.status = 0
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # its orphans then stay our descendants
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise _NotStartedError(command[0], error.strerror, _NOT_EXECUTABLE) from None
        running = asyncio.get_running_loop()
        for number in loop.stop_signals():
            running.add_signal_handler(number, self._forward, number)
        running.run_in_executor(None, self._reap).add_done_callback(lambda _: self.ended.set())

    def _reap(self) -> None:
        while (ended := os.wait())[0] != self._process.pid:
            pass
        self._process.returncode = code = os.waitstatus_to_exitcode(ended[1])
        self.status = 128 - code if code < 0 else code
        if code < 0:
            say(f"the program was ended by a signal: {signal.strsignal(-code)}")

    def _forward(self, number: signal.Signals) -> None:
        if self._process.returncode is None and not (number == signal.SIGINT and _in_foreground()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


def _in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the program too."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
