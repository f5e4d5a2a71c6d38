"""Starts a daemon for a command that needs one. It leaves when its last client does."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from profiling_daemon.address import (
    ARMNN_ADDRESS,
    CLIENT_VARIABLE,
    RUNTIME_VARIABLE,
    Address,
    runtime_address,
    user_address,
)
from profiling_daemon.cli.text import say
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.daemon.keeper import control_name
from profiling_daemon.errors import (
    DaemonUnavailableError,
    HungUpError,
    NoDaemonError,
    ProfilingError,
)

_ATTEMPTS = 5  # another command may be starting or stopping a daemon at the same moment
_RETRY_SECONDS = 0.05
_LISTENING = "00010000"  # the flags of a listening socket in /proc/net/unix


class CannotStartError(ProfilingError):
    """No daemon listens, and none could be started."""


async def reach_daemon(
    recorder_for: Callable[[Address | None], Recorder], address: Address | None, scratch: Path
) -> tuple[Recorder, dict[str, str]]:
    """A connected recorder, and the environment variables that lead a program to the same daemon.

    It tries the usual daemon, then one with a private socket for clients, then one with only private sockets.
    """
    try:
        runtimes = runtime_address()
    except ValueError as error:
        raise ProfilingError(f"{RUNTIME_VARIABLE}: {error}") from None

    recorder = recorder_for(address)
    try:
        await open_or_start(recorder.connection, address or user_address(), runtimes)
    except (CannotStartError, DaemonUnavailableError) as error:
        if address and isinstance(
            error, DaemonUnavailableError
        ):  # the user asked for that very daemon
            raise
        obstacle = error
    else:
        served = (await recorder.connection.status())["runtime_sockets"]
        leads_there = runtimes != ARMNN_ADDRESS or str(runtimes) in served
        return recorder, {} if leads_there else {RUNTIME_VARIABLE: served[0]}

    clients = Address("unix", f"{scratch}/clients")
    variables = {CLIENT_VARIABLE: str(clients)}
    recorder = recorder_for(clients)
    try:
        await open_or_start(recorder.connection, clients, runtimes, attempts=1)
    except CannotStartError:
        runtimes = Address("unix", f"{scratch}/runtimes")
        variables[RUNTIME_VARIABLE] = str(runtimes)
        await open_or_start(recorder.connection, clients, runtimes, attempts=1)
        say(f"warning: Arm NN programs will not be seen, only Python programs: {obstacle}")
    return recorder, variables


async def open_or_start(
    connection: DaemonConnection,
    address: Address,
    runtime_socket: Address,
    attempts: int = _ATTEMPTS,
) -> subprocess.Popen[bytes] | None:
    """Opens the connection, and returns the daemon if it had to be started."""
    daemon = None
    with tempfile.TemporaryFile() as log:
        while True:
            try:
                await connection.open()
                return daemon
            except NoDaemonError:
                if address.scheme != "unix":
                    raise
            except HungUpError:
                attempts -= 1
                if attempts <= 0:
                    raise
            if daemon is None or daemon.poll() is not None:
                is_taken = _belongs_to_another(runtime_socket)
                if attempts <= 0:
                    cause = (
                        f"someone else has {runtime_socket} (`ss -xlp` names them)"
                        if is_taken
                        else _last_line(log)
                    )
                    raise CannotStartError(f"cannot start a daemon: {cause}")
                attempts -= 1
                daemon = None if is_taken else _start(address, runtime_socket, log)
            await asyncio.sleep(_RETRY_SECONDS)


def _start(address: Address, runtime_socket: Address, log: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "profiling_daemon", "serve", "--until-idle"]
    command += ["--listen", str(address), "--runtime-socket", str(runtime_socket)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
    )


def _last_line(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    return lines[-1].removeprefix("error: ") if lines else "it exited without a word"


def _belongs_to_another(address: Address) -> bool:
    """Whether something other than this user's keeper listens there. Its owner notices nothing."""
    if address.path and not os.path.exists(address.path):
        return False
    rows = (
        line.split(maxsplit=7)
        for line in Path("/proc/net/unix").read_text(errors="replace").split("\n")
    )
    listening = {row[7] for row in rows if len(row) == 8 and row[3] == _LISTENING}

    def listens(name: str) -> bool:
        return name.replace("\0", "@") in listening

    return listens(address.unix_name) and not listens(control_name(address.unix_name))
