"""`run` takes the blame for what its timeline does to real Arm NN, and for nothing else."""

import os
import subprocess
import sys

import pytest

from tests.processes import CLI
from tests.waiting import TIMEOUT

BLAME = "had Arm NN's timeline on"
LONG_NETWORK = ["--chain", 1500, "--inferences", 2, "--pause-us", 0]
# A load fails when it outruns Arm NN's sending thread. On one core, with no preemption at a wake-up, it does.
STARVED = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), "chrt", "--batch", 0]


@pytest.fixture
def run(armnn, namespace):
    def run(*args):
        return subprocess.run(namespace.command(*CLI, "run", *args), capture_output=True, text=True, timeout=TIMEOUT)

    return run


def test_a_network_that_does_not_load_is_explained_and_the_way_out_works(run, classifier_path):
    attempts = (run(*STARVED, classifier_path, *LONG_NETWORK) for _ in range(20))  # the load may beat the activation
    failed = next(result for result in attempts if result.returncode)
    assert all(text in failed.stderr for text in (BLAME, "did not load", "500 layers", "--no-timeline"))
    spared = run("--no-timeline", *STARVED, classifier_path, *LONG_NETWORK)
    assert (spared.returncode, spared.stderr) == (0, "")
    assert "because of --no-timeline" in spared.stdout


@pytest.mark.parametrize(
    ("flags", "own_timeline", "ending", "blamed"),
    [
        ([], 0, "exit 3", True),
        ([], 0, "exit 0", False),
        ([], 0, "kill $$", False),
        ([], 1, "exit 3", False),
        (["--no-timeline"], 0, "exit 3", False),
    ],
)
def test_only_a_failure_under_our_timeline_is_blamed_on_it(run, classifier_path, flags, own_timeline, ending, blamed):
    script = f'"$0" --timeline {own_timeline} --inferences 5 --size 8; {ending}'
    result = run(*flags, "sh", "-c", script, classifier_path)
    assert "classifier (" in result.stdout
    assert (BLAME in result.stderr) == blamed


def test_a_python_program_is_never_blamed_and_no_timeline_leaves_its_spans_off(daemon):
    source = "import profiling_daemon\nwith profiling_daemon.Runtime().span('quick'): pass\nraise SystemExit(3)"
    for flags, recorded in (([], True), (["--no-timeline"], False)):
        result = subprocess.run([*CLI, "run", *flags, sys.executable, "-c", source], capture_output=True, text=True)
        assert (result.returncode, "quick: 1 inference" in result.stdout) == (3, recorded)
        assert BLAME not in result.stderr
