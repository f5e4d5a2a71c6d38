"""Records shell commands one after another, each as `run` would, with one daemon for all."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.address import TIMELINE_VARIABLE, Address
from profiling_daemon.cli.compare.shell import ShellCommand
from profiling_daemon.cli.inheritance import Inheritance
from profiling_daemon.cli.launch import reach_daemon
from profiling_daemon.cli.run import PERIOD, new_scope
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import StreamEvent
from profiling_daemon.client.recorder import Recorder
from protocol.extension import RuntimeInfo, Scope

_LEFT_PROCESSES = "left processes running, which were stopped so as not to disturb the next run"


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one run of a command went."""

    returncode: int  # negative for a signal
    output: list[str]  # its last lines
    warnings: list[str]  # each goes on from "the old command"
    runtimes: list[RuntimeInfo]  # each as it last was with its timeline on, if it ever was


@dataclass(frozen=True, slots=True)
class Runner:
    """What all runs have in common."""

    address: Address
    tls: Path | None
    inheritance: Inheritance
    variables: dict[str, str]
    saves_command: bool

    async def record(self, line: str, capture: Path) -> Outcome:
        """Runs a shell command to its end, and writes its capture."""
        scope, membership = new_scope()
        variables = self.variables | membership | {TIMELINE_VARIABLE: "1"}
        runtimes: dict[int, RuntimeInfo] = {}

        def on_event(event: StreamEvent) -> None:
            if isinstance(event, RuntimeInfo) and (event.timeline or event.id not in runtimes):
                runtimes[event.id] = event

        async with Recorder(capture, False, self.address, self.tls, scope) as recorder:
            if self.saves_command:
                recorder.save_command(["sh", "-c", line])
            await recorder.begin((), PERIOD, activate=True)
            async with ShellCommand(line, self.inheritance, variables) as command:
                await recorder.follow(command.ended, on_event)
        if command.left_processes:
            warnings = [_LEFT_PROCESSES]
        else:
            connected = recorder.connection.decoder.runtimes.values()
            warnings = [f"left {info.process} running, unrecorded" for info in connected]
        return Outcome(command.returncode, command.last_lines(), warnings, [*runtimes.values()])


@contextlib.asynccontextmanager
async def held_daemon(
    address: Address | None, tls: Path | None
) -> AsyncIterator[tuple[Address, dict[str, str]]]:
    """Yields a daemon's address, and the variables that lead a program to it.

    A daemon that was started for us leaves with its last client. So one client, which asks for
    nothing, stays connected between the runs.
    """

    def idle_recorder(address: Address | None) -> Recorder:
        return Recorder(Path(os.devnull), False, address, tls, Scope(os.getpid()))

    with tempfile.TemporaryDirectory(prefix="profiling-daemon-") as scratch:
        holder, variables = await reach_daemon(idle_recorder, address, Path(scratch))
        async with holder:
            reading = asyncio.create_task(_ignore_events(holder.connection))
            try:
                yield holder.connection.address, variables
            finally:
                reading.cancel()


async def _ignore_events(connection: DaemonConnection) -> None:
    async for _ in connection:
        pass
