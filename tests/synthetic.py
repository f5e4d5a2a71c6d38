"""Captures whose every duration the test chose."""

import protocol as p
from profiling_daemon.runtime.encoder import Encoder
from profiling_daemon.runtime.execution import Execution
from profiling_daemon.runtime.spans import RecordedSpan, Tracer
from profiling_daemon.service.guids import GuidGenerator

BETWEEN_NS = 100


def write_inferences(path, inferences, network="net", process="app"):
    """Each inference is a list of (layer, nanoseconds). It has `BETWEEN_NS` before each layer."""
    now, executions = 10**9, []
    for durations in inferences:
        start, layers = now, []
        for name, duration in durations:
            layers.append(Execution(name, now + BETWEEN_NS, now := now + BETWEEN_NS + duration, 7, "CPU"))
        executions.append(Execution(network, start, now, 7, layers=layers))
        now += 1000
    return write_executions(path, executions, process)


def write_executions(path, executions, process="app"):
    """Each execution is an inference."""
    encoder = Encoder(Tracer(1), GuidGenerator())
    packets = encoder.begin() + encoder.encode([RecordedSpan(execution, None, 7) for execution in executions])
    return write_packets(path, packets, process)


def write_packets(path, packets, process="app"):
    """They are the library's timeline."""
    path.write_bytes(p.encode(p.Metadata(42, process, hardware="can=marks")) + b"".join(packets))
    return path
