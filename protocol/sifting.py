"""Which timeline packets may declare structure, so that only those need be decoded.

Nearly every packet holds executions only, and decoding them all is too slow for the daemon and for
the reader alike. Both pick packets by the rule here.

A producer with `Ability.MARKS` starts each such packet with `vocabulary.DECLARATIONS`.

Arm NN and the first release of our library mark nothing. In their streams a *trigger* is a timeline
directory, or a packet that gives an entity the type `layer` or `network`. The end of a structure
may hold no trigger, so the packets behind one are picked too: the next few whatever they hold, and
many more if they hold no event, since another thread's inferences may lie between.

    distance from the trigger   0 ... 63    64 ... 2047    2048 ...
    with an event               picked      skipped        skipped
    with none                   picked      picked         skipped
"""

import struct
from typing import Any

from protocol.framing import TimelineRun
from protocol.packets import HEADER_SIZE, ByteOrder
from protocol.structure import Structure
from protocol.timeline import encode_record
from protocol.vocabulary import DECLARATIONS, Word

NEAR_PACKETS = 64
FAR_PACKETS = 2048

_LAYER_LABEL = Word.LAYER.encode() + bytes(3)  # the text as it stands in a label, with its padding
_MARKS = {"<": encode_record(DECLARATIONS, "<"), ">": encode_record(DECLARATIONS, ">")}


def is_marked(packet: bytes, order: ByteOrder = "<") -> bool:
    """Whether a whole packet, header included, starts with the mark."""
    return packet.startswith(_MARKS[order], HEADER_SIZE)


def may_declare(distance: Any, eventless: Any) -> Any:
    """The rule for unmarked packets. Takes an int and a bool, or a NumPy array of each."""
    return (distance < NEAR_PACKETS) | ((distance < FAR_PACKETS) & eventless)


class Sifter:
    """Applies the rule to one producer's packets without decoding them.

    It searches for GUIDs, which it takes from `structure`. Until `knows_vocabulary`, the caller
    must read each picked packet into the structure and call `learn` before it offers the next.
    """

    def __init__(self, structure: Structure, order: ByteOrder, marked: bool) -> None:
        self._structure = structure
        self._order: ByteOrder = order
        self._marked = marked
        self._distance = FAR_PACKETS  # of the next packet from the last trigger
        self._executing = False  # an event has come since that trigger's near packets
        self._triggers = [_MARKS[order] if marked else _LAYER_LABEL]
        self._event_classes: list[bytes] = []

    @property
    def knows_vocabulary(self) -> bool:
        return self._marked or Word.INFERENCE in self._structure.words

    @property
    def expects_structure(self) -> bool:
        """Whether a structure has begun, and executions have not yet taken over from it."""
        return self._distance < FAR_PACKETS and not self._executing

    def begin(self) -> None:
        """Takes note of a timeline directory."""
        if not self._marked:
            self._trigger()

    def learn(self) -> None:
        """Takes the GUIDs to search for from the structure."""
        if self._marked:
            return
        words = self._structure.words
        guid = struct.Struct(self._order + "Q").pack
        if Word.LAYER in words and Word.TYPE in words:
            # A label link ends with its tail and its attribute.
            kinds = [words[kind] for kind in (Word.LAYER, Word.NETWORK) if kind in words]
            self._triggers = [guid(kind) + guid(words[Word.TYPE]) for kind in kinds]
        if not self._event_classes:
            lifetimes = (words.get(Word.START_OF_LIFE), words.get(Word.END_OF_LIFE))
            classes = self._structure.event_classes.items()
            found = [guid(event_class) for event_class, name in classes if name in lifetimes]
            self._event_classes = found[: len(lifetimes)]

    def declares(self, data: bytes) -> bool:
        """Whether any bytes, framed or not, seem to hold a trigger or a mark."""
        return _holds_any(data, self._triggers)

    def declares_layer(self, data: bytes) -> bool:
        return _holds_any(data, self._triggers[:1])

    def may_pick_from(self, run: TimelineRun) -> bool:
        """A quick test of many packets. If it fails, they need not be offered to `picks`."""
        return self._distance < FAR_PACKETS or self.declares(run.data)

    def picks(self, packet: bytes) -> bool:
        """Whether the stream's next packet, header included, may declare structure."""
        if self._marked:
            return is_marked(packet, self._order)
        if self.declares(packet):
            self._trigger()
        distance = self._distance
        if distance >= FAR_PACKETS:
            return False
        self._distance += 1
        if may_declare(distance, not _holds_any(packet, self._event_classes)):
            return True
        self._executing = True
        return False

    def _trigger(self) -> None:
        self._distance = 0
        self._executing = False


def _holds_any(data: bytes, needles: list[bytes]) -> bool:
    """For short needles, `rfind` is three times as fast as `in`."""
    return any(data.rfind(needle) >= 0 for needle in needles)
