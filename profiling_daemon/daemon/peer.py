"""Asks the kernel who is at the other end of a Unix socket.

`keeper.py` has its own copy of this, since it may import nothing of ours.
"""

import socket
import struct
from typing import NamedTuple

_UCRED = struct.Struct("iII")  # pid, uid and gid


class Credentials(NamedTuple):
    pid: int  # 0 if the process is outside our pid namespace
    uid: int


def credentials(sock: socket.socket) -> Credentials:
    """Returns the process that connected, and its user at that moment."""
    answer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _gid = _UCRED.unpack(answer)
    return Credentials(pid, uid)
