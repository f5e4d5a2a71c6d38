"""Recognises Arm NN's asynchronous `Execute`, so that the timeline can be turned off in time.

In Arm NN 23.08 that call ends each inference before any layer runs, and then leaks the buffer in
which it records the layers. The 16th inference finds no buffer left, and aborts the program.

Such an *empty* inference fills a packet of its own with seven records, and nothing lies between its
start and its end. A normal inference never looks so, however much is lost or however late we join:
only whole packets go missing, and the packet that starts it goes on with its first execution.
"""

import operator
import struct

from protocol.errors import PeerError
from protocol.framing import TimelineRun
from protocol.layouts import ENTITY
from protocol.packets import HEADER_SIZE, ByteOrder
from protocol.timeline import Entity, Event, Link, Record, Relationship, decode_records

TURNED_OFF = (
    "turned off for good, because the program uses Arm NN's asynchronous Execute, which records "
    "no layers and aborts at the 16th inference under a timeline. "
    "Use EnqueueWorkload to see its inferences"
)
_THREAD_ID_SIZES = {228: 4, 236: 8}  # by the size of an empty inference's packet


def may_hold_empty_inference(data: bytes, order: ByteOrder, thread_id_size: int | None) -> bool:
    """Tests bytes that have not been framed, quickly, for such a packet's length and first word.

    It takes half the time if the size of a thread id is known.
    """
    for size, its_thread_id_size in _THREAD_ID_SIZES.items():
        if thread_id_size in (None, its_thread_id_size):
            opening = struct.pack(order + "II", size - HEADER_SIZE, ENTITY.id)
            if data.rfind(opening) >= 0:
                return True
    return False


def holds_empty_inference(run: TimelineRun, order: ByteOrder) -> bool:
    """Whether one of the packets is an inference with no execution in it."""
    starts = [0, *run.ends]
    sizes = map(operator.sub, run.ends, starts)
    if _THREAD_ID_SIZES.keys().isdisjoint(sizes):
        return False
    for packet in run.packets():
        if len(packet) in _THREAD_ID_SIZES:
            try:
                records = decode_records(packet[HEADER_SIZE:], order, _THREAD_ID_SIZES[len(packet)])
            except PeerError:
                continue
            if _is_empty_inference(records):
                return True
    return False


def _is_empty_inference(records: list[Record]) -> bool:
    """Goes by shape, since the packet that names the vocabulary can be lost.

    A layer's execution has a like shape, with one link more.
    """
    match records:
        case [
            Entity(inference),
            Relationship(Link.LABEL, head=typed),
            Relationship(Link.RETENTION, tail=retained),
            Event(),
            Relationship(Link.EXECUTION, head=started),
            Event(),
            Relationship(Link.EXECUTION, head=ended),
        ]:
            return inference == typed == retained == started == ended
    return False
