"""The note that says how many of an ONNX network's inferences have nodes, or why none has."""

from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.runtime import Runtime


class Coverage:
    """One network's note, in one process.

    A network may have several sessions: `set_providers` makes another, and past the limit on names
    several models share one network.
    """

    def __init__(self, runtime: Runtime, network_name: str) -> None:
        self._runtime = runtime
        self._name = network_name
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child has none of its parent's inferences."""
        self._covered = 0
        self._lock = thread.RLock()

    def keep_back(self) -> None:
        self._tell(
            "its first inferences are kept back for a few seconds, until their nodes can "
            "be taken. If this note stays, the program was killed and they are lost"
        )

    def add(self, covered: int, why_none: str) -> None:
        """Takes the number of one session's inferences that have nodes."""
        with self._lock:
            self._covered += covered
            if not self._covered:
                self._tell(f"it has no nodes, because {why_none}")
                return
            inferences = "1 inference" if self._covered == 1 else f"{self._covered} inferences"
            self._tell(
                f"its nodes cover {inferences} at the session's start, slowed by ONNX Runtime's "
                "profiling. Later inferences run at full speed and have no nodes, so a timeline "
                "that begins later shows none"
            )

    def _tell(self, text: str) -> None:
        self._runtime.note(f"nodes of {self._name}", f"{self._name}: {text}.", inherited=False)
