"""Holds every runtime's socket open, because Arm NN aborts when its socket closes.

A daemon may crash, or be upgraded, and that must not end the programs that it profiles. So this
small process owns the listening sockets. It accepts each connection, keeps it without ever reading
or writing, and sends the daemon a copy. A daemon that starts later is sent all of them again.

The two exchange words and descriptors on a control socket. `docs/design.md` lists the verbs.

    keeper: keeper 1 4242 sync       its version, its pid, and the optional verbs that it knows
    daemon: listen NAME
    keeper: listener NAME            with a copy of the listening socket
    keeper: ready
    keeper: runtime KEY 0            with the socket of a program that has connected
    daemon: keep KEY                 with that socket, and the journal to hold beside it
    daemon: release KEY              the program has left

This is one file on the standard library alone, so that it runs as a script, stays small, and goes
on working while the package is replaced.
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
from typing import NamedTuple

# Of the hand-over. Both sides ignore verbs that they do not know, so a new verb needs no new one.
VERSION = 1
IDLE_SECONDS = 5  # with no daemon, after which the runtime sockets' names are given back
_BACK_OFF_SECONDS = 0.2
_SPARE_DESCRIPTORS = 8
_ACCEPTS_PER_TURN = 64  # so that a flood of connections does not starve the daemon
_LARGEST_BACKLOG = 2**31 - 1  # the kernel cuts it down to its own limit
_LARGEST_MESSAGE = 1 << 16
_MOST_DESCRIPTORS = 2  # in a message: a socket and its journal
_ONLY_HANG_UPS = 0  # an event mask; poll and epoll report a hang-up without being asked
_USAGE = "usage: keeper.py --detach FD (as the daemon starts it), or keeper.py --control PATH"


class Credentials(NamedTuple):
    pid: int  # 0 if the peer's pid namespace is hidden from ours
    uid: int


class Message(NamedTuple):
    words: list[str]  # none means that the peer has gone
    fds: list[int]  # which the receiver must close or keep
    complete: bool  # False if the receiver had no room for all the descriptors


def control_name(listener: str) -> str:
    """Returns the name at which this user's daemons find the keeper of a runtime socket."""
    return f"\0profiling-daemon-keeper-{os.geteuid()}-{zlib.crc32(os.fsencode(listener)):08x}"


def credentials(sock: socket.socket) -> Credentials:
    """Returns who is at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return Credentials(pid, uid)


def key_of(sock: socket.socket) -> str:
    """Returns a name for a socket that is the same in every process that holds it."""
    return str(os.fstat(sock.fileno()).st_ino)


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connections_per_user() -> int:
    """Returns one user's share: a quarter of our descriptors, at two for each connection."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft // 4 // 2


@contextlib.contextmanager
def spare_descriptors() -> Iterator[None]:
    """Sets some descriptors aside, so that a crowd of runtimes cannot lock the next daemon out.

    Raises `OSError` if too few are left.
    """
    with contextlib.ExitStack() as spares:
        for _ in range(_SPARE_DESCRIPTORS):
            spares.callback(os.close, os.dup(0))
        yield


def _is_path(name: str) -> bool:
    """Whether a socket's name is a file, rather than abstract."""
    return not name.startswith("\0")


def _remove_if_dead(path: str) -> None:
    """Removes a socket's file if the process that bound it has gone."""
    if not os.path.exists(path) or not stat.S_ISSOCK(os.stat(path).st_mode):
        return
    # The probe is of another type than any listener, so a live one does not notice it.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def listen(name: str, mode: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Binds a Unix socket with the largest backlog, in place of a file that a dead process left."""
    if _is_path(name):
        _remove_if_dead(name)
    sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    umask = os.umask(0o777 & ~mode)
    try:
        sock.bind(name)
        sock.listen(_LARGEST_BACKLOG)
    except OSError:
        sock.close()
        raise
    finally:
        os.umask(umask)
    return sock


def _accept(listener: socket.socket) -> socket.socket | None:
    """Returns the next connection, or None if the backlog is empty."""
    try:
        sock, _ = listener.accept()
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EINVAL):  # the second, after a shutdown
            return None
        raise
    return sock


def send(channel: socket.socket, words: list[str], fds: list[int]) -> None:
    socket.send_fds(channel, [" ".join(words).encode()], fds)


