"""Starts a daemon for a command that needs one. It leaves when its last client does."""

import asyncio
import subprocess
import sys
import tempfile

from profiling_daemon.address import Address
from profiling_daemon.client.link import Link
from profiling_daemon.errors import DaemonUnavailableError, NoDaemonError, ProfilingError

_ATTEMPTS = 5  # another command may be starting or stopping a daemon at the same moment
_RETRY_SECONDS = 0.05


async def open_or_start(link: Link, address: Address, runtime_socket: Address) -> subprocess.Popen[bytes] | None:
    """Opens the link, and returns the daemon if it had to be started."""
    daemon, attempts = None, 0
    with tempfile.TemporaryFile() as log:
        while True:
            try:
                await link.open()
                return daemon
            except NoDaemonError:
                if address.scheme != "unix":
                    raise
            except DaemonUnavailableError:
                if not link.hung_up or (attempts := attempts + 1) >= _ATTEMPTS:
                    raise
            if daemon is None or daemon.poll() is not None:
                if (attempts := attempts + 1) > _ATTEMPTS:
                    log.seek(0)
                    lines = log.read().decode(errors="replace").splitlines() or ["it exited without a word"]
                    raise ProfilingError(f"cannot start a daemon: {lines[-1].removeprefix('error: ')}")
                command = [sys.executable, "-P", "-m", "profiling_daemon", "serve", "--until-idle"]
                command += ["--listen", str(address), "--runtime-socket", str(runtime_socket)]
                daemon = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            await asyncio.sleep(_RETRY_SECONDS)
