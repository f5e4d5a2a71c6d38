"""TLS 1.3 with certificates on both sides, from a directory that `certs` wrote."""

import ssl
from pathlib import Path

from profiling_daemon.address import TLS_VARIABLE
from profiling_daemon.errors import ProfilingError

AUTHORITY = "ca.pem"
_WAYS_TO_GIVE_DIRECTORY = {
    "client": f"--tls DIR or {TLS_VARIABLE}",
    "server": "--tls DIR or `tls` in the configuration",
}


def server_context(directory: Path | None) -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_SERVER, directory, "server")


def client_context(directory: Path | None) -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT, directory, "client")


def _context(protocol: int, directory: Path | None, role: str) -> ssl.SSLContext:
    if directory is None:
        raise ProfilingError(
            f"a tls: address needs a {role} certificate. "
            f"Give its directory with {_WAYS_TO_GIVE_DIRECTORY[role]}; "
            "`profiling-daemon certs` makes one"
        )
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    authority = directory / AUTHORITY
    certificate = directory / f"{role}.pem"
    key = directory / f"{role}.key"
    try:
        for path in (authority, certificate, key):
            path.open("rb").close()  # OpenSSL would not say which one is at fault
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise ProfilingError(
            f"the files in {directory} are not a valid {role} certificate and key: {error}"
        ) from None
    except OSError as error:
        raise ProfilingError(
            f"cannot read the {role} certificate's file {error.filename}: {error.strerror}"
        ) from None
    return context
