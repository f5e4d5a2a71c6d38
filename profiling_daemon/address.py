"""Socket addresses: `unix:PATH`, `unix:@NAME` (abstract), `tcp:HOST:PORT` and `tls:HOST:PORT`."""

import os
from dataclasses import dataclass
from pathlib import Path

CLIENT_VARIABLE = "PROFILING_DAEMON_ADDRESS"
RUNTIME_VARIABLE = "PROFILING_DAEMON_RUNTIME_ADDRESS"
TIMELINE_VARIABLE = "PROFILING_DAEMON_TIMELINE"
RUN_VARIABLE = "PROFILING_DAEMON_RUN"  # the tokens of the `run` commands around this process, with spaces between
TLS_VARIABLE = "PROFILING_DAEMON_TLS"

_SUN_PATH = 108


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    location: str  # a path, `@` and an abstract name, or a host
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Address":
        scheme, _, rest = text.strip().partition(":")
        if scheme == "unix" and rest and "\0" not in rest:
            location = rest if rest.startswith("@") else os.path.abspath(os.path.expanduser(rest))
            if len(os.fsencode(location)) >= _SUN_PATH:
                raise ValueError(
                    f"{location!r} is too long for a Unix socket: Linux allows {_SUN_PATH - 1} bytes"
                )
            return cls(scheme, location)
        host, _, port = rest.rpartition(":")
        if (
            scheme in ("tcp", "tls")
            and host
            and port.isascii()
            and port.isdigit()
            and int(port) < 65536
        ):
            return cls(scheme, host.strip("[]"), int(port))
        raise ValueError(
            f"{text!r} is not an address: write unix:PATH, tcp:HOST:PORT or tls:HOST:PORT"
        )

    @classmethod
    def parse_endpoint(cls, text: str) -> "Address":
        """`HOST:PORT`, or `:PORT` for loopback."""
        try:
            return cls.parse(
                f"tcp:127.0.0.1{text}"
                if text.startswith(":")
                else f"tcp:{text.removeprefix('tcp:')}"
            )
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
        return (
            Path(self.location)
            if self.scheme == "unix" and not self.location.startswith("@")
            else None
        )

    @property
    def unix_name(self) -> str:
        """What `bind` and `connect` take. Arm NN pads its abstract name with zeros, and they are part of it."""
        if self.path:
            return self.location
        name = "\0" + self.location[1:]
        return name.ljust(_SUN_PATH, "\0") if self == ARMNN_ADDRESS else name


ARMNN_ADDRESS = Address("unix", "@gatord_namespace")
SYSTEM_ADDRESS = Address("unix", "/run/profiling-daemon.sock")
SYSTEM_GROUP = "profiling-daemon"


def user_address() -> Address:
    """Where a user's own daemon listens: in XDG_RUNTIME_DIR if that can be used, and otherwise under /tmp."""
    directory = os.environ.get("XDG_RUNTIME_DIR", "")
    path = f"{directory}/profiling-daemon.sock"
    can_listen = (
        _is_ours(directory) and os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)
    )
    if directory and len(os.fsencode(path)) < _SUN_PATH and (can_listen or _is_ours(path)):
        return Address("unix", os.path.abspath(path))
    return Address("unix", f"/tmp/profiling-daemon-{os.getuid()}/profiling-daemon.sock")


def _is_ours(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def runtime_address() -> Address:
    """Where runtimes connect."""
    text = os.environ.get(RUNTIME_VARIABLE)
    return Address.parse(text) if text else ARMNN_ADDRESS
