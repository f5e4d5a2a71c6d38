"""`exec`: becomes a program, with the start-up hook in its environment and nothing else changed."""

import os
import re

from profiling_daemon.address import TIMELINE_VARIABLE
from profiling_daemon.cli import hook
from profiling_daemon.cli.executable import NotStartedError, find
from profiling_daemon.cli.inheritance import Inheritance
from profiling_daemon.cli.text import say

# One word of Python's options, such as `-uI` or `-BXdev`.
_PYTHON_OPTIONS = re.compile(r"-(?=\w)(?P<flags>[^cmWX]*)(?P<with_value>[cmWX]?)")


def become(command: list[str], timeline: bool) -> int:
    """Returns only if the program cannot be started, with the status that a shell would give."""
    inheritance = Inheritance.read()
    environment = hook.added_to(inheritance.environment)
    if timeline:
        environment[TIMELINE_VARIABLE] = "1"
    option = _option_that_skips_the_hook(command)
    if option:
        say(f"warning: {command[0]} is not profiled, since {option} keeps the adapters out")
    try:
        file = find(command[0])
        inheritance.restore_signals()
        os.execve(file, command, environment)
    except NotStartedError as error:
        failure = error
    except OSError as error:
        failure = NotStartedError.from_error(command[0], error)
    say(f"error: {failure}")
    return failure.status


def _option_that_skips_the_hook(command: list[str]) -> str | None:
    """Looks at a command that is plainly a Python. No report will follow to tell the user."""
    if not re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        return None
    words = iter(command[1:])
    for word in words:
        match = _PYTHON_OPTIONS.match(word)
        if not match:
            return None
        for letter in "IES":
            if letter in match["flags"]:
                return f"-{letter}"
        if match["with_value"] in ("c", "m"):  # the rest is the program's
            return None
        if match["with_value"] and match.end() == len(word):
            next(words, None)
    return None
