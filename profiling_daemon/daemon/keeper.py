"""The keeper: holds every runtime's socket open, because Arm NN aborts when its socket closes.

It runs as a script, on the standard library alone, and never reads from or writes to a runtime. `docs/design.md`
describes the hand-over. Usage: `keeper.py --detach FD`, as the daemon starts it, or `keeper.py --control PATH`.
"""

import contextlib
import errno
import os
import resource
import select
import signal
import socket
import stat
import struct
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator

VERSION = 1  # of the hand-over. Both sides ignore verbs that they do not know, so adding one needs no new version
IDLE_SECONDS = 5  # with no daemon, after which the runtime sockets' names are given back
_RETRY_SECONDS = 0.2
_SPARE_DESCRIPTORS = 8
_ACCEPTS_PER_TURN = 64  # so that a flood of connections does not starve the daemon


def control_name(listener: str) -> str:
    """Where a daemon finds the keeper of a runtime socket."""
    return f"\0profiling-daemon-keeper-{os.geteuid()}-{zlib.crc32(os.fsencode(listener)):08x}"


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The peer's pid and uid. The pid is 0 if the peer's pid namespace is hidden from ours."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def key_of(sock: socket.socket) -> str:
    """The same in every process that holds the socket."""
    return str(os.fstat(sock.fileno()).st_ino)


def raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connections_per_user() -> int:
    """One user's share: a quarter of this process's descriptors, at two for a connection and its journal."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8


@contextlib.contextmanager
def spare_descriptors() -> Iterator[None]:
    """Sets some aside, so that a crowd of runtimes cannot lock the next daemon out. Raises `OSError` if too few."""
    with contextlib.ExitStack() as spares:
        for _ in range(_SPARE_DESCRIPTORS):
            spares.callback(os.close, os.dup(0))
        yield


def listen(name: str, mode: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Binds a Unix socket with the largest backlog, in place of a file that a dead process left."""
    if name[0] != "\0" and os.path.exists(name) and stat.S_ISSOCK(os.stat(name).st_mode):
        with socket.socket(
            socket.AF_UNIX, socket.SOCK_DGRAM
        ) as probe:  # of another type, so no listener notices
            if probe.connect_ex(name) == errno.ECONNREFUSED:
                os.unlink(name)
    sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    umask = os.umask(0o777 & ~mode)
    try:
        sock.bind(name)
        sock.listen(2**31 - 1)
    except OSError:
        sock.close()
        raise
    finally:
        os.umask(umask)
    return sock


def send(channel: socket.socket, words: list[str], fds: list[int]) -> None:
    socket.send_fds(channel, [" ".join(words).encode()], fds)


def receive(channel: socket.socket) -> tuple[list[str], list[int], bool]:
    """The words, the descriptors, and whether all of those arrived. No words means that the peer has gone."""
    try:
        data, fds, flags, _ = socket.recv_fds(channel, 1 << 16, 2)
    except ConnectionResetError:  # reported ahead of the messages that the peer sent before it died
        return receive(channel)
    for fd in fds:
        os.set_inheritable(fd, False)
    return data.decode().split(), fds, not flags & socket.MSG_CTRUNC


def to_word(name: str) -> str:
    return os.fsencode(name).hex()


def from_word(word: str) -> str:
    return os.fsdecode(bytes.fromhex(word))


class Held:
    def __init__(
        self, sock: socket.socket, journal: int | None = None, returning: bool = False
    ) -> None:
        self.sock = sock
        self.uid = credentials(sock)[1]
        self.journal = journal  # a file in memory, which only daemons read and write
        self.returning = returning  # a daemon has had it

    def fds(self) -> list[int]:
        return [self.sock.fileno()] + ([] if self.journal is None else [self.journal])

    def close(self) -> None:
        self.sock.close()
        if self.journal is not None:
            os.close(self.journal)


class WaitingRoom:
    """A child process that holds one user's connections past their share, unread, until the keeper has room.

    Closing them would abort Arm NN, and leaving them in the backlog would block everyone behind them. A child has
    descriptors of its own. Each question to it is answered before the next, so a socket is never dropped on the way.
    """

    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if os.fork() == 0:
                try:
                    _run_waiting_room(theirs)
                finally:
                    os._exit(0)

    def put(self, sock: socket.socket) -> bool:
        """False if it is full, or has gone."""
        return self._ask("put", [sock.fileno()])[0] == ["held"]

    def take(self) -> socket.socket | None:
        """The one that has waited longest, or None if none is left. Raises `OSError` if it cannot be had now."""
        os.close(os.dup(0))  # a socket that arrives with no descriptor free would be closed
        words, fds = self._ask("take", [])
        if words == ["later"]:
            raise BlockingIOError
        return socket.socket(fileno=fds[0]) if fds else None

    def _ask(self, verb: str, fds: list[int]) -> tuple[list[str], list[int]]:
        try:
            send(self.channel, [verb], fds)
        except ConnectionError:
            return [], []
        return receive(self.channel)[:2]


