"""Decides which runtimes belong to a client that asked for one process, or for its descendants.

A runtime is a descendant if it has the client's token, or if the client is among its ancestors. Its
ancestors cannot be read once it has exited, or from outside its pid namespace. It may then be *in
doubt*: the client is not shown it, since it could be a stranger, and is told that something may be
missing.
"""

import dataclasses
from dataclasses import dataclass

from protocol.extension import Scope

HIDDEN = -1  # in place of the pid of a client that is outside our pid namespace


def local_scope(scope: Scope, peer_pid: int, is_local: bool) -> Scope:
    """Translates a client's pid into our pid namespace.

    `peer_pid` is what the kernel says, and 0 if it cannot.
    """
    if scope.descendants and is_local:
        return dataclasses.replace(scope, pid=peer_pid or HIDDEN)
    return scope


@dataclass(frozen=True, slots=True)
class Lineage:
    """Where a runtime's process came from."""

    pid: int
    uid: int
    ancestors: tuple[int, ...] | None  # None if they could not be read
    run_tokens: tuple[str, ...] = ()
    hidden: bool = False  # it is outside our pid namespace
    # From the parent that it named. Anyone can name any.
    claimed_ancestors: tuple[int, ...] | None = None

    def is_within(self, scope: Scope) -> bool:
        if not scope.descendants:
            return scope.pid == self.pid
        return scope.run_token in self.run_tokens or scope.pid in (self.ancestors or ())

    def is_in_doubt(self, scope: Scope, client_uid: int | None) -> bool:
        """Whether it may be a descendant, though that cannot be shown. TCP clients have no uid."""
        if not scope.descendants or self.is_within(scope) or self.ancestors is not None:
            return False
        if client_uid not in (None, self.uid):
            return False
        if scope.run_token and self.run_tokens:  # it is another run's
            return False
        if self.hidden:  # whatever a process that we can see starts, we can see too
            return scope.pid == HIDDEN
        return self.claimed_ancestors is None or scope.pid in self.claimed_ancestors
