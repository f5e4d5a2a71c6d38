"""The metadata with which the library greets a host."""

import os
from collections.abc import Iterable

from profiling_daemon.address import RUN_VARIABLE
from profiling_daemon.version import __version__
from protocol.extension import LIBRARY_INFO, RUN_TOKEN_PREFIX
from protocol.packets import Metadata
from protocol.producer import ABILITY_PREFIX, Ability

PROGRAM_ABILITIES = (Ability.EXTENSION, Ability.GOODBYE, Ability.MONOTONIC, Ability.MARKS)
# A plug-in's process ends when the daemon hangs up, so it has nobody to say goodbye to.
PLUGIN_ABILITIES = tuple(each for each in PROGRAM_ABILITIES if each is not Ability.GOODBYE)

_MAX_RUN_TOKENS = 16
_MAX_RUN_TOKEN_SIZE = 64


def greeting(pid: int, name: str, abilities: Iterable[Ability]) -> Metadata:
    """Says what this process can do, and who started it.

    The daemon could look up the second, but a short program is gone before it does.
    """
    words = [RUN_TOKEN_PREFIX + token for token in _run_tokens()]
    words.append(f"parent={os.getppid()}")
    words += [ABILITY_PREFIX + ability for ability in abilities]
    software = f"profiling-daemon {__version__}"
    return Metadata(pid, name, LIBRARY_INFO, hardware=" ".join(words), software=software)


def _run_tokens() -> list[str]:
    """The tokens of the innermost `run` commands around this process."""
    words = os.environ.get(RUN_VARIABLE, "").split()
    tokens = [word for word in words if word.isascii() and len(word) <= _MAX_RUN_TOKEN_SIZE]
    return tokens[-_MAX_RUN_TOKENS:]
