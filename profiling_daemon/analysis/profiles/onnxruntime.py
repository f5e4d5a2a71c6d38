"""Reads ONNX Runtime's JSON profile: runs are inferences, and nodes their layers.

A file may be gigabytes, and one run may fill it. Some releases list events by their ends and others
by their starts, so none can be placed until all are read. Hence three steps:

1. Each run, node and GPU kernel becomes a row of a `Table`, and its text is dropped.
2. The rows are sorted by time, and `onnx_profile` says what is inside what.
3. What belongs to no whole run is left out, and counted.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ijson
import numpy as np

from profiling_daemon import onnx_profile
from profiling_daemon.analysis.model import Finding, Ints, Layer, Network
from profiling_daemon.analysis.profiles.parsing import Parser, escape_names
from profiling_daemon.analysis.profiles.remarks import BROKEN_OFF, Remarks, profile_runtime
from profiling_daemon.analysis.profiles.table import LATEST_NS, NO_ROW, Table
from profiling_daemon.onnx_profile import AFTER_NAME, BEFORE_NAME, EVENT_OPENING, Event
from profiling_daemon.quantities import plural

# A list whose first object has one of ONNX Runtime's categories, under any order of keys.
OPENING = re.compile(r'\[\s*\{(?:[^\[\]{}]|\{\s*\}){0,400}?"cat"\s*:\s*"(?:Session|Node)"')

_BEFORE = re.escape(BEFORE_NAME)
_AFTER = re.escape(AFTER_NAME)
_AWKWARD_NAME = re.compile(
    rf'({_BEFORE})(?![^"\\\x00-\x1f]*{_AFTER})(.{{0,4096}}?)({_AFTER})', re.DOTALL
)
# Each node lists every thread of the pool. On a large machine that is most of the file, and
# cutting it out is quicker than parsing it.
_POOL_THREADS = re.compile(r'"sub_threads": \{(?:"\d+": \{[^}]*+\},?)++\}')
_PREPARATION = {
    "model_loading_uri": "loading the model",
    "model_loading_array": "loading the model",
    "session_initialization": "initialising the session",
}
_CATEGORIES = ("Session", "Node", "Kernel", "Api")
_QUEUEING_BACKENDS = ("CUDA", "ROCM")
_RUN = 0  # the network's number in the table
_US = 1000  # nanoseconds


@dataclass(slots=True)
class _RowEvent(Event):
    row: int = NO_ROW


def read(pieces: Iterable[str], number: int) -> Iterator[Finding]:
    """The findings of a file's n-th profile, whose text starts at `OPENING`."""
    reader = _Reader()
    escaped = escape_names(pieces, _AWKWARD_NAME, EVENT_OPENING)
    trimmed = (_POOL_THREADS.sub('"sub_threads": {}', piece) for piece in escaped)
    parser = Parser(trimmed, ijson.items_coro, prefix="item")
    for item in parser:
        reader.add(item)
    runtime = profile_runtime("ONNX Runtime", number, reader.pid)
    reader.network.name = f"{runtime.name} model"
    rows = reader.finish(parser.is_whole)
    yield runtime
    yield from reader.table.batches(runtime, rows)
    yield from reader.remarks.findings(runtime, len(rows))


