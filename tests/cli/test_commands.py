import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import profiling_daemon
from profiling_daemon.cli.app import app
from tests.processes import CLI, cli, cli_json
from tests.recorded import RECORDINGS
from tests.reports import inference_count, report_of
from tests.timelines import Loop
from tests.waiting import TIMEOUT, wait_until

ONE_SPAN = "import profiling_daemon\nruntime = profiling_daemon.Runtime()\nwith runtime.span('quick'): pass\n"


def on_terminal(*args, interrupt_at=None):
    output = b""
    leader, follower = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "40"}
    with subprocess.Popen([*CLI, *args], stdin=follower, stdout=follower, stderr=follower, env=environment) as process:
        os.close(follower)
        with open(leader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # how a terminal ends
            for shown in iter(lambda: terminal.read(65536), b""):
                output += shown
                if interrupt_at and interrupt_at in output:
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
    assert process.returncode == 0
    return output.decode()


def test_every_command_is_in_the_help():
    listed = cli("--help").stdout
    assert all(f"  {command.callback.__name__} " in listed for command in app.registered_commands)
    assert "BufferExhaustion" in cli("run", "--help").stdout


def test_the_version():
    assert cli("--version").stdout == f"profiling-daemon {profiling_daemon.__version__}\n"


def test_every_public_name_exists():
    assert all(getattr(profiling_daemon, name).__name__ == name for name in profiling_daemon.__all__)


@pytest.mark.parametrize("command", ["status", "counters", "watch", "record -o file", "metrics --listen :0"])
def test_with_no_daemon_a_command_says_what_to_do(command):
    [line] = cli(*command.split(), status=1).stderr.splitlines()
    assert "Start one with `profiling-daemon serve`" in line


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("watch --period 10", "such as 10ms"),
        ("watch --connect localhost:1", "tcp:HOST:PORT"),
        ("diff a b --fail-over 0.1", "such as 10%"),
        ("record -o f --last 1s --timeline", "--last saves what has already flowed"),
        ("export a -o b.json", "no export is JSON"),
        ("export a -o -", "/dev/stdout"),
    ],
)
def test_wrong_usage_exits_2_with_advice(command, advice):
    assert advice in cli(*command.split(), status=2).stderr


def test_watch_waits_for_a_pattern_that_matches_nothing_yet(daemon, fake, processes):
    watcher = processes.cli("watch", "FRA*", "--period", "10ms")
    wait_until(lambda: "no counter matches 'FRA*' yet" in watcher.err())
    runtime = fake("Frames\x1b[2J")
    runtime.selected()
    runtime.count(3)
    wait_until(lambda: r"_test/Frames\x1b[2J  +3 (so far)" in watcher.out())
    daemon.restart()
    wait_until(lambda: "gap: the connection" in watcher.err() and "reconnected" in watcher.err())
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(TIMEOUT) == 0


def test_watch_draws_a_table_on_a_terminal(daemon):
    assert "Total" in on_terminal("watch", "--period", "50ms", interrupt_at=b"iB")


def test_a_closed_pipe_ends_a_command_quietly(daemon, processes):
    for args in (["watch", "--period", "10ms"], ["dump", RECORDINGS / "lossy.pipe"]):
        command = processes.cli(*args, stdout=subprocess.PIPE)
        command.stdout.readline()
        command.stdout.close()
        command.wait(TIMEOUT)
        assert command.err() == ""


@pytest.mark.parametrize("args", [["report"], ["report", "--json"], ["dump"]], ids=" ".join)
def test_a_full_or_closed_stdout_gives_no_traceback(args):
    def redirected(how, status):
        return cli(*args, RECORDINGS / "conv.pipe", prefix=["sh", "-c", f'"$@" {how}', "sh"], status=status).stderr

    assert (redirected(">/dev/full", 1), redirected(">&-", 0)) == ("error: [Errno 28] No space left on device\n", "")


def test_a_pattern_that_is_only_part_of_a_name_gets_a_suggestion(daemon, processes):
    watcher = processes.cli("watch", "CPU busy [cpu 0]")
    assert "Did you mean '*CPU busy*'?" in wait_until(watcher.err)


def test_long_work_shows_progress_on_a_terminal(home):
    loop = Loop()
    (home / "long").write_bytes(loop.opening + loop.directory + loop.structure + loop.inferences(2000))
    shown = on_terminal("report", "long")
    assert all(text in shown for text in ("Reading long", "2,000 inferences"))


