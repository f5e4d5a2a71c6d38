"""Plug-in backends. Each runs in a process of its own and speaks PIPE to us, so nothing it does can stall reading."""

import json
import signal
import socket
import subprocess
import sys

from profiling_daemon.daemon.config import Config, nearest
from profiling_daemon.daemon.hub import Hub
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.runtimes.connection import RuntimeConnection
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration
from protocol.extension import Refusal

ENTRY_POINT_GROUP = "profiling_daemon.backends"
_START_UP_SECONDS = 60  # an interpreter starts slowly on a small board that is booting


def find_plugins(config: Config) -> dict[str, str]:
    """The `module:attribute` of each plug-in that the configuration enables. None of them is imported."""
    if not config.backends:
        return {}
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    for name in config.backends.keys() - installed.keys():
        advice = (
            nearest(name, installed)
            if installed
            else "install its package into the daemon's environment"
        )
        raise ProfilingError(f"backends.{name}: no installed plug-in has that name; {advice}")
    return {name: installed[name] for name in config.backends}


class Plugin(RuntimeConnection):
    plugin: str

    def __init__(self, hub: Hub, name: str, target: str) -> None:
        self.plugin = name
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "profiling_daemon.runtime.plugin", name, target]
            command += [str(theirs.fileno()), str(hub.config.limits.backend_time)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        assert self._process.stdin
        with (
            self._process.stdin as options
        ):  # they may be secret, so they stay out of the command line
            options.write(json.dumps(hub.config.backends[name], default=str).encode())
        super().__init__(hub, "", ours, None, returning=False, patience=_START_UP_SECONDS)
        self.pid = self._process.pid

    def hold(self, error: Exception) -> None:
        super().hold(error)
        self._process.kill()

    def abandon(self) -> None:
        super().abandon()
        self._process.kill()
        self._process.wait()

    def end(self) -> None:
        self.hub.loop.call_later(
            1, self._process.kill
        )  # its socket has closed, so it should be exiting
        self._explain(self.held or (self.profile.control.own_refusal if self.profile else ""))
        super().end()

    def _explain(self, reason: str) -> None:
        if (code := self._process.poll()) is None:
            self.hub.loop.call_later(0.05, self._explain, reason)
            return
        if code == -signal.SIGALRM:
            patience = format_duration(self.hub.config.limits.backend_time * 1e9)
            reason = (
                f"it blocked for more than {patience} (limits.backend_time); the log shows where"
            )
        elif not reason:
            reason = (
                f"it was ended by {signal.strsignal(-code)!r}"
                if code < 0
                else f"it exited with status {code}"
            )
        self.hub.set_aside[self.plugin] = reason = f"set aside: {reason}"
        log.error("set a plug-in aside", backend=self.plugin, cause=reason)
        for client in self.hub.clients:
            client.tell(Refusal(self.plugin, reason))
