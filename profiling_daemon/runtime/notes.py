"""What a program wants its clients to know, as one sentence for each topic."""

import contextlib
import itertools

from protocol.extension import MAX_NOTES, RuntimeNote

_CROWDED_OUT = RuntimeNote(
    "profiling_daemon.notes", f"Older notes were dropped, since only {MAX_NOTES} are kept."
)


class NoteBoard:
    """Any thread may use it, and a signal handler too, so it takes no lock."""

    def __init__(self) -> None:
        self.version = 0  # changes with the notes
        self._versions = itertools.count(1)
        self._texts: dict[str, str] = {}  # by topic, oldest first
        self._uninherited: set[str] = set()  # topics
        self._overflowed = False

    def post(self, topic: str, text: str, inherited: bool = True) -> bool:
        """Adds, replaces or withdraws a note, and says whether that changed anything."""
        note = RuntimeNote(topic, text).shortened()
        if inherited or not note.text:
            self._uninherited.discard(note.topic)
        else:
            self._uninherited.add(note.topic)
        if self._texts.get(note.topic, "") == note.text:
            return False
        if note.text:
            self._texts[note.topic] = note.text
        else:
            self._texts.pop(note.topic, None)
        with contextlib.suppress(KeyError):  # another thread has made room
            for oldest in list(self._texts)[:-MAX_NOTES]:
                self._overflowed = True
                self._uninherited.discard(oldest)
                del self._texts[oldest]
        self.version = next(self._versions)
        return True

    def restart_in_child(self) -> None:
        """Withdraws the notes that hold only for the process that forked this one."""
        for topic in list(self._uninherited):
            self.post(topic, "")

    def read(self) -> tuple[RuntimeNote, ...]:
        notes = [RuntimeNote(topic, text) for topic, text in self._texts.copy().items()]
        if self._overflowed:
            notes.append(_CROWDED_OUT)
        return tuple(notes[-MAX_NOTES:])
