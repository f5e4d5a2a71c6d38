"""Finds the daemon and opens a socket to it, or says exactly why not."""

import asyncio
import datetime
import errno
import os
import socket
import ssl
from dataclasses import dataclass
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

_READ_SIZE = 1 << 20
_NOBODY_LISTENS = (errno.ENOENT, errno.ECONNREFUSED, errno.ENOTDIR)


@dataclass(frozen=True, slots=True)
class Streams:
    """Both directions of one open socket."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def read(self) -> bytes:
        """Waits for some bytes. Returns none once the socket has ended, cleanly or not."""
        try:
            return await self.reader.read(_READ_SIZE)
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        """Sends bytes, unless the socket has ended, which `read` will report."""
        if not self.writer.is_closing():
            self.writer.write(data)

    def abort(self) -> None:
        self.writer.transport.abort()


def candidates(address: Address | str | None) -> list[Address]:
    """Returns the addresses at which to look for the daemon, in order."""
    if isinstance(address, Address):
        return [address]
    text = address or os.environ.get(CLIENT_VARIABLE)
    if not text:
        return [user_address(), SYSTEM_ADDRESS]
    try:
        return [Address.parse(text)]
    except ValueError as error:
        raise ProfilingError(str(error) if address else f"{CLIENT_VARIABLE}: {error}") from None


async def dial(addresses: list[Address], tls: Path | None) -> tuple[Address, Streams]:
    """Opens the first address at which something listens. Raises `DaemonUnavailableError`."""
    for address in addresses:
        try:
            if address.scheme == "unix":
                return address, await _open_unix(address)
            return address, await _open_tcp(address, tls)
        except (OSError, UnicodeError) as error:  # the second is for a host name
            if not _nobody_listens(error):
                raise DaemonUnavailableError(_explain_failure(error, address, tls)) from None
    raise NoDaemonError(
        f"no daemon listens on {' or '.join(map(str, addresses))}. "
        "Start one with `profiling-daemon serve`, or name another with --connect"
    )


async def _open_unix(address: Address) -> Streams:
    if address == user_address() and os.stat(address.location).st_uid != os.geteuid():
        raise DaemonUnavailableError(
            f"{address} should be your own daemon's socket, but belongs to another user"
        )
    # We connect it ourselves, since uvloop would cut an abstract name at its leading zero.
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        sock.connect(address.unix_name)  # a Unix socket connects or fails at once
    except OSError:
        sock.close()
        raise
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=_READ_SIZE)
    return Streams(reader, writer)


async def _open_tcp(address: Address, tls: Path | None) -> Streams:
    context = client_context(tls) if address.scheme == "tls" else None
    reader, writer = await asyncio.open_connection(
        address.location, address.port, ssl=context, limit=_READ_SIZE
    )
    keep_alive(writer.get_extra_info("socket"))
    return Streams(reader, writer)


def _nobody_listens(error: Exception) -> bool:
    if isinstance(error, ssl.SSLError):  # its `errno` is one of OpenSSL's codes
        return False
    return isinstance(error, OSError) and error.errno in _NOBODY_LISTENS


def _explain_failure(error: Exception, address: Address, tls: Path | None) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            cause = error.verify_message.rstrip(".")
            return (
                f"the daemon's certificate at {address} is not to be trusted: {cause}. "
                f"It must be current, name {address.location!r}, "
                f"and come from the authority in {tls}/{AUTHORITY}"
            )
        case ssl.SSLError() | ConnectionResetError():
            cause = str(error) or "it hung up"
            return f"the handshake with {address} failed ({cause}). Is it a tls: address?"
        case PermissionError():
            if address == SYSTEM_ADDRESS:
                command = f"sudo usermod -aG {SYSTEM_GROUP} $USER"
                advice = f"Join the group {SYSTEM_GROUP} (`{command}`), and log in again"
            else:
                advice = "Check the owner and mode of the socket"
            return f"you may not connect to the daemon at {address}. {advice}"
        case _:
            return f"cannot connect to {address}: {error}"


def explain_silence(address: Address, tls: Path | None) -> str:
    """Says why the other end may have hung up without sending anything."""
    if address.scheme == "tls" and tls is not None:
        # TLS 1.3 rejects a client only after its handshake, and need not say why.
        path = tls / "client.pem"
        return f"the daemon at {address} refused the certificate {path}: {_likely_fault(path)}"
    message = f"{address} did not answer as a daemon does."
    if address.scheme == "tcp":
        message += " If it listens with TLS, connect to a tls: address."
    return f"{message} Is that the socket for clients?"


def _likely_fault(certificate_path: Path) -> str:
    from cryptography import x509  # slow to import, and seldom needed

    certificate = x509.load_pem_x509_certificate(certificate_path.read_bytes())
    now = datetime.datetime.now(datetime.UTC)
    if now > certificate.not_valid_after_utc:
        return f"it expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return (
            f"it is not valid before {certificate.not_valid_before_utc:%Y-%m-%d}; check the clock"
        )
    return (
        "it is probably from another authority than the daemon's; the daemon's log has the reason"
    )
