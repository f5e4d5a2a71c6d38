"""`compare`, on real commands. The statistics are tested in `tests/analysis/test_runs.py`."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

from profiling_daemon.cli.compare.folder import SIDES, RunFolder
from profiling_daemon.errors import ProfilingError
from tests.processes import ROOT, alive, cli, cli_json
from tests.waiting import TIMEOUT, wait_until

# For the example producer. Its clock moves only as it works: twice for long, as in warm-up, and then for $WORK_NS.
CLOCK = """
#include <stdlib.h>
#include <time.h>
static long long now, calls;
int __real_clock_gettime(clockid_t, struct timespec *);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    if (!now && !__real_clock_gettime(clock, time)) now = (time->tv_sec - 1) * 1000000000LL + time->tv_nsec;
    *time = (struct timespec){now / 1000000000, now % 1000000000};
    return 0;
}
int __wrap_usleep(unsigned _) {
    now += ++calls <= 2 ? 100000000 : atoll(getenv("WORK_NS") ?: "1000000");
    return 0;
}
"""
SEEDED_CLI = [sys.executable, "-c", "import random, profiling_daemon.cli as cli; random.seed(1); cli.main()"]
# It ignores SIGTERM, and so do its children.
STUBBORN = "trap '' TERM; sleep 999 & echo $! > sleeper; wait"


@pytest.fixture(scope="session")
def producer(tmp_path_factory):
    """A command that runs ten inferences, and starts in a millisecond."""
    program = tmp_path_factory.mktemp("producer") / "producer"
    sources = [ROOT / "examples/producer/producer.c", "-x", "c", "-"]
    wrapping = "-Wl,--wrap=clock_gettime,--wrap=usleep"
    subprocess.run(["cc", *sources, wrapping, "-o", program], input=CLOCK, text=True, check=True)
    return f"seq 10 | {shlex.quote(str(program))} runtimes"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def pairs(count):
    return [f"{side}/run-{number:03}.capture" for side in ("new", "old") for number in range(1, count + 1)]


def test_it_takes_turns_until_a_regression_is_clear_and_diff_agrees(producer, processes, home):
    old = f"echo old >> order; echo chatter; {producer}"
    new = f"echo new >> order; echo chatter >&2; export WORK_NS=1300000; {producer}"
    process = processes.start([*SEEDED_CLI, "compare", old, new, "--fail-over", "10%", "--json", "-o", "kept"])
    assert process.wait(4 * TIMEOUT) == 3, process.err()

    result = json.loads(process.out())
    [network] = result["networks"]
    assert (result["verdict"], result["clear"], result["new"]["name"]) == ("regression", True, new)
    assert network["inferences"]["mean"]["change"] == pytest.approx(0.3)  # warm-up would drown it
    assert {layer["name"] for layer in network["layers"] if layer["regression"]} == {"block", "conv"}

    order = (home / "order").read_text().split()
    assert len(order) == 2 * 8
    assert set(zip(order[::2], order[1::2], strict=True)) == {("old", "new"), ("new", "old")}
    assert "pair 8 of at most 20" in process.err()
    assert "chatter" not in process.err()
    assert "\x1b" not in process.err()

    assert files(home / "kept") == pairs(8)
    again = cli_json("diff", "kept/old", "kept/new", "--fail-over", "10%", status=3)
    assert (again["verdict"], again["networks"]) == (result["verdict"], result["networks"])
    wait_until(lambda: not processes.descendants())


@pytest.mark.usefixtures("daemon")
def test_it_stops_at_its_limit_and_gives_each_command_the_adapters_and_no_input(producer, home):
    command = f'echo "$PYTHONPATH" >> paths; cat >> input; {producer}'
    result = cli("compare", command, producer, "--runs", 3, "--hide-command", "--json", input="typed")
    document = json.loads(result.stdout)
    assert [document[side]["runs"] for side in SIDES] == [3, 3]
    assert "producer runtimes" not in result.stdout
    assert "command left" not in result.stderr
    assert (home / "paths").read_text().count("adapters/hook") == 3
    assert (home / "input").read_text() == ""


@pytest.mark.usefixtures("daemon")
def test_a_failure_ends_it_with_the_end_of_the_output_and_keeps_whole_pairs(producer, home):
    fail = r"seq 100000; printf '\033[2Jno model\n' > /dev/stderr; exit 3"
    new = f"if [ -e ran ]; then {fail}; fi; touch ran; {producer}"
    result = cli("compare", producer, new, "-o", "kept", status=1)
    assert "  | 100000\n  | \\x1b[2Jno model\n" in result.stderr
    assert result.stderr.endswith("error: run 2 of the new command failed with exit status 3\n")
    assert len(result.stderr.splitlines()) < 110
    assert result.stdout == ""
    assert files(home / "kept") == pairs(1)


@pytest.mark.usefixtures("daemon")
def test_a_command_without_inferences_ends_it_and_what_it_left_running_is_stopped(producer, home):
    old = "echo hello; sleep 999 & echo $! > sleeper"
    result = cli("compare", old, producer, "-o", "kept", "--no-adapters", status=1)
    assert "  | hello\n" in result.stderr
    assert "Because of --no-adapters" in result.stderr
    assert "error: run 1 of the old command has no inferences" in result.stderr
    assert not alive(int((home / "sleeper").read_text()))
    assert not (home / "kept").exists()


def test_ctrl_c_leaves_nothing_behind(processes, home, monkeypatch):
    (home / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(home / "tmp"))
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    process = processes.cli("compare", STUBBORN, STUBBORN, stderr=terminal)
    wait_until(lambda: (home / "sleeper").exists())
    process.send_signal(signal.SIGINT)
    assert process.wait(TIMEOUT) == -signal.SIGINT
    wait_until(lambda: not processes.descendants())
    assert list((home / "tmp").iterdir()) == []

    os.close(terminal)
    with open(screen, "rb", buffering=0) as file:
        shown = file.read(1 << 16).decode()
    assert "pair 1 of at most 20" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is back


def save(path, count, force=False, text="", then=lambda: None):
    with RunFolder(path, force) as folder:
        for _ in range(count):
            for side in SIDES:
                folder.next_capture(side).write_text(text)
            folder.finish_pair()
        then()


def interrupt():
    raise KeyboardInterrupt


def test_older_runs_give_way_only_to_a_finished_comparison_with_force(home):
    kept = home / "kept"
    save(kept, 5, text="first")
    (kept / "notes.txt").touch()
    with pytest.raises(ProfilingError, match=r"holds older runs.*--force"):
        save(kept, 3)
    with pytest.raises(KeyboardInterrupt):
        save(kept, 3, force=True, text="second", then=interrupt)
    assert files(kept) == sorted([*pairs(5), "notes.txt"])
    assert (kept / "old/run-001.capture").read_text() == "first"

    save(kept, 3, force=True, text="third")
    assert files(kept) == sorted([*pairs(3), "notes.txt"])
    assert (kept / "old/run-001.capture").read_text() == "third"


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ("kept", "is not a folder"),
        ("kept/new", "is not a folder"),
        ("kept/old/app.py", "must hold only runs, and has app.py"),
        ("kept/new/run-001.capture/data", "must hold only runs"),
    ],
)
def test_the_user_s_files_are_safe_even_from_force(home, theirs, message):
    (home / theirs).parent.mkdir(parents=True, exist_ok=True)
    (home / theirs).touch()
    with pytest.raises(ProfilingError, match=message):
        save(home / "kept", 3, force=True)
    assert files(home) == [theirs]


def test_two_comparisons_cannot_share_a_folder(home):
    with RunFolder(home / "kept", force=False), pytest.raises(ProfilingError, match="another command saves"):
        save(home / "kept", 3, force=True)


def test_sides_that_are_one_folder_are_refused(home):
    (home / "kept/old").mkdir(parents=True)
    (home / "kept/new").symlink_to("old")
    with pytest.raises(ProfilingError, match="is not a folder"):
        save(home / "kept", 3)
