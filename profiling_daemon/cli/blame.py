"""Explains a failure that the timeline which `run` turned on may have caused."""

import signal
from collections.abc import Collection

from profiling_daemon.analysis.report import Document
from protocol.extension import RuntimeInfo
from protocol.producer import Producer

_SIGNAL_STATUS_BASE = 128  # a shell reports death by a signal as this plus the signal's number
# A program that died of one of these was stopped by someone else, and did not fail.
_OUTSIDE_SIGNALS = {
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


def blame_timeline(
    status: int, runtimes: Collection[RuntimeInfo], report: Document, command: str = "run"
) -> list[str]:
    """The lines to tell the user, if any.

    `status` is the program's, as a shell gives it. `runtimes` had their timelines on.
    """
    if status == 0 or status - _SIGNAL_STATUS_BASE in _OUTSIDE_SIGNALS:
        return []
    pids_at_risk = {
        info.pid for info in runtimes if info.activated and Producer.from_info(info).is_armnn
    }
    if not pids_at_risk:
        return []
    pids_with_inferences = {
        runtime["pid"]
        for runtime in report["runtimes"]
        for network in runtime["networks"]
        if network["inferences"]["count"]
    }
    cause = _WHILE_RUNNING if pids_at_risk <= pids_with_inferences else _WHILE_LOADING
    return [
        f"the program failed while `{command}` had Arm NN's timeline on, which may be why.",
        f"{cause}.",
        _WAY_OUT,
    ]
