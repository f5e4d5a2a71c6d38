"""The sockets that clients connect to."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.address import Address, user_address
from profiling_daemon.daemon import keeper, systemd
from profiling_daemon.daemon.clients.connection import ClientConnection
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.hub import Hub
from profiling_daemon.daemon.logs import log
from profiling_daemon.errors import ProfilingError
from profiling_daemon.tcp import keep_alive
from profiling_daemon.tls import server_context

_RETRY_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Listener:
    sock: socket.socket
    address: Address
    tls: ssl.SSLContext | None
    file: Path | None = None  # ours to remove

    def close(self) -> None:
        if self.file:
            self.file.unlink(missing_ok=True)
        self.sock.close()


def check_addresses(config: Config) -> None:
    """Whatever can be refused before anything is bound."""
    for address in config.runtime_sockets:
        if address.scheme != "unix":
            raise ProfilingError(
                f"runtimes connect over Unix sockets only, so {address} cannot be a runtime socket"
            )
        if address in config.listen:
            raise ProfilingError(f"{address} cannot be for both runtimes and clients")
    for address in config.listen:
        if address.scheme == "tcp":
            _require_loopback(address, _resolve(address)[1][0])
        elif address.scheme == "tls":
            server_context(config.tls)


def open_listeners(config: Config, stack: contextlib.ExitStack) -> list[Listener]:
    listeners = []
    for sock, name in systemd.passed_sockets():
        bound = sock.getsockname()
        if sock.family == socket.AF_UNIX:
            address = Address("unix", os.fsdecode(bound).replace("\0", "@"))
        else:
            address = Address("tls" if name == "tls" else "tcp", *bound[:2])
        if address.scheme == "tcp":
            _require_loopback(address, address.location)
        listeners.append(
            Listener(sock, address, server_context(config.tls) if address.scheme == "tls" else None)
        )
    for address in config.listen or ([] if listeners else [user_address()]):
        try:
            listeners.append(_bind(address, config))
        except OSError as error:
            remedy = (
                "Stop its owner"
                if not address.path or address.path.is_socket()
                else "That file is no socket; move it"
            )
            hint = (
                f". {remedy}, or choose another with --listen"
                if error.errno == errno.EADDRINUSE
                else ""
            )
            raise ProfilingError(
                f"cannot listen for clients on {address}: {os.strerror(error.errno or 0)}{hint}"
            ) from None
        stack.callback(listeners[-1].close)
    return listeners


def _bind(address: Address, config: Config) -> Listener:
    if address.scheme == "unix":
        if address == user_address() and address.path:
            address.path.parent.mkdir(mode=0o700, exist_ok=True)
            if address.path.parent.lstat().st_uid != os.geteuid():
                raise ProfilingError(
                    f"{address.path.parent} belongs to another user. Choose a socket with --listen"
                )
        return Listener(keeper.listen(address.unix_name, 0o600), address, None, address.path)
    family, location = _resolve(address)
    sock = socket.create_server(location, family=family)
    bound = Address(address.scheme, address.location, sock.getsockname()[1])
    return Listener(sock, bound, server_context(config.tls) if address.scheme == "tls" else None)


def _resolve(address: Address) -> tuple[int, tuple[str, int]]:
    try:
        family, *_, location = min(
            socket.getaddrinfo(address.location, address.port, type=socket.SOCK_STREAM)
        )
    except (OSError, UnicodeError) as error:
        raise ProfilingError(f"cannot listen for clients on {address}: {error}") from None
    return family, (str(location[0]), address.port)


def _require_loopback(address: Address, host: str) -> None:
    if not ipaddress.ip_address(host).is_loopback:
        raise ProfilingError(
            f"{address} would let anyone on the network in, so plain TCP is for loopback only. Forward the Unix socket "
            f"with `ssh -L`, or make certificates with `profiling-daemon certs` and listen on "
            f"{Address('tls', address.location, address.port)} with --tls"
        )


async def accept_clients(hub: Hub, listener: Listener) -> None:
    loop = asyncio.get_running_loop()
    handshakes: dict[asyncio.Task[None], None] = {}
    listener.sock.setblocking(False)
    while True:
        try:
            sock, peer = await loop.sock_accept(listener.sock)
        except OSError as error:
            log.warning("cannot accept a client", cause=error.strerror)
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        if (
            len(handshakes) >= 2 * hub.config.limits.clients
        ):  # silent strangers must not keep real clients out
            oldest = next(iter(handshakes))
            del handshakes[oldest]
            oldest.cancel()
        task = loop.create_task(_welcome(hub, listener, sock, peer))
        handshakes[task] = None
        task.add_done_callback(lambda done: handshakes.pop(done, None))
        await asyncio.sleep(0)


async def _welcome(
    hub: Hub, listener: Listener, sock: socket.socket, peer: tuple[str, int]
) -> None:
    pid = 0
    if sock.family == socket.AF_UNIX:
        pid, uid = keeper.credentials(sock)
        name = f"pid {pid}, uid {uid}"
        sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20
        )  # so that a batch of timeline fits one write
    else:
        name = str(Address(listener.address.scheme, *peer[:2]))
        keep_alive(sock)
    try:
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: ClientConnection(hub, name, pid),
            sock,
            ssl=listener.tls,
            ssl_handshake_timeout=hub.config.limits.handshake_time if listener.tls else None,
        )
    except OSError as error:
        log.warning(
            "refused a client", client=name, cause=str(error) or "it hung up during the handshake"
        )
    else:
        hub.on_change()
