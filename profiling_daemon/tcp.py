"""What both ends of a TCP connection set."""

import socket

_KEEPALIVE = {
    socket.TCP_KEEPIDLE: 20,  # seconds of silence before the first probe
    socket.TCP_KEEPINTVL: 10,  # seconds between probes
    socket.TCP_KEEPCNT: 3,  # unanswered probes that end the connection
}


def keep_alive(sock: socket.socket) -> None:
    """Makes a socket fail within a minute if its peer vanishes, as on a loss of power."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
