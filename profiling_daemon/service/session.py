"""The service's side of one host's conversation: its selection, its period, and what it is still owed."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

from profiling_daemon.service.backend import Backend, Watch, encode_values
from profiling_daemon.service.baselines import encode_baselines
from profiling_daemon.service.schedule import Timer
from protocol import packets as p
from protocol.codec import encode, with_header
from protocol.directory import Section, join_sections

if TYPE_CHECKING:
    from profiling_daemon.service.service import ProfilingService

# Directory updates are spaced by their size, so that a crowd of arrivals costs each host a few updates, not one each.
_DIRECTORY_PAUSE_NS_PER_BYTE = 5000

Scope = Callable[[object], bool]  # a test of a backend's owner


class Outlet(Protocol):
    """Where a session's packets go."""

    @property
    def ready(self) -> bool:
        """False while the host is behind. Call `Session.flush` when it has caught up."""

    def write(self, data: bytes) -> None: ...

    def refused(self, backend_id: str, reason: str) -> None: ...


@functools.lru_cache(maxsize=1)
def encode_directory(sections: tuple[Section, ...]) -> bytes:
    return with_header(p.Header.COUNTER_DIRECTORY, join_sections(sections))


class Session:
    def __init__(self, service: "ProfilingService", outlet: Outlet, scope: Scope | None) -> None:
        self.outlet = outlet
        self.period_us = 0
        self.wants_timeline = False
        self.extended = False  # the host understands family 32, so it is sent `CountedSince`
        self.scope = scope
        self._service = service
        self._matches: Callable[[str, str], bool] | None = None
        self._owed: dict[Backend, None] = {}
        self._generation = -1  # of the last directory sent
        self._directory_owed = False
        self._directory_pause: Timer | None = None
        self._timer: Timer | None = None

    def sees(self, backend: Backend) -> bool:
        return self.scope is None or backend.owner is None or self.scope(backend.owner)

    def activates(self, backend: Backend) -> bool:
        """A host that is limited to some programs sees the machine's counters, but turns on no timeline beyond them."""
        return self.wants_timeline and (
            self.scope is None or (backend.owner is not None and self.sees(backend))
        )

    def handle(self, packet: p.Packet) -> None:
        """Acts on a standard command. Per-job selections, which nothing here supports, are ignored as in Arm NN."""
        match packet:
            case p.DirectoryRequest():
                self.directory_changed()
            case p.PeriodicSelection(period_us, uids):
                self._matches = None
                chosen: dict[Backend, set[int]] = {}
                for uid in uids:
                    if (
                        uid in self._service.catalog.ids
                        and self._service.born[uid] <= self._generation
                    ):
                        chosen.setdefault(self._service.owner_of(uid), set()).add(uid)
                self._select(period_us, lambda backend: chosen.get(backend, set()))
            case p.ActivateTimeline() | p.DeactivateTimeline():
                self.wants_timeline = isinstance(packet, p.ActivateTimeline)
                self._service.route_timelines()

    def follow(self, period_us: int, matches: Callable[[str, str], bool]) -> None:
        """Selects every counter whose category and name pass the test, now and as they appear."""
        self._matches = matches if period_us else None
        self._select(period_us, self._matching)

    def owe(self, backend: Backend, prompt: bool) -> None:
        self._owed[backend] = None
        if prompt and self.outlet.ready and backend.generation <= self._generation:
            self._send_values(backend)

    def flush(self, force: bool = False) -> None:
        """Sends what has added up. Unless forced, nothing is added to the queue of a host that is behind."""
        if not (force or self.outlet.ready):
            return
        if self._directory_owed and (force or not self._directory_pause):
            self._send_directory()
        for backend in list(self._owed):
            if backend.generation <= self._generation:
                self._send_values(backend)

    def directory_changed(self) -> None:
        self._directory_owed = True
        if self.outlet.ready and not self._directory_pause:
            self._send_directory()

    def backend_changed(self, backend: Backend) -> None:
        """Its counters have just been declared, or declared again."""
        selected: set[int] = set()
        if watch := backend.watches.get(self):
            watch.known &= set(backend.entry.global_ids.values())
            watch.pending = {
                uid: total for uid, total in watch.pending.items() if uid in watch.known
            }
            watch.baselines = {
                uid: since for uid, since in watch.baselines.items() if uid in watch.known
            }
            if not watch.pending:
                self._owed.pop(backend, None)
            watch.served = (
                False  # nothing passes straight through until the host has the new directory
            )
            selected = watch.selected & watch.known
        if self.sees(backend):
            self._watch(backend, self._matching(backend) if self._matches else selected)
            self.directory_changed()

    def settle(self, backend: Backend) -> None:
        """Sends a backend's partial sums before its counters go, even to a host that is behind."""
        if backend in self._owed:
            if backend.generation > self._generation:
                self._send_directory()
            self._send_values(backend)

    def close(self) -> None:
        self._service.schedule.cancel(self._timer)
        self._service.schedule.cancel(self._directory_pause)
        self._service.detach(self)

    def _matching(self, backend: Backend) -> set[int]:
        matches = self._matches
        categories = backend.entry.section.directory.categories
        return {
            uid
            for k in categories
            for c in k.counters
            if matches and matches(k.name, c.name)
            for uid in c.uids
        }

    def _select(self, period_us: int, choose: Callable[[Backend], Iterable[int]]) -> None:
        if self.outlet.ready:
            self.flush(force=bool(self._owed))
        service = self._service
        backends = list(service.backends.values())
        chosen = {b: set(choose(b)) if period_us and self.sees(b) else set() for b in backends}
        uids = sorted(
            uid for ids in chosen.values() for uid in ids if service.born[uid] <= self._generation
        )
        period_us = max(period_us, service.shortest_period_us) if uids or self._matches else 0
        self.outlet.write(encode(p.PeriodicSelection(period_us, tuple(uids))))
        if period_us != self.period_us:
            self.period_us = period_us
            service.schedule.cancel(self._timer)
            self._timer = (
                service.schedule.every(period_us * 1000, self.flush, rank=1) if period_us else None
            )
        for backend, ids in chosen.items():
            self._watch(backend, ids)
            backend.route()

    def _watch(self, backend: Backend, uids: set[int]) -> None:
        if not uids and self not in backend.watches:
            return
        watch = backend.watches.get(self) or backend.watches.setdefault(self, Watch())
        if uids and not watch.selected and backend.refusal:
            self.outlet.refused(backend.id, backend.refusal)
        # A first delta holds everything so far, whoever was watching when it was sampled.
        backend.add_history(watch, uids - watch.known)
        watch.pending = {
            uid: last for uid, last in watch.pending.items() if uid in uids or uid in backend.deltas
        }
        watch.known |= uids
        watch.selected = uids
        if watch.pending:
            self._owed[backend] = None

    def _send_values(self, backend: Backend) -> None:
        del self._owed[backend]
        watch = backend.watches[self]
        by_time: dict[int, dict[int, int]] = {}
        baselines = {
            uid: watch.baselines.pop(uid) for uid in watch.selected.intersection(watch.baselines)
        }
        if baselines and self.extended:
            self.outlet.write(encode_baselines(baselines))
        for uid in [uid for uid in watch.pending if uid in watch.selected]:
            timestamp, value = watch.pending.pop(uid)
            by_time.setdefault(timestamp, {})[uid] = value
        for timestamp in sorted(by_time):
            self.outlet.write(encode_values(timestamp, by_time[timestamp]))
            watch.served = True

    def _send_directory(self) -> None:
        service = self._service
        data = encode_directory(
            tuple(b.entry.section for b in service.backends.values() if self.sees(b))
        )
        self._generation, self._directory_owed = service.generation, False
        service.schedule.cancel(self._directory_pause)
        self._directory_pause = service.schedule.after(
            len(data) * _DIRECTORY_PAUSE_NS_PER_BYTE, self._end_pause
        )
        self.outlet.write(data)

    def _end_pause(self) -> None:
        self._directory_pause = None
        if self._directory_owed:
            self.flush()
