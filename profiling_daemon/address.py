"""Socket addresses: `unix:PATH`, `unix:@NAME` (abstract), `tcp:HOST:PORT` and `tls:HOST:PORT`."""

import os
from dataclasses import dataclass
from pathlib import Path

CLIENT_VARIABLE = "PROFILING_DAEMON_ADDRESS"
RUNTIME_VARIABLE = "PROFILING_DAEMON_RUNTIME_ADDRESS"
TIMELINE_VARIABLE = "PROFILING_DAEMON_TIMELINE"
# The tokens of the `run` commands around this process, with spaces between.
RUN_VARIABLE = "PROFILING_DAEMON_RUN"
TLS_VARIABLE = "PROFILING_DAEMON_TLS"

_UNIX_NAME_SIZE = 108  # bytes in `sun_path`, with the closing zero
_MAX_PORT = 65535


@dataclass(frozen=True, slots=True)
class Address:
    """Where a socket listens."""

    scheme: str  # "unix", "tcp" or "tls"
    location: str  # a path, `@` and an abstract name, or a host
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Reads an address as people write it, or raises `ValueError`."""
        scheme, _, rest = text.strip().partition(":")
        if scheme == "unix" and rest and "\0" not in rest:
            return cls(scheme, _unix_location(rest))
        host, _, port = rest.rpartition(":")
        is_port = port.isascii() and port.isdigit() and int(port) <= _MAX_PORT
        if scheme in ("tcp", "tls") and host and is_port:
            return cls(scheme, host.strip("[]"), int(port))
        raise ValueError(
            f"{text!r} is not an address: write unix:PATH, tcp:HOST:PORT or tls:HOST:PORT"
        )

    @classmethod
    def parse_endpoint(cls, text: str) -> "Address":
        """Reads `HOST:PORT`, or `:PORT` for loopback, as a TCP address."""
        endpoint = f"127.0.0.1{text}" if text.startswith(":") else text.removeprefix("tcp:")
        try:
            return cls.parse(f"tcp:{endpoint}")
        except ValueError:
            raise ValueError(f"{text!r} is not HOST:PORT") from None

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix:{self.location}"
        host = f"[{self.location}]" if ":" in self.location else self.location
        return f"{self.scheme}:{host}:{self.port}"

    @property
    def path(self) -> Path | None:
        """The socket's file, if it has one."""
        if self.scheme == "unix" and not self.location.startswith("@"):
            return Path(self.location)
        return None

    @property
    def unix_name(self) -> str:
        """The name that `bind` and `connect` take."""
        if self.path:
            return self.location
        name = "\0" + self.location[1:]
        if self == ARMNN_ADDRESS:  # Arm NN pads its name with zeros, and they are part of it
            return name.ljust(_UNIX_NAME_SIZE, "\0")
        return name


ARMNN_ADDRESS = Address("unix", "@gatord_namespace")
SYSTEM_ADDRESS = Address("unix", "/run/profiling-daemon.sock")
SYSTEM_GROUP = "profiling-daemon"


def runtime_address() -> Address:
    """Returns where runtimes connect."""
    text = os.environ.get(RUNTIME_VARIABLE)
    return Address.parse(text) if text else ARMNN_ADDRESS


def user_address() -> Address:
    """Returns where a user's own daemon listens: in XDG_RUNTIME_DIR, or else under /tmp."""
    directory = os.environ.get("XDG_RUNTIME_DIR", "")
    path = f"{directory}/profiling-daemon.sock"
    fits = len(os.fsencode(path)) < _UNIX_NAME_SIZE
    if directory and fits and (_can_listen_in(directory) or _is_ours(path)):
        return Address("unix", os.path.abspath(path))
    return Address("unix", f"/tmp/profiling-daemon-{os.getuid()}/profiling-daemon.sock")


def _can_listen_in(directory: str) -> bool:
    is_writable = os.access(directory, os.W_OK | os.X_OK)
    return _is_ours(directory) and os.path.isdir(directory) and is_writable


def _is_ours(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def _unix_location(text: str) -> str:
    location = text if text.startswith("@") else os.path.abspath(os.path.expanduser(text))
    if len(os.fsencode(location)) >= _UNIX_NAME_SIZE:
        raise ValueError(
            f"{location!r} is too long for a Unix socket: Linux allows {_UNIX_NAME_SIZE - 1} bytes"
        )
    return location
