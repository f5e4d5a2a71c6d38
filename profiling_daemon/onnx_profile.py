"""What ONNX Runtime's profile means: which events are runs and nodes, and how they nest.

A profile is a flat JSON list, with one event to a line. Only times and threads tell what is inside
what. A `Loop`, `If` or `Scan` encloses the nodes of its body:

    model_run             |--------------------------|      run
    loop_kernel_time        |---------------------|           loop
    add_kernel_time            |---|   |---|                    add, add

Other events are left out: loading, the executor's own, and the two fences that 1.19 puts around
each node. This module imports only the standard library, as the library and the analysis share it.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

EVENT_LIMIT = 1_000_000  # ONNX Runtime records no more, and says so only in its log

_RUN = "model_run"
_NODE_SUFFIX = "_kernel_time"
_PROVIDER_SUFFIX = "ExecutionProvider"

# The layout in which ONNX Runtime writes an event.
EVENT_OPENING = '{"cat"'
BEFORE_NAME = '"name" :"'
AFTER_NAME = '","args" : {'
_EVENT = re.compile(
    r'\{"cat" : "(?P<category>\w+)","pid" :-?\d+,"tid" :(?P<thread>-?\d+),'
    r'"dur" :(?P<duration>-?\d+),"ts" :(?P<start>-?\d+),"ph" : "X",'
    rf"{re.escape(BEFORE_NAME)}(?P<name>.*){re.escape(AFTER_NAME)}",
    re.DOTALL,
)
_OPERATOR = re.compile(r'"op_name" : "([^"]*)"')
_PROVIDER = re.compile(r'"provider" : "([^"]*)"')


@dataclass(slots=True)
class Event:
    """One event. Times are whole microseconds from the start of profiling."""

    category: str
    name: str
    thread: int
    start_us: int
    end_us: int
    operator: str = ""
    provider: str = ""
    nodes: list["Event"] = field(default_factory=list)  # directly inside it; see `nest`

    @property
    def is_run(self) -> bool:
        return self.category == "Session" and self.name == _RUN

    @property
    def is_node(self) -> bool:
        return self.category == "Node" and self.name.endswith(_NODE_SUFFIX)

    @property
    def node_name(self) -> str:
        return self.name.removesuffix(_NODE_SUFFIX)

    @property
    def backend(self) -> str:
        return self.provider.removesuffix(_PROVIDER_SUFFIX)


_Event = TypeVar("_Event", bound=Event)


@dataclass(frozen=True, slots=True)
class Profile:
    """The runs of one session, in order, each with its tree of nodes."""

    runs: list[Event]
    event_count: int

    @property
    def reached_limit(self) -> bool:
        """Whether ONNX Runtime stopped recording, so that later runs are missing."""
        return self.event_count >= EVENT_LIMIT


def read_events(lines: Iterable[str]) -> Iterator[Event]:
    """The events of a file as ONNX Runtime wrote it. Raises `ValueError` for any other layout.

    A JSON parser would not do. 1.19 writes names without escaping them, and `json.load` keeps the
    interpreter's lock until it has read the whole file.
    """
    pending: list[str] = []  # a name with a line break makes an event of several lines
    for line in lines:
        if line.startswith(EVENT_OPENING) and pending:
            yield _parse("".join(pending))
            pending.clear()
        if pending or line.strip() not in ("[", "]", ""):
            pending.append(line)
    if pending:
        yield _parse("".join(pending))


def nest(events: Iterable[Event]) -> Profile:
    """Puts each node in the node or the run around it. The events may come in any order.

    A node without a run is left out.
    """
    event_count = 0
    kept = []
    for event in events:
        event_count += 1
        if event.is_run or event.is_node:
            kept.append(event)
    kept.sort(key=lambda event: nesting_rank(event.start_us, event.end_us, event.is_node))
    runs = [event for event in kept if event.is_run]
    for event, around in enclosures(kept, callers={run.thread for run in runs}):
        if around:
            around.nodes.append(event)
    return Profile(runs, event_count)


def nesting_rank(start_us: Any, end_us: Any, is_node: Any) -> tuple[Any, ...]:
    """Sorts an event before those inside it. It takes one event's fields, or NumPy columns of them.

    Of two nodes that start together, one that took no time was over before the other began.
    """
    return start_us, is_node, end_us > start_us, -end_us


def enclosures(
    events: Iterable[_Event], callers: Container[int]
) -> Iterator[tuple[_Event, _Event | None]]:
    """Pairs runs and nodes, which come sorted by `nesting_rank`, with what is directly around them.

    A node belongs to what encloses it on its own thread. `callers` are the threads that have runs,
    and any other is a worker of the parallel executor. There, a node belongs to the last run that
    began and is not over.
    """
    runs: list[_Event] = []
    open_by_thread: dict[int, list[_Event]] = {}
    for event in events:
        while runs and not _encloses(runs[-1], event):
            runs.pop()
        around = open_by_thread.setdefault(event.thread, [])
        while around and (event.is_run or not _encloses(around[-1], event)):
            around.pop()
        if around:
            yield event, around[-1]
        elif runs and event.is_node and event.thread not in callers:
            yield event, runs[-1]
        else:
            yield event, None
        around.append(event)
        if event.is_run:
            runs.append(event)


def _encloses(outer: Event, inner: Event) -> bool:
    # Times are cut to whole microseconds, so the inner one may seem to end just after the outer.
    if outer.is_run:
        return inner.start_us <= outer.end_us
    return inner.start_us < outer.end_us


def _parse(text: str) -> Event:
    found = _EVENT.match(text)
    if not found:
        raise ValueError(f"not an event of ONNX Runtime's profile: {text[:80]!r}")
    operator = _OPERATOR.search(text, found.end())
    provider = _PROVIDER.search(text, found.end())
    start_us = int(found["start"])
    return Event(
        category=found["category"],
        name=unescaped(found["name"]),
        thread=int(found["thread"]),
        start_us=start_us,
        end_us=start_us + max(0, int(found["duration"])),
        operator=operator[1] if operator else "",
        provider=provider[1] if provider else "",
    )


def unescaped(name: str) -> str:
    """A name as it stands between its quotes, whether or not its writer escaped it."""
    if "\\" not in name:
        return name
    try:
        return str(json.loads(f'"{name}"'))
    except ValueError:  # it was never escaped
        return name
