"""Spans, as the program's threads see them: two clock readings and a place in a queue.

A span's cost is paid by the program, so it does as little as it can. On entry it finds its parent,
and on exit it joins the `Tracer`'s queue. All the rest is left to the `Encoder`, in another thread.
An outermost span also turns to its thread's `Witness`, which gathers its evidence. In a thread
with tasks, each span's start and end also go to its inference's `Tenure`.

Each thread or task knows only the last span that it entered. A span that ends is merely marked so,
and the next one skips ended spans in looking for its parent:

    with span("request"):        last entered: request
        with span("decode"):     last entered: decode, whose parent is request
            pass
        with span("model"):      decode has ended, so the parent is request

There is no stack to unwind. So it does not matter in which task, thread or order spans end, and an
exception in the middle of entering or leaving costs that span alone.
"""

import contextlib
import copy
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, NamedTuple, Self, TypeVar, cast

from profiling_daemon.runtime.attributes import Attributes, AttributeValue, checked
from profiling_daemon.runtime.evidence import NO_READING, Budget, Observation, Reading, Witness
from profiling_daemon.runtime.execution import Execution
from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.instruments import Instrument
from profiling_daemon.runtime.interrupts import catches_everywhere
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.overhead import Overhead
from profiling_daemon.runtime.tenure import Tenure
from profiling_daemon.runtime.tripwire import Tripwire

F = TypeVar("F", bound=Callable[..., Any])

PYTHON = "Python"  # the backend of a layer that names no other
_UNTIMED = -1  # the end of a span that nobody listened to, or that was abandoned


class Description(NamedTuple):
    """What a span is an execution of. An inference uses only the name."""

    name: str
    type: str = ""
    backend: str = PYTHON


# Where the encoder has put a span whose start it has sent: its GUID, that of its inference, its
# network's name, and whether it is a layer. A named tuple would add a fifth to the encoder's cost.
Place = tuple[int, int, str, bool]


class Span:
    """Times a block of code. Use it in one `with` statement, or as a decorator.

    `Runtime.span` and `Subject.span` make it. They fill it in themselves, since an `__init__` would
    be a fifth of a span's cost.
    """

    __slots__ = (
        "_attributes",
        "_end",
        "_first_reading",
        "_observation",
        "_outlived",
        "_parent",
        "_sent",
        "_start",
        "_subject",
        "_switches",
        "_tenure",
        "_thread",
        "_tracer",
    )
    # Set when it is made.
    _tracer: "Tracer"
    _subject: str | Description  # a bare name saves making a description
    _attributes: Attributes | None  # replaced and never changed, so spans may share it
    _end: int | None  # None before it is entered, and 0 while it is open
    # Set when it is entered.
    _parent: "Span | None"
    _start: int  # 0 if nobody listened, and the rest is then not needed
    _thread: int
    _tenure: Tenure | None  # its inference's
    _outlived: bool  # it ended after its parent, and `_parent` only leads later spans to theirs
    _sent: Place | None
    # Set only for an inference.
    _first_reading: Reading
    _switches: int
    _observation: Observation | None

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
            parent = tracer.last_entered.get()
            while parent is not None and parent._end:
                parent = parent._parent
            self._parent = parent
            self._outlived = False
            self._sent = None
            self._start = 0
            self._end = 0
            tracer.last_entered.set(self)  # only now that it is whole may other spans find it
            if tracer.enabled:
                witness = tracer.thread.witness
                self._thread = witness.thread_id
                if parent is None:
                    start = monotonic_ns()  # what the witness's `open` would do, without the call
                    if start > witness.recent_until:
                        start = witness.renew(start)
                    self._first_reading = witness.reading
                    self._switches = witness.switches.value
                    self._observation = None
                    self._tenure = Tenure(witness.switches, start) if witness.has_tasks else None
                    self._start = start
                else:
                    self._tenure = parent._tenure if parent._start else None
                    self._start = monotonic_ns()
                    if self._tenure is not None:
                        self._mark(self._start)
            return self
        except BaseException:
            self._abandon()
            raise

    @catches_everywhere
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            end = monotonic_ns() if self._start else _UNTIMED
            if self._parent is None:
                if self._start and end - self._start >= self._tracer.budget.grain_ns:
                    end = self._observe(self._first_reading, self._switches, end)
            elif self._parent._end:
                self._leave_parent(end)
            self._end = end
            if self._start:
                if self._tenure is not None:
                    self._mark(end)
                tracer = self._tracer
                if tracer.enabled and len(tracer.queue) < tracer.capacity:
                    tracer.queue.append(self)  # what `put` would do, without the call
                else:
                    tracer.put(self)
            return
        except BaseException:
            # `__class__` is the free variable that `catches_everywhere` needs.
            __class__._abandon(self)  # type: ignore[name-defined]
            raise

    def set(self, /, **attributes: AttributeValue) -> None:
        """Adds or replaces attributes, at any time before the span ends. None removes one."""
        if self._end:
            raise RuntimeError("this span has ended; set its attributes inside the `with` block")
        self._attributes = checked(attributes, self._attributes)

    def __call__(self, function: F) -> F:
        """Decorates a function or a coroutine function, so that each call is a span like this."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a span around a generator would time its consumer too; "
                "put a `with` block inside it"
            )
        fresh = self._fresh

        @functools.wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            span = fresh()
            try:
                with span:
                    return await function(*args, **kwargs)
            except BaseException:
                span._abandon()  # the exception may have come between the block and `__exit__`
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
        """A copy that has not been entered."""
        span = Span()
        span._tracer = self._tracer
        span._subject = self._subject
        span._attributes = self._attributes
        span._end = None
        return span

    def _abandon(self) -> None:
        """Ends it without a record. Left open, it would adopt every later span."""
        if self._end == 0:
            self._end = _UNTIMED

    def _observe(self, first: Reading, switches: int, end: int) -> int:
        """Keeps what was seen of an inference that has just ended, and returns its end."""
        end, self._observation = self._tracer.observe(
            self._start, first, switches, end, self._tenure
        )
        return end

    def _mark(self, now: int) -> None:
        """Tells its inference's tenure, if it has one, that the inference is running."""
        if self._start and self._tenure is not None:
            self._tenure.mark(self._tracer.thread.witness.switches, now)

    def _leave_parent(self, end: int) -> None:
        """Lets go of the ended spans around it. Tasks that each start the next would keep all."""
        self._outlived = True
        while self._parent is not None and self._parent._end:
            self._parent = self._parent._parent
        if self._start:
            self._observe(NO_READING, 0, end)  # it has turned out to be an inference


