"""The keeper: holds every runtime's socket open, because Arm NN aborts when its socket closes.

It runs as a script, on the standard library alone, and never reads from or writes to a runtime. `docs/design.md`
describes the hand-over. Usage: `keeper.py --detach FD`, as the daemon starts it, or `keeper.py --control PATH`.
"""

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

VERSION = 1  # of the hand-over. Both sides ignore verbs that they do not know, so adding one needs no new version
IDLE_SECONDS = 5
_RETRY_SECONDS = 0.2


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


def listen(name: str, mode: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Binds a Unix socket with the largest backlog, in place of a file that a dead process left."""
    if name[0] != "\0" and os.path.exists(name) and stat.S_ISSOCK(os.stat(name).st_mode):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:  # of another type, so no listener notices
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
    def __init__(self, sock: socket.socket, journal: int | None = None, returning: bool = False) -> None:
        self.sock = sock
        self.journal = journal  # a file in memory, which only daemons read and write
        self.returning = returning  # a daemon has had it

    def fds(self) -> list[int]:
        return [self.sock.fileno()] + ([] if self.journal is None else [self.journal])

    def close(self) -> None:
        self.sock.close()
        if self.journal is not None:
            os.close(self.journal)


class Keeper:
    def __init__(self, control: socket.socket | None) -> None:
        self.permanent = control is not None
        self.controls = {"": control} if control else {}
        self.listeners: dict[str, socket.socket] = {}
        self.held: dict[str, Held] = {}
        self.daemon: socket.socket | None = None
        self.unsent: dict[str, None] = {}
        self.terminating = False
        self.backoff_until = 0.0

    def run(self) -> None:
        alarm, ring = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        signal.set_wakeup_fd(ring.fileno())
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminating", True))
        deadline: float | None = None
        while True:
            now = time.monotonic()
            if self.held or (not self.terminating and (self.daemon or self.permanent)):
                deadline = None
            elif self.terminating or not self.listeners or now >= (deadline := deadline or now + IDLE_SECONDS):
                if self.retire():
                    return
                continue
            wake = self.backoff_until if now < self.backoff_until else deadline
            if alarm.fileno() in self.step(alarm, None if wake is None else max(0, wake - now)):
                alarm.recv(64)

    def step(self, alarm: socket.socket, timeout: float | None) -> set[int]:
        poller = select.poll()
        backing_off = time.monotonic() < self.backoff_until
        for sock in (alarm, *([] if backing_off else [*self.listeners.values(), *self.controls.values()])):
            poller.register(sock, select.POLLIN)
        if self.daemon:
            poller.register(self.daemon, select.POLLIN | (select.POLLOUT if self.unsent and not backing_off else 0))
        watched = {} if self.daemon else {held.sock.fileno(): key for key, held in self.held.items()}
        for fd in watched:
            poller.register(fd, 0)  # poll always reports a hang-up
        ready = {fd for fd, _ in poller.poll(None if timeout is None else timeout * 1000)}
        for fd in ready & watched.keys():
            self.release(watched[fd])
        self.obey()
        for listener in self.listeners.values():
            self.accept_runtimes(listener)
        for control in list(self.controls.values()):
            if caller := self.accept(control):
                self.greet(caller)
        self.hand_over()
        return ready

    def accept(self, listener: socket.socket) -> socket.socket | None:
        try:
            return listener.accept()[0]
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EINVAL):  # out of descriptors: the backlog holds the rest
                self.backoff_until = time.monotonic() + _RETRY_SECONDS
            return None

    def accept_runtimes(self, listener: socket.socket) -> None:
        # Descriptors are set aside meanwhile, so that a crowd of runtimes cannot lock the next daemon out.
        spares = []
        try:
            for _ in range(8):
                spares.append(os.dup(0))
            while sock := self.accept(listener):
                self.held[key_of(sock)] = Held(sock)
                self.unsent[key_of(sock)] = None
        except OSError:
            self.backoff_until = time.monotonic() + _RETRY_SECONDS
        for spare in spares:
            os.close(spare)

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
                self.backoff_until = time.monotonic() + _RETRY_SECONDS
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
                    self.release(key)
                    self.held[key] = Held(socket.socket(fileno=fds.pop(0)), fds.pop() if fds else None, returning=True)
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
        if control := self.controls.pop(name, None):
            control.close()
        if not self.daemon or not self.terminating:  # or else the daemon holds it too, for our successor
            if name[0] != "\0" and os.access(name, os.F_OK) and os.access(os.path.dirname(name), os.W_OK):
                os.unlink(name)
            listener.shutdown(socket.SHUT_RD)
            self.accept_runtimes(listener)
        listener.close()

    def retire(self) -> bool:
        """False if a program got in at the last moment."""
        names = list(self.listeners)
        for name in names:
            self.unbind(name)
        for name in names if self.held else []:
            try:
                self.bind(name)
            except OSError:  # someone else has it now
                continue
        return not self.held

    def release(self, key: str) -> None:
        self.unsent.pop(key, None)
        if held := self.held.pop(key, None):
            held.close()

    def hand_over(self) -> None:
        for key in list(self.unsent):
            held = self.held[key]
            if not self.daemon or not self.tell(self.daemon, ["runtime", key, str(int(held.returning))], *held.fds()):
                return
            held.returning = True
            del self.unsent[key]


def main(arguments: list[str]) -> None:
    for ignored in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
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