def test_dump_lists_packets_and_records():
    listing = cli("dump", RECORDINGS / "two-threads.pipe").stdout
    assert listing.count("-> 'inference' as 'type'") == 30
    assert "4 ArmNN_Runtime/Inferences run: delta" in listing


def test_clients_find_the_users_own_daemon(processes, home, monkeypatch):
    monkeypatch.delenv("PROFILING_DAEMON_ADDRESS")
    daemon = processes.cli("serve", "--runtime-socket", f"unix:{home}/runtimes")
    wait_until(lambda: "listening" in daemon.err())
    assert cli_json("status")["pid"] == daemon.pid
    assert (home / "profiling-daemon.sock").stat().st_mode & 0o777 == 0o600


def test_run_records_a_short_script_whole_and_exits_as_it_did(processes, home):
    result = cli("run", "-o", "kept", "--", sys.executable, "-c", ONE_SPAN + "raise SystemExit(7)", status=7)
    assert "quick: 1 inference" in result.stdout
    assert report_of(home / "kept")["complete"]
    wait_until(lambda: not processes.descendants())


def test_run_takes_children_and_leaves_strangers_alone(daemon, fake, home):
    stranger = fake("a")
    cli("run", "-o", "kept", "sh", "-c", '"$0" -c "$1"; "$0" -c "$1"', sys.executable, ONE_SPAN)
    report = report_of(home / "kept")
    assert (len(report["runtimes"]), inference_count(report)) == (2, 2)
    stranger.sock.setblocking(False)
    with pytest.raises(BlockingIOError):
        stranger.sock.recv(1)


def test_a_daemon_that_run_started_stays_until_its_last_client_leaves(processes, home, raw):
    run = processes.cli("run", "--", "sh", "-c", "echo started; read line", stdin=subprocess.PIPE)
    wait_until(run.out)
    client = raw()
    client.sync()
    run.communicate("\n", TIMEOUT)
    client.sync()
    client.sock.close()
    wait_until(lambda: not (home / "clients").exists())


def test_run_passes_signals_on_and_still_reports(processes):
    run = processes.cli("run", "--", sys.executable, "-uc", ONE_SPAN + "import time; print('up'); time.sleep(99)")
    wait_until(run.out)
    run.terminate()
    assert run.wait(TIMEOUT) == 128 + signal.SIGTERM
    assert "ended by a signal" in run.err()


def test_run_of_a_missing_program_exits_as_a_shell_does():
    assert "no such program" in cli("run", "./nothing", status=127).stderr


@pytest.mark.parametrize(("output", "status"), [("kept", 126), ("script", 1), ("input", 1)])
def test_a_run_that_cannot_start_replaces_nothing(daemon, home, output, status):
    for name in ("kept", "script", "input"):
        (home / name).write_text("no interpreter is named")
    (home / "script").chmod(0o755)
    cli("run", "--force", "-o", output, "./script", "input", status=status)
    assert ((home / output).read_text(), list(home.glob("*.partial"))) == ("no interpreter is named", [])


def test_run_exits_as_the_program_did_though_nobody_reads_the_report(daemon, processes):
    run = processes.cli("run", sys.executable, "-c", ONE_SPAN + "raise SystemExit(7)", stdout=subprocess.PIPE)
    run.stdout.close()
    assert (run.wait(TIMEOUT), run.err()) == (7, "")


def test_run_names_a_child_that_outlives_the_recording(daemon, processes):
    child = ONE_SPAN + "import signal; signal.pause()"
    run = processes.cli("run", "sh", "-c", '"$0" -c "$1" & read line', sys.executable, child, stdin=subprocess.PIPE)
    [runtime] = daemon.runtimes(1, state="profiled")
    run.communicate("\n", TIMEOUT)
    assert f"(pid {runtime['pid']}) is still running" in run.err()


def test_the_demo_shows_counters_then_the_report_then_its_spike_then_a_trace(processes, home):
    result = cli("demo", "--duration", "1500ms", "-o", "tour")
    assert 0 < result.stdout.index("_camera/Frames") < result.stdout.index("(between layers)")
    assert re.search(r"The report found that it took .*garbage collection \d", result.stdout)
    assert "tour/demo.pftrace" in result.stderr
    assert report_of(home / "tour/demo.capture")["complete"]
    assert "--force" in cli("demo", "-o", "tour", status=1).stderr
    wait_until(lambda: not processes.descendants())
