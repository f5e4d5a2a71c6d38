"""Our wheel in one environment, as pipx installs it, and a real framework in another."""

import asyncio
import os
import shlex
import subprocess
import sys

import pytest

from tests.adapters.environments import Environment
from tests.adapters.helpers import counted, networks_by_name, require_framework
from tests.cli.test_top import top
from tests.docs import example
from tests.processes import ROOT, cli
from tests.reports import inference_count, layer_counts, record, report_of, stop
from tests.scraping import Exporter
from tests.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.xdist_group("installations")

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }
"""
INFER = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("tiny.onnx")
def infer():
    return session.run(None, {"x": numpy.float32([[-1, 0, 1, 2]])})[0].sum()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """An application's environment, after the manual's command for installing just the library."""
    environment = Environment(tmp_path_factory.mktemp("library"))
    manual = example("docs/python.md", "sh", "--no-deps").replace("path/to/profiling-daemon", str(ROOT))
    _, *arguments = shlex.split(manual)
    pip = [sys.executable, "-m", "pip", "--python", environment.python]
    subprocess.run([*pip, *arguments, "--quiet", "--no-compile"], check=True)
    return environment


@pytest.fixture(scope="module")
def installed_cli(library, tmp_path_factory):
    """The words that start that wheel's command line, with our other dependencies beside it."""
    environment = Environment(tmp_path_factory.mktemp("tool"))
    others = [folder for folder in sys.path if folder.endswith("-packages")]
    (environment.site / "ours.pth").write_text("\n".join([str(library.site), *others]))
    return [environment.python, "-B", library.folder / "bin/profiling-daemon"]


@pytest.fixture
def application(home):
    require_framework("onnxruntime", "onnx")
    import onnx

    onnx.save(onnx.parser.parse_model(MODEL), home / "tiny.onnx")
    environment = Environment(home / "venv")
    environment.link("numpy", "onnxruntime")
    return environment


def files_in(folder):
    return sorted(folder.rglob("*"))


async def top_shows(text):
    async with top() as screen:
        await screen.shows(text)


def test_the_library_alone_is_enough_for_spans(daemon, library, home):
    installed = {path.name.partition("-")[0] for path in library.site.glob("*.dist-info")}
    assert installed == {"profiling_daemon", "construct", "construct_typing", "typing_extensions"}
    source = "import profiling_daemon, sys; assert profiling_daemon.__file__.startswith(sys.prefix)\n"
    source += example("docs/python.md", "python", "CpuTimer, Runtime")
    cli("run", "--no-adapters", "-o", "kept", library.python, "-B", "-c", source)
    assert layer_counts(report_of(home / "kept")) == {"resize": 10}


def test_run_follows_children_adds_spans_and_leaves_no_file(daemon, installed_cli, library, application, home):
    (home / "child.py").write_text(INFER + "infer()")
    parent = """
import profiling_daemon, subprocess, sys
with profiling_daemon.Runtime() as runtime, runtime.span("request"):
    print(profiling_daemon.__file__, infer())
subprocess.run(["sh", "-c", sys.executable + " child.py"], check=True)
"""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    before = files_in(library.folder)
    command = [*installed_cli, "run", "-o", "kept", application.python, "-c", INFER + parent]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=4 * TIMEOUT)
    assert (result.returncode, result.stderr) == (0, "saved kept\n")
    assert result.stdout.startswith(f"{library.site}/profiling_daemon/__init__.py 3.0\n")
    report = report_of(home / "kept")
    assert len(report["runtimes"]) == 2
    networks = networks_by_name(report)
    assert networks.keys() == {"request", "tiny.onnx"}
    assert "tiny.onnx" in [layer["name"] for layer in networks["request"]["layers"]]
    assert files_in(library.folder) == before
    assert "not timed" not in result.stdout


def test_run_without_a_timeline_reports_the_count(daemon, application):
    result = cli("run", "--no-timeline", application.python, "-c", INFER + "for _ in range(7): infer()")
    assert "Counted, and not timed: 7 inferences of tiny.onnx." in result.stdout


def test_a_service_runs_without_a_daemon_and_shows_once_there_is_one(serve, processes, installed_cli, application):
    source = INFER + "import select, sys\nprint(infer(), flush=True)\n"
    source += "while not select.select([sys.stdin], [], [], 0.01)[0]: infer()"
    service = processes.start([*installed_cli, "exec", application.python, "-c", source], stdin=subprocess.PIPE)
    assert wait_until(service.out).strip() == "3.0"

    serve().runtimes(1, pid=service.pid, timeline=None)
    asyncio.run(top_shows(str(service.pid)))
    exporter = Exporter(processes)
    pid = f'pid="{service.pid}"'
    wait_until(lambda: [line for line in exporter.text().splitlines() if pid in line and "tiny" in line])
    recorder = record(processes, "--timeline")
    wait_until(lambda: processes.daemons[0].runtimes(1, pid=service.pid)[0]["timeline_bytes"] > 4000)
    report = stop(recorder)
    assert inference_count(report) > 0
    assert counted(report)["tiny.onnx"] > 0

    service.stdin.close()
    assert (service.wait(TIMEOUT), service.err()) == (0, "")
