"""The daemon's end of the hand-over: finds or starts the keeper, takes runtimes from it, and replaces it if it dies."""

import asyncio
import contextlib
import errno
import os
import socket
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Protocol

from profiling_daemon.address import ARMNN_ADDRESS, Address
from profiling_daemon.daemon import keeper
from profiling_daemon.daemon.logs import log
from profiling_daemon.errors import ProfilingError

CONTROL_VARIABLE = "PROFILING_DAEMON_KEEPER"  # names the socket of a keeper that something else starts and restarts
_PATIENCE_SECONDS = 10
_RETRY_SECONDS = 0.2


class Kept(Protocol):
    def start(self) -> None: ...

    def descriptors(self) -> list[int]:
        """The socket, then the journal if there is one."""


class KeeperLink:
    """`adopt` is given each runtime's key, its socket, its journal, and whether a daemon has had it before.

    It is given at most `per_user` connections of one user, or fewer if descriptors are few. The rest wait with the
    keeper, unread, until some of those leave.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        adopt: Callable[[str, socket.socket, int | None, bool], Kept],
        per_user: int = 512,
    ) -> None:
        self.pid = 0  # 0 while there is no keeper
        self.for_good = (
            False  # no daemon will follow this one, so `close` gives the sockets' names back
        )
        self._share = min(per_user, keeper.connections_per_user())
        self._uids: dict[str, int] = {}  # of the adopted, by key
        self._adopted_by_user: Counter[int] = Counter()
        self._waiting: dict[int, deque[str]] = {}  # keys, by uid
        self._asked_for: set[str] = set()
        self._addresses = {address.unix_name: address for address in addresses}
        self._adopt = adopt
        self._loop = asyncio.get_running_loop()
        self._channel: socket.socket | None = None
        self._listeners: dict[str, int] = {}  # copies, so that the backlog outlives a keeper
        self._kept: dict[str, Kept] = {}
        self._unsent: dict[str, None] = {}
        self._replacing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Raises `ProfilingError` if a runtime socket cannot be had."""
        deadline = self._loop.time() + _PATIENCE_SECONDS
        while True:
            try:
                self._channel, self.pid = await asyncio.to_thread(self._meet)
                return
            except OSError as error:  # one keeper is leaving, or systemd has yet to start the next
                if self._loop.time() > deadline:
                    raise ProfilingError(f"cannot reach the keeper: {error}") from None
                await asyncio.sleep(_RETRY_SECONDS / 4)

    def start(self) -> None:
        assert self._channel
        self._channel.setblocking(False)
        self._loop.add_reader(self._channel, self.receive)
        self._send()

    def update(self, key: str) -> None:
        """The runtime has a new journal."""
        self._unsent[key] = None
        self._send()

    def release(self, key: str) -> None:
        del self._kept[key]
        uid = self._uids.pop(key)
        self._adopted_by_user[uid] -= 1
        self.update(key)
        if self._waiting.get(uid):
            self._ask_again(self._waiting[uid].popleft())

    def users_at_share(self) -> list[int]:
        """The uids whose next connections wait."""
        return sorted(uid for uid, count in self._adopted_by_user.items() if count >= self._share)

    async def close(self) -> None:
        """Waits until a keeper has every socket, so that ours can close."""
        deadline = self._loop.time() + _PATIENCE_SECONDS
        while True:
            self.receive()
            if not self._kept or (self._channel and not self._unsent):
                break
            if self._loop.time() > deadline:
                log.error(
                    "no keeper took the sockets, so Arm NN programs will abort",
                    runtimes=len(self._kept),
                )
                break
            await asyncio.sleep(_RETRY_SECONDS / 4)
        if self._replacing:
            self._replacing.cancel()
        if self.for_good and self._channel:
            self._loop.remove_reader(self._channel)
            await asyncio.to_thread(self._give_names_back, self._channel)
        self._disconnect()

    def receive(self) -> None:
        while self._channel:
            try:
                words, fds, whole = keeper.receive(self._channel)
            except BlockingIOError:
                return
            match words:
                case []:
                    log.warning("the keeper has gone", pid=self.pid)
                    self._disconnect()
                    self._replacing = self._loop.create_task(self._replace())
                case ["runtime", key, returning, *_] if key not in self._kept and whole:
                    sock = socket.socket(fileno=fds.pop(0))
                    self._take(key, sock, fds.pop() if fds else None, returning == "1")
                case ["runtime", key, *_] if key not in self._kept:
                    log.warning("out of file descriptors: a runtime waits with the keeper")
                    self._loop.call_later(1, self._ask_again, key)
            for fd in fds:
                os.close(fd)

    def _take(self, key: str, sock: socket.socket, journal: int | None, returning: bool) -> None:
        uid = keeper.credentials(sock)[1]
        asked_for = key in self._asked_for
        self._asked_for.discard(key)
        if journal is None:  # or else the last daemon profiled it, and it keeps its place
            if returning and not asked_for:  # it goes to the back, behind those that have places
                sock.close()  # only our copy
                self._ask_again(key)
                return
            if self._adopted_by_user[uid] >= self._share:
                sock.close()
                self._waiting.setdefault(uid, deque()).append(key)
                return
        self._uids[key] = uid
        self._adopted_by_user[uid] += 1
        if self._adopted_by_user[uid] == self._share:
            log.warning(
                "a user is out of connections: their next runtimes wait",
                uid=uid,
                connections=self._share,
            )
        self._kept[key] = self._adopt(key, sock, journal, returning)
        self._kept[key].start()

    def _give_names_back(self, channel: socket.socket) -> None:
        """Returns once the names are free. The keeper goes on holding the runtimes that it has."""
        with contextlib.suppress(OSError):  # a keeper that has gone holds no name
            channel.settimeout(_PATIENCE_SECONDS)
            keeper.send(channel, ["listen"], [])
            while True:
                words, fds, _ = keeper.receive(channel)
                for fd in fds:
                    os.close(fd)
                if words[:1] in ([], ["ready"]):
                    break
        while self._listeners:
            os.close(self._listeners.popitem()[1])

    def _ask_again(self, key: str) -> None:
        self._asked_for.add(key)
        try:
            if self._channel:
                keeper.send(self._channel, ["again", key], [])
        except OSError:
            self._loop.call_later(1, self._ask_again, key)

    def _send(self) -> None:
        for key in list(self._unsent) if self._channel else []:
            assert self._channel
            kept = self._kept.get(key)
            try:
                keeper.send(
                    self._channel,
                    ["keep" if kept else "release", key],
                    kept.descriptors() if kept else [],
                )
            except OSError:  # it is behind, or gone
                self._loop.call_later(_RETRY_SECONDS / 10, self._send)
                return
            del self._unsent[key]

    def _disconnect(self) -> None:
        if self._channel:
            self._loop.remove_reader(self._channel)
            self._channel.close()
        self._channel, self.pid = None, 0
        self._waiting.clear()
        self._asked_for.clear()

    async def _replace(self) -> None:
        while not self._channel:
            try:
                await self.open()
            except ProfilingError as error:
                log.error("there is no keeper", cause=str(error))
                await asyncio.sleep(1)
        log.info("a new keeper has the sockets", pid=self.pid, runtimes=len(self._kept))
        self._unsent = dict.fromkeys(self._kept)
        self.start()

    def _meet(self) -> tuple[socket.socket, int]:
        channel = self._find() or _spawn()
        try:
            channel.settimeout(_PATIENCE_SECONDS)
            pid = self._check_greeting(channel)
            for name, fd in self._listeners.items():
                keeper.send(channel, ["listener", keeper.to_word(name)], [fd])
            keeper.send(channel, ["listen", *map(keeper.to_word, self._addresses)], [])
            while True:
                words, fds, _ = keeper.receive(channel)
                match words:
                    case []:
                        raise ConnectionError("it hung up")
                    case ["ready", *_]:
                        return channel, pid
                    case ["failed", name, number, *_]:
                        raise _bind_error(self._addresses[keeper.from_word(name)], int(number))
                    case ["listener", name, *_] if fds:
                        if (old := self._listeners.get(keeper.from_word(name))) is not None:
                            fds.insert(0, old)
                        self._listeners[keeper.from_word(name)] = fds.pop()
                for fd in fds:
                    os.close(fd)
        except BaseException:
            channel.close()
            raise

    def _check_greeting(self, channel: socket.socket) -> int:
        if (uid := keeper.credentials(channel)[1]) != os.geteuid():
            raise ProfilingError(
                f"the keeper's socket belongs to another user (uid {uid}); stop their process first"
            )
        match keeper.receive(channel)[0]:
            case ["busy", pid, *_]:
                sockets = ", ".join(map(str, self._addresses.values()))
                raise ProfilingError(
                    f"another daemon (pid {pid}) already serves {sockets}. Use that one (--connect), or stop it"
                )
            case ["keeper", version, pid, *_] if int(version) > keeper.VERSION:
                raise ProfilingError(
                    f"the keeper (pid {pid}) is of a newer release, with hand-over version {version}. "
                    "Run that release, or wait for the programs that it holds to end"
                )
            case ["keeper", _, pid, *_]:
                return int(pid)
        raise ConnectionError("it hung up")

    def _find(self) -> socket.socket | None:
        managed = os.environ.get(CONTROL_VARIABLE)
        for name in [managed] if managed else map(keeper.control_name, self._addresses):
            channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            channel.settimeout(_PATIENCE_SECONDS)
            if not (number := channel.connect_ex(name)):
                return channel
            channel.close()
            if managed:
                raise OSError(number, os.strerror(number), managed)
        return None


def _spawn() -> socket.socket:
    """In a session of its own and with no parent, so that nothing aimed at the daemon reaches it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-I", "-S", keeper.__file__, "--detach", str(theirs.fileno())]
        quiet = subprocess.DEVNULL
        subprocess.call(
            command,
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            cwd="/",
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours


def _bind_error(address: Address, number: int) -> ProfilingError:
    if number != errno.EADDRINUSE:
        return ProfilingError(f"cannot listen for runtimes on {address}: {os.strerror(number)}")
    owner = (
        "gatord, or another user's or the system's daemon"
        if address == ARMNN_ADDRESS
        else "another program"
    )
    return ProfilingError(
        f"the runtime socket {address} is already taken, probably by {owner}. "
        "Stop that (`ss -xlp` names it), or choose another with --runtime-socket"
    )
