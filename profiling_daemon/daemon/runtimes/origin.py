"""Asks the system about the process behind a runtime's socket.

That process may be gone already, or in another pid namespace.
"""

import contextlib
import os
import select
import socket
from dataclasses import dataclass

from profiling_daemon.address import RUN_VARIABLE
from profiling_daemon.backends.process import ancestors, environment, start_time
from profiling_daemon.daemon.lineage import Lineage
from protocol import extension as x
from protocol.packets import Metadata

_SO_PEERPIDFD = 77
_PID_BITS = 22
_PARENT_PREFIX = "parent="  # of a word in the Python library's `Metadata.hardware`
_MAX_PID_DIGITS = 7


@dataclass(frozen=True, slots=True)
class Peer:
    """The process at the other end."""

    pid: int  # 0 if it is outside our pid namespace
    uid: int
    plugin: str | None = None  # its name, if it is one of the daemon's own plug-ins


def find_lineage(pid: int, uid: int, metadata: Metadata) -> Lineage:
    """Finds out who started a process. `pid` and `uid` are those of its `Peer`."""
    tokens = x.run_tokens(metadata)
    if not tokens and uid == os.geteuid():  # reading another user's memory would let them stall us
        with contextlib.suppress(OSError):
            tokens = environment(pid).get(RUN_VARIABLE, "").split()
    known = None
    claimed = None
    try:
        known = tuple(ancestors(pid))
    except OSError:
        if pid == metadata.pid:  # so its pids mean what ours do
            claimed = _claimed_ancestors(metadata)
    return Lineage(
        pid=pid or metadata.pid,
        uid=uid,
        ancestors=known,
        run_tokens=tuple(filter(None, tokens)),
        hidden=not pid,
        claimed_ancestors=claimed,
    )


def _claimed_ancestors(metadata: Metadata) -> tuple[int, ...] | None:
    for word in metadata.hardware.split():
        digits = word.removeprefix(_PARENT_PREFIX)
        is_pid = digits.isdecimal() and len(digits) <= _MAX_PID_DIGITS
        if word.startswith(_PARENT_PREFIX) and is_pid:
            parent = int(digits)
            with contextlib.suppress(OSError):
                return (parent, *ancestors(parent))
    return None


def process_key(sock: socket.socket, pid: int, runtime_id: int) -> int:
    """Returns a number that only the runtimes of one process share, or 0 if it is not known."""
    with contextlib.suppress(OSError):
        inode = _process_inode(sock)
        if inode:
            return inode
    if not pid:
        # Two hidden processes may well state one pid, and merging two programs is worse than
        # splitting one.
        return runtime_id
    try:
        return start_time(pid) << _PID_BITS | pid
    except OSError:
        return 0


def _process_inode(sock: socket.socket) -> int:
    """Returns the inode that each process has from Linux 6.9 on, or 0.

    On earlier kernels, every pidfd shares one inode with every epoll.
    """
    pidfd = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    try:
        with select.epoll() as anonymous:
            if os.path.sameopenfile(pidfd, anonymous.fileno()):
                return 0
            return os.fstat(pidfd).st_ino
    finally:
        os.close(pidfd)