def receive(channel: socket.socket) -> Message:
    try:
        data, fds, flags, _ = socket.recv_fds(channel, _LARGEST_MESSAGE, _MOST_DESCRIPTORS)
    except ConnectionResetError:  # reported ahead of the messages that the peer sent before it died
        return receive(channel)
    for fd in fds:
        os.set_inheritable(fd, False)
    return Message(data.decode().split(), fds, complete=not flags & socket.MSG_CTRUNC)


def close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


def to_word(name: str) -> str:
    """Encodes a socket's name, which may hold spaces and NULs, as one word of a message."""
    return os.fsencode(name).hex()


def from_word(word: str) -> str:
    return os.fsdecode(bytes.fromhex(word))


class KeptSocket:
    """A runtime's connection, and what the keeper holds beside it."""

    def __init__(
        self, sock: socket.socket, journal: int | None = None, returning: bool = False
    ) -> None:
        self.sock = sock
        self.uid = credentials(sock).uid
        self.journal = journal  # a file in memory, which only daemons read and write
        self.returning = returning  # whether a daemon has had it

    def fds(self) -> list[int]:
        if self.journal is None:
            return [self.sock.fileno()]
        return [self.sock.fileno(), self.journal]

    def close(self) -> None:
        self.sock.close()
        if self.journal is not None:
            os.close(self.journal)


