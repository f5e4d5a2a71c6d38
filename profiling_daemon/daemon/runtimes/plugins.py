"""Runs plug-in backends.

Each has a process of its own, and speaks PIPE to the daemon as a runtime does. So nothing that a
plug-in does can keep the daemon from reading. One that fails is *set aside*, and not restarted.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from profiling_daemon.daemon.config import Config, nearest
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.runtimes.connection import RuntimeConnection
from profiling_daemon.daemon.runtimes.origin import Peer
from profiling_daemon.daemon.runtimes.surroundings import RuntimeSurroundings
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration

ENTRY_POINT_GROUP = "profiling_daemon.backends"
_START_UP_SECONDS = 60  # an interpreter starts slowly on a small board that is booting
_EXIT_SECONDS = 1  # from closing its socket until it is killed
_POLL_SECONDS = 0.05


def find_plugins(config: Config) -> dict[str, str]:
    """Returns the `module:attribute` of each plug-in that is enabled, without importing any."""
    if not config.backends:
        return {}
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    for name in config.backends:
        if name in installed:
            continue
        if installed:
            advice = nearest(name, installed)
        else:
            advice = "install its package into the daemon's environment"
        raise ProfilingError(f"backends.{name}: no installed plug-in has that name; {advice}")
    return {name: installed[name] for name in config.backends}


class Plugin(RuntimeConnection):
    """A plug-in's process and connection. `on_set_aside` is given its name and why it ended."""

    def __init__(
        self,
        surroundings: RuntimeSurroundings,
        name: str,
        target: str,
        on_end: Callable[[RuntimeConnection], None],
        on_set_aside: Callable[[str, str], None],
    ) -> None:
        self._plugin_name = name
        self._on_set_aside = on_set_aside
        self._loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(surroundings.config, name, target, theirs)
        peer = Peer(self._process.pid, os.geteuid(), plugin=name)
        super().__init__(
            surroundings, ours, peer, greeting_seconds=_START_UP_SECONDS, on_end=on_end
        )

    def hold(self, error: Exception) -> None:
        super().hold(error)
        self._process.kill()

    def abandon(self) -> None:
        super().abandon()
        self._process.kill()
        self._process.wait()

    def end(self) -> None:
        self._loop.call_later(_EXIT_SECONDS, self._process.kill)
        self._set_aside_once_exited()
        super().end()

    def _set_aside_once_exited(self) -> None:
        exit_code = self._process.poll()
        if exit_code is None:
            self._loop.call_later(_POLL_SECONDS, self._set_aside_once_exited)
            return
        reason = f"set aside: {self._why_it_ended(exit_code)}"
        log.error("set a plug-in aside", backend=self._plugin_name, cause=reason)
        self._on_set_aside(self._plugin_name, reason)

    def _why_it_ended(self, exit_code: int) -> str:
        if exit_code == -signal.SIGALRM:
            allowed = format_duration(self._limits.backend_time * 1e9)
            return f"it blocked for more than {allowed} (limits.backend_time); the log shows where"
        known_reason = self.lifecycle.held_because or self.lifecycle.own_refusal
        if known_reason:
            return known_reason
        if exit_code < 0:
            return f"it was ended by {signal.strsignal(-exit_code)!r}"
        return f"it exited with status {exit_code}"


def _spawn(config: Config, name: str, target: str, sock: socket.socket) -> subprocess.Popen[bytes]:
    arguments = [name, target, str(sock.fileno()), str(config.limits.backend_time)]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "profiling_daemon.runtime.plugin", *arguments],
        stdin=subprocess.PIPE,
        pass_fds=[sock.fileno()],
        start_new_session=True,
    )
    # Its options may be secret, so they stay out of the command line.
    assert process.stdin
    with process.stdin:
        process.stdin.write(json.dumps(config.backends[name], default=str).encode())
    return process
