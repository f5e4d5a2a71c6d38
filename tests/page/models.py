"""Small models whose every share is a round number."""

from profiling_daemon.runtime.execution import Execution
from tests.synthetic import write_executions

MS = 10**6


def layer(name, duration, *inner, type="", backend="CPU"):
    """Gives a function that makes the layer's execution at some time. Inner layers run one after another."""

    def at(start):
        return Execution(name, start, start + duration, 7, backend, _in_turn(start, inner), type=type)

    return at


def run_of(start, layers, idle=0):
    executions = _in_turn(start, layers)
    return Execution("net", start, executions[-1].end_ns + idle, 7, layers=executions)


def _in_turn(start, layers):
    executions = []
    for at in layers:
        executions.append(at(executions[-1].end_ns if executions else start))
    return executions


def nested_model(path, prefix=""):
    """Five inferences of 10 ms."""
    conv = layer(f"{prefix}body.conv", 4 * MS, type="Conv2d")
    act = layer(f"{prefix}body.act", 3 * MS // 2, type="ReLU")
    layers = [
        layer("stem", 9 * MS // 10, type="Conv2d"),
        layer(f"{prefix}body", 6 * MS, conv, act, type="Sequential"),
        layer("head", 3 * MS, type="Linear"),
    ]
    return write_executions(path, [run_of(10**9 + 20 * MS * number, layers, MS // 10) for number in range(5)])