class WaitingRoom:
    """A child process that holds connections past their user's share, until the keeper has room.

    Closing them would abort Arm NN, and leaving them in the backlog would block everyone behind
    them. A child has descriptors of its own. It answers each question before it is asked the next,
    so a socket is never dropped on the way.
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
        """Gives the room a copy of a socket. Returns False if it is full, or has gone."""
        return self._ask("put", [sock.fileno()]).words == ["held"]

    def take(self) -> socket.socket | None:
        """Takes out the socket that has waited longest, or returns None if none is left.

        Raises `OSError` if it cannot be had now.
        """
        os.close(os.dup(0))  # a socket that arrives with no descriptor free would be closed
        answer = self._ask("take", [])
        if answer.words == ["later"]:
            raise BlockingIOError
        return socket.socket(fileno=answer.fds[0]) if answer.fds else None

    def _ask(self, verb: str, fds: list[int]) -> Message:
        try:
            send(self.channel, [verb], fds)
        except ConnectionError:
            return Message([], [], complete=True)
        return receive(self.channel)


def _run_waiting_room(channel: socket.socket) -> None:
    """Serves the keeper until it has closed the channel, and every connection has hung up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    # Close all that was inherited, but for the standard streams and the channel.
    highest_fd = max(map(int, os.listdir("/proc/self/fd")))
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, highest_fd + 1)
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
            poller.register(fds[0], _ONLY_HANG_UPS)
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
    """Accepts runtimes, keeps their sockets, and hands copies to one daemon at a time.

    A keeper that is given a `control` socket is *permanent*: something else, such as systemd,
    started it, and it stays until SIGTERM. Any other leaves once it is of no more use. Neither
    leaves while it keeps a program.
    """

    def __init__(self, control: socket.socket | None) -> None:
        self.permanent = control is not None
        self.terminating = False
        self.back_off_until = 0.0  # descriptors ran out, so nothing is accepted or sent till then

        # Listening sockets. Both tables go by the runtime socket's name.
        self.listeners: dict[str, socket.socket] = {}
        self.controls = {"": control} if control else {}
        self.closing: list[socket.socket] = []  # they refuse newcomers, but may have a backlog

        # Runtimes.
        self.kept: dict[str, KeptSocket] = {}  # by key
        self.kept_by_user: Counter[int] = Counter()
        self.share = connections_per_user()
        self.waiting_rooms: dict[int, list[WaitingRoom]] = {}  # by uid

        # The daemon, and what it has yet to be sent.
        self.daemon: socket.socket | None = None
        self.unsent: dict[str, None] = {}  # keys, as an ordered set
        self.syncs_asked = 0  # `sync` requests that wait for the backlogs to be emptied
        self.syncs_due = 0  # those that wait only for `unsent` to be

    @property
    def keeps_programs(self) -> bool:
        return bool(self.kept or self.closing or self.waiting_rooms)

    # The loop

    def run(self) -> None:
        signal_reader, signal_writer = socket.socketpair()
        signal_writer.setblocking(False)
        signal.set_wakeup_fd(signal_writer.fileno())
        signal.signal(signal.SIGTERM, self.on_sigterm)
        unbind_at: float | None = None  # unless a daemon comes first
        while True:
            now = time.monotonic()
            wanted = self.permanent or self.daemon is not None
            if wanted or not self.listeners:
                unbind_at = None
            elif unbind_at is None:
                unbind_at = now + IDLE_SECONDS
            idle_too_long = unbind_at is not None and now >= unbind_at
            if idle_too_long or (self.terminating and not self.keeps_programs):
                for name in list(self.listeners):
                    self.unbind(name)
            is_empty = not self.keeps_programs and not self.listeners
            if is_empty and (self.terminating or not wanted):
                return
            wake_at = self.back_off_until if now < self.back_off_until else unbind_at
            self.wait(signal_reader, None if wake_at is None else max(0, wake_at - now))
            self.work()

    def on_sigterm(self, *_: object) -> None:
        self.terminating = True

    def wait(self, signal_reader: socket.socket, seconds: float | None) -> None:
        """Sleeps until there may be work, and releases the runtimes that have hung up."""
        backing_off = time.monotonic() < self.back_off_until
        poller = select.poll()
        poller.register(signal_reader, select.POLLIN)
        if not backing_off:
            for sock in (*self.listeners.values(), *self.closing, *self.controls.values()):
                poller.register(sock, select.POLLIN)
        keys_by_fd: dict[int, str] = {}
        if self.daemon:
            events = select.POLLIN
            if not backing_off and (self.unsent or self.syncs_asked or self.syncs_due):
                events |= select.POLLOUT
            poller.register(self.daemon, events)
        else:  # there is no daemon to say who has left
            keys_by_fd = {kept.sock.fileno(): key for key, kept in self.kept.items()}
            for fd in keys_by_fd:
                poller.register(fd, _ONLY_HANG_UPS)
        for fd, _ in poller.poll(None if seconds is None else seconds * 1000):
            if fd in keys_by_fd:
                self.release(keys_by_fd[fd])
            elif fd == signal_reader.fileno():
                signal_reader.recv(64)

    def work(self) -> None:
        """Does all that can be done without blocking."""
        self.read_commands()
        if self.take_runtimes():
            self.syncs_due += self.syncs_asked
            self.syncs_asked = 0
        self.accept_daemons()
        self.hand_over()

    def back_off(self) -> None:
        self.back_off_until = time.monotonic() + _BACK_OFF_SECONDS

    # Runtimes

    def take_runtimes(self) -> bool:
        """Takes those whose turn has come, then newcomers. Returns whether no backlog is left."""
        emptied = True
        try:
            with spare_descriptors():
                for uid in list(self.waiting_rooms):
                    self.take_from_waiting_rooms(uid)
                for listener in self.listeners.values():
                    if not self.accept_runtimes(listener):
                        emptied = False
                for listener in list(self.closing):
                    if self.accept_runtimes(listener):
                        self.closing.remove(listener)
                        listener.close()
        except OSError:  # out of descriptors: the rest stay where they are
            self.back_off()
            return False
        return emptied and not self.closing

    def accept_runtimes(self, listener: socket.socket) -> bool:
        """Accepts one turn's worth of connections. Returns whether that emptied the backlog."""
        for _ in range(_ACCEPTS_PER_TURN):
            sock = _accept(listener)
            if not sock:
                return True
            uid = credentials(sock).uid
            if self.kept_by_user[uid] >= self.share and self.put_in_waiting_room(uid, sock):
                sock.close()  # only our copy
            else:
                self.keep_newcomer(sock)
        return False

    def put_in_waiting_room(self, uid: int, sock: socket.socket) -> bool:
        """Finds or opens a room for the socket. Returns False if that is impossible."""
        try:
            for room in reversed(self.waiting_rooms.get(uid, [])):
                if room.put(sock):
                    return True
            room = WaitingRoom()
            self.waiting_rooms.setdefault(uid, []).append(room)
            return room.put(sock)
        except OSError:
            return False

    def take_from_waiting_rooms(self, uid: int) -> None:
        """Fills a user's share from their rooms, and closes the rooms that are empty."""
        rooms = self.waiting_rooms[uid]
        while rooms and self.kept_by_user[uid] < self.share:
            sock = rooms[0].take()
            if sock:
                self.keep_newcomer(sock)
            else:
                rooms.pop(0).channel.close()
        if not rooms:
            del self.waiting_rooms[uid]

    def keep_newcomer(self, sock: socket.socket) -> None:
        key = key_of(sock)
        self.keep(key, KeptSocket(sock))
        self.unsent[key] = None

    def keep(self, key: str, kept: KeptSocket) -> None:
        self.release(key)  # an earlier copy of it
        self.kept[key] = kept
        self.kept_by_user[kept.uid] += 1

    def release(self, key: str) -> None:
        self.unsent.pop(key, None)
        kept = self.kept.pop(key, None)
        if kept:
            self.kept_by_user[kept.uid] -= 1
            kept.close()

    # The daemon

    def accept_daemons(self) -> None:
        for control in list(self.controls.values()):
            try:
                caller = _accept(control)
            except OSError:
                self.back_off()
                continue
            if caller:
                self.greet(caller)

    def greet(self, caller: socket.socket) -> None:
        """Makes the caller our daemon, unless it is another user's or we have one."""
        self.read_commands()  # a daemon that has just died is no rival
        caller.setblocking(False)
        if credentials(caller).uid != os.geteuid():
            caller.close()
        elif self.daemon:
            self.tell(caller, ["busy", str(credentials(self.daemon).pid)])
            caller.close()
        else:
            self.daemon = caller
            self.unsent = {}
            self.syncs_asked = 0
            self.syncs_due = 0
            self.tell(caller, ["keeper", str(VERSION), str(os.getpid()), "sync"])

    def tell(self, daemon: socket.socket, words: list[str], *fds: int) -> bool:
        """Sends a message without blocking. Returns whether it went."""
        try:
            send(daemon, words, list(fds))
        except OSError as error:
            if error.errno == errno.ETOOMANYREFS:  # too many descriptors are in flight
                self.back_off()
            return False
        return True

    def read_commands(self) -> None:
        """Carries out all that the daemon has sent."""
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
                    self.listen_on(self.daemon, [from_word(name) for name in names])
                case ["listener", name] if fds and from_word(name) not in self.listeners:
                    listener = socket.socket(fileno=fds.pop())
                    listener.setblocking(False)
                    self.listeners[from_word(name)] = listener
                case ["keep", key] if fds:
                    sock = socket.socket(fileno=fds.pop(0))
                    journal = fds.pop() if fds else None
                    self.keep(key, KeptSocket(sock, journal, returning=True))
                case ["release", key]:
                    self.release(key)
                case ["again", key] if key in self.kept:
                    self.unsent[key] = None
                case ["sync"]:
                    self.syncs_asked += 1
            close_all(fds)

    def hand_over(self) -> None:
        """Sends the daemon the runtimes that it lacks, and only then answers its `sync`."""
        if not self.daemon:
            return
        for key in list(self.unsent):
            kept = self.kept[key]
            returning = "1" if kept.returning else "0"
            if not self.tell(self.daemon, ["runtime", key, returning], *kept.fds()):
                return
            kept.returning = True
            del self.unsent[key]
        while self.syncs_due and self.tell(self.daemon, ["synced"]):
            self.syncs_due -= 1

    # Listening sockets

    def listen_on(self, daemon: socket.socket, names: list[str]) -> None:
        """Binds these names and unbinds all others. The daemon is then sent every runtime."""
        for name in list(self.listeners):
            was_deleted = _is_path(name) and not os.path.exists(name)
            if name not in names or was_deleted:
                self.unbind(name)
        # With no names the control sockets stay, so that the next daemon finds the programs here.
        if names and not self.permanent:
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
        self.unsent = dict.fromkeys(self.kept)

    def bind(self, name: str) -> None:
        if name not in self.listeners:
            self.listeners[name] = listen(name, 0o666)
        if not self.permanent and name not in self.controls:
            self.controls[name] = listen(control_name(name), 0o600, socket.SOCK_SEQPACKET)

    def unbind(self, name: str) -> None:
        """Gives a name back.

        Closing a listener would abort the programs in its backlog. So it first refuses new
        connections, and is closed once those have been taken.
        """
        listener = self.listeners.pop(name)
        if self.daemon and self.terminating and not self.keeps_programs:
            listener.close()  # the daemon has a copy, which it passes to our successor
            return
        if _is_path(name) and os.path.exists(name) and os.access(os.path.dirname(name), os.W_OK):
            os.unlink(name)
        listener.shutdown(socket.SHUT_RD)
        self.closing.append(listener)
        self.take_runtimes()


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
            sys.exit(_USAGE)
    keeper.run()


if __name__ == "__main__":
    main(sys.argv[1:])
