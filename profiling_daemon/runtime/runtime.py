"""What a Python application holds to be profiled."""

import atexit
import contextlib
import operator
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self, cast

from profiling_daemon.address import RUNTIME_VARIABLE, TIMELINE_VARIABLE, Address, runtime_address
from profiling_daemon.runtime import workers
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.counters import ApplicationContext, Declaration, Delta, Gauge
from profiling_daemon.runtime.instruments import Instrument
from profiling_daemon.runtime.sender import FLUSH_SECONDS, Sender
from profiling_daemon.runtime.signals import with_callers_signals
from profiling_daemon.runtime.spans import MeasuredSpan, Span, Tracer
from profiling_daemon.service.context import BackendContext
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter

_DROPS = Declaration(
    "profiler", "Dropped spans", "Spans and records that could not be sent", None, 1, False
)
_MAX_NAME = 128
_open: dict["Runtime", None] = {}


class Runtime:
    """Connects in the background, and works the same with no daemon. Every method may be called from any thread.

    `address` is a runtime socket, `name` stands in for the process's own, `timeline=True` records spans without waiting
    for a host to ask, and `buffer` is how many may wait to be sent before the oldest are dropped.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        name: str | None = None,
        timeline: bool = False,
        buffer: int = 65536,
    ) -> None:
        self._address = _resolve(address)
        self._address_is_named = address is not None or bool(os.environ.get(RUNTIME_VARIABLE))
        if not isinstance(name, str | None):
            raise TypeError(f"a runtime's name must be a string, not {type(name).__name__}")
        if operator.index(buffer) < 1:
            raise ValueError("the buffer must hold at least one span")
        self._name = (name or Path("/proc/self/comm").read_text(errors="replace").rstrip("\n"))[
            :_MAX_NAME
        ]
        self._always_on = bool(timeline) or os.environ.get(TIMELINE_VARIABLE) == "1"
        self._tracer = Tracer(buffer)
        self._tripwire = self._tracer.tripwire
        self._tripwire.trip = self._note_use
        self._counters = ApplicationContext(self._tripwire)
        self._drops = cast(Delta, self._counters.declare(_DROPS))
        self.timeline = TimelineWriter(GuidGenerator(), self._tracer.put)
        self.timeline._on_use = self._tripwire.touch
        self._prepare(on_first_use=workers.is_starting_child() or workers.is_pool_worker())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def connected(self) -> bool:
        """Whether a host has acknowledged this runtime."""
        self._wake()
        return bool(self._sender.agent.service.sessions)

    def counter(
        self,
        category: str,
        name: str,
        *,
        units: str | None = None,
        multiplier: float = 1,
        description: str = "",
    ) -> Delta:
        """Something that adds up. Declaring it again returns the same one."""
        return cast(
            Delta,
            self._declare(
                Declaration(category, name, description, units, multiplier, absolute=False)
            ),
        )

    def gauge(
        self,
        category: str,
        name: str,
        *,
        units: str | None = None,
        multiplier: float = 1,
        description: str = "",
    ) -> Gauge:
        """Something that has a level. Declaring it again returns the same one."""
        return cast(
            Gauge,
            self._declare(
                Declaration(category, name, description, units, multiplier, absolute=True)
            ),
        )

    def span(self, name: str, instruments: Iterable[Instrument] = ()) -> Span:
        """An outermost span is an inference of the network `name`, and an inner one an execution of a layer."""
        if not isinstance(name, str):
            raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
        if instruments:
            return MeasuredSpan(self._tracer, name, instruments)
        span = Span()  # with no `__init__`, which would be a fifth of a span's cost
        span._tracer, span._name, span._end = self._tracer, name, None
        return span

    def add_backend(self, context: BackendContext) -> None:
        """Its methods are called from the runtime's thread. A forked child does not inherit it."""
        if not isinstance(context, BackendContext):
            raise TypeError(f"expected an instance of a BackendContext, not {context!r}")
        agent = self._sender.agent
        stand_in = with_callers_signals(context)
        agent.dispatch(lambda: agent.service.add(stand_in))
        self._wake()

    def close(self) -> None:
        """Sends what is left, waiting 1 s at most. Afterwards, spans and counters do nothing."""
        _close([self])

    def _declare(self, declaration: Declaration) -> Delta | Gauge:
        cell = self._counters.declare(declaration)
        if self._counters.stale:
            self._sender.agent.wake()
        return cell

    def _prepare(self, on_first_use: bool) -> None:
        """A child may only exec, or idle until it is killed. It has then lost nothing, and no host need hear of it."""
        agent = Agent(os.getpid(), self._name, self._tracer, self.timeline, self._always_on)
        agent.recording.on_drops = self._drops.add
        self._sender = Sender(agent, self._counters, self._address, self._address_is_named)
        self._tripwire.armed = on_first_use
        if not on_first_use:
            self._sender.start()
        _open[self] = None
        workers.call_at_exit(self, _close_all)

    def _wake(self) -> None:
        if not self._sender.started:
            self._tripwire.touch()

    def _note_use(self) -> None:
        """The program records something for the first time in this process, or in this task of a pool."""
        sender = self._sender
        if sender.is_current_thread:
            return
        if not sender.started:
            sender.agent.recording.switch(True)  # until it is known whether a host wants it
            with contextlib.suppress(
                RuntimeError
            ):  # no thread can be had now, so the next use tries again
                sender.start()
        if workers.is_starting_child():  # it may become a worker, and never be given a task
            sender.update_host(wait=False)
        elif sender.started:
            workers.call_between_tasks(_settle_all)
            self._tripwire.armed = False
            if sender.agent.recording.settled:
                sender.update_host(wait=True)

    def _settle(self) -> None:
        """Delivers what a pool's task has recorded, since its worker may be killed once the result is out."""
        if not self._tripwire.armed:
            self._tripwire.armed = True
            self._sender.update_host(wait=True)

    def _restart_in_child(self) -> None:
        self._sender.agent.close_descriptors()
        self._tracer.reset()
        self._counters.reset()
        self._prepare(on_first_use=True)


def _resolve(text: str | None) -> Address:
    try:
        address = runtime_address() if text is None else Address.parse(text)
    except ValueError as error:
        raise ValueError(f"{RUNTIME_VARIABLE}: {error}" if text is None else str(error)) from None
    if address.scheme == "tls":
        raise ValueError(f"a runtime connects to a unix: or tcp: address, not to {address}")
    return address


def _close(runtimes: list[Runtime]) -> None:
    deadline = time.monotonic() + FLUSH_SECONDS
    for runtime in runtimes:
        _open.pop(runtime, None)
        runtime._tripwire.armed = False
        runtime._sender.finish_by(deadline)
    for runtime in runtimes:
        runtime._sender.join(deadline)


def _settle_all() -> None:
    for runtime in list(_open):
        runtime._settle()


def _close_all() -> None:
    _close(list(_open))


def _restart_all_in_child() -> None:
    for runtime in list(_open):
        runtime._restart_in_child()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_restart_all_in_child)
