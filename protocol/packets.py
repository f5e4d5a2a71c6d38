"""The standard PIPE packets, as values."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from protocol.layouts import LAYOUTS

ByteOrder = Literal["<", ">"]

MAGIC = 0x45495434
VERSION = 1 << 22  # 1.0.0: major in bits 31-22, minor in 21-12, patch in 11-0
HEADER_SIZE = 8
STANDARD_PACKET_SIZE = 4096  # the most that Arm NN sends or reads, header included
MAX_UID = 0xFFFF
MAX_VALUE = 0xFFFF_FFFF


class Header(IntEnum):
    """Word 0 of each standard packet."""

    METADATA = 0x0000_0000
    ACKNOWLEDGEMENT = 0x0001_0000
    COUNTER_DIRECTORY = 0x0002_0000
    DIRECTORY_REQUEST = 0x0003_0000
    PERIODIC_SELECTION = 0x0004_0000
    JOB_SELECTION = 0x0005_0000
    ACTIVATE_TIMELINE = 0x0006_0000
    DEACTIVATE_TIMELINE = 0x0007_0000
    TIMELINE_DIRECTORY = 0x0400_0000
    TIMELINE_MESSAGES = 0x0401_0000
    PERIODIC_CAPTURE = 0x0C00_0000
    PRE_JOB_CAPTURE = 0x0C08_0000
    POST_JOB_CAPTURE = 0x0C09_0000


class CounterClass(IntEnum):
    DELTA = 0
    ABSOLUTE = 1


class Interpolation(IntEnum):
    LINEAR = 0
    STEP = 1


class Packet:
    """The base of every packet."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Metadata(Packet):
    pid: int
    process: str
    info: str = ""
    hardware: str = ""
    software: str = ""
    version: int = VERSION
    max_packet_size: int = STANDARD_PACKET_SIZE
    packet_versions: tuple[tuple[int, int], ...] = tuple(
        (int(header), VERSION) for header in Header
    )


@dataclass(frozen=True, slots=True)
class Acknowledgement(Packet):
    pass


@dataclass(frozen=True, slots=True)
class DirectoryRequest(Packet):
    pass


@dataclass(frozen=True, slots=True)
class Device:
    uid: int
    name: str
    cores: int = 0


@dataclass(frozen=True, slots=True)
class CounterSet:
    uid: int
    name: str
    count: int = 0  # how many of its counters can be active at once


@dataclass(frozen=True, slots=True)
class CounterRecord:
    uid: int
    max_uid: int
    name: str
    description: str = ""
    counter_class: CounterClass = CounterClass.DELTA
    interpolation: Interpolation = Interpolation.LINEAR
    multiplier: float = 1.0
    units: str | None = None
    device: int = 0
    counter_set: int = 0

    @property
    def uids(self) -> range:
        """One uid for each core."""
        return range(self.uid, self.max_uid + 1)


@dataclass(frozen=True, slots=True)
class Category:
    name: str
    counters: tuple[CounterRecord, ...]


@dataclass(frozen=True, slots=True)
class CounterDirectory(Packet):
    devices: tuple[Device, ...] = ()
    counter_sets: tuple[CounterSet, ...] = ()
    categories: tuple[Category, ...] = ()

    @property
    def counters(self) -> list[CounterRecord]:
        return [counter for category in self.categories for counter in category.counters]


@dataclass(frozen=True, slots=True)
class PeriodicSelection(Packet):
    """No uids, or a period of 0, stops sampling."""

    period_us: int = 0
    uids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class JobSelection(Packet):
    object_id: int
    uids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class PeriodicCapture(Packet):
    timestamp: int
    values: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class PreJobCapture(Packet):
    timestamp: int
    object_id: int
    values: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class PostJobCapture(Packet):
    timestamp: int
    object_id: int
    values: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class ActivateTimeline(Packet):
    pass


@dataclass(frozen=True, slots=True)
class DeactivateTimeline(Packet):
    pass


@dataclass(frozen=True, slots=True)
class MessageDeclaration:
    id: int
    name: str
    display_name: str
    argument_types: str
    argument_names: str


STANDARD_MESSAGES = tuple(
    MessageDeclaration(
        layout.id,
        layout.name,
        layout.display_name,
        argument_types="".join(field.type.value for field in layout.arguments),
        argument_names=",".join(field.argument_name for field in layout.arguments),
    )
    for layout in LAYOUTS
)


@dataclass(frozen=True, slots=True)
class TimelineDirectory(Packet):
    thread_id_size: int = 8
    messages: tuple[MessageDeclaration, ...] = STANDARD_MESSAGES
    version: int = 4
    pointer_size: int = 8


@dataclass(frozen=True, slots=True)
class TimelineMessages(Packet):
    """Records, still encoded: `decode_records` needs the timeline directory's thread id size."""

    body: bytes


@dataclass(frozen=True, slots=True)
class UnknownPacket(Packet):
    header: int
    body: bytes
