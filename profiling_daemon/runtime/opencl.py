"""Device time of OpenCL kernels, through pyopencl."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from profiling_daemon.runtime.instruments import Instrument, Measurement

# It is weak, since an interrupt may leave a timer unstopped.
_running: WeakKeyDictionary["OpenClTimer", None] = WeakKeyDictionary()


class OpenClTimer(Instrument):
    """Measures each kernel that is enqueued on `queue` after `start`. `stop` waits for them."""

    def __init__(self, queue: Any) -> None:
        import pyopencl

        if not queue.properties & pyopencl.command_queue_properties.PROFILING_ENABLE:
            raise ValueError(
                "make the queue with properties=pyopencl.command_queue_properties.PROFILING_ENABLE"
            )
        self._queue = queue
        self._enqueued: list[tuple[str, Any]] = []
        self._measurements: list[Measurement] = []
        _intercept()

    def start(self) -> None:
        self._enqueued = []
        self._measurements = []
        _running[self] = None

    def stop(self) -> None:
        if self not in _running:
            raise RuntimeError(f"{self.name} was stopped without having been started")
        del _running[self]
        enqueued = self._enqueued
        self._enqueued = []
        for name, event in enqueued:
            event.wait()
            self._measurements.append(Measurement(name, event.profile.end - event.profile.start))

    def measurements(self) -> list[Measurement]:
        return list(self._measurements)


@functools.cache
def _intercept() -> None:
    """Wraps the function in which every way of running a kernel ends, to get the kernel's event."""
    import pyopencl

    enqueue: Callable[..., Any] = pyopencl._cl.enqueue_nd_range_kernel

    def enqueue_and_note(queue: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        event = enqueue(queue, kernel, *args, **kwargs)
        for reference in _running.keyrefs():  # a copy, since other threads start and stop timers
            timer = reference()
            if timer is not None and timer._queue == queue:
                timer._enqueued.append((kernel.function_name, event))
        return event

    for module in (pyopencl, pyopencl._cl):
        vars(module)["enqueue_nd_range_kernel"] = enqueue_and_note
