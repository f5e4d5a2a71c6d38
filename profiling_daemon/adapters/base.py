"""What every adapter is built on: changing a framework's methods without ever harming the program.

An adapter's code runs inside the program's own calls, against a framework that may have changed.
So it runs beside the call, never around it: the framework's method is called exactly once, outside
any `try`, and a fault in the adapter turns the adapter off and becomes a note that clients see.

    class TinyAdapter(Adapter):
        framework = "Tiny"

        def install(self, module):
            self.time(module.Model, "predict", self.begin)

        def begin(self, model, batch):
            return self.network(model, type(model).__name__).inference([batch.shape])
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from profiling_daemon.adapters.networks import Network, Networks
from profiling_daemon.runtime.runtime import Runtime
from profiling_daemon.runtime.spans import Span

Function = Callable[..., Any]

_INHERITED = object()


class UnknownVersionError(Exception):
    """The framework is not one that the adapter was written for."""


class _Replacement(NamedTuple):
    owner: object
    name: str
    original: object  # as it stood in the owner's `__dict__`
    wrapper: Function


class Adapter:
    """Profiles one framework. A subclass names it in `framework`, and defines `install`."""

    framework: str
    connects = True  # whether clients see the runtime before the adapter has anything to say

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.on = False
        self._replacements: list[_Replacement] = []
        self._networks = Networks(runtime)

    def install(self, module: ModuleType) -> None:
        """Wraps the framework's methods. `module` has been imported. It may raise."""
        raise NotImplementedError

    def uninstall(self) -> None:
        """Called once as the adapter goes off, while the runtime is still open. It may raise."""

    def start(self, module: ModuleType) -> None:
        """Turns the adapter on, or leaves a note of why it is off. It never raises."""
        self.on = True
        with self.guard():
            self.install(module)

    def stop(self) -> None:
        """Turns the adapter off, and gives the framework its methods back. It never raises."""
        if not self.on:
            return
        self.on = False
        try:
            self.uninstall()
        except Exception as error:
            self._note_fault(error)
        while self._replacements:
            with contextlib.suppress(Exception):
                _restore(self._replacements.pop())

    # Faults

    def fail(self, error: Exception) -> None:
        """Turns the adapter off for good, and tells clients why. It never raises."""
        if self.on:
            self._note_fault(error)
            self.stop()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an exception in the block the adapter's fault. Keep the program's calls outside."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def require_version(
        self, version: str, lowest: tuple[int, ...], below: tuple[int, ...]
    ) -> None:
        """Raises unless `lowest <= version < below`. Call it first in `install`."""
        numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
        if not lowest <= numbers < below:
            raise UnknownVersionError(
                f"its version is {version}, and the adapter knows those from {_dotted(lowest)} "
                f"and before {_dotted(below)}"
            )

    def _note_fault(self, error: Exception) -> None:
        with contextlib.suppress(Exception):
            if isinstance(error, UnknownVersionError):
                reason = str(error)
            else:
                reason = f"its adapter failed with {type(error).__name__}: {error}"
            text = f"{self.framework} is not being profiled: {reason}"
            self.runtime.note(f"{self.framework} adapter", text)

    # Wrapping

    def time(self, owner: object, name: str, begin: Callable[..., Span | None]) -> None:
        """Runs each call of a method inside the span that `begin` returns, if it returns one.

        `begin` gets the call's arguments. If the method refuses them too, `begin` may raise
        without turning the adapter off.
        """

        def wrap(original: Function) -> Function:
            def timed(*args: Any, **kwargs: Any) -> Any:
                span, fault = self._attempt(begin, args, kwargs)
                if span is not None:
                    with span:
                        return original(*args, **kwargs)
                result = original(*args, **kwargs)
                if fault is not None:  # only now is it known that the arguments were not to blame
                    self.fail(fault)
                return result

            return timed

        self.replace(owner, name, wrap)

    def after(self, owner: object, name: str, action: Callable[..., None]) -> None:
        """Calls `action` with the result and the arguments of each call that does not raise."""

        def wrap(original: Function) -> Function:
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self.guarded(action, result, *args, **kwargs)
                return result

            return followed

        self.replace(owner, name, wrap)

    def replace(self, owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
        """Replaces a function of a class or a module with `wrap(function)`, until `stop`.

        The wrapper must keep the promises that `time` keeps. It may still be called once the
        adapter is off, so it looks at `on` first.
        """
        original = vars(owner).get(name, _INHERITED)
        if isinstance(original, classmethod | staticmethod):
            function = original.__func__
            wrapper: Any = type(original)(functools.wraps(function)(wrap(function)))
        else:
            function = getattr(owner, name)
            wrapper = functools.wraps(function)(wrap(function))
        self._replacements.append(_Replacement(owner, name, original, wrapper))
        setattr(owner, name, wrapper)

    def guarded(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the adapter's own function, if it is on. A fault turns it off, and gives None."""
        result, fault = self._attempt(function, args, kwargs)
        if fault is not None:
            self.fail(fault)
        return result

    def _attempt(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Exception | None]:
        """Calls the adapter's own function, if it is on. Returns the result and the fault."""
        if not self.on:
            return None, None
        try:
            return function(*args, **kwargs), None
        except Exception as error:
            return None, error.with_traceback(None)  # whose frames would keep the model alive

    # Networks

    def network(self, model: object, name: str, *, type: str = "", backend: str = "") -> Network:
        """The model's network. The other arguments describe it, and count only the first time."""
        network = self._networks.by_model.get(model)
        return network or self._networks.add(model, name, type, backend or self.framework)


def _restore(replacement: _Replacement) -> None:
    owner, name, original, wrapper = replacement
    if vars(owner).get(name) is not wrapper:
        return  # another tool has wrapped ours, which now only passes calls on
    if original is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
