"""The application's own counters and gauges, as one backend context.

The program's threads only change a number in a `Delta` or a `Gauge`, and the sender's thread reads
it once a period. A counter may be declared at any time. The context is then `stale`, until the
sender has it register its counters again. A counter's id is its place in the order of declaration.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.tripwire import Tripwire
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues
from profiling_daemon.service.sums import MAX_DELTA
from protocol.packets import MAX_VALUE

# Within what the daemon accepts from one runtime by default.
MAX_COUNTERS = 1000
_MAX_TEXT_SIZE = 256 << 10


@dataclass(frozen=True, slots=True)
class CounterDefinition:
    """What the program said of one counter. A bad argument raises here."""

    category: str
    name: str
    description: str
    units: str | None
    multiplier: float
    absolute: bool

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in self.texts):
            raise TypeError("a counter's category, name, description and units must be strings")
        if not self.category or not self.name:
            raise ValueError("a counter needs a category and a name")
        if not 0 < abs(self.multiplier) < float("inf"):
            raise ValueError(f"{self.multiplier} cannot be a multiplier")

    @property
    def texts(self) -> tuple[str, ...]:
        return self.category, self.name, self.description, self.units or ""


def _whole_number(number: float, most: int) -> int:
    """Returns it as an `int`, or raises unless it is a whole number from 0 to `most`."""
    if isinstance(number, float) and not number.is_integer():
        raise ValueError(
            f"{number} is not a whole number. "
            "For thousandths, declare multiplier=0.001 and count those"
        )
    number = int(number) if isinstance(number, float) else operator.index(number)
    if not 0 <= number <= most:
        raise ValueError(
            f"{number} is out of range: it must be from 0 to {most:,}. A multiplier can scale it"
        )
    return number


class Delta:
    """A count that adds up. `Runtime.counter` makes it."""

    def __init__(self, tripwire: Tripwire | None = None) -> None:
        self._tripwire = tripwire or Tripwire()
        self._reset()

    def add(self, amount: int = 1) -> None:
        """Adds a whole number, which readers multiply by the counter's multiplier."""
        if type(amount) is not int or not 0 <= amount <= MAX_DELTA:
            amount = _whole_number(amount, MAX_DELTA)
        with self._lock:
            self._total += amount
        self._tripwire.touch()

    def _reset(self) -> None:
        self._lock = thread.RLock()  # a signal handler may count too
        self._total = 0
        self._reported = 0

    def _read(self) -> int:
        """Takes what was added since the last call, or as much of it as one report holds."""
        delta = min(self._total - self._reported, MAX_DELTA)
        self._reported += delta
        return delta


class Gauge:
    """A level, which has no value until it is set. `Runtime.gauge` makes it."""

    def __init__(self, tripwire: Tripwire | None = None) -> None:
        self._tripwire = tripwire or Tripwire()
        self._reset()

    def set(self, value: int) -> None:
        """Sets a whole number below 2³², which readers multiply by the gauge's multiplier."""
        self._value: int | None = _whole_number(value, MAX_VALUE)
        self._tripwire.touch()

    def _reset(self) -> None:
        self._value = None

    def _read(self) -> int | None:
        return self._value


class ApplicationContext(BackendContext):
    """Holds a runtime's counters and gauges, and reports them to the service."""

    name = "application"
    sampled_at_once = True

    def __init__(self, tripwire: Tripwire) -> None:
        self._tripwire = tripwire
        self._declared: dict[tuple[str, str], tuple[CounterDefinition, Delta | Gauge]] = {}
        self._text_size = 0
        self.reset()

    def reset(self) -> None:
        """Forgets the values of the process that forked this one."""
        self._lock = thread.RLock()
        self._registered: list[Delta | Gauge] = []
        self._active: Sequence[int] = ()
        for _, counter in self._declared.values():
            counter._reset()

    @property
    def stale(self) -> bool:
        """Whether a counter has been declared that the service does not know yet."""
        return len(self._registered) != len(self._declared)

    def declare(self, definition: CounterDefinition) -> Delta | Gauge:
        """Returns the counter of that category and name, and makes it if it is new."""
        key = (definition.category, definition.name)
        with self._lock:
            if key not in self._declared:
                self._make_room(definition)
                kind = Gauge if definition.absolute else Delta
                self._declared[key] = (definition, kind(self._tripwire))
            first_definition, counter = self._declared[key]
        if definition != first_definition:
            raise ValueError(f"{'/'.join(key)} is declared already, with other settings")
        return counter

    def register_counters(self, registry: CounterRegistry) -> None:
        declared = self._declared.copy().values()  # another thread may add to it
        self._registered = [counter for _, counter in declared]
        for definition, _ in declared:
            registry.counter(
                definition.category,
                definition.name,
                description=definition.description,
                units=definition.units,
                multiplier=definition.multiplier,
                absolute=definition.absolute,
            )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = counter_ids

    def report_counter_values(self) -> list[CounterValues]:
        return [CounterValues(self.read(self._active))]

    def read(self, own_ids: Iterable[int]) -> dict[int, int]:
        """Takes these counters' values. A gauge that was never set is left out."""
        values = {own_id: self._registered[own_id]._read() for own_id in own_ids}
        return {own_id: value for own_id, value in values.items() if value is not None}

    def _make_room(self, definition: CounterDefinition) -> None:
        """Counts a new counter toward the limits, or raises if it would pass one."""
        text = "".join(definition.texts).encode(errors="backslashreplace")
        if len(self._declared) >= MAX_COUNTERS or self._text_size + len(text) > _MAX_TEXT_SIZE:
            raise ValueError(
                f"a runtime has at most {MAX_COUNTERS} counters, "
                f"with {_MAX_TEXT_SIZE} bytes of text"
            )
        self._text_size += len(text)
