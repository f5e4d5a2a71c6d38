"""`record --slower-than` against a real daemon, and the folder that it fills."""

import datetime
import json
import re
import resource
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from profiling_daemon.cli.app import app
from profiling_daemon.cli.spike_folder import SpikeFolder
from profiling_daemon.errors import CaptureError
from protocol import TimelineRun
from protocol import extension as x
from tests.processes import cli, limit
from tests.reports import layer_counts, networks, record, report_of
from tests.waiting import TIMEOUT, wait_until

MOMENT = datetime.datetime(2030, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
# Each line that it reads is a number of milliseconds. It reports an inference of that length, after some short ones.
PROGRAM = """
import sys, time
from profiling_daemon import Execution, Runtime
with Runtime(timeline=True) as runtime:
    for line in sys.stdin:
        for length in [1] * 20 + [int(line)]:
            start = time.monotonic_ns()
            end = start + length * 10**6
            time.sleep(length / 1000)
            layers = [Execution("conv", start, end)]
            runtime.record(Execution("net\\x1b[2J", start, end, layers=layers, attributes={"id": f"<{length}>"}))
"""


@pytest.fixture
def program(processes, raw):
    """Starts the program. Its function returns once the daemon has the slow inference."""

    def start(daemon):
        process = processes.python(PROGRAM, stdin=subprocess.PIPE)
        daemon.runtimes(1)

        def infer(milliseconds):
            client = raw(x.FollowTimelines())
            client.sync()
            print(milliseconds, file=process.stdin, flush=True)
            client.expect(TimelineRun, lambda run: f"<{milliseconds}>".encode() in run.data)
            client.sock.close()

        return infer

    return start


def saved(recorder, count):
    """Waits for so many lines, and returns the report of the last one's capture."""
    wait_until(lambda: recorder.out().count("\n") >= count or recorder.poll() is not None)
    lines = recorder.out().splitlines()
    assert len(lines) == count, recorder.err()
    return report_of(Path(lines[-1].rpartition("Saved ")[2]))


def slowest_ms(report):
    [network] = networks(report)
    return network["slowest"][0]["duration_ns"] / 10**6


def test_over_tls_it_saves_each_spike_outlives_the_daemon_and_keeps_the_latest(serve, processes, program):
    cli("certs", "certs", "--host", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tls:127.0.0.1:{probe.getsockname()[1]}"
    daemon = serve("--listen", address, "--tls", "certs/127.0.0.1")
    infer = program(daemon)
    infer(2)  # declares the names before the recorder comes
    remote = ["--connect", address, "--tls", "certs/client"]
    recorder = record(processes, "--slower-than", "50ms", "--after", "300ms", "--keep", "2", *remote, name="spikes")

    infer(60)
    report = saved(recorder, 1)
    line = r"\S+Z \S+: net\\x1b\[2J took 60 ms, 59 ms more than usual: .+\. Saved spikes/spike-\w+\.capture\n"
    assert re.fullmatch(line, recorder.out())
    assert (report["complete"], set(layer_counts(report)), slowest_ms(report)) == (True, {"conv"}, 60)
    assert {"CPU busy", "Resident memory"} <= {counter["name"] for counter in report["counters"]}

    infer(70)
    daemon.stop()
    assert slowest_ms(saved(recorder, 2)) == 70  # with no daemon there
    daemon.start()
    wait_until(lambda: "reconnected" in recorder.err())
    wait_until(lambda: "follows" in [client["timeline"] for client in daemon.status()["clients"]])
    daemon.runtimes(1, state="profiled")
    infer(80)
    recorder.send_signal(signal.SIGTERM)
    assert recorder.wait(TIMEOUT) == 0, recorder.err()
    assert set(layer_counts(saved(recorder, 3))) == {"conv"}
    assert sorted(slowest_ms(report_of(path)) for path in recorder.path.glob("[!.]*")) == [70, 80]


def test_a_capture_that_does_not_fit_is_an_error_and_its_spike_is_still_told(daemon, processes, program):
    infer = program(daemon)
    small_files = limit(resource.RLIMIT_FSIZE, 1500)
    recorder = record(processes, "--slower-than", "5x", "--after", "0s", name="spikes", preexec_fn=small_files)
    assert "5 times the recent median" in recorder.err()
    infer(60)
    wait_until(lambda: "error: cannot write in spikes: File too large\n" in recorder.err())
    assert re.search(r"took 60 ms.*\. Not saved\n", recorder.out())
    assert recorder.poll() is None
    recorder.terminate()
    assert recorder.wait(TIMEOUT) == 1
    assert recorder.err().endswith("error: 1 capture could not be saved\n")
    assert [path.name for path in recorder.path.iterdir()] == [".profiling-daemon-spikes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--slower-than 100", "'100' is neither a duration"),
        ("--slower-than 1x", "nor a multiple above 1x"),
        ("--slower-than 0ms", "'0ms' is neither"),
        ("--slower-than 5x --before 11m", "'11m' is not a duration from 0s to 10m"),
        ("--slower-than 5x --after soon", "'soon' is not a duration"),
        ("--slower-than 5x --keep 0", "'0' is not a whole number of 1 or more"),
        ("--slower-than 5x --last 5s", "takes no --last"),
        ("--after 0s", "need --slower-than"),
    ],
)
def test_bad_flags_are_refused_in_words(arguments, message):
    result = CliRunner().invoke(app, ["record", "-o", "spikes", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("spikes").exists()


def save(folder, moment=MOMENT):
    path = folder.save([b"stream"], moment)
    folder.prune()
    return path


def visible(folder):
    return set(folder.glob("[!.]*"))


def test_the_oldest_give_way_across_restarts_even_if_the_time_of_day_goes_back(home):
    paths = []
    for years_back in range(4):
        with SpikeFolder(home / "a/b", keep=2) as folder:
            paths.append(save(folder, MOMENT.replace(year=2030 - years_back)))
    assert visible(home / "a/b") == set(paths[2:])
    assert len(json.loads((home / "a/b/.profiling-daemon-spikes").read_text())) <= 3


def test_no_other_file_is_deleted_or_overwritten(home):
    with SpikeFolder(home / "other", keep=1) as other, SpikeFolder(home / "spikes", keep=1) as folder:
        copied = save(other).rename(home / "spikes/spike-20300102T030405Z.capture")
        renamed = save(folder).rename(home / "spikes/spike-important.capture")
        replaced = save(folder)
        replaced.write_text("notes")
        save(folder)
        latest = save(folder)
    assert visible(home / "spikes") == {copied, renamed, replaced, latest}
    assert replaced.read_text() == "notes"


def test_a_capture_has_no_name_until_it_is_whole(home):
    def stream():
        yield bytes(2 << 20)
        assert visible(home / "spikes") == set()
        yield b"end"

    with SpikeFolder(home / "spikes", keep=1) as folder:
        assert {folder.save(stream(), MOMENT)} == visible(home / "spikes")


def test_a_folder_that_cannot_serve_is_refused(home):
    def refusal(path):
        with pytest.raises(CaptureError) as caught, SpikeFolder(path, keep=1):
            pass
        return str(caught.value)

    (home / "file").touch()
    assert "is a file" in refusal(home / "file")
    assert refusal(home / "file/inside") == f"cannot write in {home}/file/inside: Not a directory"
    with SpikeFolder(home / "spikes", keep=1):
        assert "another recorder" in refusal(home / "spikes")
    for damage in ("{", '{"../file": 0}'):
        (home / "spikes/.profiling-daemon-spikes").write_text(damage)
        assert "is damaged" in refusal(home / "spikes")
