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
_USAGES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
)
_USAGES_OF_AUTHORITY = ("key_cert_sign", "crl_sign")


@dataclass(frozen=True, slots=True)
class Identity:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def certs(directory: Path, hosts: list[str], client: str | None, days: int, force: bool) -> None:
    try:
        _make(directory, hosts, client, days, force)
    except OSError as error:
        raise ProfilingError(f"cannot use {error.filename}: {error.strerror}") from None


def _make(directory: Path, hosts: list[str], client: str | None, days: int, force: bool) -> None:
    first_run = not (directory / AUTHORITY).exists() and not (directory / _AUTHORITY_KEY).exists()
    names = [_host_name(host) for host in hosts]
    wanted = [("server", hosts[0].strip("[]").replace(":", "-").lstrip("-"))] if hosts else []
    wanted += [("client", client or "client")] if client or first_run else []
    if len({name for _, name in wanted}) < len(wanted):
        raise ProfilingError(
            f"a host and a client cannot both be called {wanted[0][1]!r}; name the client with --client"
        )
    for role, name in wanted:
        if not _NAME.fullmatch(name):
            raise ProfilingError(
                f"{name!r} cannot name a {role}: use letters, digits, dots and hyphens"
            )
        if (directory / name / f"{role}.pem").exists() and not force:
            raise ProfilingError(
                f"{directory / name} has a certificate already. Replace it with --force"
            )
    if first_run:
        _save(directory, "ca", issue("profiling-daemon authority", _AUTHORITY_DAYS))
        print(
            printable(
                f"{directory / _AUTHORITY_KEY}: the authority's key. It admits anyone, so copy it nowhere"
            )
        )
    authority = load_authority(directory)
    for role, name in wanted:
        _save(
            directory / name,
            role,
            issue(name, days, authority, names if role == "server" else None),
        )
        (directory / name / AUTHORITY).write_bytes(authority.certificate.public_bytes(_PEM))
        use = (
            "serve --listen tls:0.0.0.0:PORT"
            if role == "server"
            else "status --connect tls:HOST:PORT"
        )
        print(
            printable(
                f"{directory / name}: for a {role}. There, run `profiling-daemon {use} --tls {name}`"
            )
        )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _NAME.fullmatch(host):
            raise ProfilingError(
                f"{host!r} is neither a host name nor an IP address; give it without a port"
            ) from None
        return x509.DNSName(host)


def issue(
    name: str,
    days: float,
    authority: Identity | None = None,
    hosts: list[x509.GeneralName] | None = None,
) -> Identity:
    """An authority if there is none; otherwise a daemon's certificate if it has hosts, and a client's if not."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:_MAX_COMMON_NAME])])
    signer = authority.key if authority else key
    granted = ("digital_signature",) if authority else _USAGES_OF_AUTHORITY
    usages = {
        usage: usage in granted
        for usage in (*_USAGES, *_USAGES_OF_AUTHORITY, "encipher_only", "decipher_only")
    }
    builder = (
        x509.CertificateBuilder(
            authority.certificate.subject if authority else subject,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - _BACKDATING,
            now + datetime.timedelta(days=days),
        )
        .add_extension(
            x509.BasicConstraints(ca=not authority, path_length=None if authority else 0),
            critical=True,
        )
        .add_extension(x509.KeyUsage(**usages), critical=True)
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


def load_authority(directory: Path) -> Identity:
    try:
        certificate = x509.load_pem_x509_certificate((directory / AUTHORITY).read_bytes())
        key = serialization.load_pem_private_key((directory / _AUTHORITY_KEY).read_bytes(), None)
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise ValueError
    except (ValueError, TypeError):
        raise ProfilingError(
            f"{directory} does not hold an authority that this command made"
        ) from None
    return Identity(certificate, key)


def _save(directory: Path, stem: str, identity: Identity) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with open(
        directory / f"{stem}.key", "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
    ) as file:
        file.write(
            identity.key.private_bytes(
                _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
    (directory / f"{stem}.pem").write_bytes(identity.certificate.public_bytes(_PEM))
