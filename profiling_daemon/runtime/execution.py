"""An execution that something other than a span has timed."""

import operator
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from profiling_daemon.runtime.attributes import AttributeValue, checked

_LARGEST = 2**63 - 1
_CLOCK_TOLERANCE_NS = 10**9  # how far a device's clock may run ahead of ours


@dataclass(frozen=True, slots=True)
class Execution:
    """One run of a network or a layer, for `Runtime.record`.

    Times are on the clock of `time.monotonic_ns()`. `layers` are the executions directly inside
    this one, and must lie within its times. `type` and `backend` describe a layer. A `thread` of 0
    means that of the execution around it or, for the outermost, the thread that records it.
    """

    name: str
    start_ns: int
    end_ns: int
    thread: int = 0
    backend: str = ""
    layers: Sequence["Execution"] = ()
    _: KW_ONLY
    type: str = ""
    attributes: Mapping[str, AttributeValue] = field(default_factory=dict)
    _count: int = field(init=False, repr=False, compare=False)  # itself, and all inside it

    def __post_init__(self) -> None:
        """Checks every field, and keeps copies, since another thread reads them later."""
        for name in ("name", "backend", "type"):
            check_text(f"an execution's {name}", getattr(self, name))
        self._keep_number("start_ns", least=1)
        self._keep_number("end_ns", least=self.start_ns)
        self._keep_number("thread", least=0)
        if not isinstance(self.attributes, Mapping):
            raise TypeError(f"attributes must be a mapping, not {type(self.attributes).__name__}")
        self._keep("attributes", checked(self.attributes))
        self._keep("layers", tuple(self.layers))
        for layer in self.layers:
            self._check_layer(layer)
        self._keep("_count", 1 + sum(layer._count for layer in self.layers))

    def _keep(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _keep_number(self, name: str, least: int) -> None:
        value = getattr(self, name)
        try:
            number = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name} of {self.name!r} must be a whole number, not {type(value).__name__}"
            ) from None
        if not least <= number <= _LARGEST:
            raise ValueError(
                f"{name} of {self.name!r} must be at least {least} and below 2**63, not {number}"
            )
        self._keep(name, number)

    def _check_layer(self, layer: object) -> None:
        if not isinstance(layer, Execution):
            raise TypeError(
                f"a layer of {self.name!r} must be an Execution, not {type(layer).__name__}"
            )
        if layer.start_ns < self.start_ns or layer.end_ns > self.end_ns:
            raise ValueError(
                f"the layer {layer.name!r} ({layer.start_ns} to {layer.end_ns}) does not lie "
                f"within {self.name!r} ({self.start_ns} to {self.end_ns})"
            )


def check_recordable(execution: object) -> None:
    """Raises unless it is an `Execution` that has ended, on our clock."""
    if not isinstance(execution, Execution):
        raise TypeError(f"expected an Execution, not {type(execution).__name__}")
    ahead_ns = execution.end_ns - time.monotonic_ns()
    if ahead_ns > _CLOCK_TOLERANCE_NS:
        raise ValueError(
            f"{execution.name!r} ends {ahead_ns / 1e9:,.0f} s from now; "
            "give its times on the clock of time.monotonic_ns()"
        )


def check_text(what: str, text: object) -> None:
    """Raises `TypeError` unless it is a string."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
