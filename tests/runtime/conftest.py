import gc

import pytest

from profiling_daemon import Runtime
from tests.reports import record, stop
from tests.waiting import wait_until


@pytest.fixture
def recorded(daemon, processes):
    """Runs a function with a `Runtime` whose timeline is on, and returns the report. The capture is `recorded`."""

    def run(program, **options):
        recorder = record(processes)
        with Runtime(timeline=True, **options) as runtime:
            wait_until(lambda: runtime.connected)
            program(runtime)
        return stop(recorder)

    return run


@pytest.fixture(autouse=True)
def _no_chance_collections():
    """The library records a long garbage collection, which would add to the timeline of a test in this process."""
    gc.disable()
    yield
    gc.enable()
