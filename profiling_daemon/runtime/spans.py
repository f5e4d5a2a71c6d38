"""Spans, as the application's threads see them: two clock readings and a place in a queue."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, Self, TypeVar, cast

from profiling_daemon.runtime.instruments import Execution, Instrument
from profiling_daemon.runtime.interrupts import catches_everywhere
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.tripwire import Tripwire

F = TypeVar("F", bound=Callable[..., Any])
_UNTIMED = -1  # the end of a span that nobody listened to, or that was abandoned


class _ThisThread(thread._local):
    def __init__(self) -> None:
        self.id = thread.get_native_id()


class Span:
    """Made by `Runtime.span`. Use it in one `with` statement, or as a decorator.

    A span that ends is only marked so, and the next one skips it in looking for its parent. So it does not matter in
    which task, thread or order spans end. An exception in the middle of entering or leaving costs that span alone.
    """

    __slots__ = ("_end", "_name", "_outlived", "_parent", "_sent", "_start", "_thread", "_tracer")
    _tracer: "Tracer"
    _name: str
    _end: int | None  # None before it is entered, and 0 while it is open
    _parent: "Span | None"
    _outlived: bool  # it ended after its parent, and `_parent` now only leads later spans to theirs
    _start: int  # 0 if nobody listened
    _thread: int
    _sent: (
        tuple[int, int, str] | None
    )  # the encoder's: its GUID, that of its inference, and its network's name

    @catches_everywhere
    def __enter__(self) -> Self:
        try:
            if self._end is not None:
                raise RuntimeError(
                    "a span can be entered only once; call `span()` again for another"
                )
            tracer = self._tracer
            if tracer.tripwire.armed:
                tracer.tripwire.trip()
            parent = tracer.current.get()
            while parent is not None and parent._end:
                parent = parent._parent
            self._parent = parent
            self._outlived = False
            self._sent = None
            self._start = 0
            self._end = 0
            tracer.current.set(self)  # only now that it is whole may other spans find it
            if tracer.enabled:
                self._thread = tracer.thread.id
                self._start = monotonic_ns()
            return self
        except BaseException:
            self._abandon()
            raise

    @catches_everywhere
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            end = monotonic_ns() if self._start else _UNTIMED
            if self._parent is not None and self._parent._end:
                self._leave_parent()
            self._end = end
            if self._start:
                tracer = self._tracer
                if (
                    tracer.enabled and len(tracer.queue) < tracer.capacity
                ):  # what `put` would do, without the call
                    tracer.queue.append(self)
                else:
                    tracer.put(self)
            return
        except BaseException:
            __class__._abandon(self)  # type: ignore[name-defined]  # a free variable, for `catches_everywhere`
            raise

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a span around a generator would time its consumer too; put a `with` block inside it"
            )
        fresh = self._fresh

        @functools.wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            span = fresh()
            try:
                with span:
                    return await function(*args, **kwargs)
            except BaseException:
                span._abandon()  # it may have come between the block and `__exit__`
                raise

        @functools.wraps(function)
        def calling(*args: Any, **kwargs: Any) -> Any:
            span = fresh()
            try:
                with span:
                    return function(*args, **kwargs)
            except BaseException:
                span._abandon()
                raise

        return cast(F, awaiting if inspect.iscoroutinefunction(function) else calling)

    def _fresh(self) -> "Span":
        span = Span()
        span._tracer, span._name, span._end = self._tracer, self._name, None
        return span

    def _abandon(self) -> None:
        """Left open, it would adopt every later span."""
        if self._end == 0:
            self._end = _UNTIMED

    def _leave_parent(self) -> None:
        """Lets go of the ended spans around it, or tasks that each start the next would keep them all."""
        self._outlived = True
        while self._parent is not None and self._parent._end:
            self._parent = self._parent._parent


class MeasuredSpan(Span):
    """Its instruments start before its clock does and stop after, so that their own work is not timed."""

    __slots__ = ("_instruments", "_measurements", "_running")

    def __init__(self, tracer: "Tracer", name: str, instruments: Iterable[Instrument]) -> None:
        self._tracer, self._name, self._end = tracer, name, None
        self._instruments = list(instruments)
        self._measurements: list[tuple[str, int]] = []
        self._running = contextlib.ExitStack()
        for instrument in self._instruments:
            if not isinstance(instrument, Instrument):
                raise TypeError(f"expected an instance of an Instrument, not {instrument!r}")

    @catches_everywhere
    def __enter__(self) -> Self:
        try:
            self._tracer.tripwire.touch()  # before the instruments, which would time it
            for instrument in self._instruments:
                self._running.enter_context(instrument)
            return super().__enter__()
        except BaseException:
            self._abandon()
            raise

    @catches_everywhere
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            end = monotonic_ns()
            if self._parent is not None and self._parent._end:
                self._leave_parent()
            self._end = end
            return self._stop_and_queue()
        except BaseException:
            __class__._abandon(self)  # type: ignore[name-defined]
            raise

    def _abandon(self) -> None:
        super()._abandon()
        self._running.close()

    def _stop_and_queue(self) -> None:
        instruments, self._instruments = self._instruments, []
        try:
            self._running.close()
            for instrument in instruments if self._tracer.enabled else ():
                self._measurements += [
                    (f"{instrument.name}/{m.name}", m.nanoseconds)
                    for m in instrument.measurements()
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
        self.tripwire = Tripwire()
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
        self.drop(item)

    def drop(self, item: Item) -> None:
        self.count_drops(1 + len(item.layers) if isinstance(item, Execution) else 1)

    def drop_all(self) -> None:
        """For when it is disabled. It is quick, since an exiting program leaves little time to say what is lost."""
        items = list(self.queue)
        self.queue.clear()
        self.count_drops(
            len(items) + sum(len(item.layers) for item in items if type(item) is Execution)
        )

    def count_drops(self, count: int) -> None:
        next(itertools.islice(self._drops, count, count), None)  # advances it by `count`

    def take_drops(self) -> int:
        """How many since the last call."""
        before, self._drops_read = self._drops_read, next(self._drops) + 1
        return self._drops_read - before - 1
