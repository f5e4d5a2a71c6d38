"""The examples of layers and executions in docs/python.md give what the page says."""

import sys

from tests.docs import example
from tests.processes import cli
from tests.reports import networks, report_of


def test_typed_layers_and_recorded_executions(processes, home):
    program = "".join(example("docs/python.md", "python", call) for call in ("runtime.network(", "runtime.record("))
    cli("run", "-o", "examples", sys.executable, "-c", program)
    layers = {
        (network["name"], layer["name"]): (layer["type"], layer["backend"], layer["count"])
        for network in networks(report_of(home / "examples"))
        for layer in network["layers"]
    }
    assert layers == {
        ("classifier", "stem.conv"): ("Conv2d", "CPU", 2),
        ("keywords", "fc1"): ("Gemm", "NPU", 1),
    }
