"""A framework in a few lines, and its adapter, for the tests of what all adapters share."""

import textwrap

FRAMEWORK = """
__version__ = "1.4.0+cpu"
calls = []

class Batch:
    def __init__(self, *shape):
        self.shape = shape

class Model:
    __hash__ = None

    def predict(self, batch):
        calls.append(batch)
        return batch.shape
"""

ADAPTER = """
import json, os, sys
from profiling_daemon import Runtime, adapters

class TinyAdapter(adapters.Adapter):
    framework = "Tiny"

    def install(self, module):
        self.require_version(module.__version__, (1, 2), (2,))
        self.time(module.Model, "predict", self.begin)

    def begin(self, model, batch):
        return self.network(model, type(model).__name__).inference([batch.shape])

adapters.register("tiny", TinyAdapter)
"""


def with_tiny(home, source):
    """A script that can import `tiny`, and has registered its adapter."""
    (home / "tiny.py").write_text(FRAMEWORK)
    return ADAPTER + textwrap.dedent(source)
