"""Takes runtimes from the keeper, keeps it told of them, and replaces it if it dies.

A runtime's socket must stay open in at least one process. The keeper covers for a daemon that dies
(see `keeper.py`), and this module covers for a keeper that dies: it has a copy of every listening
socket and of every adopted runtime's, and gives them all to the next keeper.

Every descriptor that arrives is a copy. To close it harms no program, and the keeper sends another
when it is asked `again`. That is how a runtime waits while its user has too many.
"""

import asyncio
import socket
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Protocol

from profiling_daemon.address import Address
from profiling_daemon.daemon import keeper
from profiling_daemon.daemon.keeper_handshake import PATIENCE_SECONDS, Handshake
from profiling_daemon.daemon.logs import log
from profiling_daemon.errors import ProfilingError

_POLL_SECONDS = 0.05  # between looks, while starting or closing
_RESEND_SECONDS = 0.02
_RETRY_SECONDS = 1
_CATCH_UP_SECONDS = 2


class Kept(Protocol):
    """A runtime that the daemon has adopted."""

    def start(self) -> None:
        """Begins to read it. It may be released before this returns."""

    def descriptors(self) -> list[int]:
        """Returns the socket, then the journal if there is one."""


class KeeperLink:
    """The daemon's connection to its keeper.

    `adopt` is given each runtime's key, its socket, its journal, and whether a daemon has had it
    before. It is given at most `per_user` connections of one user, or fewer if descriptors are
    few. The rest wait with the keeper, unread, until some of those leave.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        adopt: Callable[[str, socket.socket, int | None, bool], Kept],
        per_user: int = 512,
    ) -> None:
        self.pid = 0  # the keeper's, or 0 while there is none
        self.for_good = False  # set it if no daemon will follow, and `close` frees the names
        self._adopt = adopt
        self._share = min(per_user, keeper.connections_per_user())
        self._loop = asyncio.get_running_loop()
        self._handshake = Handshake(addresses)
        self._channel: socket.socket | None = None
        self._replacing: asyncio.Task[None] | None = None

        # Runtimes, by their keys.
        self._adopted: dict[str, Kept] = {}
        self._uids: dict[str, int] = {}
        self._adopted_by_user: Counter[int] = Counter()
        self._waiting: dict[int, deque[str]] = {}  # past their user's share, by uid
        self._asked_for: set[str] = set()  # the keeper is to send them again
        self._changed: dict[str, None] = {}  # the keeper has yet to be told; an ordered set

        self._knows_sync = False
        # For each `sync` that the keeper has yet to answer, in order: whom to tell.
        self._syncs: deque[Callable[[bool], None]] = deque()

    async def open(self) -> None:
        """Finds or starts a keeper. Raises `ProfilingError` if a runtime socket cannot be had."""
        deadline = self._loop.time() + PATIENCE_SECONDS
        while True:
            try:
                found = await asyncio.to_thread(self._handshake.connect)
                break
            except OSError as error:  # one keeper is leaving, or systemd has yet to start the next
                if self._loop.time() > deadline:
                    raise ProfilingError(f"cannot reach the keeper: {error}") from None
                await asyncio.sleep(_POLL_SECONDS)
        self._channel = found.channel
        self.pid = found.pid
        self._knows_sync = "sync" in found.optional_verbs

    def start(self) -> None:
        """Begins to adopt runtimes."""
        assert self._channel
        self._channel.setblocking(False)
        self._loop.add_reader(self._channel, self.receive)
        self._send_changes()

    def update(self, key: str) -> None:
        """Gives the keeper a runtime's descriptors again, because it has a new journal."""
        self._changed[key] = None
        self._send_changes()

    def release(self, key: str) -> None:
        """Has the keeper close a runtime that has left, and lets its user's next one in."""
        del self._adopted[key]
        uid = self._uids.pop(key)
        self._adopted_by_user[uid] -= 1
        self.update(key)
        if self._waiting.get(uid):
            self._ask_again(self._waiting[uid].popleft())

    def users_at_share(self) -> list[int]:
        """Returns the uids whose next connections will have to wait."""
        return sorted(uid for uid, count in self._adopted_by_user.items() if count >= self._share)

    def catch_up(self, done: Callable[[bool], None]) -> None:
        """Calls `done(True)` once the keeper has handed over every program connected so far.

        It calls `done(False)` instead if there is no keeper, or it does not answer in time. A
        keeper that is too old to be asked is taken to have sent all that it has.
        """
        self.receive()
        if not self._channel:
            done(False)
            return
        if not self._knows_sync:
            done(True)
            return
        try:
            keeper.send(self._channel, ["sync"], [])
        except OSError:  # it is far behind, or gone
            done(False)
            return
        finished = False

        def finish(caught_up: bool) -> None:
            nonlocal finished
            if not finished:
                finished = True
                timer.cancel()
                done(caught_up)

        def give_up() -> None:
            self.receive()  # it may be we who were late
            finish(False)

        timer = self._loop.call_later(_CATCH_UP_SECONDS, give_up)
        self._syncs.append(finish)

    async def close(self) -> None:
        """Waits until a keeper has every socket, so that our copies can close, and hangs up."""
        deadline = self._loop.time() + PATIENCE_SECONDS
        while True:
            self.receive()
            keeper_has_all = self._channel and not self._changed
            if keeper_has_all or not self._adopted:
                break
            if self._loop.time() > deadline:
                log.error(
                    "no keeper took the sockets, so Arm NN programs will abort",
                    runtimes=len(self._adopted),
                )
                break
            await asyncio.sleep(_POLL_SECONDS)
        if self._replacing:
            self._replacing.cancel()
        if self.for_good and self._channel:
            self._loop.remove_reader(self._channel)
            await asyncio.to_thread(self._handshake.give_names_back, self._channel)
        self._disconnect()

    def receive(self) -> None:
        """Acts on all that the keeper has sent."""
        while self._channel:
            try:
                words, fds, complete = keeper.receive(self._channel)
            except BlockingIOError:
                return
            match words:
                case []:
                    log.warning("the keeper has gone", pid=self.pid)
                    self._disconnect()
                    self._replacing = self._loop.create_task(self._replace_keeper())
                case ["runtime", key, *_] if key in self._adopted:
                    pass
                case ["runtime", key, returning, *_] if complete:
                    sock = socket.socket(fileno=fds.pop(0))
                    journal = fds.pop() if fds else None
                    self._adopt_or_queue(key, sock, journal, returning == "1")
                case ["runtime", key, *_]:
                    log.warning("out of file descriptors: a runtime waits with the keeper")
                    self._loop.call_later(_RETRY_SECONDS, self._ask_again, key)
                case ["synced", *_] if self._syncs:
                    finish = self._syncs.popleft()
                    finish(True)
            keeper.close_all(fds)

    def _adopt_or_queue(
        self, key: str, sock: socket.socket, journal: int | None, returning: bool
    ) -> None:
        uid = keeper.credentials(sock).uid
        asked_for = key in self._asked_for
        self._asked_for.discard(key)
        # A runtime with a journal was profiled by the last daemon, and keeps its place.
        if journal is None and returning and not asked_for:
            sock.close()
            self._ask_again(key)  # which puts it behind all those that have places
            return
        if journal is None and self._adopted_by_user[uid] >= self._share:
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
        self._adopted[key] = self._adopt(key, sock, journal, returning)
        self._adopted[key].start()

    def _ask_again(self, key: str) -> None:
        self._asked_for.add(key)
        try:
            if self._channel:
                keeper.send(self._channel, ["again", key], [])
        except OSError:
            self._loop.call_later(_RETRY_SECONDS, self._ask_again, key)

    def _send_changes(self) -> None:
        if not self._channel:
            return
        for key in list(self._changed):
            try:
                if key in self._adopted:
                    keeper.send(self._channel, ["keep", key], self._adopted[key].descriptors())
                else:
                    keeper.send(self._channel, ["release", key], [])
            except OSError:  # it is behind, or gone
                self._loop.call_later(_RESEND_SECONDS, self._send_changes)
                return
            del self._changed[key]

    def _disconnect(self) -> None:
        if self._channel:
            self._loop.remove_reader(self._channel)
            self._channel.close()
        self._channel = None
        self.pid = 0
        self._waiting.clear()
        self._asked_for.clear()
        while self._syncs:
            finish = self._syncs.popleft()
            finish(False)

    async def _replace_keeper(self) -> None:
        while not self._channel:
            try:
                await self.open()
            except ProfilingError as error:
                log.error("there is no keeper", cause=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
        log.info("a new keeper has the sockets", pid=self.pid, runtimes=len(self._adopted))
        self._changed = dict.fromkeys(self._adopted)
        self.start()
