"""Spans, as the application's threads see them: two clock readings and a place in a queue."""

import contextlib
import copy
import functools
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Self, TypeVar, cast

from profiling_daemon.runtime.instruments import Execution, Instrument

F = TypeVar("F", bound=Callable[..., Any])
_UNTIMED = -1  # the end of a span that nobody listened to


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Span:
    """Made by `Runtime.span`. Use it in one `with` statement, or as a decorator.

    A span that ends is only marked so, and the next one skips it in looking for its parent. So it does not matter in
    which task, thread or order spans end.
    """

    __slots__ = ("_end", "_name", "_parent", "_sent", "_start", "_thread", "_tracer")
    _tracer: "Tracer"
    _name: str
    _end: int | None  # None before it is entered, and 0 while it is open
    _parent: "Span | None"
    _start: int  # 0 if nobody listened
    _thread: int
    _sent: tuple[int, int, str] | None  # the encoder's: its GUID, that of its inference, and its network's name

    def __enter__(self) -> Self:
        if self._end is not None:
            raise RuntimeError("a span can be entered only once; call `span()` again for another")
        tracer = self._tracer
        parent = tracer.current.get()
        while parent is not None and parent._end:
            parent = parent._parent
        self._parent, self._sent, self._end = parent, None, 0
        tracer.current.set(self)
        if tracer.enabled:
            self._thread = tracer.thread.id
            self._start = monotonic_ns()
        else:
            self._start = 0
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._start:
            self._end = monotonic_ns()
            tracer = self._tracer
            if tracer.enabled and len(tracer.queue) < tracer.capacity:  # what `put` would do, without the call
                tracer.queue.append(self)
            else:
                tracer.put(self)
        else:
            self._end = _UNTIMED

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a span around a generator would time its consumer too; put a `with` block inside it")
        fresh = self._fresh

        @functools.wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return await function(*args, **kwargs)

        @functools.wraps(function)
        def calling(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return function(*args, **kwargs)

        return cast(F, awaiting if inspect.iscoroutinefunction(function) else calling)

    def _fresh(self) -> "Span":
        span = Span()
        span._tracer, span._name, span._end = self._tracer, self._name, None
        return span


class MeasuredSpan(Span):
    """Its instruments start before its clock does and stop after, so that their own work is not timed."""

    __slots__ = ("_instruments", "_measurements", "_running")

    def __init__(self, tracer: "Tracer", name: str, instruments: Iterable[Instrument]) -> None:
        self._tracer, self._name, self._end = tracer, name, None
        self._instruments = list(instruments)
        self._measurements: list[tuple[str, int]] = []
        for instrument in self._instruments:
            if not isinstance(instrument, Instrument):
                raise TypeError(f"expected an instance of an Instrument, not {instrument!r}")

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as running:
            for instrument in self._instruments:
                running.enter_context(instrument)
            super().__enter__()
            self._running = running.pop_all()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end = monotonic_ns()
        instruments, self._instruments = self._instruments, []
        try:
            self._running.close()
            for instrument in instruments if self._tracer.enabled else ():
                self._measurements += [
                    (f"{instrument.name}/{m.name}", m.nanoseconds) for m in instrument.measurements()
                ]
                for inference in instrument._inferences():
                    self._tracer.put(inference)
        finally:
            if self._start:
                self._tracer.put(self)

    def _fresh(self) -> Span:
        return MeasuredSpan(self._tracer, self._name, map(copy.copy, self._instruments))


Item = Span | Execution | bytes  # bytes are records from a `TimelineWriter`


class Tracer:
    """The queue between the application's threads and the one that sends. It takes no lock, so nothing waits on it."""

    def __init__(self, capacity: int) -> None:
        self.enabled = False
        self.capacity = capacity
        self.reset()

    def reset(self) -> None:
        """Forgets the spans of the process that forked this one."""
        self.since = monotonic_ns()
        self.current: ContextVar[Span | None] = ContextVar("span", default=None)
        self.thread = _ThisThread()
        self.queue: deque[Item] = deque()
        self._drops = itertools.count()  # which, unlike `+=`, is atomic
        self._drops_read = 0

    def put(self, item: Item) -> None:
        if self.enabled:
            self.queue.append(item)
            if len(self.queue) > self.capacity:
                self.drop_oldest()

    def drop_oldest(self) -> None:
        try:
            item = self.queue.popleft()
        except IndexError:
            return
        self.count_drops(1 + len(item.layers) if isinstance(item, Execution) else 1)

    def count_drops(self, count: int) -> None:
        for _ in range(count):
            next(self._drops)

    def take_drops(self) -> int:
        """How many since the last call."""
        before, self._drops_read = self._drops_read, next(self._drops) + 1
        return self._drops_read - before - 1
