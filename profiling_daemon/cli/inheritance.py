"""What `run` inherited from its parent, so that the program can inherit the same."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_SETTABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_IGNORED_BY_PYTHON = {
    signal.SIGPIPE,
    signal.SIGXFSZ,
}  # at start-up, with no record of what they were
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh"}


@dataclass(frozen=True, slots=True)
class Inheritance:
    ignored: set[int]
    blocked: set[int]
    environment: dict[str, str]

    @classmethod
    def read(cls) -> Self:
        """Call this before any handler is set for an ignored signal."""
        ignored: set[int] = {
            number for number in _SETTABLE if signal.getsignal(number) == signal.SIG_IGN
        }
        ignored -= _IGNORED_BY_PYTHON - _ignored_by_parent_shell()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return cls(ignored, set(blocked), _original_environment())

    def restore_signals(self) -> None:
        """For the child, between fork and exec."""
        for number in _SETTABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def _original_environment() -> dict[str, str]:
    """`os.environ` will not do: in the C locale, Python adds LC_CTYPE to it."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _ignored_by_parent_shell() -> set[int]:
    """A shell hands on an ignored SIGPIPE. Other parents tell us nothing: most ignore it for themselves alone."""
    parent = Path(f"/proc/{os.getppid()}")
    try:
        executable = (parent / "exe").readlink()
        status = (parent / "status").read_bytes()
    except OSError:  # it has gone, or is hidden from us
        return set()
    if executable.name not in _SHELLS:
        return set()
    mask = int(status.partition(b"\nSigIgn:")[2].split()[0], 16)
    return {number for number in _SETTABLE if mask & (1 << (number - 1))}
