"""One runtime as a host knows it: one connection, one timeline and one set of counters.

A `Station` joins three parts. The program's threads put spans in the `Tracer` and counts in the
`ApplicationContext`, and the `Sender`'s thread takes both to a host.

That thread usually starts at once. A forked child or a pool's worker may only exec, or idle until
it is killed, and no host need hear of it. There the `Tripwire` starts the thread at the first use.
A pool's worker arms it again after each task, to learn whether the next one records anything.

Most stations have one *user*, the `Runtime` that made them. The adapters are a user too, and the
program's runtimes share their station, so that all spans form one tree. The last user closes it.

    import torch               # under `run`, the adapters make a station
    with Runtime():            # a second user of that station
        ...
    model(batch)               # the station is still open
"""

import atexit
import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from profiling_daemon.address import TIMELINE_VARIABLE, Address
from profiling_daemon.runtime import workers
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.counters import ApplicationContext, CounterDefinition, Delta, Gauge
from profiling_daemon.runtime.notes import NoteBoard
from profiling_daemon.runtime.sender import FLUSH_SECONDS, Sender
from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter

DEFAULT_BUFFER = 65536

_DROPS = CounterDefinition(
    "profiler", "Dropped spans", "Spans and records that could not be sent", None, 1, False
)
_open: dict["Station", None] = {}  # the stations that have not been closed, oldest first


class Station:
    """It connects when `start` is called, or else at its first use.

    `address_is_named` says that the program chose the address, and so trusts whoever is there.
    """

    def __init__(self, address: Address, address_is_named: bool) -> None:
        self.address = address
        self.name: str | None = None  # as the program gave it
        self.users: set[object] = set()
        self.stop_adapters: Callable[[], None] | None = None  # set while adapters use it
        self.tracer = Tracer(DEFAULT_BUFFER)
        self.notes = NoteBoard()
        self.namesakes: dict[str, Iterator[int]] = {}  # numbers the networks of each name
        self._address_is_named = address_is_named
        self._process_name = Path("/proc/self/comm").read_text(errors="replace").rstrip("\n")
        self._always_on = os.environ.get(TIMELINE_VARIABLE) == "1"
        self._tripwire = self.tracer.tripwire
        self._tripwire.trip = self._note_use
        self._counters = ApplicationContext(self._tripwire)
        self._drops = cast(Delta, self._counters.declare(_DROPS))
        # By category and name: who has declared each counter, and how.
        self._declarers: dict[tuple[str, str], tuple[object, CounterDefinition]] = {}
        self.timeline = TimelineWriter(GuidGenerator(), self.tracer.put)
        self.timeline._on_use = self._tripwire.touch
        self._prepare()

    def start(self) -> None:
        """Connects now, unless this process is one that may never record anything."""
        if self.sender.started or workers.is_starting_child() or workers.is_pool_worker():
            return
        self._tripwire.armed = False
        self.sender.start()

    def start_if_waiting(self) -> None:
        if not self.sender.started:
            self._tripwire.touch()

    def rename(self, name: str) -> None:
        self.name = name
        agent = self.sender.agent
        self.sender.call(lambda: agent.rename(name))

    def keep_timeline_on(self) -> None:
        """Records spans from now on, whether or not a host asks."""
        self._always_on = True
        agent = self.sender.agent
        agent.recording.always_on = True
        agent.recording.switch(True)
        self.sender.call(agent.keep_timeline_on)

    def declare(self, user: object, definition: CounterDefinition) -> Delta | Gauge:
        """Returns a user's counter. If another user has the name, this one's is `name #2`."""
        free = self._under_free_name(user, definition)
        counter = self._counters.declare(free)
        self._declarers[free.category, free.name] = (user, free)
        if self._counters.stale:
            self.sender.agent.wake()
        return counter

    def leave(self, user: object) -> None:
        """Sends what a user has recorded, waiting 1 s at most. The last to leave closes it."""
        self.users.discard(user)
        if not self.users:
            _close([self])
        elif self.sender.started and self in _open and not self.sender.is_current_thread:
            self._settle()

    def _under_free_name(self, user: object, wanted: CounterDefinition) -> CounterDefinition:
        definition = wanted
        for number in itertools.count(2):
            key = (definition.category, definition.name)
            declarer, declared = self._declarers.get(key, (user, definition))
            if declarer is user or (declarer not in self.users and declared == definition):
                break
            definition = dataclasses.replace(wanted, name=f"{wanted.name} #{number}")
        return definition

    def _prepare(self) -> None:
        """Makes this process's sender, which waits for the first use."""
        name = self.name or self._process_name
        agent = Agent(
            os.getpid(), name, self.tracer, self.timeline, self._always_on, notes=self.notes
        )
        agent.recording.on_drops = self._drops.add
        self.sender = Sender(agent, self._counters, self.address, self._address_is_named)
        self._tripwire.armed = True
        _open[self] = None
        workers.call_at_exit(self, _close_all)

    def _note_use(self) -> None:
        """Called at the first span or count in this process, or in this task of a pool."""
        sender = self.sender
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
        """Delivers what has been recorded, since the process may now die without warning."""
        self.tracer.collect_owed()
        if not self._tripwire.armed:
            self._tripwire.armed = True
            self.sender.update_host(wait=True)

    def _restart_in_child(self) -> None:
        self.sender.agent.close_descriptors()
        self.tracer.reset()
        self._counters.reset()
        self.notes.restart_in_child()
        self._prepare()


def station_of_adapters(address: Address, name: str | None) -> Station | None:
    """The adapters' station, if a runtime with that address and name can share it."""
    for station in list(_open):
        name_fits = name is None or station.name in (None, name)
        if station.stop_adapters and station.address == address and name_fits:
            return station
    return None


def oldest_station(address: Address) -> Station | None:
    return next((station for station in list(_open) if station.address == address), None)


def closed_station(address: Address) -> Station:
    """One that has never connected, and records nothing."""
    station = Station(address, address_is_named=False)
    _close([station])
    return station


def _close(stations: list[Station]) -> None:
    for station in stations:
        station.tracer.collect_owed()
    deadline = time.monotonic() + FLUSH_SECONDS
    for station in stations:
        _open.pop(station, None)
        station._tripwire.armed = False
        station.sender.finish_by(deadline)
    for station in stations:
        station.sender.join(deadline)


def _settle_all() -> None:
    for station in list(_open):
        station._settle()


def _close_all() -> None:
    for station in list(_open):
        if station.stop_adapters:
            station.stop_adapters()  # they may have more to record
    _close(list(_open))


def _restart_all_in_child() -> None:
    for station in list(_open):
        station._restart_in_child()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_restart_all_in_child)
