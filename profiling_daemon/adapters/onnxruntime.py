"""ONNX Runtime: every run is an inference, and a session's first runs have its nodes as layers.

A session is made with profiling on, out of the program's sight. `onnx_stretch.py` ends that soon.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from time import monotonic_ns
from types import ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter, Function
from profiling_daemon.adapters.networks import ByModel, Network, Shape, input_attributes
from profiling_daemon.adapters.onnx_file import ProfileFile
from profiling_daemon.adapters.onnx_inputs import Inputs
from profiling_daemon.adapters.onnx_model import most_events
from profiling_daemon.adapters.onnx_notes import Coverage
from profiling_daemon.adapters.onnx_stretch import BACKEND, TYPE, Run, Stretch, all_stretches
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.onnx import timed_sessions
from profiling_daemon.runtime.spans import Span

MAX_PROFILED_SESSIONS = 64  # a service may make one for every request

_ShapesOf = Callable[..., Iterable[Shape]]  # takes the arguments of a way of running


class OnnxRuntimeAdapter(Adapter):
    framework = BACKEND

    def install(self, module: ModuleType) -> None:
        self.require_version(module.__version__, (1, 19), (2,))
        self._module = module
        self._stretches: ByModel[Stretch] = ByModel()  # by the native session inside a session
        self._refusals: ByModel[str] = ByModel()  # why a session is not profiled
        self._running_as: ByModel[Network] = ByModel()  # the sessions that this process has run
        self._coverages: dict[Network, Coverage] = {}
        self._options_locks: ByModel[Any] = ByModel()
        self._profiled_sessions = 0
        self._first_in_span: Network | None = None
        self._inputs = Inputs(self, module.IOBinding)

        session = module.capi.onnxruntime_inference_collection.Session
        for name, shapes_of in self._inputs.ways_of_running().items():
            self.replace(session, name, functools.partial(self._wrap_run, shapes_of))
        self.replace(session, "run_async", self._wrap_run_async)
        self.replace(session, "end_profiling", functools.partial(self._hide, ""))
        self.replace(session, "get_profiling_start_time_ns", functools.partial(self._hide, 0))
        self.replace(module.InferenceSession, "_create_inference_session", self._wrap_creation)
        os.register_at_fork(after_in_child=self._restart_in_child)

    def uninstall(self) -> None:
        for stretch in all_stretches():
            stretch.abandon()

    def _restart_in_child(self) -> None:
        self._options_locks.by_id.clear()
        self._running_as.by_id.clear()
        for coverage in self._coverages.values():
            coverage.start_afresh()

    # Making a session. `set_providers` and the fallback to another provider come here too.

    def _wrap_creation(self, original: Function) -> Function:
        def create(session: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if self.on:
                    with self.guard():
                        stack.enter_context(self._options_lock(session._sess_options))
                        stack.enter_context(self._profiling(session))
                return original(session, *args, **kwargs)

        return create

    def _options_lock(self, options: object) -> Any:
        """Keeps threads that share one `SessionOptions` from seeing each other's changes."""
        if options is None:
            return contextlib.nullcontext()
        lock = self._options_locks.by_id.setdefault(id(options), thread.RLock())
        self._options_locks.set(options, lock)
        return lock

    @contextlib.contextmanager
    def _profiling(self, session: Any) -> Iterator[None]:
        """Turns profiling on while a session is made. Options cannot be copied, only put back."""
        refusal = self._why_not_to_profile(session)
        if not refusal:
            try:
                file = ProfileFile()
            except OSError as error:
                refusal = f"there is no file for its profile: {error.strerror}"
        if refusal:
            yield
            with self.guard():
                self._refusals.set(session, refusal)
                self._coverage(self._network(session)).add(0, refusal)
            return

        given = session._sess_options
        options = self._module.SessionOptions() if given is None else given
        prefix = options.profile_file_prefix
        try:
            options.profile_file_prefix = file.prefix
            options.enable_profiling = True
            session._sess_options = options
            yield
        finally:
            options.enable_profiling = False
            options.profile_file_prefix = prefix
            if session._sess_options is options:  # the session could not be made
                session._sess_options = given
        with self.guard():
            shown = session.get_session_options()
            shown.enable_profiling = False
            shown.profile_file_prefix = prefix
            self._begin_stretch(session, file)

    def _why_not_to_profile(self, session: Any) -> str:
        if session._sess_options is not None and session._sess_options.enable_profiling:
            return "the program profiles this session itself"
        if session._model_path and not os.path.exists(session._model_path):
            return "its file is missing"  # as the load failed, profiling would log a second error
        if session._read_config_from_model:
            return "the session takes its options from the model"
        if isinstance(sys.exception(), self._module.capi._pybind_state.EPFail):
            return "it fell back to another provider in the middle of a run"
        if self._profiled_sessions >= MAX_PROFILED_SESSIONS:
            return f"only a process's first {MAX_PROFILED_SESSIONS} sessions are profiled"
        return ""

    def _begin_stretch(self, session: Any, file: ProfileFile) -> None:
        self._profiled_sessions += 1
        file.note_opened()
        run_events = most_events(session._model_path or session._model_bytes)
        coverage = self._coverage(self._network(session))
        stretch = Stretch(
            session._sess, file, run_events, coverage, self.runtime.overhead, self.fail
        )
        self._stretches.set(session._sess, stretch)

    def _hide(self, unprofiled_result: object, original: Function) -> Function:
        def hiding(session: Any, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or self._stretch(session) is None:
                return original(session, *args, **kwargs)
            return unprofiled_result

        return hiding

    # Running

    def _wrap_run(self, shapes_of: _ShapesOf, original: Function) -> Function:
        def running(session: Any, /, *args: Any, **kwargs: Any) -> Any:
            shapes = _lazily(shapes_of, args, kwargs)
            stretch = self._enter_stretch(session)
            if stretch is None:
                span = self.guarded(self._begin_span, session, shapes)
                if span is None:
                    return original(session, *args, **kwargs)
                with span:
                    return original(session, *args, **kwargs)
            run = None
            start_ns = monotonic_ns()
            try:
                run = self.guarded(self._begin_run, session, shapes, stretch)
                start_ns = run.place.start() if run else monotonic_ns()
                return original(session, *args, **kwargs)
            finally:
                self._end_run(run, start_ns, stretch)

        return running

    def _wrap_run_async(self, original: Function) -> Function:
        def run_async(
            session: Any,
            output_names: Any,
            input_feed: Any,
            callback: Function,
            user_data: Any,
            run_options: Any = None,
        ) -> Any:
            if not callable(callback):  # ONNX Runtime is about to say so
                return original(session, output_names, input_feed, callback, user_data, run_options)
            stretch = self._enter_stretch(session, is_queued=True)
            shapes = _lazily(self._inputs.of_feed, (output_names, input_feed), {})
            run = self.guarded(self._begin_run, session, shapes, stretch)
            start_ns = run.place.start(in_this_thread=False) if run else monotonic_ns()

            def done(*results: Any) -> Any:
                self._end_run(run, start_ns, stretch)
                return callback(*results)

            try:
                return original(session, output_names, input_feed, done, user_data, run_options)
            except Exception:  # it was never queued
                self._end_run(run, start_ns, stretch)
                raise

        return run_async

    def _stretch(self, session: Any) -> Stretch | None:
        return self._stretches.by_id.get(id(getattr(session, "_sess", None)))

    def _enter_stretch(self, session: Any, is_queued: bool = False) -> Stretch | None:
        """The stretch that will profile a run. It must know of each, even as the adapter stops."""
        stretch = self._stretch(session)
        if stretch is not None and not stretch.is_over:
            with self.guard():
                return stretch if stretch.enter(is_queued) else None
        return None

    def _begin_span(self, session: Any, shapes: Iterable[Shape]) -> Span | None:
        network = self._network_that_runs(session)
        if id(session) in timed_sessions:
            network.counter.add()
            return None
        return network.inference(shapes)

    def _begin_run(
        self, session: Any, shapes: Iterable[Shape], stretch: Stretch | None
    ) -> Run | None:
        network = self._network_that_runs(session)
        network.counter.add()
        if not self.runtime.recording or id(session) in timed_sessions:
            return None
        attributes = input_attributes(shapes)
        prefix = self._node_prefix(network)
        place = self.runtime.postpone(stretch.hurry if stretch else None)
        return Run(network, place, attributes, prefix)

    def _node_prefix(self, network: Network) -> str:
        """Keeps apart the nodes of two models that run inside the program's spans."""
        if not self.runtime.in_span:
            return ""
        self._first_in_span = self._first_in_span or network
        return "" if network is self._first_in_span else f"{network.name}: "

    def _end_run(self, run: Run | None, start_ns: int, stretch: Stretch | None) -> None:
        end_ns = monotonic_ns()
        with self.guard():
            if run is not None:
                run.start_ns = start_ns
                run.end_ns = run.place.stop()
                run.executing_thread = thread.get_native_id()
            if stretch is not None:
                stretch.leave(end_ns - start_ns, run)
            elif run is not None:
                run.record([])

    # Networks

    def _network_that_runs(self, session: Any) -> Network:
        network = self._running_as.by_id.get(id(session))
        if network is None:
            network = self._network(session)
            self._running_as.set(session, network)
            self._explain_first_run(session, self._coverage(network))
        return network

    def _explain_first_run(self, session: Any, coverage: Coverage) -> None:
        """Says why there will be no nodes, if that is known. A forked child must say it anew."""
        stretch = self._stretch(session)
        if stretch is None:
            coverage.add(0, self._refusals.get(session) or "it was made before the adapter began")
        elif stretch.ended_in_parent:
            coverage.add(0, "its first runs were in the process that forked this one")

    def _network(self, session: Any) -> Network:
        path = getattr(session, "_model_path", None)
        name = os.path.basename(os.fsdecode(path)) if path else type(session).__name__
        return self.network(session, name, type=TYPE)

    def _coverage(self, network: Network) -> Coverage:
        return self._coverages.setdefault(network, Coverage(self.runtime, network.name))


def _lazily(shapes_of: _ShapesOf, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Shape]:
    """The inputs' shapes. Wrong arguments have none, and are for ONNX Runtime to refuse."""
    try:
        shapes = list(shapes_of(*args, **kwargs))
    except (TypeError, AttributeError, RuntimeError):
        return
    yield from shapes
