"""A daemon in one network namespace and its clients in another, joined by a virtual cable."""

import json
import shutil
import subprocess
import sys

import pytest

from profiling_daemon.cli import certs
from tests.processes import CLI, Namespace, cli
from tests.waiting import wait_until

BOARD, ADDRESS = "192.0.2.1", "tls:192.0.2.1:7700"
STRANGER = f"""
import socket, ssl, sys
context = ssl.create_default_context(cafile="certs/ca.pem")
if sys.argv[1] == "old":
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.load_cert_chain("certs/client/client.pem", "certs/client/client.key")
sock = socket.create_connection(("{BOARD}", 7700))
try:
    sock = sock if sys.argv[1] == "plain" else context.wrap_socket(sock, server_hostname="{BOARD}")
    sock.sendall(bytes([0, 0, 1, 0, 0, 0, 0, 0]))
    print(sock.recv(4096).hex())
except OSError:
    print()
"""


@pytest.fixture
def laptop(processes, namespace):
    other = Namespace(processes, inside=namespace)
    up = "ip address add {0}/24 dev {1} && ip link set {1} up"
    cable = f"ip link add board type veth peer name laptop netns {other.pid} && ip address add 192.0.2.9/24 dev board"
    subprocess.run(namespace.command("sh", "-c", f"{cable} && {up.format(BOARD, 'board')}"), check=True)
    subprocess.run(other.command("sh", "-c", up.format("192.0.2.2", "laptop")), check=True)
    return other.command()


@pytest.fixture
def board(serve, namespace, laptop):
    cli("certs", "certs", "--host", BOARD)
    return serve("--listen", "tls:0.0.0.0:7700", "--tls", f"certs/{BOARD}", namespace=namespace)


def refusal(laptop, *args, address=ADDRESS):
    result = cli("status", "--connect", address, *args, prefix=laptop, status=1)
    assert result.stdout == ""
    return result.stderr


def test_a_client_with_a_certificate_streams_counters(board, laptop, processes):
    remote = ["--connect", ADDRESS, "--tls", "certs/client"]
    watcher = processes.start([*laptop, *CLI, "watch", "memory used", "--json", "--period", "50ms", *remote])
    wait_until(lambda: "\n" in watcher.out())
    assert json.loads(watcher.out().splitlines()[0])["name"] == "Memory used"
    assert "tls:192.0.2.2:" in cli("status", *remote, prefix=laptop).stdout


def test_wrong_certificates_and_names_are_each_explained(board, laptop, home):
    assert "needs a client certificate" in refusal(laptop)
    assert "connect to a tls: address" in refusal(laptop, address=f"tcp:{BOARD}:7700")
    assert "IP address mismatch" in refusal(laptop, "--tls", "certs/client", address="tls:192.0.2.9:7700")

    cli("certs", "foreign", "--host", BOARD)
    assert "the daemon's certificate" in refusal(laptop, "--tls", "foreign/client")
    shutil.copy("certs/ca.pem", "foreign/client")
    assert "from another authority" in refusal(laptop, "--tls", "foreign/client")

    certs.certs(home / "certs", [], "old", -0.5, force=False)
    assert "it expired on" in refusal(laptop, "--tls", "certs/old")
    assert "certificate has expired" in board.log("refused a client")[-1]["cause"]

    for ending in ("pem", "key"):
        shutil.copy(f"certs/{BOARD}/server.{ending}", f"certs/{BOARD}/client.{ending}")
    assert "refused the certificate" in refusal(laptop, "--tls", f"certs/{BOARD}")


@pytest.mark.parametrize("kind", ["anonymous", "old", "plain"])
def test_a_stranger_learns_nothing(board, laptop, kind):
    answer = bytes.fromhex(subprocess.check_output([*laptop, sys.executable, "-c", STRANGER, kind], text=True))
    assert answer == b"" or answer[0] == 21  # a TLS alert


def test_plain_tcp_beyond_loopback_is_refused_with_the_way_out(namespace):
    message = cli("serve", "--listen", "tcp:0.0.0.0:7700", prefix=namespace.command(), status=1).stderr
    assert all(words in message for words in ("loopback only", "ssh -L", "profiling-daemon certs", "tls:0.0.0.0:7700"))


def test_keys_are_private_and_certificates_are_not_replaced_by_accident(home):
    cli("certs", "certs", "--host", "board.local")
    assert {path.stat().st_mode & 0o777 for path in home.glob("certs/**/*.key")} == {0o600}
    assert "--force" in cli("certs", "certs", "--host", "board.local", status=1).stderr
