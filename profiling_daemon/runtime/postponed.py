"""An execution whose place in the tree is known now, and whose layers or end come later.

A reader takes a span to be whole once its end arrives. So the spans around a postponed execution
are kept from the queue until it has been recorded. Their times do not change.

    request   |-----------|                 ends, and is held
    model        |-----|                    postponed
                                  record:   model with its layers is queued, and then request

A span is held by lending it a stand-in for its tracer, so that other spans pay nothing for this.
"""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, cast

from profiling_daemon.runtime.evidence import NO_READING, Observation
from profiling_daemon.runtime.execution import Execution, check_recordable
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.spans import Item, RecordedSpan, Span, Tracer


class _Hold:
    """Stands in for the tracer of one span, and keeps that span when it ends."""

    capacity = 0  # which makes the span call `put`

    def __init__(self, span: Span, tracer: Tracer) -> None:
        self.holders = 0
        self._span = span
        self._tracer = tracer
        self._has_ended = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer, name)

    def put(self, item: Item) -> None:
        with self._tracer.holding:
            if item is self._span and self.holders:
                self._has_ended = True
            else:
                self._tracer.put(item)

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._span._tracer = self._tracer
            if self._has_ended:
                self._tracer.put(self._span)


class Postponed:
    """A place inside the caller's open spans. See `Runtime.postpone`."""

    def __init__(self, tracer: Tracer, hurry: Callable[[], None] | None) -> None:
        self._thread = thread.get_native_id()
        self._tracer = tracer
        self._parent: Span | None = None
        self._holds: list[_Hold] = []  # from the inside out
        self._start = 0
        self._first_reading = NO_READING
        self._switches = 0
        self._observation: Observation | None = None
        with tracer.holding:
            span = tracer.last_entered.get()
            while span is not None:
                if not span._end:
                    self._parent = self._parent or span
                    self._hold(span)
                span = span._parent
        if hurry is not None:
            tracer.owed[self] = hurry

    def start(self, *, in_this_thread: bool = True) -> int:
        """Returns the time, as the execution starts. With `stop`, it gives an inference evidence.

        If another thread does the work, this thread's CPU time and waits say nothing about it.
        """
        if self._parent is None and self._tracer.enabled:
            self._start, reading, self._switches = self._tracer.thread.witness.open()
            self._first_reading = reading if in_this_thread else NO_READING
        else:
            self._start = monotonic_ns()
            if self._parent is not None:
                self._parent._mark(self._start)
        return self._start

    def stop(self) -> int:
        """Returns the time, as the execution ends. Any thread may call it."""
        end = monotonic_ns()
        if self._parent is not None and not self._parent._end:
            self._parent._mark(end)
        elif self._start:
            end, self._observation = self._tracer.observe(
                self._start, self._first_reading, self._switches, end
            )
        return end

    def settle(self, execution: Execution | None) -> None:
        """Records the execution, if there is one, and lets the spans around it go."""
        if execution is not None:
            check_recordable(execution)
        with self._tracer.holding:
            parent = self._parent
            if execution is not None:
                if parent is not None and parent._end and parent._end < execution.end_ns:
                    parent = None  # like any span that outlives its parent, it is an inference
                self._tracer.put(RecordedSpan(execution, parent, self._thread, self._observation))
            for hold in self._holds:
                hold.release()
            self._holds.clear()
            self._tracer.owed.pop(self, None)

    def _hold(self, span: Span) -> None:
        hold: object = span._tracer
        if not isinstance(hold, _Hold):
            hold = _Hold(span, self._tracer)
            span._tracer = cast(Tracer, hold)
        hold.holders += 1
        self._holds.append(hold)
