"""`run` and `record` where the usual sockets, directories or disk space are not to be had."""

import os
import socket
import sys

import pytest

from profiling_daemon.address import ARMNN_ADDRESS
from tests.mounts import isolated
from tests.processes import CLI, cli, cli_json, require
from tests.waiting import wait_until

SPAN = "import profiling_daemon\nruntime = profiling_daemon.Runtime()\nwith runtime.span('quick'): pass\n"
DEFAULTS = "unset PROFILING_DAEMON_ADDRESS PROFILING_DAEMON_RUNTIME_ADDRESS"
UNSEEN = "Arm NN programs will not be seen"
# Listens on each name that it is given, and leaves a child to hold them.
SQUATTER = f"""
import os, signal, socket, sys
held = [socket.create_server(name, family=socket.AF_UNIX) for name in [{ARMNN_ADDRESS.unix_name!r}, *sys.argv[1:]]]
if not os.fork():
    signal.pause()
"""


@pytest.mark.parametrize(
    "setup",
    [
        "true",
        "mkdir /run/mine; mount -t tmpfs -o ro none /run/mine",
        "mkdir /run/mine; chown 12345 /run/mine",
        "mkdir /tmp/profiling-daemon-0; chown 12345 /tmp/profiling-daemon-0",
    ],
    ids=["missing", "read-only", "someone else's", "missing, and the one in /tmp is someone else's"],
)
def test_run_needs_no_runtime_directory(setup):
    require("chown" not in setup or os.geteuid() == 0, "only root can give a directory away")
    directory = "/run/mine" if "/run/mine" in setup else "/run/user/0"
    result = isolated(f'{DEFAULTS}; {setup}; XDG_RUNTIME_DIR={directory} cli run "$@"', sys.executable, "-c", SPAN)
    assert ("quick: 1 inference" in result.stdout, result.stderr) == (True, "")


def test_run_serves_python_when_someone_else_has_armnns_socket():
    script = f'{DEFAULTS}; "$1" -c "$2"; shift 2; cli run "$@"'
    result = isolated(script, sys.executable, SQUATTER, *CLI, "run", sys.executable, "-c", SPAN)
    assert result.stdout.count("quick: 1 inference") == 2  # the inner `run` finds the private daemon too
    [warning] = result.stderr.splitlines()
    assert UNSEEN in warning
    assert "someone else has unix:@gatord_namespace" in warning


def test_run_serves_python_beside_a_system_daemon_that_it_may_not_use():
    system = "/run/profiling-daemon.sock"
    script = f'{DEFAULTS}; "$1" -c "$2" {system}; chmod 0 {system}; shift 2; setpriv --bounding-set -dac_override "$@"'
    result = isolated(script, sys.executable, SQUATTER, *CLI, "run", sys.executable, "-c", SPAN)
    assert "quick: 1 inference" in result.stdout
    assert UNSEEN in result.stderr
    assert "Join the group" in result.stderr


def test_a_private_daemon_leaves_nothing_behind(processes, home):
    with socket.create_server(str(home / "runtimes"), family=socket.AF_UNIX):
        result = cli("run", sys.executable, "-c", SPAN, env={**os.environ, "TMPDIR": str(home)})
    assert "quick: 1 inference" in result.stdout
    wait_until(lambda: not processes.descendants())
    assert [path.name for path in home.iterdir()] == ["runtimes"]


def test_a_client_connects_to_an_abstract_name(serve, home):
    address = f"unix:@{home.name}"
    daemon = serve("--listen", address)
    assert cli_json("status", "--connect", address)["pid"] == daemon.process.pid


@pytest.mark.parametrize(
    ("room", "command", "status"),
    [
        ("0", "record -o disk/old --force", 1),
        ("4096", "record -o disk/old --force --period 1ms", 1),
        ("0", "record -o disk/old --force --last 1s", 1),
        ("0", "run -o disk/old --force true", 1),
        ("4096", 'run -o disk/old --force "$1" -c "$2"', 7),
    ],
)
def test_a_full_disk_leaves_the_old_capture_whole(daemon, home, room, command, status):
    busy = SPAN + "for _ in range(3000):\n    with runtime.span('more'): pass\nraise SystemExit(7)"
    script = f"""
        mkdir disk; mount -t tmpfs -o size=$((4096 + {room})) none disk; echo old > disk/old
        cli {command} > /dev/null || echo $?
        cp -r disk after
    """
    result = isolated(script, sys.executable, busy)
    assert (result.stdout, (home / "after/old").read_text()) == (f"{status}\n", "old\n")
    assert "No space left on device. The old file is unchanged" in result.stderr
    drafts = [path for path in (home / "after").iterdir() if path.name != "old"]
    assert len(drafts) == result.stderr.count("still opens")
    for draft in drafts:
        assert draft.name in result.stderr
        assert not cli_json("report", draft)["complete"]