def _run_waiting_room(channel: socket.socket) -> None:
    """Returns once the keeper has closed the channel, and every connection has hung up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    waiting: dict[int, None] = {}  # descriptors, oldest first
    poller = select.epoll()
    poller.register(channel, select.EPOLLIN)

    def drop(fd: int) -> None:
        poller.unregister(fd)
        del waiting[fd]
        os.close(fd)

    def answer(words: list[str], fds: list[int]) -> None:
        if words == ["take"] and waiting:
            oldest = next(iter(waiting))
            send(channel, ["taken"], [oldest])
            drop(oldest)
        elif words == ["put"] and fds:
            poller.register(fds[0], 0)  # a hang-up is always reported
            waiting[fds[0]] = None
            send(channel, ["held"], [])
        else:  # empty, or full
            send(channel, ["no"], [])

    attached = True
    while attached or waiting:
        ready = {fd for fd, _ in poller.poll()}
        for fd in ready & waiting.keys():
            drop(fd)
        if channel.fileno() not in ready:
            continue
        words, fds, _ = receive(channel)
        if not words:
            poller.unregister(channel)
            attached = False
            continue
        try:
            answer(words, fds)
        except OSError:
            with contextlib.suppress(OSError):
                send(channel, ["later"], [])


class Keeper:
    def __init__(self, control: socket.socket | None) -> None:
        self.permanent = control is not None
        self.controls = {"": control} if control else {}
        self.listeners: dict[str, socket.socket] = {}
        self.closing: list[
            socket.socket
        ] = []  # listeners that refuse newcomers, and may still have a backlog
        self.held: dict[str, Held] = {}
        self.held_by_user: Counter[int] = Counter()
        self.share = connections_per_user()
        self.waiting_rooms: dict[int, list[WaitingRoom]] = {}  # by uid
        self.daemon: socket.socket | None = None
        self.unsent: dict[str, None] = {}
        self.terminating = False
        self.backoff_until = 0.0

    @property
    def holds_programs(self) -> bool:
        return bool(self.held or self.closing or self.waiting_rooms)

    def run(self) -> None:
        alarm, ring = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        signal.set_wakeup_fd(ring.fileno())
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminating", True))
        deadline: float | None = None  # for a daemon to come
        while True:
            now = time.monotonic()
            wanted = bool(self.daemon or self.permanent)
            if wanted or not self.listeners:
                deadline = None
            elif deadline is None:
                deadline = now + IDLE_SECONDS
            if (self.terminating and not self.holds_programs) or (deadline and now >= deadline):
                for name in list(self.listeners):
                    self.unbind(name)
            if not self.holds_programs and not self.listeners and (self.terminating or not wanted):
                return
            wake = self.backoff_until if now < self.backoff_until else deadline
            if alarm.fileno() in self.step(alarm, None if wake is None else max(0, wake - now)):
                alarm.recv(64)

    def step(self, alarm: socket.socket, timeout: float | None) -> set[int]:
        poller = select.poll()
        backing_off = time.monotonic() < self.backoff_until
        accepting = (
            []
            if backing_off
            else [*self.listeners.values(), *self.closing, *self.controls.values()]
        )
        for sock in (alarm, *accepting):
            poller.register(sock, select.POLLIN)
        if self.daemon:
            poller.register(
                self.daemon,
                select.POLLIN | (select.POLLOUT if self.unsent and not backing_off else 0),
            )
        watched = (
            {} if self.daemon else {held.sock.fileno(): key for key, held in self.held.items()}
        )
        for fd in watched:
            poller.register(fd, 0)  # poll always reports a hang-up
        ready = {fd for fd, _ in poller.poll(None if timeout is None else timeout * 1000)}
        for fd in ready & watched.keys():
            self.release(watched[fd])
        self.obey()
        self.take_runtimes()
        for control in list(self.controls.values()):
            try:
                caller = self.accept(control)
            except OSError:
                self.back_off()
                continue
            if caller:
                self.greet(caller)
        self.hand_over()
        return ready

    def back_off(self) -> None:
        self.backoff_until = time.monotonic() + _RETRY_SECONDS

    def accept(self, listener: socket.socket) -> socket.socket | None:
        """None if the backlog is empty."""
        try:
            return listener.accept()[0]
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EINVAL):
                return None
            raise

    def take_runtimes(self) -> None:
        """Takes those whose turn has come, and then newcomers."""
        try:
            with spare_descriptors():
                for uid in list(self.waiting_rooms):
                    self.call_waiting(uid)
                for listener in self.listeners.values():
                    self.accept_runtimes(listener)
                for listener in list(self.closing):
                    if self.accept_runtimes(listener):
                        self.closing.remove(listener)
                        listener.close()
        except OSError:  # out of descriptors: the rest stay where they are
            self.back_off()

    def accept_runtimes(self, listener: socket.socket) -> bool:
        """Whether that emptied the backlog."""
        for _ in range(_ACCEPTS_PER_TURN):
            sock = self.accept(listener)
            if not sock:
                return True
            uid = credentials(sock)[1]
            if self.held_by_user[uid] >= self.share and self.send_to_wait(uid, sock):
                sock.close()
            else:
                self.hold_newcomer(sock)
        return False

    def send_to_wait(self, uid: int, sock: socket.socket) -> bool:
        """False if no waiting room could take it."""
        try:
            if any(room.put(sock) for room in reversed(self.waiting_rooms.get(uid, []))):
                return True
            room = WaitingRoom()
            self.waiting_rooms.setdefault(uid, []).append(room)
            return room.put(sock)
        except OSError:
            return False

    def call_waiting(self, uid: int) -> None:
        rooms = self.waiting_rooms[uid]
        while rooms and self.held_by_user[uid] < self.share:
            if sock := rooms[0].take():
                self.hold_newcomer(sock)
            else:
                rooms.pop(0).channel.close()
        if not rooms:
            del self.waiting_rooms[uid]

    def hold_newcomer(self, sock: socket.socket) -> None:
        self.hold(key_of(sock), Held(sock))
        self.unsent[key_of(sock)] = None

    def hold(self, key: str, held: Held) -> None:
        self.release(key)
        self.held[key] = held
        self.held_by_user[held.uid] += 1

    def greet(self, sock: socket.socket) -> None:
        self.obey()  # a daemon that has just died is no rival
        sock.setblocking(False)
        if credentials(sock)[1] != os.geteuid():
            sock.close()
        elif self.daemon:
            self.tell(sock, ["busy", str(credentials(self.daemon)[0])])
            sock.close()
        else:
            self.daemon, self.unsent = sock, {}
            self.tell(sock, ["keeper", str(VERSION), str(os.getpid())])

    def tell(self, sock: socket.socket, words: list[str], *fds: int) -> bool:
        try:
            send(sock, words, list(fds))
        except OSError as error:
            if error.errno == errno.ETOOMANYREFS:
                self.back_off()
            return False
        return True

    def obey(self) -> None:
        while self.daemon:
            try:
                words, fds, _ = receive(self.daemon)
            except BlockingIOError:
                return
            match words:
                case []:
                    self.daemon.close()
                    self.daemon = None
                case ["listen", *names]:
                    self.listen(self.daemon, [from_word(name) for name in names])
                case ["listener", name] if fds and from_word(name) not in self.listeners:
                    self.listeners[from_word(name)] = socket.socket(fileno=fds.pop())
                    self.listeners[from_word(name)].setblocking(False)
                case ["keep", key] if fds:
                    sock = socket.socket(fileno=fds.pop(0))
                    self.hold(key, Held(sock, fds.pop() if fds else None, returning=True))
                case ["release", key]:
                    self.release(key)
                case ["again", key] if key in self.held:
                    self.unsent[key] = None
            for fd in fds:
                os.close(fd)

    def listen(self, daemon: socket.socket, names: list[str]) -> None:
        for name in list(self.listeners):
            if name not in names or (name[0] != "\0" and not os.path.exists(name)):
                self.unbind(name)
        if (
            names and not self.permanent
        ):  # with no names, the next daemon can still find the programs here
            for name in self.controls.keys() - names:
                self.controls.pop(name).close()
        for name in names:
            try:
                self.bind(name)
            except OSError as error:
                self.tell(daemon, ["failed", to_word(name), str(error.errno)])
                return
            self.tell(daemon, ["listener", to_word(name)], self.listeners[name].fileno())
        self.tell(daemon, ["ready"])
        self.unsent = dict.fromkeys(self.held)

    def bind(self, name: str) -> None:
        if name not in self.listeners:
            self.listeners[name] = listen(name, 0o666)
        if not self.permanent and name not in self.controls:
            self.controls[name] = listen(control_name(name), 0o600, socket.SOCK_SEQPACKET)

    def unbind(self, name: str) -> None:
        """Closing a listener would abort the programs in its backlog, so it first refuses new ones and takes those."""
        listener = self.listeners.pop(name)
        if (
            self.daemon and self.terminating and not self.holds_programs
        ):  # the daemon holds it, for our successor
            listener.close()
            return
        if (
            name[0] != "\0"
            and os.access(name, os.F_OK)
            and os.access(os.path.dirname(name), os.W_OK)
        ):
            os.unlink(name)
        listener.shutdown(socket.SHUT_RD)
        self.closing.append(listener)
        self.take_runtimes()

    def release(self, key: str) -> None:
        self.unsent.pop(key, None)
        if held := self.held.pop(key, None):
            self.held_by_user[held.uid] -= 1
            held.close()

    def hand_over(self) -> None:
        for key in list(self.unsent):
            held = self.held[key]
            if not self.daemon or not self.tell(
                self.daemon, ["runtime", key, str(int(held.returning))], *held.fds()
            ):
                return
            held.returning = True
            del self.unsent[key]


def main(arguments: list[str]) -> None:
    for ignored in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
        signal.signal(ignored, signal.SIG_IGN)
    raise_descriptor_limit()
    match arguments:
        case ["--detach", fd]:
            if os.fork():
                os._exit(0)
            keeper = Keeper(None)
            keeper.greet(socket.socket(fileno=int(fd)))
        case ["--control", path]:
            keeper = Keeper(listen(path, 0o600, socket.SOCK_SEQPACKET))
        case _:
            sys.exit(__doc__)
    keeper.run()


if __name__ == "__main__":
    main(sys.argv[1:])
