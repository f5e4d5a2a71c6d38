"""Asks the system about the process behind a runtime's socket, which may be gone or in another pid namespace."""

import contextlib
import os
import select
import socket

from profiling_daemon.address import RUN_VARIABLE
from profiling_daemon.backends.process import ancestors, environment, start_time
from profiling_daemon.daemon.lineage import Lineage
from protocol import extension as x
from protocol.packets import Metadata

_SO_PEERPIDFD = 77
_PID_BITS = 22
_PARENT_PREFIX = "parent="  # of a word in the Python library's `Metadata.hardware`
_MAX_PID_DIGITS = 7


def find_lineage(pid: int, uid: int, metadata: Metadata) -> Lineage:
    """`pid` is the kernel's word, and 0 for a process outside our pid namespace."""
    tokens = x.run_tokens(metadata)
    if not tokens and uid == os.geteuid():  # reading another user's memory would let them stall us
        with contextlib.suppress(OSError):
            tokens = environment(pid).get(RUN_VARIABLE, "").split()
    try:
        known: tuple[int, ...] | None = tuple(ancestors(pid))
    except OSError:
        known = None
    return Lineage(
        pid=pid or metadata.pid,
        uid=uid,
        ancestors=known,
        run_tokens=tuple(filter(None, tokens)),
        hidden=not pid,
        claimed_ancestors=_claimed_ancestors(metadata)
        if known is None and pid == metadata.pid
        else None,
    )


def _claimed_ancestors(metadata: Metadata) -> tuple[int, ...] | None:
    for word in metadata.hardware.split():
        digits = word.removeprefix(_PARENT_PREFIX)
        if (
            word.startswith(_PARENT_PREFIX)
            and digits.isdecimal()
            and len(digits) <= _MAX_PID_DIGITS
        ):
            with contextlib.suppress(OSError):
                return (int(digits), *ancestors(int(digits)))
    return None


def process_key(sock: socket.socket, pid: int, runtime_id: int) -> int:
    """A number that the runtimes of one process share, and no other process has. 0 if it is not known."""
    with contextlib.suppress(OSError):
        if number := _process_number(sock):
            return number
    if (
        not pid
    ):  # two of these may well have one pid, and merging two programs is worse than splitting one
        return runtime_id
    try:
        return start_time(pid) << _PID_BITS | pid
    except OSError:
        return 0


def _process_number(sock: socket.socket) -> int:
    """From Linux 6.9, each process has an inode of its own. Before, a pidfd shares one with every epoll."""
    pidfd = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    try:
        with select.epoll() as anonymous:
            return 0 if os.path.sameopenfile(pidfd, anonymous.fileno()) else os.fstat(pidfd).st_ino
    finally:
        os.close(pidfd)
