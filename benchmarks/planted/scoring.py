"""Holds what was planted against what the report says. `docs/performance.md` states the rule."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from benchmarks.planted.plants import CAUSES, DECOYS, Plant

NEIGHBOUR = "neighbour"  # the name of the planted processes
OTHER_NETWORK = "other"  # a server's second client, which gets no plants
_LEAST_EXCESS_NS = 10_000_000


class Verdict(StrEnum):
    RIGHT = "right"
    UNKNOWN = "unknown"
    MISSED = "missed"
    WRONG = "wrong"
    NO_SPIKE = "no spike"


@dataclass(frozen=True)
class Planting:
    """One planted inference, as noted without the profiler."""

    plant: str
    asked_ns: int
    answered_ns: int
    took_ns: int  # by the program's own clock
    usual_ns: int  # the median of those without a plant, by the same clock

    @property
    def is_spike(self):
        return self.took_ns - self.usual_ns >= max(self.usual_ns, _LEAST_EXCESS_NS)


@dataclass(frozen=True)
class Outcome:
    program: str
    planting: Planting
    item: dict | None  # of the report's `slowest`

    @property
    def plant(self):
        return Plant(self.planting.plant)

    @property
    def verdict(self):
        if not self.planting.is_spike:
            return Verdict.NO_SPIKE
        if self.item is None:
            return Verdict.MISSED
        if self.item["cause"] == "unknown":
            return Verdict.UNKNOWN
        expected = "blocked" if self.plant in DECOYS else CAUSES[self.plant]
        return Verdict.RIGHT if self.item["cause"] == expected else Verdict.WRONG

    @property
    def names_neighbour(self):
        return bool(self.item) and any(each["name"] == NEIGHBOUR for each in self.item["neighbours"])

    def __str__(self):
        said = ""
        if self.item:
            said = ", ".join(f"{cause} {ns / 1e6:.0f} ms" for cause, ns in self.item["causes"].items())
        times = f"{self.planting.took_ns / 1e6:.0f} ms for {self.planting.usual_ns / 1e6:.0f}"
        return f"{self.verdict}: {self.program}, {self.plant}, {times}: {said or 'not listed'}"


def outcomes(program, plantings, report):
    """Finds each planted inference in the report. It is the one whose middle lies between question and answer."""
    networks = [network for runtime in report["runtimes"] for network in runtime["networks"]]
    items = [item for network in networks if network["name"] != OTHER_NETWORK for item in network["slowest"]]

    def item_of(planting):
        for item in items:
            if planting.asked_ns <= item["start_ns"] + item["duration_ns"] // 2 <= planting.answered_ns:
                return item
        return None

    return [Outcome(program, planting, item_of(planting)) for planting in plantings]


def tally(scored):
    return Counter(outcome.verdict for outcome in scored if outcome.planting.is_spike)


def table(scored):
    """Markdown, with a row for each plant and a column for each program."""
    programs = list(dict.fromkeys(outcome.program for outcome in scored))
    lines = [["Planted", "Cause", *programs, "All"], ["---"] * (len(programs) + 3)]
    for plant, cause in CAUSES.items():
        planted = [outcome for outcome in scored if outcome.plant is plant]
        cells = [_cell([outcome for outcome in planted if outcome.program == program]) for program in programs]
        lines.append([plant, f"`{cause}`", *cells, _cell(planted)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(scored):
    if not scored:
        return ""
    counts = tally(scored)
    others = [f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict] and verdict is not Verdict.RIGHT]
    return ", ".join([f"{counts[Verdict.RIGHT]} of {counts.total()}", *others])
