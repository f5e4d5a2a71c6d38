"""Finds or starts a daemon for a command that needs one.

A daemon started here leaves when its last client does. Other commands may be starting or stopping
one at the same moment, so we keep no lock: we try to connect, start a daemon if none listens, and
try again. Of two daemons that start together, one fails to bind, and both commands use the other.
"""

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
# Of /proc/net/unix.
_SOCKET_COLUMNS = ("slot", "references", "protocol", "flags", "type", "state", "inode", "path")
_LISTENING = "00010000"  # the flags of a listening socket


class CannotStartError(ProfilingError):
    """No daemon listens, and none could be started."""


async def reach_daemon(
    recorder_for: Callable[[Address | None], Recorder], address: Address | None, scratch: Path
) -> tuple[Recorder, dict[str, str]]:
    """Returns a connected recorder, and the variables that lead a program to the same daemon.

    It tries the usual daemon first. Failing that, it starts one with a socket for clients in
    `scratch`, and as a last resort one whose socket for runtimes is there too.
    """
    try:
        runtimes = runtime_address()
    except ValueError as error:
        raise ProfilingError(f"{RUNTIME_VARIABLE}: {error}") from None

    recorder = recorder_for(address)
    try:
        await open_or_start(recorder.connection, address or user_address(), runtimes)
    except (CannotStartError, DaemonUnavailableError) as error:
        if address and isinstance(error, DaemonUnavailableError):
            raise  # the user asked for that very daemon
        obstacle = error
    else:
        status = await recorder.connection.status()
        served = status["runtime_sockets"]
        if runtimes == ARMNN_ADDRESS and str(runtimes) not in served:
            return recorder, {RUNTIME_VARIABLE: served[0]}
        return recorder, {}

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
                    if is_taken:
                        cause = f"someone else has {runtime_socket} (`ss -xlp` names them)"
                    else:
                        cause = _last_line(log)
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
    listening = _listening_names()
    name = address.unix_name
    keeper_name = control_name(name)
    return _as_listed(name) in listening and _as_listed(keeper_name) not in listening


def _listening_names() -> set[str]:
    """Returns the names of the Unix sockets that listen, as the kernel lists them."""
    names = set()
    for line in Path("/proc/net/unix").read_text(errors="replace").split("\n"):
        fields = line.split(maxsplit=len(_SOCKET_COLUMNS) - 1)
        row = dict(zip(_SOCKET_COLUMNS, fields, strict=False))  # a socket need not have a path
        if "path" in row and row["flags"] == _LISTENING:
            names.add(row["path"])
    return names


def _as_listed(name: str) -> str:
    return name.replace("\0", "@")
