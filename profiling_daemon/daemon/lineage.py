"""Decides which runtimes belong to a client that asked for one process, or for its descendants."""

from dataclasses import dataclass

from protocol.extension import Scope


@dataclass(frozen=True, slots=True)
class Lineage:
    """Where a runtime's process came from."""

    pid: int
    ancestors: tuple[int, ...]

    def is_within(self, scope: Scope) -> bool:
        if scope.descendants:
            return scope.pid in self.ancestors
        return scope.pid == self.pid
