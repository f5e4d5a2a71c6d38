"""What `run` or `exec` inherited from its parent, so that the program can inherit the same."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_SETTABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
# Python ignores these as it starts, and keeps no record of what they were before.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh"}


@dataclass(frozen=True, slots=True)
class Inheritance:
    """The ignored signals, blocked signals and environment that this process started with."""

    ignored: set[int]
    blocked: set[int]
    environment: dict[str, str]

    @classmethod
    def read(cls) -> Self:
        """Reads them. Call this before any handler is set for an ignored signal."""
        ignored: set[int] = {
            number for number in _SETTABLE if signal.getsignal(number) == signal.SIG_IGN
        }
        ignored -= _IGNORED_BY_PYTHON - _ignored_by_parent_shell() - _ignored_by_systemd()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return cls(ignored, set(blocked), _original_environment())

    def restore_signals(self) -> None:
        """Puts the signals back as they were. Call this just before the program is executed."""
        for number in _SETTABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def _original_environment() -> dict[str, str]:
    """Reads the environment from the kernel, since Python may add LC_CTYPE to `os.environ`."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _ignored_by_systemd() -> set[int]:
    """systemd starts a unit's command with SIGPIPE ignored, unless the unit says otherwise."""
    is_units_command = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    return {signal.SIGPIPE} if is_units_command else set()


def _ignored_by_parent_shell() -> set[int]:
    """Returns the signals that our parent ignores, if it is a shell.

    A shell hands on an ignored SIGPIPE. Other parents tell us nothing, since most ignore it for
    themselves alone.
    """
    parent = Path(f"/proc/{os.getppid()}")
    try:
        executable = (parent / "exe").readlink()
        status = (parent / "status").read_bytes()
    except OSError:  # it has gone, or is hidden from us
        return set()
    if executable.name not in _SHELLS:
        return set()
    _, _, after_label = status.partition(b"\nSigIgn:")
    mask = int(after_label.split()[0], 16)
    return {number for number in _SETTABLE if mask & (1 << (number - 1))}
