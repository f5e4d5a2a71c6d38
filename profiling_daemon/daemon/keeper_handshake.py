"""Finds or starts a keeper, and agrees with it on the sockets that runtimes connect to.

Everything here blocks, so `KeeperLink` calls it on a thread.
"""

import contextlib
import errno
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from profiling_daemon.address import ARMNN_ADDRESS, Address
from profiling_daemon.daemon import keeper
from profiling_daemon.errors import ProfilingError

# Names the control socket of a keeper that something else, such as systemd, starts and restarts.
CONTROL_VARIABLE = "PROFILING_DAEMON_KEEPER"
PATIENCE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class FoundKeeper:
    channel: socket.socket
    pid: int
    optional_verbs: list[str]  # those that it knows beyond the first release's


class Handshake:
    """Opens and ends the daemon's conversation with each keeper that it has in its life."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = {address.unix_name: address for address in addresses}
        # Copies of the listening sockets, by name, so that their backlogs outlive a keeper.
        self._listeners: dict[str, int] = {}

    def connect(self) -> FoundKeeper:
        """Returns a keeper that listens on all of our addresses.

        Raises `OSError` if another try may help, and `ProfilingError` if it will not.
        """
        channel = self._find_keeper() or _start_keeper()
        try:
            channel.settimeout(PATIENCE_SECONDS)
            found = self._read_greeting(channel)
            self._exchange_listeners(channel)
        except BaseException:
            channel.close()
            raise
        return found

    def give_names_back(self, channel: socket.socket) -> None:
        """Frees the addresses. The keeper goes on holding the runtimes that it has."""
        with contextlib.suppress(OSError):  # a keeper that has gone holds no name
            channel.settimeout(PATIENCE_SECONDS)
            keeper.send(channel, ["listen"], [])
            while True:
                words, fds, _ = keeper.receive(channel)
                keeper.close_all(fds)
                if not words or words[0] == "ready":
                    break
        keeper.close_all(list(self._listeners.values()))
        self._listeners.clear()

    def _find_keeper(self) -> socket.socket | None:
        managed = os.environ.get(CONTROL_VARIABLE)
        if managed:
            return _dial(managed)
        for name in self._addresses:
            with contextlib.suppress(OSError):
                return _dial(keeper.control_name(name))
        return None

    def _read_greeting(self, channel: socket.socket) -> FoundKeeper:
        uid = keeper.credentials(channel).uid
        if uid != os.geteuid():
            raise ProfilingError(
                f"the keeper's socket belongs to another user (uid {uid}); stop their process first"
            )
        match keeper.receive(channel).words:
            case ["busy", pid, *_]:
                sockets = ", ".join(map(str, self._addresses.values()))
                raise ProfilingError(
                    f"another daemon (pid {pid}) already serves {sockets}. "
                    "Use that one (--connect), or stop it"
                )
            case ["keeper", version, pid, *_] if int(version) > keeper.VERSION:
                raise ProfilingError(
                    f"the keeper (pid {pid}) is of a newer release, "
                    f"with hand-over version {version}. "
                    "Run that release, or wait for the programs that it holds to end"
                )
            case ["keeper", _, pid, *optional_verbs]:
                return FoundKeeper(channel, int(pid), optional_verbs)
        raise ConnectionError("it hung up")

    def _exchange_listeners(self, channel: socket.socket) -> None:
        """Offers the sockets of the last keeper, and takes copies of those that this one uses."""
        for name, fd in self._listeners.items():
            keeper.send(channel, ["listener", keeper.to_word(name)], [fd])
        keeper.send(channel, ["listen", *map(keeper.to_word, self._addresses)], [])
        while True:
            words, fds, _ = keeper.receive(channel)
            match words:
                case []:
                    raise ConnectionError("it hung up")
                case ["ready", *_]:
                    return
                case ["failed", word, error_number, *_]:
                    raise _bind_error(self._addresses[keeper.from_word(word)], int(error_number))
                case ["listener", word, *_] if fds:
                    self._replace_listener(keeper.from_word(word), fds.pop())
            keeper.close_all(fds)

    def _replace_listener(self, name: str, fd: int) -> None:
        if name in self._listeners:
            os.close(self._listeners[name])
        self._listeners[name] = fd


def _dial(name: str) -> socket.socket:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.settimeout(PATIENCE_SECONDS)
    error_number = channel.connect_ex(name)
    if error_number:
        channel.close()
        raise OSError(error_number, os.strerror(error_number), name)
    return channel


def _start_keeper() -> socket.socket:
    """Starts a keeper in a session of its own, so that nothing aimed at the daemon reaches it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        # The process forks and exits at once, so the keeper is not our child either.
        subprocess.call(
            [sys.executable, "-I", "-S", keeper.__file__, "--detach", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours


def _bind_error(address: Address, error_number: int) -> ProfilingError:
    if error_number != errno.EADDRINUSE:
        cause = os.strerror(error_number)
        return ProfilingError(f"cannot listen for runtimes on {address}: {cause}")
    if address == ARMNN_ADDRESS:
        owner = "gatord, or another user's or the system's daemon"
    else:
        owner = "another program"
    return ProfilingError(
        f"the runtime socket {address} is already taken, probably by {owner}. "
        "Stop that (`ss -xlp` names it), or choose another with --runtime-socket"
    )
