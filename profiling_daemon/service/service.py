"""Holds the backends and the sessions, and routes between them."""

import functools
from collections.abc import Callable

from profiling_daemon.service.backend import Backend
from profiling_daemon.service.catalog import Catalog, unique_name
from profiling_daemon.service.context import BackendContext, CaptureData, CounterRegistry
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.session import Outlet, Scope, Session
from profiling_daemon.service.timeline import TimelineWriter
from protocol.packets import CounterClass, CounterDirectory


class ProfilingService:
    """Lives on one thread. `dispatch` must bring a call made on any other thread onto that one."""

    def __init__(
        self,
        schedule: Schedule,
        *,
        shortest_period_us: int = 1000,
        timeline: TimelineWriter | None = None,
        dispatch: Callable[[Callable[[], object]], object] = lambda call: call(),
        on_values: Callable[[Backend, bytes], None] = lambda backend, packet: None,
    ) -> None:
        self.schedule = schedule
        self.shortest_period_us = shortest_period_us
        self.timeline = timeline or TimelineWriter(GuidGenerator())
        self.dispatch = dispatch
        self.on_values = on_values
        self.catalog = Catalog()
        self.backends: dict[str, Backend] = {}
        self.sessions: dict[Session, None] = {}
        self.generation = 0  # counts changes to the directory
        self.born: dict[
            int, int
        ] = {}  # the generation in which each global id took its present meaning

    @property
    def capture_data(self) -> CaptureData:
        active = [backend for backend in self.backends.values() if backend.active]
        return CaptureData(
            min((backend.period_us for backend in active), default=0),
            frozenset(uid for backend in active for uid in backend.active),
            frozenset(backend.id for backend in active),
        )

    def owner_of(self, global_id: int) -> Backend:
        return self.backends[self.catalog.ids.backend_id(global_id)[0]]

    def add(self, context: BackendContext, prefix: str = "", owner: object = None) -> Backend:
        name = unique_name(str(context.name or type(context).__name__), self.backends)
        backend = self.backends[name] = Backend(self, context, name, prefix, owner)
        object.__setattr__(context, "service", backend)  # it may be a frozen dataclass
        backend.guard(lambda: self.register(backend))
        if self.sessions:
            backend.guard(lambda: context.enable_profiling(True))
        self._route_timeline(backend)
        return backend

    def register(self, backend: Backend) -> None:
        """Asks a context for its counters. Raises what the context raises, or `ProfilingError` if they do not fit."""
        registry = CounterRegistry(self.catalog.ids.highest)
        backend.context.register_counters(registry)
        self._declare(backend, registry.directory())

    def remove(self, backend: Backend) -> None:
        self._declare(backend, CounterDirectory())
        backend.watches.clear()
        del self.backends[backend.id]

    def attach(self, outlet: Outlet, scope: Scope | None = None) -> Session:
        """A host has acknowledged us. It is sent the directory."""
        session = Session(self, outlet, scope)
        self.sessions[session] = None
        if len(self.sessions) == 1:
            self._enable_profiling(True)
        session.directory_changed()
        return session

    def detach(self, session: Session) -> None:
        del self.sessions[session]
        for backend in list(self.backends.values()):
            if backend.watches.pop(session, None):
                backend.route()
        self.route_timelines()
        if not self.sessions:
            self._enable_profiling(False)

    def route_timelines(self) -> None:
        for backend in list(self.backends.values()):
            self._route_timeline(backend)

    def _route_timeline(self, backend: Backend) -> None:
        wanted = any(session.activates(backend) for session in self.sessions)
        if wanted != backend.timeline_enabled:
            backend.timeline_enabled = wanted
            backend.guard(lambda: backend.context.enable_timeline(wanted))

    def _enable_profiling(self, enabled: bool) -> None:
        for backend in list(self.backends.values()):
            backend.guard(functools.partial(backend.context.enable_profiling, enabled))

    def _declare(self, backend: Backend, own: CounterDirectory) -> None:
        old = backend.entry
        new = self.catalog.replace(backend.id, old, own, backend.prefix)
        if new.firsts == old.firsts and new.section.directory == old.section.directory:
            return
        if not old.firsts.keys() <= new.firsts.keys():
            for session in list(backend.watches):
                session.settle(backend)
        self.generation += 1
        backend.entry, backend.generation = new, self.generation
        counters = new.section.directory.counters
        backend.declare_deltas(
            {uid for c in counters if c.counter_class is CounterClass.DELTA for uid in c.uids}
        )
        uids = set(new.global_ids.values())
        backend.totals = {uid: total for uid, total in backend.totals.items() if uid in uids}
        for uid in set(old.global_ids.values()) - uids:
            del self.born[uid]
        for uid in uids:
            self.born.setdefault(uid, self.generation)
        for session in list(self.sessions):
            session.backend_changed(backend)
        backend.route()
