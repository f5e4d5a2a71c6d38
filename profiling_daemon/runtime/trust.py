"""Decides whether a host may be sent the attributes of spans, which may hold secrets.

The default address is an abstract socket, so any user of the machine can listen there. A program
that did not choose its host therefore asks the kernel whose socket it reached. The answer is the
user who called `listen`. For our daemon that is the keeper's user, and a keeper hands its sockets
only to a daemon of that same user, or of root.

The question is asked for each connection, and attributes are left out when a span is encoded. So
a span that waited through a reconnection is judged by the host that gets it.
"""

import os
from pathlib import Path

# Root, and the accounts that an administrator makes for services.
_SYSTEM_USERS = range(1000)

# systemd lends these to services with `DynamicUser=yes`. A directory service may give the same
# numbers to people, so one counts only while systemd has its lock file.
_DYNAMIC_USERS = range(61184, 65520)
_DYNAMIC_USER_LOCKS = Path("/run/systemd/dynamic-uid")

# The kernel gives this number for every user outside our user namespace, so it identifies no one.
_NOBODY = 65534


def is_trusted_user(uid: int) -> bool:
    """Whether `uid` is the program's own user, root or a system account."""
    if uid == _NOBODY:
        return False
    if uid == os.geteuid() or uid in _SYSTEM_USERS:
        return True
    return uid in _DYNAMIC_USERS and os.path.exists(_DYNAMIC_USER_LOCKS / str(uid))