class MeasuredSpan(Span):
    """A span with instruments.

    They start before its clock does and stop after it, so that their own work is not timed.
    """

    __slots__ = ("_instruments", "_measurements", "_running")

    def __init__(
        self,
        tracer: "Tracer",
        subject: str | Description,
        attributes: Attributes | None,
        instruments: Iterable[Instrument],
    ) -> None:
        self._tracer = tracer
        self._subject = subject
        self._attributes = attributes
        self._end = None
        self._instruments = list(instruments)
        self._measurements: list[tuple[str, int]] = []  # names and nanoseconds
        self._running = contextlib.ExitStack()
        for instrument in self._instruments:
            if not isinstance(instrument, Instrument):
                raise TypeError(f"expected an instance of an Instrument, not {instrument!r}")
            instrument._is_on_span = True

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
            if self._parent is None:
                if self._start:
                    end = self._observe(self._first_reading, self._switches, end)
            elif self._parent._end:
                self._leave_parent(end)
            else:
                self._mark(end)
            self._end = end
            return self._stop_and_queue()
        except BaseException:
            __class__._abandon(self)  # type: ignore[name-defined]
            raise

    def _abandon(self) -> None:
        super()._abandon()
        self._running.close()

    def _stop_and_queue(self) -> None:
        instruments = self._instruments
        self._instruments = []  # the queue should not keep them alive
        try:
            self._running.close()
            if self._tracer.enabled:
                for instrument in instruments:
                    self._collect(instrument)
        finally:
            if self._start:
                self._tracer.put(self)

    def _collect(self, instrument: Instrument) -> None:
        self._measurements += [
            (f"{instrument.name}/{measurement.name}", measurement.nanoseconds)
            for measurement in instrument.measurements()
        ]
        for inference in instrument._inferences():
            self._tracer.put(RecordedSpan(inference, None, self._tracer.thread.witness.thread_id))

    def _fresh(self) -> Span:
        instruments = map(copy.copy, self._instruments)
        return MeasuredSpan(self._tracer, self._subject, self._attributes, instruments)


