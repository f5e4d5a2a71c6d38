"""Answers one host's commands, and keeps its directory of counters up to date.

Backends come and go while a host is attached, and global ids are reused. A host must never read a
value under an id whose meaning it has not been told. So each change of the directory starts a new
*generation*, and the session remembers which one its host was last sent:

- values of counters from a later generation add up until the host has the directory;
- ids from a later generation in the host's selection are ignored, since it meant other counters;
- the last values of counters that go are sent before the directory that lacks them.
"""

import functools
from collections.abc import Callable, Iterable, Mapping

from profiling_daemon.service.backend import Backend
from profiling_daemon.service.catalog import Catalog
from profiling_daemon.service.schedule import Schedule, Timer
from profiling_daemon.service.subscription import Outlet, Subscriber
from protocol import packets as p
from protocol.codec import encode, with_header
from protocol.directory import Section, join_sections

# Directories are spaced by their size, so that a crowd of new backends costs a host only a few.
_DIRECTORY_PAUSE_NS_PER_BYTE = 5000
_AFTER_POLLING = 1  # the rank of a session's timer, so that it sends the values of this period

OwnerFilter = Callable[[object], bool]  # given a backend's owner: may the host see it?
NameFilter = Callable[[str, str], bool]  # given a category and a counter's name: is it wanted?


@functools.lru_cache(maxsize=1)
def encode_directory(sections: tuple[Section, ...]) -> bytes:
    """Encodes the directory packet that lists these backends' counters."""
    return with_header(p.Header.COUNTER_DIRECTORY, join_sections(sections))


