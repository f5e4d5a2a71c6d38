"""Recognises the inferences of Arm NN's asynchronous `Execute`, whose times mean nothing.

It ends each inference before any layer runs, and never sends the layers. So the end follows the start directly, in one
packet, with no GUIDs spent between the two. An inference whose layers were lost has a hole there instead.
"""

from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.pipe.columns import Ints, Records
from profiling_daemon.analysis.pipe.names import Names
from protocol.timeline import Link

CAUSE = (
    "the program uses Arm NN's asynchronous Execute, which ends each inference before its layers run and sends none "
    "of them, so no latency is shown for those inferences. EnqueueWorkload is timed properly"
)
_GUIDS_OF_EXECUTION = 8


@dataclass(frozen=True, slots=True)
class Untimed:
    """Asynchronous inferences, in the order in which they were sent."""

    guid: Ints
    end_at: Ints  # the place of each one's last record in the batch
    next_guid: Ints  # the first of the GUIDs that its layers took


class AsynchronousInferences:
    """For one Arm NN runtime."""

    def __init__(self) -> None:
        self._seen = False

    def find(self, records: Records, names: Names) -> Untimed:
        labels = records.links[Link.LABEL]
        inferences = labels.head[
            (labels.tail == names.word("inference")) & (labels.attribute == names.word("type"))
        ]
        links = records.links[Link.EXECUTION]
        adjacent = np.diff(links.at) == records.marked_event_words
        starts = np.flatnonzero(adjacent & (links.head[1:] == links.head[:-1]))
        starts = starts[np.isin(links.head[starts], inferences)]
        starts = starts[np.isin(links.attribute[starts], names.classes("start_of_life"))]
        ends = starts[np.isin(links.attribute[starts + 1], names.classes("end_of_life"))] + 1
        if (
            not self._seen
        ):  # afterwards, GUIDs between a start and its end are taken to be another thread's
            ends = ends[
                np.logical_or.accumulate(
                    links.guid[ends] - links.guid[ends - 1] < _GUIDS_OF_EXECUTION
                )
            ]
            self._seen = bool(len(ends))
        return Untimed(links.head[ends], links.at[ends], links.guid[ends] + 1)
