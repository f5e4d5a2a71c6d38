"""The manual's CI job, step by step, on a pull request that makes a model slower."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.docs import example
from tests.synthetic import write_inferences
from tests.waiting import TIMEOUT

# It plays a timeline that the test chose, so its times hold on a busy machine, and it starts quickly.
BENCH = """
import os, socket
with socket.socket(socket.AF_UNIX) as daemon, open("timeline", "rb") as timeline:
    daemon.connect(os.environ["PROFILING_DAEMON_RUNTIME_ADDRESS"].removeprefix("unix:"))
    daemon.sendall(timeline.read())
    daemon.recv(1)
"""


def test_the_job_catches_a_regression_that_is_within_its_budget(processes, home):
    summary = home / "summary.md"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": str(summary)}

    def shell(script, folder="."):
        command = ["bash", "-e", "-c", script]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=8 * TIMEOUT)

    steps = yaml.safe_load(example("docs/ci.md", "yaml"))["jobs"]["gate"]["steps"]
    checkouts = [home / step["with"]["path"] for step in steps if "checkout" in step.get("uses", "")]
    for checkout, milliseconds in zip(checkouts, (2, 3), strict=True):
        checkout.mkdir()
        (checkout / "bench.py").write_text(BENCH)
        write_inferences(checkout / "timeline", [[("conv", milliseconds * 10**6)]] * 120, network="detect")
    ours = [step for step in steps if "run" in step and step["name"] != "Install"]
    compared, budgeted = (shell(step["run"], step.get("working-directory", ".")) for step in ours)

    assert compared.returncode == 3, compared.stderr
    verdict, _, reason, *_ = summary.read_text().splitlines()
    assert verdict == "### ❌ REGRESSION: p50 grew by more than 10%."
    assert reason == "- detect: p50 went from 2 ms to 3 ms (+50.0%)."
    assert budgeted.returncode == 0, budgeted.stderr
    assert budgeted.stdout.endswith("Within budget, p99 of 50 ms: detect took 3 ms.\n")

    artifact = home / steps[-1]["with"]["path"]
    assert "REGRESSION" in (artifact / "comparison.html").read_text()
    again = shell(example("docs/ci.md", "sh"))
    assert again.returncode == 0, again.stderr
    assert "detect: p50 went from 2 ms to 3 ms" in again.stdout
