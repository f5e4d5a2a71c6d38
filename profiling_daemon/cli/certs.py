"""`certs`: a private authority, and a directory of files for each daemon and each client."""

import datetime
import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from profiling_daemon.cli.text import printable
from profiling_daemon.errors import ProfilingError
from profiling_daemon.tls import AUTHORITY

_AUTHORITY_KEY = "ca.key"
_AUTHORITY_DAYS = 20 * 365
_BACKDATING = datetime.timedelta(days=1)  # a board's clock may be behind
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
_MAX_COMMON_NAME = 64
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Identity:
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


@dataclass(frozen=True, slots=True)
class _Holder:
    """A daemon or a client that is to get a certificate."""

    role: str  # "server" or "client"
    name: str  # of its certificate and its directory
    hosts: list[x509.GeneralName]  # by which clients reach a server


def certs(directory: Path, hosts: list[str], client: str | None, days: int, force: bool) -> None:
    """Issues the certificates asked for. The first run also makes the authority, and a client."""
    try:
        first_run = not any((directory / name).exists() for name in (AUTHORITY, _AUTHORITY_KEY))
        holders = _holders(hosts, client or ("client" if first_run else None))
        for holder in holders:
            _check(holder, directory, force)
        if first_run:
            _make_authority(directory)
        authority = _load_authority(directory)
        for holder in holders:
            _make_holder(holder, directory, authority, days)
    except OSError as error:
        raise ProfilingError(f"cannot use {error.filename}: {error.strerror}") from None


def _holders(hosts: list[str], client: str | None) -> list[_Holder]:
    holders = []
    if hosts:
        server = hosts[0].strip("[]").replace(":", "-").lstrip("-")  # it may be an IPv6 address
        holders.append(_Holder("server", server, [_host_name(host) for host in hosts]))
        if server == client:
            raise ProfilingError(
                f"a host and a client cannot both be called {server!r}; "
                "name the client with --client"
            )
    if client:
        holders.append(_Holder("client", client, []))
    return holders


def _check(holder: _Holder, directory: Path, force: bool) -> None:
    if not _NAME.fullmatch(holder.name):
        raise ProfilingError(
            f"{holder.name!r} cannot name a {holder.role}: use letters, digits, dots and hyphens"
        )
    folder = directory / holder.name
    if (folder / f"{holder.role}.pem").exists() and not force:
        raise ProfilingError(f"{folder} has a certificate already. Replace it with --force")


def _make_authority(directory: Path) -> None:
    _save(directory, "ca", _issue("profiling-daemon authority", _AUTHORITY_DAYS))
    key = directory / _AUTHORITY_KEY
    print(printable(f"{key}: the authority's key. It admits anyone, so copy it nowhere"))


def _make_holder(holder: _Holder, directory: Path, authority: Identity, days: int) -> None:
    folder = directory / holder.name
    _save(folder, holder.role, _issue(holder.name, days, authority, holder.hosts))
    (folder / AUTHORITY).write_bytes(authority.certificate.public_bytes(_PEM))
    if holder.role == "server":
        command = f"profiling-daemon serve --listen tls:0.0.0.0:PORT --tls {holder.name}"
    else:
        command = f"profiling-daemon status --connect tls:HOST:PORT --tls {holder.name}"
    print(printable(f"{folder}: for a {holder.role}. There, run `{command}`"))


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _NAME.fullmatch(host):
            raise ProfilingError(
                f"{host!r} is neither a host name nor an IP address; give it without a port"
            ) from None
        return x509.DNSName(host)


def _issue(
    name: str,
    days: float,
    authority: Identity | None = None,
    hosts: list[x509.GeneralName] | None = None,
) -> Identity:
    """Makes a key and its certificate.

    With no `authority`, the result is one. Otherwise it is a daemon's if it has `hosts`, and a
    client's if not.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:_MAX_COMMON_NAME])])
    signer = authority.key if authority else key
    is_authority = authority is None
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(
            issuer_name=authority.certificate.subject if authority else subject,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _BACKDATING,
            not_valid_after=now + datetime.timedelta(days=days),
        )
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if authority:  # so that a board's certificate cannot be used to read another board
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    return Identity(builder.sign(signer, hashes.SHA256()), key)


def _load_authority(directory: Path) -> Identity:
    foreign = ProfilingError(f"{directory} does not hold an authority that this command made")
    try:
        certificate = x509.load_pem_x509_certificate((directory / AUTHORITY).read_bytes())
        key = serialization.load_pem_private_key((directory / _AUTHORITY_KEY).read_bytes(), None)
        certified_key = certificate.public_key()
    except (ValueError, TypeError):  # the second is for a key with a password
        raise foreign from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certified_key:
        raise foreign
    return Identity(certificate, key)


def _save(directory: Path, stem: str, identity: Identity) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    key = identity.key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(directory / f"{stem}.key", "wb", opener=_open_for_owner_only) as file:
        file.write(key)
    (directory / f"{stem}.pem").write_bytes(identity.certificate.public_bytes(_PEM))


def _open_for_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
