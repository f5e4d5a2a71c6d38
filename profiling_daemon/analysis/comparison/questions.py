"""What a judge is asked, and what it answers."""

from dataclasses import dataclass

from profiling_daemon.analysis.comparison.digest import Times
from profiling_daemon.analysis.comparison.figures import Figure
from profiling_daemon.analysis.comparison.sides import Pair
from profiling_daemon.analysis.runs.judging import Family

SEVERAL_TIMES = 3  # a change by this factor is never called noise


@dataclass(frozen=True, slots=True)
class Criteria:
    """What the user holds against the new side."""

    threshold: float | None = None  # a fraction of the old time
    on: tuple[str, ...] = ("p50",)


@dataclass(frozen=True, slots=True)
class Row:
    """A network's inferences, one of its types or one of its layers, in each run."""

    family: Family
    pair: Pair
    old: list[Times | None]
    new: list[Times | None]
    least_ns: float = 0  # growth of up to this is never held against it


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    """Whether one statistic of one row changed."""

    row: Row
    statistic: str
    gates: bool  # if not, the answer is only shown

    @property
    def old(self) -> list[Figure | None]:
        return [times.figures[self.statistic] if times else None for times in self.row.old]

    @property
    def new(self) -> list[Figure | None]:
        return [times.figures[self.statistic] if times else None for times in self.row.new]


@dataclass(frozen=True, slots=True)
class Answer:
    """Changes are fractions of the old time."""

    status: str  # slower, faster, same or unjudged
    old_ns: int | None
    new_ns: int | None
    change: float | None = None
    low: float | None = None
    high: float | None = None  # None beside a `low` if it is unbounded
    regression: bool = False
    inconclusive: bool = False
    doubt: str | None = None  # noise, few or waited
    noise_ns: int | None = None
    is_judged: bool = False


def is_several_times(old_ns: float, new_ns: float) -> bool:
    """Whether either is several times the other."""
    return max(old_ns, new_ns) >= SEVERAL_TIMES * min(old_ns, new_ns) > 0
