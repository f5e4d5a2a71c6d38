"""What a Python program holds to be profiled.

A `Runtime` joins three parts. The program's threads put spans in the `Tracer` and counts in the
`ApplicationContext`, and the `Sender`'s thread takes both to a host.

That thread usually starts at once. A forked child or a pool's worker may only exec, or idle until
it is killed, and no host need hear of it. There the `Tripwire` starts the thread at the first use.
A pool's worker arms it again after each task, to learn whether the next one records anything.
"""

import atexit
import contextlib
import itertools
import operator
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self, cast

from profiling_daemon.address import RUNTIME_VARIABLE, TIMELINE_VARIABLE, Address, runtime_address
from profiling_daemon.runtime import workers
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.attributes import AttributeValue, checked
from profiling_daemon.runtime.counters import ApplicationContext, CounterDefinition, Delta, Gauge
from profiling_daemon.runtime.declarations import MAX_NAMES, OTHER
from profiling_daemon.runtime.execution import Execution, check_text
from profiling_daemon.runtime.instruments import Instrument
from profiling_daemon.runtime.notes import NoteBoard
from profiling_daemon.runtime.sender import FLUSH_SECONDS, Sender
from profiling_daemon.runtime.signals import with_callers_signals
from profiling_daemon.runtime.spans import (
    PYTHON,
    Description,
    MeasuredSpan,
    RecordedSpan,
    Span,
    Subject,
    Tracer,
)
from profiling_daemon.service.context import BackendContext
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter

_DROPS = CounterDefinition(
    "profiler", "Dropped spans", "Spans and records that could not be sent", None, 1, False
)
_MAX_NAME = 128
_CLOCK_TOLERANCE_NS = 10**9  # how far a device's clock may run ahead of ours
_open: dict["Runtime", None] = {}  # the runtimes that have not been closed, in order


