"""Adds and removes backends and sessions, and tells each about the other."""

import functools
from collections.abc import Callable

from profiling_daemon.service.backend import Backend
from profiling_daemon.service.catalog import Catalog, unique_name
from profiling_daemon.service.context import (
    BackendContext,
    CaptureData,
    CounterRegistry,
    CounterStatus,
    CounterValues,
)
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.session import OwnerFilter, Session
from profiling_daemon.service.subscription import Outlet
from profiling_daemon.service.timeline import TimelineWriter
from protocol.packets import CounterDirectory


class ProfilingService:
    """Serves the counters of any number of contexts to any number of hosts.

    It lives on one thread, and `dispatch` must bring a call made on any other onto that one.
    `on_values` is given every packet of values, whether or not a host wants it.
    """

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
        self.timeline = timeline or TimelineWriter(GuidGenerator())
        self.dispatch = dispatch
        self.catalog = Catalog()
        self.backends: dict[str, Backend] = {}  # by id
        self.sessions: dict[Session, None] = {}  # as an ordered set
        self._shortest_period_us = shortest_period_us
        self._on_values = on_values

    def add(self, context: BackendContext, prefix: str = "", owner: object = None) -> Backend:
        """Starts serving a context.

        `prefix` goes before its categories' names. `owner` is the program that it belongs to, for
        hosts that see only some programs; every host sees a backend that has no owner.
        """
        backend = Backend(
            context,
            id=unique_name(str(context.name or type(context).__name__), self.backends),
            prefix=prefix,
            owner=owner,
            ids=self.catalog.ids,
            schedule=self.schedule,
            on_values=self._on_values,
        )
        self.backends[backend.id] = backend
        # The context may be a frozen dataclass.
        object.__setattr__(context, "service", _ServiceForContext(self, backend))
        backend.guard(lambda: self.register(backend))
        if self.sessions:
            backend.guard(lambda: context.enable_profiling(True))
        self._switch_timeline(backend)
        return backend

    def register(self, backend: Backend) -> None:
        """Asks a context for its counters.

        Raises what the context raises, or `ProfilingError` if the counters do not fit.
        """
        registry = CounterRegistry(self.catalog.ids.highest)
        backend.context.register_counters(registry)
        self._declare(backend, registry.directory())

    def remove(self, backend: Backend) -> None:
        """Stops serving a context, once its last values have been sent."""
        self._declare(backend, CounterDirectory())
        backend.subscriptions.clear()
        del self.backends[backend.id]

    def attach(self, outlet: Outlet, owner_filter: OwnerFilter | None = None) -> Session:
        """Starts a session with a host that has acknowledged us, and sends it the directory."""
        session = Session(
            outlet,
            owner_filter,
            backends=self.backends,
            catalog=self.catalog,
            schedule=self.schedule,
            shortest_period_us=self._shortest_period_us,
            on_timeline_command=self._switch_timelines,
            on_close=self._detach,
        )
        self.sessions[session] = None
        if len(self.sessions) == 1:
            self._enable_profiling(True)
        session.update_directory()
        return session

    def _detach(self, session: Session) -> None:
        del self.sessions[session]
        for backend in list(self.backends.values()):
            if backend.subscriptions.pop(session, None):
                backend.apply_selections()
        self._switch_timelines()
        if not self.sessions:
            self._enable_profiling(False)

    def _switch_timelines(self) -> None:
        for backend in list(self.backends.values()):
            self._switch_timeline(backend)

    def _switch_timeline(self, backend: Backend) -> None:
        wanted = any(session.wants_timeline_of(backend) for session in self.sessions)
        if wanted != backend.timeline_enabled:
            backend.timeline_enabled = wanted
            backend.guard(lambda: backend.context.enable_timeline(wanted))

    def _enable_profiling(self, enabled: bool) -> None:
        for backend in list(self.backends.values()):
            backend.guard(functools.partial(backend.context.enable_profiling, enabled))

    def _declare(self, backend: Backend, own: CounterDirectory) -> None:
        """Replaces a backend's counters with those in `own`, which has the context's own ids."""
        old = backend.declared
        new = self.catalog.replace(backend.id, old, own, backend.prefix)
        if new.is_same_as(old):
            return
        if not new.includes(old):
            for session in list(self.sessions):
                session.send_last_values(backend)
        self.catalog.start_generation(old, new)
        backend.declare(new, self.catalog.generation)
        for session in list(self.sessions):
            session.counters_changed(backend)
        backend.apply_selections()


class _ServiceForContext:
    """Implements `BackendService`, which is what a context finds in `self.service`.

    A context may call from any thread, so whatever changes the service is dispatched.
    """

    def __init__(self, service: ProfilingService, backend: Backend) -> None:
        self._service = service
        self._backend = backend

    @property
    def profiling_enabled(self) -> bool:
        return bool(self._service.sessions)

    @property
    def capture_data(self) -> CaptureData:
        backends = list(self._service.backends.values())  # another thread may add one
        sampled = [backend for backend in backends if backend.active]
        return CaptureData(
            period_us=min((backend.period_us for backend in sampled), default=0),
            counter_ids=frozenset(uid for backend in sampled for uid in backend.active),
            active_backends=frozenset(backend.id for backend in sampled),
        )

    @property
    def timeline(self) -> TimelineWriter:
        return self._service.timeline

    @property
    def guids(self) -> GuidGenerator:
        return self._service.timeline.guids

    def counter_status(self, counter_id: int) -> CounterStatus:
        global_id = self._service.catalog.ids.global_id(self._backend.id, counter_id)
        enabled = global_id in self._backend.active
        period_us = self._backend.period_us if enabled else 0
        return CounterStatus(counter_id, global_id, enabled, period_us)

    def active_counters(self) -> list[CounterStatus]:
        return [
            self.counter_status(own_id)
            for own_id, global_id in self._backend.declared.global_ids.items()
            if global_id in self._backend.active
        ]

    def push(self, values: CounterValues) -> None:
        timestamp_ns = values.timestamp_ns or self._service.schedule.clock()
        report = CounterValues(dict(values.values), timestamp_ns)
        self._dispatch_guarded(lambda: self._backend.take_reports([report]))

    def counters_changed(self) -> None:
        self._dispatch_guarded(lambda: self._service.register(self._backend))

    def refuse(self, reason: str) -> None:
        self._service.dispatch(lambda: self._backend.set_refusal(str(reason)))

    def _dispatch_guarded(self, call: Callable[[], None]) -> None:
        self._service.dispatch(lambda: self._backend.guard(call))
