"""A report's counters: as a few sentences, and as the full table."""

from collections import Counter

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.grid import Grid, Row, figure_columns, first, text_columns
from profiling_daemon.quantities import (
    format_number,
    format_rate,
    format_size,
    format_value,
    plural,
)

_MAX_PROCESSES = 3
_MAX_OTHERS = 4
_NOTABLE_PRESSURE = 0.05  # of the time
_PRESSURES = {"CPU pressure": "a free core", "Memory pressure": "memory", "I/O pressure": "I/O"}
_MACHINE = ("host", "host_sensors")
_INFERENCES = "_network_inferences"
# The report gives what these count in other words, as networks and as losses.
_TOLD_ELSEWHERE = (_INFERENCES, "_profiler")


def lines(report: Document) -> list[str]:
    """What the counters say of each program and of the machine, and what else was counted."""
    machine = []
    processes: dict[str, list[Document]] = {}
    others = []
    for counter in report["counters"]:
        category = counter["category"]
        if _mean(counter) is None:
            continue
        if category in _MACHINE:
            machine.append(counter)
        elif category.endswith("_process"):
            processes.setdefault(category, []).append(counter)
        elif not category.endswith(_TOLD_ELSEWHERE):
            others.append(counter)
    busiest = sorted(processes.values(), key=_cpu_seconds, reverse=True)
    shown, rest = first(busiest, _MAX_PROCESSES)
    found = [_untimed_line(report), *(_process_line(counters) for counters in shown)]
    if rest:
        seconds = format_value(sum(map(_cpu_seconds, rest)), "seconds")
        found.append(f"{plural(len(rest), 'more program')} used {seconds} of CPU time.")
    found += [_machine_line(machine), _pressure_line(machine), _others_line(others)]
    return [line for line in found if line]


def table(report: Document) -> Grid:
    """Every counter. There are two totals if some counter's reaches back before the capture."""
    listed = report["counters"]
    totals = {"Total": "total"}
    if any(counter.get("total") != counter.get("total_in_capture") for counter in listed):
        totals = {"In capture": "total_in_capture", "With earlier": "total"}
    rows = []
    for counter in listed:
        if counter["kind"] == "absolute":
            values = {"Mean": "mean", "Max": "max"}
            rates = {}
        else:
            values = totals
            rates = {"Mean": "mean_per_s", "Max": "max_per_s"}
        row: Row = {"Category": counter["category"], "Counter": counter["title"]}
        for keys, show in ((values, format_value), (rates, format_rate)):
            for title, key in keys.items():
                if counter[key] is not None:
                    row[title] = show(counter[key], counter["units"])
        rows.append(row)
    return Grid(text_columns("Category", "Counter") + figure_columns(*totals, "Mean", "Max"), rows)


def _mean(counter: Document) -> float | None:
    mean: float | None = counter["mean" if counter["kind"] == "absolute" else "mean_per_s"]
    return mean


def _values(counters: list[Document], name: str, key: str) -> list[float]:
    """One figure of the counters that have this name, such as one for each core."""
    named = (counter for counter in counters if counter["name"] == name)
    return [counter[key] for counter in named if counter.get(key) is not None]


def _cpu_seconds(counters: list[Document]) -> float:
    return sum(_values(counters, "CPU time", "total_in_capture"))


def _untimed_line(report: Document) -> str:
    """The inferences of each network whose runtime sent no timeline, and so has no table."""
    untimed = [runtime for runtime in report["runtimes"] if not runtime["timeline_recorded"]]
    categories = {runtime["name"] + _INFERENCES for runtime in untimed}
    counts: Counter[str] = Counter()
    for counter in report["counters"]:
        if counter["category"] in categories and counter.get("total_in_capture"):
            counts[counter["name"]] += round(counter["total_in_capture"])
    shown, rest = first(counts.most_common(), _MAX_OTHERS)
    facts = [f"{plural(count, 'inference')} of {name}" for name, count in shown]
    if rest:
        facts.append(f"and {plural(len(rest), 'more network')}")
    return f"Counted, and not timed: {'; '.join(facts)}." if facts else ""


def _process_line(counters: list[Document]) -> str:
    facts = []
    for cores in _values(counters, "CPU time", "mean_per_s"):
        facts.append(f"{cores:.2f} cores on average")
    for size in _values(counters, "Resident memory", "max"):
        facts.append(f"up to {format_size(size)} of memory")
    if not facts:
        return ""
    counter = counters[0]
    who = f"{counter['process']} (pid {counter['pid']})" if counter["pid"] else counter["category"]
    return f"{who} used {' and '.join(facts)}."


def _machine_line(counters: list[Document]) -> str:
    facts = []
    busy = _values(counters, "CPU busy", "mean_per_s")
    if busy:
        # In the captures of older daemons, a short one's figure can pass 100%.
        facts.append(f"{plural(len(busy), 'core')}, {min(sum(busy) / len(busy), 1):.0%} busy")
    for size in _values(counters, "Memory available", "min"):
        facts.append(f"at least {format_size(size)} of memory free")
    temperatures = _values(counters, "Temperature", "max")
    if temperatures:
        facts.append(f"up to {format_number(max(temperatures))} °C")
    frequencies = _values(counters, "CPU frequency", "mean")
    if frequencies:
        facts.append(f"{format_value(sum(frequencies) / len(frequencies), 'hertz')} on average")
    return f"The whole machine: {'; '.join(facts)}." if facts else ""


def _pressure_line(counters: list[Document]) -> str:
    waits = [
        f"for {resource} {fraction:.0%} of the time"
        for name, resource in _PRESSURES.items()
        for fraction in _values(counters, name, "mean_per_s")
        if fraction >= _NOTABLE_PRESSURE
    ]
    return f"Some work on it had to wait {', and '.join(waits)}." if waits else ""


def _others_line(counters: list[Document]) -> str:
    """The counters of the programs and their backends, but for those that stayed at 0."""
    moved = [counter for counter in counters if _mean(counter)]
    shown, rest = first(moved, _MAX_OTHERS)
    has_several_sources = len({counter["category"] for counter in moved}) > 1
    facts = []
    for counter in shown:
        title = counter["title"]
        if has_several_sources:
            title = f"{counter['category']}/{title}"
        show = format_value if counter["kind"] == "absolute" else format_rate
        facts.append(f"{title} {show(_mean(counter) or 0, counter['units'])}")
    if rest:
        facts.append(f"and {len(rest):,} more")
    return f"Other counters, on average: {'; '.join(facts)}." if facts else ""
