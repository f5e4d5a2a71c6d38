"""What a Python program holds to be profiled.

A `Runtime` checks the program's arguments, and hands its spans and counters to a `Station`. That is
its own, unless the adapters are at work: then they share one.
"""

import functools
import itertools
import operator
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Self, cast

from profiling_daemon.address import RUNTIME_VARIABLE, Address, runtime_address
from profiling_daemon.runtime.attributes import AttributeValue, checked
from profiling_daemon.runtime.counters import CounterDefinition, Delta, Gauge
from profiling_daemon.runtime.declarations import MAX_NAMES, OTHER
from profiling_daemon.runtime.execution import Execution, check_recordable, check_text
from profiling_daemon.runtime.instruments import Instrument
from profiling_daemon.runtime.postponed import Postponed
from profiling_daemon.runtime.signals import with_callers_signals
from profiling_daemon.runtime.spans import (
    PYTHON,
    Description,
    MeasuredSpan,
    RecordedSpan,
    Span,
    Subject,
)
from profiling_daemon.runtime.station import (
    DEFAULT_BUFFER,
    Station,
    closed_station,
    oldest_station,
    station_of_adapters,
)
from profiling_daemon.service.context import BackendContext

_MAX_NAME = 128


class Runtime:
    """Profiles this program: its spans, its counters and its backends.

    It connects in the background, and works the same with no daemon. Every method may be called
    from any thread.

    `address` is a runtime socket, and `name` stands in for the process's own. `timeline=True`
    records spans without waiting for a host to ask. `buffer` is how many spans may wait to be sent
    before the oldest are dropped. `adapters=True` also profiles the program's frameworks, until
    the runtime is closed.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        name: str | None = None,
        timeline: bool = False,
        buffer: int = DEFAULT_BUFFER,
        adapters: bool = False,
    ) -> None:
        resolved = _resolve(address)
        if not isinstance(name, str | None):
            raise TypeError(f"a runtime's name must be a string, not {type(name).__name__}")
        if operator.index(buffer) < 1:
            raise ValueError("the buffer must hold at least one span")
        name = name[:_MAX_NAME] if name else None

        station = station_of_adapters(resolved, name) or Station(resolved, _is_named(address))
        self._use(station)
        if name and not station.name:
            station.rename(name)
        if timeline:
            station.keep_timeline_on()
        if buffer != DEFAULT_BUFFER:
            station.tracer.capacity = buffer
        station.start()
        if adapters:
            # They are built on this module, so it cannot import them as it loads.
            from profiling_daemon.adapters.claims import claim

            self._on_close.append(claim(station))

    @classmethod
    def _on(cls, station: Station) -> Self:
        """One more user of a station, which it does not start."""
        runtime = cls.__new__(cls)
        runtime._use(station)
        return runtime

    def _use(self, station: Station) -> None:
        self._station = station
        self._tracer = station.tracer
        self._tripwire = station.tracer.tripwire
        self._backends: list[BackendContext] = []
        self._on_close: list[Callable[[], None]] = []
        self.timeline = station.timeline
        station.users.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def connected(self) -> bool:
        """Whether a host has acknowledged this runtime."""
        self._station.start_if_waiting()
        return bool(self._station.sender.agent.service.sessions)

    @property
    def recording(self) -> bool:
        """Whether spans are being recorded. Ask it to skip work that only a timeline needs."""
        if self._tripwire.armed:
            self._tripwire.trip()
        return self._tracer.enabled

    @property
    def in_span(self) -> bool:
        """Whether the caller is inside a span, so that its next span is a layer."""
        span = self._tracer.last_entered.get()
        while span is not None and span._end:
            span = span._parent
        return span is not None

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
        return cast(Delta, self._station.declare(self, definition))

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
        return cast(Gauge, self._station.declare(self, definition))

    def span(
        self, name: str, instruments: Iterable[Instrument] = (), **attributes: AttributeValue
    ) -> Span:
        """Times a `with` block, or each call of the function that it decorates.

        An outermost span is an inference of the network `name`, and an inner one an execution of a
        layer. An attribute is a whole number, a `timedelta` or a string.
        """
        if type(name) is not str:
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
        namesakes = self._station.namesakes
        if name not in namesakes and len(namesakes) >= MAX_NAMES:
            return self.layer(OTHER, type=type, backend=backend)
        number = next(namesakes.setdefault(name, itertools.count(1)))
        return self.layer(name if number == 1 else f"{name} #{number}", type=type, backend=backend)

    def record(self, execution: Execution) -> None:
        """Adds an execution that something else has timed, with all its layers.

        It is a layer of the caller's open span if it lies within that, and otherwise an inference.
        """
        check_recordable(execution)
        if self.recording:
            tracer = self._tracer
            has_ended = execution.end_ns <= time.monotonic_ns()
            parent = tracer.span_around(execution) if has_ended else None
            tracer.put(RecordedSpan(execution, parent, tracer.thread.witness.thread_id))

    def postpone(self, hurry: Callable[[], None] | None = None) -> Postponed:
        """Keeps a place in the caller's open spans, for an execution whose times come later.

        Its `settle` must follow once, from any thread, and those spans are not sent until then.
        `hurry` is called if that cannot wait, as when the process ends. It must not raise.
        """
        if not (hurry is None or callable(hurry)):
            raise TypeError(f"hurry must be a function, not {type(hurry).__name__}")
        self._tripwire.touch()
        return Postponed(self._tracer, hurry)

    def overhead(self) -> AbstractContextManager[None]:
        """Marks a block as an adapter's heavy work, so that reports know what it slowed."""
        return self._tracer.overhead.timing()

    def note(self, topic: str, text: str, *, inherited: bool = True) -> None:
        """Shows clients one sentence about this program, such as why a figure is missing.

        A later note on the same topic replaces it, and an empty text withdraws it. A forked
        child starts with its parent's notes, except those that are not `inherited`.
        """
        check_text("a note's topic", topic)
        check_text("a note's text", text)
        if self._station.notes.post(topic, text, inherited):
            self._station.sender.agent.wake()
            self._station.start_if_waiting()

    def add_backend(self, context: BackendContext) -> None:
        """Samples a backend, on the runtime's thread. A forked child does not inherit it."""
        if not isinstance(context, BackendContext):
            raise TypeError(f"expected an instance of a BackendContext, not {context!r}")
        agent = self._station.sender.agent
        stand_in = with_callers_signals(context)
        agent.dispatch(lambda: agent.service.add(stand_in))
        self._backends.append(stand_in)
        self._station.start_if_waiting()

    def close(self) -> None:
        """Sends what is left, waiting 1 s at most. Afterwards, spans and counters do nothing."""
        while self._on_close:
            self._on_close.pop()()
        station = self._station
        is_shared = bool(station.users - {self})
        if is_shared:
            agent = station.sender.agent
            agent.dispatch(functools.partial(agent.remove_contexts, self._backends))
            self._use(closed_station(station.address))
        station.leave(self)


def default_station() -> Station:
    """The station of the program's oldest `Runtime()`, or else a new one."""
    address = _resolve(None)
    return oldest_station(address) or Station(address, _is_named(None))


def _is_named(address: str | None) -> bool:
    return address is not None or bool(os.environ.get(RUNTIME_VARIABLE))


def _resolve(text: str | None) -> Address:
    try:
        address = runtime_address() if text is None else Address.parse(text)
    except ValueError as error:
        raise ValueError(f"{RUNTIME_VARIABLE}: {error}" if text is None else str(error)) from None
    if address.scheme == "tls":
        raise ValueError(f"a runtime connects to a unix: or tcp: address, not to {address}")
    return address