class RecordedSpan(Span):
    """An `Execution`, with all its layers, in the form of one span that has ended."""

    __slots__ = ("execution",)

    def __init__(
        self,
        execution: Execution,
        parent: Span | None,
        default_thread: int,
        observation: Observation | None = None,
    ) -> None:
        self.execution = execution
        self._observation = observation
        _fill_in(self, execution, parent, default_thread)

    def unfold(self) -> Iterator[Span]:
        """A span for each execution inside it, in the order of ending. It does not recurse."""
        path: list[tuple[Span, Iterator[Execution]]] = [(self, iter(self.execution.layers))]
        while path:
            span, remaining = path[-1]
            execution = next(remaining, None)
            if execution is not None:
                inner = Span()
                _fill_in(inner, execution, span, span._thread)
                path.append((inner, iter(execution.layers)))
            else:
                path.pop()
                if span is not self:
                    yield span


def _fill_in(span: Span, execution: Execution, parent: Span | None, default_thread: int) -> None:
    span._subject = Description(execution.name, execution.type, execution.backend)
    span._attributes = cast(Attributes, execution.attributes)
    span._parent = parent
    span._start = execution.start_ns
    span._end = execution.end_ns
    span._thread = execution.thread or default_thread
    span._outlived = False
    span._sent = None


class Subject:
    """A layer or a network that is timed again and again. See `Runtime.layer`."""

    __slots__ = ("_description", "_tracer")

    def __init__(self, tracer: "Tracer", description: Description) -> None:
        self._tracer = tracer
        self._description = description

    @property
    def name(self) -> str:
        """What reports call it."""
        return self._description.name

    def span(self) -> Span:
        """A span for one execution of it. `Span.set` gives that attributes."""
        span = Span()
        span._tracer = self._tracer
        span._subject = self._description
        span._attributes = None
        span._end = None
        return span


Item = Span | bytes  # bytes are records from a `TimelineWriter`


def count_spans(item: Item) -> int:
    """How many spans are lost with an item."""
    return item.execution._count if type(item) is RecordedSpan else 1


class _ThisThread(thread._local):
    def __init__(self, budget: Budget, collections: Collections) -> None:
        self.witness = Witness(budget, collections)


class Tracer:
    """The queue from the program's threads to the one that sends. It has no lock to wait for."""

    def __init__(self, capacity: int) -> None:
        self.enabled = False
        self.capacity = capacity
        self.tripwire = Tripwire()
        self.collections = Collections()
        self.reset()

    def reset(self) -> None:
        """Forgets the spans of the process that forked this one."""
        self.since = monotonic_ns()  # a span that began earlier is that process's to report
        self.last_entered: ContextVar[Span | None] = ContextVar("span", default=None)
        self.collections.allow(False)
        self.collections = Collections()
        self.budget = Budget()
        self.overhead = Overhead()
        self.thread = _ThisThread(self.budget, self.collections)
        self.queue: deque[Item] = deque()
        self._drops = itertools.count()  # which, unlike `+=`, is atomic
        self._drops_read = 0
        # For `postponed.py`: its lock, and the call that settles each postponed execution.
        self.holding = thread.RLock()
        self.owed: dict[object, Callable[[], None]] = {}

    def collect_owed(self) -> None:
        """Has everything that was postponed recorded now, as the process may be about to end."""
        for hurry in dict.fromkeys(self.owed.copy().values()):  # one call may settle many
            hurry()

    def span_around(self, execution: Execution) -> Span | None:
        """The caller's innermost open span that began before an execution did."""
        span = self.last_entered.get()
        while span is not None and (span._end or span._start > execution.start_ns):
            span = span._parent
        return span

    def observe(
        self, start: int, first: Reading, switches: int, end: int, tenure: Tenure | None = None
    ) -> tuple[int, Observation | None]:
        """Has this thread's witness close an inference, unless nobody listens any more."""
        if not self.enabled:
            return end, None
        return self.thread.witness.close(start, first, switches, end, tenure)

    def put(self, item: Item) -> None:
        """Queues an item, if anyone listens. A full queue drops its oldest."""
        if self.enabled:
            self.queue.append(item)
            if len(self.queue) > self.capacity:
                self._drop_oldest()

    def drop_all(self) -> None:
        """Empties the queue of a disabled tracer, and counts what was in it."""
        items = list(self.queue)
        self.queue.clear()
        self.count_drops(sum(map(count_spans, items)))

    def count_drops(self, count: int) -> None:
        """Notes spans that will never be sent."""
        next(itertools.islice(self._drops, count, count), None)  # advances it by `count`

    def take_drops(self) -> int:
        """How many spans were dropped since the last call."""
        reading = next(self._drops)
        drops = reading - self._drops_read
        self._drops_read = reading + 1  # reading it has advanced it too
        return drops

    def _drop_oldest(self) -> None:
        try:
            item = self.queue.popleft()
        except IndexError:  # the sending thread has emptied it meanwhile
            return
        self.count_drops(count_spans(item))
