"""The two ends of a PIPE conversation, as state machines with no I/O and no clock."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from protocol import packets as p
from protocol.codec import decode, encode, packet_name
from protocol.directory import OLD_ARMNN
from protocol.errors import CallerError, PeerError, UnsupportedError
from protocol.framing import MAX_PACKET_SIZE, Frame, Framer, TimelineRun
from protocol.layouts import RELATIONSHIP
from protocol.packets import ByteOrder, Packet


class State(Enum):
    NEW = auto()
    INTRODUCED = auto()  # the target has sent its metadata
    ACTIVE = auto()  # the host has acknowledged it


# Both ends follow this table, whichever of them sent the packet. Any other packet leaves the state
# as it is.
_TRANSITIONS: dict[tuple[State, type[Packet]], State] = {
    (State.NEW, p.Metadata): State.INTRODUCED,
    (State.INTRODUCED, p.Metadata): State.INTRODUCED,
    (State.INTRODUCED, p.Acknowledgement): State.ACTIVE,
}
_FROM_HOST = (
    p.Acknowledgement,
    p.DirectoryRequest,
    p.JobSelection,
    p.ActivateTimeline,
    p.DeactivateTimeline,
)
_FROM_TARGET = (
    p.Metadata,
    p.CounterDirectory,
    p.TimelineDirectory,
    p.TimelineMessages,
    p.PeriodicCapture,
    p.PreJobCapture,
    p.PostJobCapture,
)


@dataclass(frozen=True, slots=True)
class Malformed:
    """A packet was skipped. The stream goes on."""

    header: int
    cause: str

    def __str__(self) -> str:
        return f"malformed {packet_name(self.header)}: {self.cause}"


Received = Packet | TimelineRun | Malformed


class _Connection:
    _sends: tuple[type[Packet], ...]
    _receives: tuple[type[Packet], ...]

    def __init__(self, order: ByteOrder | None, limit: int) -> None:
        self.state = State.NEW
        self.framer = Framer(order, limit)

    @property
    def order(self) -> ByteOrder:
        return self.framer.order or "<"

    def receive(self, data: bytes) -> Iterator[Received]:
        """Yields what `data` completes.

        Raises `PeerError` where the stream can no longer be followed.
        """
        for frame in self.framer.feed(data):
            yield self.interpret(frame)

    def interpret(self, frame: Frame | TimelineRun) -> Received:
        """The second half of `receive`, for callers that also want the bytes from `framer`."""
        if isinstance(frame, TimelineRun):
            return frame
        try:
            packet = decode(frame.header, frame.body, self.order)
            if isinstance(packet, self._sends):
                raise PeerError("it may only travel the other way")
        except PeerError as error:
            malformed = Malformed(frame.header, str(error))
            if isinstance(error, UnsupportedError):
                raise
            if self.state is State.NEW:
                raise PeerError(str(malformed)) from None
            return malformed
        self._check(packet)
        return packet

    def send(self, packet: Packet) -> bytes:
        """The bytes to write, in one piece.

        Raises `CallerError` if this end may not send the packet now.
        """
        name = type(packet).__name__
        if isinstance(packet, self._receives):
            raise CallerError(f"a {type(self).__name__.lower()} does not send {name}")
        if self.state is not State.ACTIVE and (self.state, type(packet)) not in _TRANSITIONS:
            raise CallerError(f"{name} cannot be sent before the handshake is complete")
        data = encode(packet, self.order)
        self._advance(packet)
        return data

    def _check(self, packet: Packet) -> None:
        self._advance(packet)

    def _advance(self, packet: Packet) -> None:
        if self.state is not State.ACTIVE:
            self.state = _TRANSITIONS.get((self.state, type(packet)), self.state)


class Host(_Connection):
    """The controlling end.

    It takes a target's packets with or without an acknowledgement, so it reads files too.
    """

    _sends = _FROM_HOST
    _receives = _FROM_TARGET

    def __init__(self, limit: int = MAX_PACKET_SIZE) -> None:
        super().__init__(None, limit)
        self.metadata: p.Metadata | None = None

    def _check(self, packet: Packet) -> None:
        if isinstance(packet, p.Metadata):
            self.metadata = packet
            if packet.version >> 22 != p.VERSION >> 22:
                raise UnsupportedError(
                    f"PIPE version {packet.version >> 22} is unsupported; only version 1 is known"
                )
        # Before refusing 20.02, so that it can still be acknowledged and need not wait.
        self._advance(packet)
        if isinstance(packet, p.Metadata) and packet.software == "Armnn 20.02":
            raise UnsupportedError(OLD_ARMNN)
        if isinstance(packet, p.TimelineDirectory):
            declared = {message.id: message.argument_types for message in packet.messages}
            if declared.get(RELATIONSHIP.id) == "Ippp":
                raise UnsupportedError(OLD_ARMNN)
            if packet.pointer_size != 8 or any(
                declared.get(known.id, known.argument_types) != known.argument_types
                for known in p.STANDARD_MESSAGES
            ):
                raise UnsupportedError(
                    "the timeline directory declares records of an unknown layout"
                )


class Target(_Connection):
    """The profiled end, whose byte order holds in both directions."""

    _sends = _FROM_TARGET
    _receives = _FROM_HOST

    def __init__(self, order: ByteOrder = "<", limit: int = MAX_PACKET_SIZE) -> None:
        super().__init__(order, limit)

    def interpret(self, frame: Frame | TimelineRun) -> Received:
        if isinstance(frame, TimelineRun):
            return Malformed(p.Header.TIMELINE_MESSAGES, "it may only travel the other way")
        return super().interpret(frame)
