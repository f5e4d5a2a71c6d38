"""Finds the runs on each side of a comparison, and says which part of a run counts."""

from dataclasses import dataclass, replace
from pathlib import Path

from profiling_daemon.analysis.model import Selection
from profiling_daemon.analysis.runs.judging import FEWEST_RUNS
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import plural

WARM_UP = Selection(skip=10, sparing=True)


@dataclass(frozen=True, slots=True)
class Sides:
    """The captures of each side, one for each run."""

    old: list[Path]
    new: list[Path]
    paired: bool  # the runs at each index were taken one after the other


def selection_for_runs(skip: int | None, selection: Selection) -> Selection:
    """The same stretch less each network's warm-up, unless the user said what to skip."""
    if skip is not None:
        return selection
    return replace(WARM_UP, from_ns=selection.from_ns, to_ns=selection.to_ns)


def find_runs(old: Path, new: Path) -> Sides:
    """Lists two files or folders. Both sides have one run, or enough to show their noise."""
    old_runs = _runs_in(old)
    new_runs = _runs_in(new)
    if len(old_runs) == len(new_runs) == 1:
        return Sides(old_runs, new_runs, paired=False)
    fewest = min(len(old_runs), len(new_runs))
    if fewest < FEWEST_RUNS:
        raise ProfilingError(
            f"{old} has {plural(len(old_runs), 'run')}, and {new} has {len(new_runs):,}. "
            f"The noise between runs shows only with {FEWEST_RUNS} or more on each side. "
            "Record more, or give one capture for each side"
        )
    paired = [run.name for run in old_runs] == [run.name for run in new_runs]
    return Sides(old_runs, new_runs, paired)


def _runs_in(side: Path) -> list[Path]:
    """A capture may have any name, so only hidden files and folders are passed over."""
    if not side.is_dir():
        return [side]
    try:
        entries = sorted(side.iterdir())
    except OSError as error:
        raise ProfilingError(f"cannot read {side}: {error.strerror}") from None
    runs = [entry for entry in entries if not entry.name.startswith(".") and not entry.is_dir()]
    if runs:
        return runs
    if (side / "old").is_dir() and (side / "new").is_dir():
        raise ProfilingError(f"{side} holds both sides. Give {side / 'old'} and {side / 'new'}")
    raise ProfilingError(f"{side} has no capture in it")
