"""The process in which the daemon runs one plug-in. To the daemon it is one more runtime.

    python -m profiling_daemon.runtime.plugin NAME MODULE:ATTRIBUTE FD SECONDS < OPTIONS

FD is a socket to the daemon, and OPTIONS the context's keyword arguments as JSON. An alarm is set
for SECONDS whenever the plug-in's code may run. SIGALRM then ends a process that blocks, whatever
it is doing, and leaves a traceback for the daemon's log.
"""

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
from profiling_daemon.runtime.greeting import PLUGIN_ABILITIES
from profiling_daemon.runtime.sockets import OwnSocket
from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.context import BackendContext, CounterRegistry
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter

_BUFFER_RECORDS = 65536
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


def _set_alarm(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)


def serve(name: str, target: str, sock: socket.socket, patience: float) -> None:
    """Serves the plug-in until it raises, or the daemon hangs up."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, chain=True)
    _set_alarm(_LONGEST_WAIT_SECONDS)
    tracer = Tracer(_BUFFER_RECORDS)
    timeline = TimelineWriter(GuidGenerator(), tracer.put)
    agent = Agent(os.getpid(), name, tracer, timeline, always_on=False, abilities=PLUGIN_ABILITIES)
    context = _load(target)
    _set_alarm(patience)
    backend = agent.service.add(context)
    agent.attach(OwnSocket(sock), trusted=True)
    while agent.connection:
        connection = agent.connection
        agent.work()
        if backend.fault and connection.session and connection.drained:
            traceback.print_exception(backend.fault)
            break
        _set_alarm(_LONGEST_WAIT_SECONDS + patience)
        readable = agent.connection and agent.wait(_LONGEST_WAIT_SECONDS)
        _set_alarm(patience)
        if readable:
            agent.talk(Connection.receive)


if __name__ == "__main__":
    name, target, descriptor, seconds = sys.argv[1:]
    connected = socket.socket(fileno=int(descriptor))
    connected.set_inheritable(False)
    serve(name, target, connected, float(seconds))
    os._exit(0)  # the plug-in's threads must not keep it alive
