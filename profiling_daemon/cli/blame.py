"""Explains a failure that the timeline which `run` turned on may have caused."""

import signal
from collections.abc import Collection

from profiling_daemon.analysis.report import Document
from protocol.extension import RuntimeInfo

_FROM_OUTSIDE = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGKILL,
    signal.SIGPIPE,
}
_WHILE_LOADING = (
    "No inference finished, so a network probably did not load: with a timeline on, "
    "that happens from about 500 layers, or if a layer's name is not ASCII"
)
_WHILE_RUNNING = (
    "With a timeline on, Arm NN can run out of buffers: in inferences of about 1 ms or less, "
    "in the asynchronous Execute, in loading about 500 layers, or after 15 unloads"
)
_WAY_OUT = "To find out, use `run --no-timeline`, which still records counters"


def blame_timeline(status: int, runtimes: Collection[RuntimeInfo], report: Document) -> list[str]:
    """The lines to tell the user, if any. `status` is as a shell gives it; `runtimes` had their timelines on."""
    if status == 0 or status - 128 in _FROM_OUTSIDE:
        return []
    at_risk = {
        info.pid
        for info in runtimes
        if info.activated and info.software.lower().startswith("armnn")
    }
    if not at_risk:
        return []
    inferred = {
        runtime["pid"]
        for runtime in report["runtimes"]
        for network in runtime["networks"]
        if network["inferences"]["count"]
    }
    cause = _WHILE_RUNNING if at_risk <= inferred else _WHILE_LOADING
    return [
        "the program failed while `run` had Arm NN's timeline on, which may be why.",
        f"{cause}.",
        _WAY_OUT,
    ]
