"""Both ends of PIPE on real sockets, with the test in charge of every byte."""

import socket
import time
from collections import Counter, deque

import protocol as p
from protocol import extension as x
from protocol.framing import MAX_DAEMON_PACKET_SIZE
from tests.recorded import recording
from tests.waiting import TIMEOUT


def directory(*names, category="test", **fields):
    counters = tuple(p.CounterRecord(uid, uid, name, **fields) for uid, name in enumerate(names))
    return p.CounterDirectory(categories=(p.Category(category, counters),))


def packets_of(name):
    """A recording's packets, as bytes."""
    frames = p.Host().framer.feed(recording(name))
    return [data for f in frames for data in (f.packets() if isinstance(f, p.TimelineRun) else [f.data])]


class _Peer:
    def __init__(self, path, connection):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT)
        self.sock.connect(str(path))
        self.received = []
        self._connection = connection
        self._unread = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def send(self, *packets):
        order = self._connection.order
        self.sock.sendall(b"".join(each if isinstance(each, bytes) else p.encode(each, order) for each in packets))

    def take(self, data):
        self._unread += self._connection.receive(data)

    def next(self):
        """None once the other end has closed."""
        while not self._unread:
            if not (data := self.sock.recv(1 << 20)):
                return None
            self.take(data)
        self.received.append(self._unread.popleft())
        return self.received[-1]

    def expect(self, kind, test=lambda _: True):
        """Reads up to the next such packet."""
        while not (isinstance(packet := self.next(), kind) and test(packet)):
            assert packet is not None, f"the connection closed after {self.received[-3:]}"
        return packet

    def rest(self):
        return list(iter(self.next, None))

    def all(self, kind):
        return [packet for packet in self.received if isinstance(packet, kind)]

    @property
    def closed(self):
        """Whether the other end has closed, without reading anything."""
        try:
            self.sock.send(b"")
        except ConnectionError:
            return True
        return False


class FakeRuntime(_Peer):
    """With no `process`, it says nothing at all."""

    def __init__(self, path, *counters, process="fake", order="<", **metadata):
        super().__init__(path, p.Target(order))
        if process:
            self.send(p.Metadata(1, process, **metadata))
            self.expect(p.Acknowledgement)
            self.send(directory(*counters))

    def selected(self):
        return self.expect(p.PeriodicSelection, lambda selection: selection.uids)

    def count(self, *values):
        self.send(p.PeriodicCapture(time.monotonic_ns(), tuple(enumerate(values))))


class RawClient(_Peer):
    def __init__(self, path, *commands, scope=None):
        super().__init__(path, p.Host(MAX_DAEMON_PACKET_SIZE))
        if scope:
            self.send(scope)
        self.send(p.Acknowledgement(), *commands)

    def sync(self):
        """Reads all that the daemon has for it."""
        self.send(x.StatusRequest(), x.SyncRequest())
        self.expect(x.Status)
        self.expect(x.Clock)

    def sums(self):
        """Of every counter so far, by name."""
        names, sums = {}, Counter()
        for packet in self.received:
            if isinstance(packet, p.CounterDirectory):
                names = {uid: counter.name for counter in packet.counters for uid in counter.uids}
            elif isinstance(packet, p.PeriodicCapture):
                for uid, value in packet.values:
                    sums[names[uid]] += value
        return sums

    def read_until(self, name, total):
        while self.sums()[name] < total:
            self.expect(p.PeriodicCapture)
        return self.sums()[name]

    def timeline_bytes(self):
        """Of what flowed, without structure that was said again."""
        total, remembered = 0, False
        for packet in self.received:
            if isinstance(packet, x.Source):
                remembered = packet.remembered
            elif isinstance(packet, p.TimelineRun | p.TimelineDirectory) and not remembered:
                total += len(packet.data if isinstance(packet, p.TimelineRun) else p.encode(packet))
        return total
