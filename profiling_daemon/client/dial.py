"""Finds the daemon and opens a socket to it, or says exactly why not."""

import asyncio
import datetime
import errno
import os
import socket
import ssl
from pathlib import Path

from profiling_daemon.address import (
    CLIENT_VARIABLE,
    SYSTEM_ADDRESS,
    SYSTEM_GROUP,
    Address,
    user_address,
)
from profiling_daemon.errors import DaemonUnavailableError, NoDaemonError, ProfilingError
from profiling_daemon.tcp import keep_alive
from profiling_daemon.tls import AUTHORITY, client_context

READ_SIZE = 1 << 20
_ABSENT = (errno.ENOENT, errno.ECONNREFUSED, errno.ENOTDIR)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def candidates(address: Address | str | None) -> list[Address]:
    """Where to look, in order."""
    if isinstance(address, Address):
        return [address]
    text = address or os.environ.get(CLIENT_VARIABLE)
    try:
        return [Address.parse(text)] if text else [user_address(), SYSTEM_ADDRESS]
    except ValueError as error:
        raise ProfilingError(str(error) if address else f"{CLIENT_VARIABLE}: {error}") from None


async def dial(addresses: list[Address], tls: Path | None) -> tuple[Address, Streams]:
    for address in addresses:
        try:
            return address, await _open(address, tls)
        except ssl.SSLCertVerificationError as error:
            raise DaemonUnavailableError(
                f"the daemon's certificate at {address} is not to be trusted: {error.verify_message.rstrip('.')}. "
                f"It must be current, name {address.location!r}, and come from the authority in {tls}/{AUTHORITY}"
            ) from None
        except (ssl.SSLError, ConnectionResetError) as error:
            cause = str(error) or "it hung up"
            raise DaemonUnavailableError(
                f"the handshake with {address} failed ({cause}). Is it a tls: address?"
            ) from None
        except PermissionError:
            advice = f"Join the group {SYSTEM_GROUP} (`sudo usermod -aG {SYSTEM_GROUP} $USER`), and log in again"
            advice = (
                advice if address == SYSTEM_ADDRESS else "Check the owner and mode of the socket"
            )
            raise DaemonUnavailableError(
                f"you may not connect to the daemon at {address}. {advice}"
            ) from None
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) not in _ABSENT:
                raise DaemonUnavailableError(f"cannot connect to {address}: {error}") from None
    raise NoDaemonError(
        f"no daemon listens on {' or '.join(map(str, addresses))}. "
        "Start one with `profiling-daemon serve`, or name another with --connect"
    )


async def _open(address: Address, tls: Path | None) -> Streams:
    if address.scheme == "unix":
        if address == user_address() and os.stat(address.location).st_uid != os.geteuid():
            raise DaemonUnavailableError(
                f"{address} should be your own daemon's socket, but belongs to another user"
            )
        return await asyncio.open_unix_connection(sock=_connect_unix(address), limit=READ_SIZE)
    context = client_context(tls) if address.scheme == "tls" else None
    reader, writer = await asyncio.open_connection(
        address.location, address.port, ssl=context, limit=READ_SIZE
    )
    sock: socket.socket = writer.get_extra_info("socket")
    keep_alive(sock)
    return reader, writer


def _connect_unix(address: Address) -> socket.socket:
    """Given an abstract name, uvloop's own connect would cut it at the leading zero."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        sock.connect(address.unix_name)  # a Unix socket connects or fails at once
    except OSError:
        sock.close()
        raise
    return sock


def explain_silence(address: Address, tls: Path | None) -> str:
    """Why the peer may have sent nothing. TLS 1.3 rejects a client after its handshake, and need not say why."""
    if address.scheme != "tls" or tls is None:
        hint = (
            " If it listens with TLS, connect to a tls: address." if address.scheme == "tcp" else ""
        )
        return f"{address} did not answer as a daemon does.{hint} Is that the socket for clients?"
    from cryptography import x509

    path = tls / "client.pem"
    certificate, now = (
        x509.load_pem_x509_certificate(path.read_bytes()),
        datetime.datetime.now(datetime.UTC),
    )
    if now > certificate.not_valid_after_utc:
        cause = f"it expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    elif now < certificate.not_valid_before_utc:
        cause = (
            f"it is not valid before {certificate.not_valid_before_utc:%Y-%m-%d}; check the clock"
        )
    else:
        cause = "it is probably from another authority than the daemon's; the daemon's log has the reason"
    return f"the daemon at {address} refused the certificate {path}: {cause}"
