"""The application's own counters and gauges, as one backend context."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.tripwire import Tripwire
from profiling_daemon.service.backend import MAX_DELTA
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues
from protocol.packets import MAX_VALUE

# Within what the daemon accepts from one runtime by default.
MAX_COUNTERS = 1000
_MAX_TEXT_SIZE = 256 << 10


@dataclass(frozen=True, slots=True)
class Declaration:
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


def _whole(number: float, most: int) -> int:
    if isinstance(number, float) and not number.is_integer():
        raise ValueError(
            f"{number} is not a whole number. For thousandths, declare multiplier=0.001 and count those"
        )
    number = int(number) if isinstance(number, float) else operator.index(number)
    if not 0 <= number <= most:
        raise ValueError(
            f"{number} is out of range: it must be from 0 to {most:,}. A multiplier can scale it"
        )
    return number


class Delta:
    """Made by `Runtime.counter`."""

    def __init__(self, tripwire: Tripwire | None = None) -> None:
        self._tripwire = tripwire or Tripwire()
        self._reset()

    def add(self, amount: int = 1) -> None:
        """A whole number, which readers multiply by the counter's multiplier."""
        amount = _whole(amount, MAX_DELTA)
        with self._lock:
            self._total += amount
        self._tripwire.touch()

    def _reset(self) -> None:
        self._lock = thread.RLock()  # a signal handler may count too
        self._total = self._reported = 0

    def _read(self) -> int:
        delta = min(self._total - self._reported, MAX_DELTA)
        self._reported += delta
        return delta


class Gauge:
    """Made by `Runtime.gauge`. It has no value until it is set."""

    def __init__(self, tripwire: Tripwire | None = None) -> None:
        self._tripwire = tripwire or Tripwire()
        self._reset()

    def set(self, value: int) -> None:
        """A whole number below 2³², which readers multiply by the gauge's multiplier."""
        self._value: int | None = _whole(value, MAX_VALUE)
        self._tripwire.touch()

    def _reset(self) -> None:
        self._value = None

    def _read(self) -> int | None:
        return self._value


class ApplicationContext(BackendContext):
    name = "application"
    sampled_at_once = True

    def __init__(self, tripwire: Tripwire) -> None:
        self._tripwire = tripwire
        self._declared: dict[tuple[str, str], tuple[Declaration, Delta | Gauge]] = {}
        self._text_size = 0
        self.reset()

    def reset(self) -> None:
        """Forgets the values of the process that forked this one."""
        self._lock = thread.RLock()
        self._registered: list[Delta | Gauge] = []
        self._active: Sequence[int] = ()
        for _, cell in self._declared.values():
            cell._reset()

    @property
    def stale(self) -> bool:
        return len(self._registered) != len(self._declared)

    def declare(self, new: Declaration) -> Delta | Gauge:
        with self._lock:
            if (key := (new.category, new.name)) not in self._declared:
                size = self._text_size + len("".join(new.texts).encode(errors="backslashreplace"))
                if len(self._declared) >= MAX_COUNTERS or size > _MAX_TEXT_SIZE:
                    raise ValueError(
                        f"a runtime has at most {MAX_COUNTERS} counters, with {_MAX_TEXT_SIZE} bytes of text"
                    )
                kind = Gauge if new.absolute else Delta
                self._declared[key] = new, kind(self._tripwire)
                self._text_size = size
            old, cell = self._declared[key]
        if old != new:
            raise ValueError(f"{new.category}/{new.name} is declared already, with other settings")
        return cell

    def register_counters(self, registry: CounterRegistry) -> None:
        declared = list(self._declared.copy().values())
        self._registered = [cell for _, cell in declared]
        for d, _ in declared:
            registry.counter(
                d.category,
                d.name,
                description=d.description,
                units=d.units,
                multiplier=d.multiplier,
                absolute=d.absolute,
            )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = counter_ids

    def report_counter_values(self) -> list[CounterValues]:
        return [CounterValues(self.read(self._active))]

    def read(self, ids: Iterable[int]) -> dict[int, int]:
        return {uid: value for uid in ids if (value := self._registered[uid]._read()) is not None}
