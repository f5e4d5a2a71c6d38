"""The process in which the daemon runs one plug-in. Arguments: NAME MODULE:ATTRIBUTE FD SECONDS; options on stdin."""

import faulthandler
import json
import os
import pkgutil
import signal
import socket
import sys
import traceback

from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.sockets import OwnSocket
from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.context import BackendContext, CounterRegistry
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter

_BUFFER = 65536
_LONGEST_WAIT_SECONDS = 60


class _Unloadable(BackendContext):
    """Fails as a loaded context would, so that the daemon hears the reason."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def register_counters(self, registry: CounterRegistry) -> None:
        raise self._error


def _load(target: str) -> BackendContext:
    try:
        context = pkgutil.resolve_name(target)(**json.load(sys.stdin))
        if not isinstance(context, BackendContext):
            raise TypeError(f"{target} must make a BackendContext, not {type(context).__name__}")
    except Exception as error:
        return _Unloadable(error)
    return context


def host(name: str, target: str, sock: socket.socket, patience: float) -> None:
    """Until the daemon hangs up or the plug-in raises. SIGALRM ends a process that blocks, whatever it is doing."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.setitimer(signal.ITIMER_REAL, _LONGEST_WAIT_SECONDS)
    tracer = Tracer(_BUFFER)
    agent = Agent(
        os.getpid(), name, tracer, TimelineWriter(GuidGenerator(), tracer.put), always_on=False
    )
    context = _load(target)
    signal.setitimer(signal.ITIMER_REAL, patience)
    backend = agent.service.add(context)
    agent.attach(OwnSocket(sock))
    while connection := agent.connection:
        agent.work()
        if backend.fault and connection.session and connection.drained:
            traceback.print_exception(backend.fault)
            break
        signal.setitimer(signal.ITIMER_REAL, _LONGEST_WAIT_SECONDS + patience)
        spoken = agent.connection and agent.wait(_LONGEST_WAIT_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, patience)
        if spoken:
            agent.talk(Connection.receive)


if __name__ == "__main__":
    connected = socket.socket(fileno=int(sys.argv[3]))
    connected.set_inheritable(False)
    host(sys.argv[1], sys.argv[2], connected, float(sys.argv[4]))
    os._exit(0)  # the plug-in's threads must not keep it alive
