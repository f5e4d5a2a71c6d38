"""Recognises the inferences of Arm NN's asynchronous `Execute`, whose times mean nothing.

It ends each inference before any layer runs, and never sends the layers. So the end follows the
start directly, in one packet, with no GUIDs spent between the two. An inference whose layers were
lost has a hole there instead:

    asynchronous   start (GUID 4)   end (GUID 6)
    layers lost    start (GUID 4)   end (GUID 70)
"""

from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import Ints
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.records import Records
from profiling_daemon.analysis.pipe.tables import Rows, is_among
from protocol.layouts import EVENT, RELATIONSHIP
from protocol.timeline import Link
from protocol.vocabulary import Word

CAUSE = (
    "the program uses Arm NN's asynchronous Execute, which ends each inference before its layers "
    "run and sends none of them, so no latency is shown for those inferences. EnqueueWorkload is "
    "timed properly"
)
_GUIDS_OF_EXECUTION = 8


@dataclass
class UntimedInferences(Rows):
    """Asynchronous inferences, in the order in which they were sent."""

    guid: Ints
    end_at: Ints  # the place of each one's last record in the batch
    next_guid: Ints  # the first of the GUIDs that its layers took


class AsynchronousFinder:
    """Watches one Arm NN runtime."""

    def __init__(self, declarations: KnownDeclarations) -> None:
        self._declarations = declarations
        self._found_one = False

    def find(self, records: Records) -> UntimedInferences:
        declarations = self._declarations
        labels = records.links[Link.LABEL]
        is_type = labels.attribute == declarations.word(Word.TYPE)
        inferences = labels.head[is_type & (labels.tail == declarations.word(Word.INFERENCE))]

        # Pairs of one entity's execution links, with nothing but an event between them.
        links = records.links[Link.EXECUTION]
        adjacent = np.diff(links.at) == records.words_of(RELATIONSHIP) + records.words_of(EVENT)
        rows = np.flatnonzero(adjacent & (links.head[1:] == links.head[:-1]))
        rows = rows[is_among(links.head[rows], inferences)]
        starts = links[rows]
        ends = links[rows + 1]
        untimed = is_among(starts.attribute, declarations.event_classes(Word.START_OF_LIFE))
        untimed &= is_among(ends.attribute, declarations.event_classes(Word.END_OF_LIFE))

        # Once one is found, GUIDs between a start and its end are taken to be another thread's.
        if not self._found_one:
            is_certain = untimed & (ends.guid - starts.guid < _GUIDS_OF_EXECUTION)
            untimed &= np.logical_or.accumulate(is_certain)
            self._found_one = bool(untimed.any())
        ends = ends[untimed]
        return UntimedInferences(guid=ends.head, end_at=ends.at, next_guid=ends.guid + 1)
