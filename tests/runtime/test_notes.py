"""A program's notes, on their way to every client."""

import json
import signal
import subprocess
import sys

import pytest

from profiling_daemon import Runtime
from profiling_daemon.runtime.notes import NoteBoard
from protocol import extension as x
from protocol.packets import UnknownPacket
from tests.processes import cli
from tests.release import Release
from tests.reports import inference_count, record, report_of, stop
from tests.waiting import TIMEOUT, wait_until

ODD = "[red]Careful\x1b[2J"
SHOWN = r"[red]Careful\x1b[2J"
PROGRAM = f"""
import sys
from profiling_daemon import Runtime
with Runtime(name="app", timeline=True) as runtime:
    runtime.note("odd", "An early text.")
    with runtime.span("detect"):
        sys.stdin.read()
    runtime.note("odd", {ODD!r})
"""


def notes_in(daemon):
    return {note["topic"]: note["text"] for runtime in daemon.status()["runtimes"] for note in runtime["notes"]}


def test_notes_are_replaced_withdrawn_and_shown_to_late_clients_as_text(serve, processes):
    with Runtime(name="app", timeline=True) as runtime:
        runtime.note("odd", "Posted before there was a daemon.")
        runtime.note("brief", "Soon withdrawn.")
        daemon = serve()
        wait_until(lambda: len(notes_in(daemon)) == 2)
        runtime.note("odd", ODD)
        runtime.note("brief", "")
        wait_until(lambda: notes_in(daemon) == {"odd": ODD})
        [name] = [each["name"] for each in daemon.status()["runtimes"]]

        assert f"{name}: {SHOWN}" in cli("status").stdout
        assert cli("watch", "--duration", "100ms").stderr.count(f"{name}: {SHOWN}") == 1
        assert f"{name}: {ODD}" in stop(record(processes))["notes"]
    daemon.runtimes(0)
    cli("record", "--last", "60s", "-o", "past")
    assert f"{name}: {ODD}" in report_of(processes.home / "past")["notes"]


def test_the_next_daemon_has_them_even_if_the_program_cannot_repeat_them(daemon, processes):
    program = processes.python(PROGRAM, stdin=subprocess.PIPE)
    before = wait_until(lambda: notes_in(daemon))
    program.send_signal(signal.SIGSTOP)
    daemon.restart(signal.SIGKILL)
    wait_until(lambda: notes_in(daemon) == before)


def test_run_shows_a_note_from_the_programs_last_moment(daemon):
    shown = cli("run", "--", sys.executable, "-c", PROGRAM, input="").stdout
    assert shown.count(SHOWN) == 1
    assert "An early text" not in shown


def test_the_released_client_skips_them(daemon, processes, tmp_path):
    release = Release(tmp_path)
    program = processes.python(PROGRAM, stdin=subprocess.PIPE)
    wait_until(lambda: notes_in(daemon))
    program.communicate(timeout=TIMEOUT)
    daemon.runtimes(0)
    subprocess.run(release.cli("record", "--last", "60s", "-o", "past"), check=True)
    report = json.loads(subprocess.check_output(release.cli("report", "past", "--json")))
    assert (inference_count(report), report["complete"]) == (1, True)


def test_the_released_daemon_skips_them(processes, home, tmp_path):
    addresses = ["--listen", f"unix:{home}/clients", "--runtime-socket", f"unix:{home}/runtimes"]
    daemon = processes.start(Release(tmp_path).cli("serve", *addresses))
    wait_until(lambda: "listening" in daemon.err())
    recorder = record(processes)
    processes.python(PROGRAM, stdin=subprocess.PIPE).communicate(timeout=TIMEOUT)
    report = stop(recorder)
    assert (inference_count(report), report["complete"]) == (1, True)


def test_the_library_bounds_them_and_says_so():
    board = NoteBoard()
    for number in range(100):
        board.post(f"topic {number}", "\udc80" + "x" * 1000)
    *kept, last = board.read()
    assert [note.topic for note in kept] == [f"topic {number}" for number in range(37, 100)]
    assert {note.text for note in kept} == {r"\udc80" + "x" * 493 + "…"}
    assert "dropped" in last.text
    with Runtime() as runtime, pytest.raises(TypeError, match="a note's text"):
        runtime.note("topic", None)


def test_the_daemon_bounds_them_too(daemon, fake):
    runtime = fake()
    runtime.send(x.AllNotes((x.RuntimeNote("t" * 999, "x" * 999),)))
    runtime.send(UnknownPacket(x.FAMILY << 26 | 76 << 16, (65).to_bytes(4, "little") + bytes(8 * 65)))
    daemon.runtimes(1, malformed_packets=1)
    assert notes_in(daemon) == {"t" * 199 + "…": "x" * 499 + "…"}
