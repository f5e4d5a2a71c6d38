"""The tracks of a Perfetto trace: the rows on which its events are drawn.

Each track is described in the trace when it is first needed, and events refer to it by its id:

    process "radar"
      thread 7                      its first lane; `lanes.py` decides what goes on which
      thread 7 (overlapping, 1)
      short-lived threads 1
      garbage collection            an entity, which may run in any thread
      process: CPU time             a counter of its runtime
      Lost data
    host                            a category of the machine's counters

Perfetto knows processes and threads by their ids alone, and those of two containers may collide.
The later one then gets a stand-in id, and has the real one in its name.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from profiling_daemon.analysis.model import Entity, process_of
from profiling_daemon.client.events import Counter
from profiling_daemon.exports.lanes import Lane, Lanes, Shared
from profiling_daemon.exports.report_text import UNKNOWN
from protocol.extension import RuntimeInfo

_MAX_ID = 2**31 - 1  # of a process or a thread


@dataclass(eq=False, slots=True)
class _Process:
    name: str
    pid: int  # in the trace, so perhaps a stand-in
    lane_sets: list["LaneSet"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class LaneSet:
    """The lanes that one runtime draws on. When it ends, the next in its process takes them over.

    Runtimes that run at once cannot share lanes, because their batches arrive in any order.
    """

    process: _Process
    number: int  # 0 is the process's first
    lanes: Lanes
    runtime_id: int | None = None  # of the runtime that has it now

    @property
    def in_use(self) -> bool:
        return self.runtime_id is not None


class Tracks:
    """Gives each track's id. It calls `write` with the fields of each new `TrackDescriptor`."""

    def __init__(self, write: Callable[[dict[str, Any]], None]) -> None:
        self._write = write
        self._count = 0
        self._ids: dict[Hashable, int] = {}  # by whatever the track shows
        self._processes: dict[tuple[int, int], _Process] = {}
        self._pids: set[int] = set()
        self._thread_owners: dict[int, _Process] = {}
        self._stand_ins = itertools.count(_MAX_ID, -1)  # for ids that are taken, or too large

    def take_lane_set(self, runtime: RuntimeInfo) -> LaneSet:
        """The first set of the runtime's process that is not in use, which may be a new one."""
        process = self._process(runtime)
        if all(lane_set.in_use for lane_set in process.lane_sets):
            process.lane_sets.append(LaneSet(process, len(process.lane_sets), Lanes(runtime.pid)))
        free = next(lane_set for lane_set in process.lane_sets if not lane_set.in_use)
        free.runtime_id = runtime.id
        return free

    def of_lane(self, lane_set: LaneSet, lane: Lane) -> int:
        key = (lane_set, lane)
        track = self._ids.get(key)
        if track is None:
            track = self._add_lane(lane_set, lane)
            self._ids[key] = track
        return track

    def of_counter(self, counter: Counter) -> int:
        track = self._ids.get(counter)
        if track is None:
            track = self._add_counter(counter)
            self._ids[counter] = track
        return track

    def of_losses(self, runtime: RuntimeInfo | None) -> int:
        """The track for a runtime's losses, or for those that are no runtime's."""
        parent = self._of_process(self._process(runtime)) if runtime else None
        key = ("losses", parent)
        if key not in self._ids:
            self._ids[key] = self._add(name="Lost data", parent_uuid=parent)
        return self._ids[key]

    def _of_category(self, name: str) -> int:
        key = ("category", name)
        if key not in self._ids:
            self._ids[key] = self._add(name=name)
        return self._ids[key]

    def _of_process(self, process: _Process) -> int:
        if process not in self._ids:
            description = {"pid": process.pid, "process_name": process.name}
            self._ids[process] = self._add(process=description)
        return self._ids[process]

    def _of_thread(self, process: _Process, thread: int) -> int:
        key = (process, thread)
        if key not in self._ids:
            self._ids[key] = self._add_thread(process, thread)
        return self._ids[key]

    def _process(self, runtime: RuntimeInfo) -> _Process:
        key = process_of(runtime)
        if key not in self._processes:
            pid = runtime.pid & _MAX_ID
            if pid in self._pids:
                name = f"{runtime.process} (pid {runtime.pid})"
                self._processes[key] = _Process(name, next(self._stand_ins))
            else:
                self._processes[key] = _Process(runtime.process, pid)
                self._pids.add(pid)
        return self._processes[key]

    def _add_thread(self, process: _Process, thread: int) -> int:
        self._of_process(process)  # Perfetto learns the process's name only from its own track
        # Only a main thread may have the id of a process, and only that of its own.
        usable = 0 < thread <= _MAX_ID and (thread == process.pid or thread not in self._pids)
        if usable and self._thread_owners.setdefault(thread, process) is process:
            description = {"tid": thread, "thread_name": "thread"}
        else:
            description = {"tid": next(self._stand_ins), "thread_name": f"thread {thread}"}
        return self._add(thread={"pid": process.pid, **description})

    def _add_lane(self, lane_set: LaneSet, lane: Lane) -> int:
        home = lane.home
        if isinstance(home, Shared):
            name = f"{home.value} {lane.number + 1}"
            if lane_set.number:
                name += f", runtime {lane_set.number + 1}"
            return self._add(name=name, parent_uuid=self._of_process(lane_set.process))
        if isinstance(home, Entity):
            name = home.name or UNKNOWN
        elif lane_set.number:
            name = f"thread {home}, runtime {lane_set.number + 1}"
        else:
            name = f"thread {home}"
        if lane.number:
            name += f" (overlapping, {lane.number})"
        if lane.number or isinstance(home, Entity):
            return self._add(name=name, parent_uuid=self._of_process(lane_set.process))
        thread = self._of_thread(lane_set.process, home)
        if lane_set.number:
            return self._add(name=name, parent_uuid=thread)
        return thread

    def _add_counter(self, counter: Counter) -> int:
        name = counter.title
        if counter.runtime:
            parent = self._of_process(self._process(counter.runtime))
            category = counter.category.removeprefix(f"{counter.runtime.name}_")
            if category:
                name = f"{category}: {name}"
        else:
            parent = self._of_category(counter.category)
        units = counter.units or ""
        if not counter.absolute:
            units += "/s"
        if units:
            name += f" ({units})"
        return self._add(name=name, parent_uuid=parent, counter={"unit_name": units})

    def _add(self, **fields: Any) -> int:
        """Describes a new track, and returns its id."""
        self._count += 1
        self._write({"uuid": self._count, **fields})
        return self._count
