"""Chooses what goes into a runtime's journal. `journal.py` has the file's format."""

from typing import Any

from profiling_daemon.daemon.runtimes.events import TimelineNote, TimelineState
from profiling_daemon.daemon.runtimes.journal import SLACK, Journal, note_entry, packet_entry
from profiling_daemon.daemon.runtimes.lifecycle import Lifecycle
from profiling_daemon.daemon.source import TimelineSource
from protocol.packets import CounterDirectory, Metadata, Packet, TimelineDirectory

_DECODED_WEIGHT = 5  # a directory is kept as it came, decoded, and encoded again


def timeline_note(note: dict[str, Any]) -> TimelineNote:
    """Reads what an earlier daemon noted about a timeline. Early releases noted less."""
    return TimelineNote(
        timeline=TimelineState(note.get("timeline", TimelineState.UNTOUCHED)),
        forbidden=note.get("forbidden", False),
        unconfirmed=note.get("unconfirmed", False),
    )


class Notes:
    """What the next daemon must know about one runtime.

    `journal` is None for a plug-in, which ends with its daemon.
    """

    def __init__(
        self,
        journal: Journal | None,
        source: TimelineSource,
        lifecycle: Lifecycle,
        raw_metadata: bytes,
        largest_structure: int,
    ) -> None:
        self._journal = journal
        self._source = source
        self._lifecycle = lifecycle
        self._largest_structure = largest_structure
        self._packets: dict[type, bytes] = {Metadata: raw_metadata}  # the latest of each kind

    @property
    def has_directory(self) -> bool:
        """Whether the runtime has sent a directory of either kind."""
        return CounterDirectory in self._packets or TimelineDirectory in self._packets

    @property
    def memory(self) -> int:
        """An estimate, in bytes, of what the packets cost the daemon."""
        return _DECODED_WEIGHT * sum(map(len, self._packets.values()))

    def is_repeat(self, packet: Packet, raw: bytes) -> bool:
        return self._packets.get(type(packet)) == raw

    def keep_packet(self, packet: Packet, raw: bytes, from_journal: bool) -> None:
        """Keeps a packet in place of the last of its kind."""
        if self.is_repeat(packet, raw):
            return
        self._packets[type(packet)] = raw
        if not from_journal:
            self.append(packet_entry(raw))

    def save_note(self) -> None:
        """Saves who the runtime is, its clock, and the state of its timeline."""
        self.append(self._note_entry())

    def append(self, entries: bytes) -> None:
        if self._journal is None:
            return
        slack = SLACK
        if self._source.expects_structure:
            # A snapshot in the middle of a structure could not say which workloads come next.
            slack += self._largest_structure
        self._journal.append(entries, slack)

    def snapshot(self) -> bytes:
        """Returns entries that say everything so far."""
        packets = b"".join(map(packet_entry, self._packets.values()))
        return self._note_entry() + packets + self._source.restated()

    def _note_entry(self) -> bytes:
        info = self._source.info
        timeline = self._lifecycle.note
        return note_entry(
            {
                "id": info.id,
                "name": info.name,
                "process_key": info.process_key,
                "connected_ns": info.connected_ns,
                "timeline": timeline.timeline,
                "forbidden": timeline.forbidden,
                "unconfirmed": timeline.unconfirmed,
                "clocks": self._source.clock.clocks,
            }
        )
