"""What both readers say of a profile: whose it is, what it lacks, and what is lost."""

from collections.abc import Iterator

from profiling_daemon.analysis.model import Culprit, Finding, Loss, Note, RuntimeEnd, Topic
from profiling_daemon.quantities import format_duration
from protocol.extension import RuntimeInfo

BROKEN_OFF = "the profile is cut short, or other text interrupts it"


def profile_runtime(framework: str, number: int, pid: int = 0) -> RuntimeInfo:
    """The runtime that stands for a file's n-th profile. A pid of 0 is not known."""
    name = framework if number == 1 else f"{framework} {number}"
    return RuntimeInfo(number, pid, name=name, process=name, software="JSON profile")


class Remarks:
    """Gathers one profile's notes and losses."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.losses: list[str] = []
        self._preparation: list[Note] = []

    def note_preparation(self, steps: dict[str, int]) -> None:
        """Says how many nanoseconds each step before the first inference took."""
        took = [f"{step} took {format_duration(ns)}" for step, ns in steps.items() if ns]
        if took:
            text = f"before the first inference, {' and '.join(took)}."
            self._preparation.append(Note(Topic.PREPARATION, text))

    def findings(self, runtime: RuntimeInfo, records: int) -> Iterator[Finding]:
        """The findings that end a runtime."""
        for cause in self.losses:
            yield Loss(Culprit.FILE, cause, runtime, times=[0])
        notes = (*self._preparation, *(Note(Topic.PROFILE, text) for text in self.notes))
        yield RuntimeEnd(runtime, records=records, notes=notes)
