"""Live, remote profiling of neural networks on Linux. `docs/python.md` describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from profiling_daemon import private
from profiling_daemon.version import __version__ as __version__

if TYPE_CHECKING:
    from profiling_daemon.client.client import Client, connect
    from profiling_daemon.client.events import Counter, Reconnected, Sample
    from profiling_daemon.errors import (
        CaptureError,
        DaemonUnavailableError,
        ProfilingError,
        RefusalError,
        UnknownCounterError,
    )
    from profiling_daemon.loading import Capture, load
    from profiling_daemon.runtime.counters import Delta, Gauge
    from profiling_daemon.runtime.execution import Execution
    from profiling_daemon.runtime.instruments import (
        CpuTimer,
        Instrument,
        Measurement,
        Unit,
        WallClockTimer,
    )
    from profiling_daemon.runtime.onnx import OnnxKernelTimer
    from profiling_daemon.runtime.opencl import OpenClTimer
    from profiling_daemon.runtime.postponed import Postponed
    from profiling_daemon.runtime.runtime import Runtime
    from profiling_daemon.runtime.spans import Span, Subject
    from profiling_daemon.service.context import (
        BackendContext,
        BackendService,
        CaptureData,
        CounterRegistry,
        CounterStatus,
        CounterValues,
    )
    from profiling_daemon.service.ids import CounterIdMap
    from profiling_daemon.service.timeline import TimelineWriter
    from protocol.extension import Gap, Refusal, RuntimeInfo, RuntimeLeft

private.install()

__all__ = [
    "BackendContext",
    "BackendService",
    "Capture",
    "CaptureData",
    "CaptureError",
    "Client",
    "Counter",
    "CounterIdMap",
    "CounterRegistry",
    "CounterStatus",
    "CounterValues",
    "CpuTimer",
    "DaemonUnavailableError",
    "Delta",
    "Execution",
    "Gap",
    "Gauge",
    "Instrument",
    "Measurement",
    "OnnxKernelTimer",
    "OpenClTimer",
    "Postponed",
    "ProfilingError",
    "Reconnected",
    "Refusal",
    "RefusalError",
    "Runtime",
    "RuntimeInfo",
    "RuntimeLeft",
    "Sample",
    "Span",
    "Subject",
    "TimelineWriter",
    "Unit",
    "UnknownCounterError",
    "WallClockTimer",
    "connect",
    "load",
]

# Each name is imported on first use, so that an application pays only for what it takes.
_MODULES = {
    ".client.client": ("Client", "connect"),
    ".client.events": ("Counter", "Reconnected", "Sample"),
    ".errors": (
        "CaptureError",
        "DaemonUnavailableError",
        "ProfilingError",
        "RefusalError",
        "UnknownCounterError",
    ),
    ".loading": ("Capture", "load"),
    ".runtime.counters": ("Delta", "Gauge"),
    ".runtime.execution": ("Execution",),
    ".runtime.instruments": ("CpuTimer", "Instrument", "Measurement", "Unit", "WallClockTimer"),
    ".runtime.onnx": ("OnnxKernelTimer",),
    ".runtime.opencl": ("OpenClTimer",),
    ".runtime.postponed": ("Postponed",),
    ".runtime.runtime": ("Runtime",),
    ".runtime.spans": ("Span", "Subject"),
    ".service.context": (
        "BackendContext",
        "BackendService",
        "CaptureData",
        "CounterRegistry",
        "CounterStatus",
        "CounterValues",
    ),
    ".service.ids": ("CounterIdMap",),
    ".service.timeline": ("TimelineWriter",),
    "protocol.extension": ("Gap", "Refusal", "RuntimeInfo", "RuntimeLeft"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(private.name_of(module), __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