class Session(Subscriber):
    """The service's record of one host. `ProfilingService.attach` makes it."""

    def __init__(
        self,
        outlet: Outlet,
        owner_filter: OwnerFilter | None,
        *,
        backends: Mapping[str, Backend],
        catalog: Catalog,
        schedule: Schedule,
        shortest_period_us: int,
        on_timeline_command: Callable[[], None],
        on_close: Callable[["Session"], None],
    ) -> None:
        super().__init__(outlet)
        self.wants_timeline = False
        self._owner_filter = owner_filter
        self._backends = backends
        self._catalog = catalog
        self._schedule = schedule
        self._shortest_period_us = shortest_period_us
        self._on_timeline_command = on_timeline_command
        self._on_close = on_close
        self._name_filter: NameFilter | None = None  # while the host follows counters by name
        self._directory_is_stale = False
        self._directory_pause: Timer | None = None
        self._flush_timer: Timer | None = None

    def handle(self, packet: p.Packet) -> None:
        """Acts on a standard command. Per-job selections are ignored, as they are in Arm NN."""
        match packet:
            case p.DirectoryRequest():
                self.update_directory()
            case p.PeriodicSelection(period_us, uids):
                self._name_filter = None
                chosen = self._split_by_backend(uids)
                self._select(period_us, lambda backend: chosen.get(backend.id, set()))
            case p.ActivateTimeline() | p.DeactivateTimeline():
                self.wants_timeline = isinstance(packet, p.ActivateTimeline)
                self._on_timeline_command()

    def follow(self, period_us: int, matches: NameFilter) -> None:
        """Selects every counter whose category and name match, now and as they appear."""
        self._name_filter = matches if period_us else None
        self._select(period_us, self._followed_counters)

    def flush(self, force: bool = False) -> None:
        """Sends what has added up. Unless forced, a host that is behind is sent nothing."""
        if not (force or self.outlet.ready):
            return
        if self._directory_is_stale and (force or not self._directory_pause):
            self._send_directory()
        for subscription in list(self.unsent):
            if subscription.has_directory:
                subscription.send()

    def close(self) -> None:
        """Ends the session, and undoes whatever only this host wanted."""
        self._schedule.cancel(self._flush_timer)
        self._schedule.cancel(self._directory_pause)
        self._on_close(self)

    # What the service calls

    def wants_timeline_of(self, backend: Backend) -> bool:
        """A host that is limited to some programs turns on no timeline of the machine's."""
        if not self.wants_timeline:
            return False
        if self._owner_filter is None:
            return True
        return backend.owner is not None and self._owner_filter(backend.owner)

    def update_directory(self) -> None:
        """Sends the directory now, or else once the host has caught up and the pause is over."""
        self._directory_is_stale = True
        if self.outlet.ready and not self._directory_pause:
            self._send_directory()

    def send_last_values(self, backend: Backend) -> None:
        """Sends a backend's pending sums before its counters go, even to a host that is behind."""
        subscription = backend.subscriptions.get(self)
        if subscription is None or subscription not in self.unsent:
            return
        if not subscription.has_directory:
            self._send_directory()
        subscription.send()

    def counters_changed(self, backend: Backend) -> None:
        """Brings the selection and the directory in line with a backend's new counters."""
        if not self._sees(backend):
            return
        if self._name_filter:
            backend.select(self, self._followed_counters(backend))
        elif self in backend.subscriptions:
            remaining = backend.declared.global_ids.values()
            backend.select(self, backend.subscriptions[self].selected.intersection(remaining))
        self.update_directory()

    # Selecting

    def _sees(self, backend: Backend) -> bool:
        if self._owner_filter is None or backend.owner is None:
            return True
        return self._owner_filter(backend.owner)

    def _was_sent(self, uid: int) -> bool:
        """Whether the host's directory has this id, with the meaning that it has now."""
        listed_since = self._catalog.listed_since.get(uid)
        return listed_since is not None and listed_since <= self.generation

    def _split_by_backend(self, uids: Iterable[int]) -> dict[str, set[int]]:
        by_backend: dict[str, set[int]] = {}
        for uid in filter(self._was_sent, uids):
            backend_id = self._catalog.ids.backend_id(uid).backend
            by_backend.setdefault(backend_id, set()).add(uid)
        return by_backend

    def _followed_counters(self, backend: Backend) -> set[int]:
        uids: set[int] = set()
        if self._name_filter is None:
            return uids
        for category in backend.declared.section.directory.categories:
            for counter in category.counters:
                if self._name_filter(category.name, counter.name):
                    uids.update(counter.uids)
        return uids

    def _select(self, period_us: int, choose: Callable[[Backend], set[int]]) -> None:
        """Applies a new selection, and echoes it. `choose` gives each backend's part of it."""
        if self.outlet.ready:
            self.flush(force=bool(self.unsent))  # what added up under the old selection
        chosen = {
            backend: choose(backend) if period_us and self._sees(backend) else set()
            for backend in list(self._backends.values())
        }
        echoed = sorted(uid for uids in chosen.values() for uid in uids if self._was_sent(uid))
        selects_any = echoed or self._name_filter
        period_us = max(period_us, self._shortest_period_us) if selects_any else 0
        self.outlet.write(encode(p.PeriodicSelection(period_us, tuple(echoed))))
        self._set_period(period_us)
        for backend, uids in chosen.items():
            backend.select(self, uids)
            backend.apply_selections()

    def _set_period(self, period_us: int) -> None:
        if period_us == self.period_us:
            return
        self.period_us = period_us
        self._schedule.cancel(self._flush_timer)
        self._flush_timer = None
        if period_us:
            self._flush_timer = self._schedule.every(period_us * 1000, self.flush, _AFTER_POLLING)

    # The directory

    def _send_directory(self) -> None:
        visible = filter(self._sees, self._backends.values())
        packet = encode_directory(tuple(backend.declared.section for backend in visible))
        self.generation = self._catalog.generation
        self._directory_is_stale = False
        self._schedule.cancel(self._directory_pause)
        pause_ns = len(packet) * _DIRECTORY_PAUSE_NS_PER_BYTE
        self._directory_pause = self._schedule.after(pause_ns, self._end_directory_pause)
        self.outlet.write(packet)

    def _end_directory_pause(self) -> None:
        self._directory_pause = None
        if self._directory_is_stale:
            self.flush()
