import json
import sys
import textwrap

import pytest

from tests.reports import record, stop
from tests.waiting import TIMEOUT

START = "import profiling_daemon.adapters; profiling_daemon.adapters.start()\n"


@pytest.fixture
def profiled(daemon, processes, monkeypatch):
    """Runs a script with the adapters on, and returns the report. The capture is `recorded`.

    The report also has the script's output as `out` and `err`, and its last line as `result` if that is JSON.
    With `start=False` the script must turn the adapters on itself.
    """

    def run(source, *args, timeline=True, start=True, python=sys.executable, timeout=8 * TIMEOUT):
        script = processes.home / "app.py"
        script.write_text((START if start else "") + textwrap.dedent(source))
        monkeypatch.setenv("PROFILING_DAEMON_TIMELINE", "1" if timeline else "0")
        recorder = record(processes)
        program = processes.start([python, script, *args])
        assert program.wait(timeout) == 0, program.err()
        report = stop(recorder)
        last_line = program.out().rstrip().rpartition("\n")[2]
        result = json.loads(last_line) if last_line.startswith(("{", "[")) else None
        return {**report, "out": program.out(), "err": program.err(), "result": result}

    return run