class _Reader:
    def __init__(self) -> None:
        self.table = Table()
        self.remarks = Remarks()
        self.network = Network("1")
        self.pid = 0
        self.table.declare(self.network)
        self._subjects: dict[tuple[str, str, str], int] = {}  # by name, type and backend
        self._examples = {_RUN: Event("Session", "model_run", 0, 0, 0)}  # an event of each subject
        self._last_node: dict[str, int] = {}  # a row, by its event's name
        self._preparation: dict[str, int] = {}
        self._counted = 0  # towards ONNX Runtime's limit
        self._malformed = 0
        self._stray_kernels = 0

    def add(self, item: Any) -> None:
        """Takes one item of the profile's list."""
        try:
            event = _event(item)
            arguments = item.get("args", {})
            shapes = (
                _shapes(arguments.get("input_type_shape", [])),
                _shapes(arguments.get("output_type_shape", [])),
            )
            self.pid = self.pid or _whole(item.get("pid", 0))
        except (AttributeError, KeyError, TypeError, ValueError):
            self._malformed += 1
            return
        if event.category in ("Session", "Node"):
            self._counted += 1
        if event.is_run:
            self._add_row(_RUN, event)
        elif event.is_node:
            # Early releases give a node without a name none in the profile either.
            name = event.node_name or f"{event.operator}_{arguments.get('node_index', '')}"
            subject = self._subject(name, event.operator, event.backend)
            self._examples.setdefault(subject, event)
            self._last_node[event.name] = self._add_row(subject, event, shapes=shapes)
        elif event.category == "Kernel":
            self._add_kernel(event, str(arguments.get("parent_name")))
        elif event.category not in _CATEGORIES:
            self._malformed += 1
        elif event.name in _PREPARATION:
            self._preparation[_PREPARATION[event.name]] = (event.end_us - event.start_us) * _US

    def _add_kernel(self, event: Event, parent_name: str) -> None:
        """A GPU's kernel follows the node that launched it, and names it."""
        parent = self._last_node.get(parent_name)
        if parent is None:
            self._stray_kernels += 1
            return
        node = self.table.subjects[self.table.subject[parent]]
        assert isinstance(node, Layer)
        subject = self._subject(f"{node.name}/{event.name}", event.name, node.backend or "")
        self._add_row(subject, event, parent)

    def _subject(self, name: str, type: str, backend: str) -> int:
        key = (name, type, backend)
        if key not in self._subjects:
            layer = Layer(self.network, name, type or None, backend or None)
            self._subjects[key] = layer.order = self.table.declare(layer)
        return self._subjects[key]

    def _add_row(
        self, subject: int, event: Event, parent: int = NO_ROW, shapes: tuple[str, str] = ("", "")
    ) -> int:
        duration = (event.end_us - event.start_us) * _US
        return self.table.add(subject, event.start_us * _US, duration, parent, event.thread, shapes)

    def finish(self, is_whole: bool) -> Ints:
        """Nests the rows, and returns those to hand out, in the order of `Table.batches`."""
        self.remarks.note_preparation(self._preparation)
        parent = np.asarray(self.table.parent)
        kernels = np.flatnonzero(parent != NO_ROW)
        rows = np.flatnonzero(parent == NO_ROW)
        if not is_whole:
            rows = self._without_broken_runs(rows)
        rows = self._nest(rows)
        kernels = kernels[np.argsort(np.asarray(self.table.start)[kernels], kind="stable")]
        rows = np.append(rows, kernels)

        has_runs = bool((np.asarray(self.table.subject)[rows] == _RUN).any())
        in_runs = self._in_runs(rows) if has_runs else rows
        self._remark(is_whole, has_runs, left_out=len(rows) - len(in_runs))
        rows = self._measured(in_runs)
        self.network.lacks_times = len(rows) < len(in_runs) or not has_runs
        self._link_layers(rows)
        return rows

    def _without_broken_runs(self, rows: Ints) -> Ints:
        """Where events are listed by their starts, a run's own comes before any lost nodes."""
        starts = np.asarray(self.table.start)[rows]
        if not len(rows) or (starts[1:] < starts[:-1]).any():
            return rows
        is_run = np.asarray(self.table.subject)[rows] == _RUN
        is_over = starts + np.asarray(self.table.duration)[rows] < starts[-1]
        return rows.compress(~is_run | is_over)

    def _nest(self, rows: Ints) -> Ints:
        """Fills in the parents of nodes, and returns the rows with outer ones first."""
        table = self.table
        starts = np.asarray(table.start)[rows]
        ends = starts + np.asarray(table.duration)[rows]
        is_node = np.asarray(table.subject)[rows] != _RUN
        callers = set(np.asarray(table.thread)[rows[~is_node]].tolist())
        rows = rows[np.lexsort(onnx_profile.nesting_rank(starts, ends, is_node)[::-1])]
        for event, around in onnx_profile.enclosures(map(self._event_at, rows.data), callers):
            if around:
                table.parent[event.row] = around.row
        return rows

    def _event_at(self, row: int) -> _RowEvent:
        table = self.table
        like = self._examples[table.subject[row]]
        start_us = table.start[row] // _US
        end_us = start_us + table.duration[row] // _US
        return _RowEvent(like.category, like.name, table.thread[row], start_us, end_us, row=row)

    def _in_runs(self, rows: Ints) -> Ints:
        """The runs, and all that is inside them."""
        is_kept = np.zeros(len(self.table), np.bool_)
        for row in rows.data:
            parent = self.table.parent[row]
            is_kept[row] = self.table.subject[row] == _RUN if parent == NO_ROW else is_kept[parent]
        return rows[is_kept[rows]]

    def _measured(self, rows: Ints) -> Ints:
        """Leaves out each subject whose times are all zero, with what is inside it."""
        subjects = np.asarray(self.table.subject)[rows]
        measured = np.unique(subjects[np.asarray(self.table.duration)[rows] > 0])
        unmeasured = np.setdiff1d(subjects, measured)
        if not len(unmeasured):
            return rows
        if _RUN in unmeasured:
            self.remarks.notes.append("every run's time is zero, which means not measured.")
        else:
            self.remarks.notes.append(
                f"not measured, and so not listed: {plural(len(unmeasured), 'layer')} with only "
                "zeros. The profile counts whole microseconds."
            )
        is_kept = ~np.isin(self.table.subject, unmeasured)
        for row in rows.data:
            parent = self.table.parent[row]
            if parent != NO_ROW and not is_kept[parent]:
                is_kept[row] = False
        return rows[is_kept[rows]]

    def _link_layers(self, rows: Ints) -> None:
        """Gives each layer the one around its earliest execution."""
        table = self.table
        _, firsts = np.unique(np.asarray(table.subject)[rows], return_index=True)
        for row in rows[firsts].tolist():
            if table.parent[row] != NO_ROW:
                layer = table.subjects[table.subject[row]]
                around = table.subjects[table.subject[table.parent[row]]]
                if isinstance(layer, Layer) and isinstance(around, Layer):
                    layer.parent = around

    def _remark(self, is_whole: bool, has_runs: bool, left_out: int) -> None:
        notes = self.remarks.notes
        losses = self.remarks.losses
        if not is_whole:
            losses.append(f"{BROKEN_OFF}, so later runs are missing")
        elif self._counted >= onnx_profile.EVENT_LIMIT:
            losses.append(
                f"recording stopped at the limit of {onnx_profile.EVENT_LIMIT:,} events, "
                "so later runs are missing"
            )
        if self._malformed:
            losses.append(f"{plural(self._malformed, 'event')} could not be understood")
        if left_out:
            notes.append(f"not counted, as part of no whole run: {plural(left_out, 'event')}.")
        if any(backend in _QUEUEING_BACKENDS for _, _, backend in self._subjects):
            notes.append(
                "nodes on a GPU only queue its kernels. A node that waited for the GPU "
                "counts the time of earlier nodes' kernels."
            )
        if self._stray_kernels:
            kernels = plural(self._stray_kernels, "GPU kernel")
            notes.append(f"not counted, as launched by no node: {kernels}.")
        if not has_runs and self._subjects:
            notes.append("no run is whole, so there is no latency. These are the nodes so far.")
        elif not has_runs and is_whole:
            notes.append("the profile holds no run.")


def _event(item: Any) -> Event:
    arguments = item.get("args", {})
    start_us = _whole(item["ts"])
    return Event(
        category=str(item["cat"]),
        name=str(item["name"]),
        thread=_whole(item["tid"]),
        start_us=start_us,
        end_us=start_us + max(0, _whole(item["dur"])),
        operator=str(arguments.get("op_name", "")),
        provider=str(arguments.get("provider", "")),
    )


def _whole(value: Any) -> int:
    number = int(value)
    if abs(number) >= LATEST_NS // _US:
        raise ValueError(f"{number} is out of range")
    return number


def _shapes(tensors: Any) -> str:
    """Turns `[{"float": [1, 8]}, {"bool": []}]` into `1x8, scalar`."""
    shapes = ["x".join(map(str, shape)) for tensor in tensors for shape in tensor.values()]
    return ", ".join([shape or "scalar" for shape in shapes])
