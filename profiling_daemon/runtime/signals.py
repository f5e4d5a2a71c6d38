"""Keeps the library's thread out of the way of the program's signals.

The thread blocks them all, or it would take one that the program has blocked in order to wait for
it. But a process or thread that a backend starts would inherit that mask. So the program's own
backends are called with the mask of the thread that added them.
"""

import functools
import inspect
import signal
from collections.abc import Callable
from typing import Any, cast

from profiling_daemon.service.context import BackendContext, BackendService


def block_signals() -> None:
    """Blocks every signal on this thread."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def with_callers_signals(context: BackendContext) -> BackendContext:
    """Wraps a context, so that its methods run with the signal mask that this thread has now."""
    return cast(BackendContext, _MaskedContext(context))


class _MaskedContext:
    """Forwards everything to a context, and swaps the signal mask around each call."""

    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())  # which only reads it
        self.name = context.name or type(context).__name__

    @property
    def service(self) -> BackendService:
        return self._context.service

    @service.setter
    def service(self, service: BackendService) -> None:
        object.__setattr__(self._context, "service", service)  # it may be a frozen dataclass

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._context, name)
        return functools.partial(self._call, attribute) if callable(attribute) else attribute

    def _call(self, method: Callable[..., object], *arguments: object) -> object:
        ours = signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        try:
            result = method(*arguments)
            # A generator has run none of its code yet.
            return list(result) if inspect.isgenerator(result) else result
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, ours)