class Runtime:
    """Profiles this program: its spans, its counters and its backends.

    It connects in the background, and works the same with no daemon. Every method may be called
    from any thread.

    `address` is a runtime socket, and `name` stands in for the process's own. `timeline=True`
    records spans without waiting for a host to ask. `buffer` is how many spans may wait to be sent
    before the oldest are dropped.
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
        self._name = (name or _process_name())[:_MAX_NAME]
        self._always_on = bool(timeline) or os.environ.get(TIMELINE_VARIABLE) == "1"
        self._tracer = Tracer(buffer)
        self._notes = NoteBoard()
        self._namesakes: dict[str, Iterator[int]] = {}  # numbers the networks of each name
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
        self._start_if_waiting()
        return bool(self._sender.agent.service.sessions)

    @property
    def recording(self) -> bool:
        """Whether spans are being recorded. Ask it to skip work that only a timeline needs."""
        if self._tripwire.armed:
            self._tripwire.trip()
        return self._tracer.enabled

    def counter(
        self,
        category: str,
        name: str,
        *,
        units: str | None = None,
        multiplier: float = 1,
        description: str = "",
    ) -> Delta:
        """Declares a counter that adds up. Declaring it again returns the same one."""
        definition = CounterDefinition(
            category, name, description, units, multiplier, absolute=False
        )
        return cast(Delta, self._declare(definition))

    def gauge(
        self,
        category: str,
        name: str,
        *,
        units: str | None = None,
        multiplier: float = 1,
        description: str = "",
    ) -> Gauge:
        """Declares a counter that has a level. Declaring it again returns the same one."""
        definition = CounterDefinition(
            category, name, description, units, multiplier, absolute=True
        )
        return cast(Gauge, self._declare(definition))

    def span(
        self, name: str, instruments: Iterable[Instrument] = (), **attributes: AttributeValue
    ) -> Span:
        """Times a `with` block, or each call of the function that it decorates.

        An outermost span is an inference of the network `name`, and an inner one an execution of a
        layer. An attribute is a whole number, a `timedelta` or a string.
        """
        if not isinstance(name, str):
            check_text("a span's name", name)
        if instruments:
            return MeasuredSpan(self._tracer, name, checked(attributes), instruments)
        span = Span()
        span._tracer = self._tracer
        span._subject = name
        span._attributes = checked(attributes) if attributes else None
        span._end = None
        return span

    def layer(self, name: str, *, type: str = "", backend: str = PYTHON) -> Subject:
        """Describes a layer once, so that each `with layer.span():` is as cheap as can be.

        Like any span, one with nothing around it is an inference of the network `name`.
        """
        check_text("a layer's name", name)
        check_text("a layer's type", type)
        check_text("a layer's backend", backend)
        return Subject(self._tracer, Description(name, type, backend))

    def network(self, name: str, *, type: str = "", backend: str = PYTHON) -> Subject:
        """Like `layer`, but keeps two models of one name apart: the second is called `name #2`.

        The type and the backend describe it where it runs as a layer, inside another span.
        """
        check_text("a network's name", name)
        if name not in self._namesakes and len(self._namesakes) >= MAX_NAMES:
            return self.layer(OTHER, type=type, backend=backend)
        number = next(self._namesakes.setdefault(name, itertools.count(1)))
        return self.layer(name if number == 1 else f"{name} #{number}", type=type, backend=backend)

    def record(self, execution: Execution) -> None:
        """Adds an execution that something else has timed, with all its layers.

        It is a layer of the caller's open span if it lies within that, and otherwise an inference.
        """
        if not isinstance(execution, Execution):
            raise TypeError(f"expected an Execution, not {type(execution).__name__}")
        ahead_ns = execution.end_ns - time.monotonic_ns()
        if ahead_ns > _CLOCK_TOLERANCE_NS:
            raise ValueError(
                f"{execution.name!r} ends {ahead_ns / 1e9:,.0f} s from now; "
                "give its times on the clock of time.monotonic_ns()"
            )
        if self.recording:
            tracer = self._tracer
            parent = tracer.span_around(execution) if ahead_ns <= 0 else None
            tracer.put(RecordedSpan(execution, parent, tracer.thread.id))

    def note(self, topic: str, text: str) -> None:
        """Shows clients one sentence about this program, such as why a figure is missing.

        A later note on the same topic replaces it, and an empty text withdraws it.
        """
        check_text("a note's topic", topic)
        check_text("a note's text", text)
        if self._notes.post(topic, text):
            self._sender.agent.wake()
            self._start_if_waiting()

    def add_backend(self, context: BackendContext) -> None:
        """Samples a backend, on the runtime's thread. A forked child does not inherit it."""
        if not isinstance(context, BackendContext):
            raise TypeError(f"expected an instance of a BackendContext, not {context!r}")
        agent = self._sender.agent
        stand_in = with_callers_signals(context)
        agent.dispatch(lambda: agent.service.add(stand_in))
        self._start_if_waiting()

    def close(self) -> None:
        """Sends what is left, waiting 1 s at most. Afterwards, spans and counters do nothing."""
        _close([self])

    def _declare(self, definition: CounterDefinition) -> Delta | Gauge:
        cell = self._counters.declare(definition)
        if self._counters.stale:
            self._sender.agent.wake()
        return cell

    def _prepare(self, on_first_use: bool) -> None:
        """Makes this process's sender, and starts it now or on first use."""
        agent = Agent(
            os.getpid(), self._name, self._tracer, self.timeline, self._always_on, notes=self._notes
        )
        agent.recording.on_drops = self._drops.add
        self._sender = Sender(agent, self._counters, self._address, self._address_is_named)
        self._tripwire.armed = on_first_use
        if not on_first_use:
            self._sender.start()
        _open[self] = None
        workers.call_at_exit(self, _close_all)

    def _start_if_waiting(self) -> None:
        if not self._sender.started:
            self._tripwire.touch()

    def _note_use(self) -> None:
        """Called at the first span or count in this process, or in this task of a pool."""
        sender = self._sender
        if sender.is_current_thread:
            return
        if not sender.started:
            sender.agent.recording.switch(True)  # until it is known whether a host wants it
            with contextlib.suppress(RuntimeError):  # no thread to be had; the next use tries again
                sender.start()
        if workers.is_starting_child():  # it may become a worker, and never be given a task
            sender.update_host(wait=False)
        elif sender.started:
            workers.call_between_tasks(_settle_all)
            self._tripwire.armed = False
            if sender.agent.recording.settled:
                sender.update_host(wait=True)

    def _settle(self) -> None:
        """Delivers what a pool's task recorded. Its worker may die once the result is out."""
        if not self._tripwire.armed:
            self._tripwire.armed = True
            self._sender.update_host(wait=True)

    def _restart_in_child(self) -> None:
        self._sender.agent.close_descriptors()
        self._tracer.reset()
        self._counters.reset()
        self._prepare(on_first_use=True)


def _process_name() -> str:
    return Path("/proc/self/comm").read_text(errors="replace").rstrip("\n")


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
