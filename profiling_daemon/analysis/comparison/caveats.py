"""What a reader should know before trusting a comparison."""

from collections.abc import Iterable, Iterator, Sequence

from profiling_daemon.analysis.comparison.digest import Run
from profiling_daemon.analysis.comparison.pairing import have_similar_layers
from profiling_daemon.analysis.comparison.sides import Pair
from profiling_daemon.analysis.runs.judging import FIRST_LOOK

_MACHINE = {"host": "host", "cpu": "CPU", "cores": "cores", "kernel": "kernel"}
_NOTABLE_WAIT = 0.05  # of the median
_UNEQUAL_WAIT = 0.2
_LISTED_VALUES = 3
_LISTED_WARNINGS = 10  # of each kind
_UNPAIRED = (
    "the two sides' files have different names, so their runs are not paired. If the machine's "
    "speed changed between the sides, that counts as a change. `compare` takes runs in turns"
)
_FEW = (
    f"with fewer than {FIRST_LOOK} runs a side, the intervals are wide, and a machine that has "
    "two speeds can still pass for a change"
)


def warnings_of(
    old: Sequence[Run], new: Sequence[Run], pairs: list[Pair], paired: bool
) -> list[str]:
    shared = [pair for pair in pairs if pair.old.present and pair.new.present]
    runs = [*old, *new]
    found = _limited(f"{run.name}: {loss}" for run in runs for loss in run.losses)
    found += _limited(
        f"{run.name} has no inferences. {run.why_empty}" for run in runs if run.why_empty
    )
    found += _machines(old, new)
    found += _limited(_shapes(shared))
    found += _limited(_strangers(shared))
    found += _limited(_unequal_waits(shared) if paired else _waits(shared))
    if len(old) > 1 and not paired:
        found.append(_UNPAIRED)
    if 1 < min(len(old), len(new)) < FIRST_LOOK:
        found.append(_FEW)
    return found


def notes_of(runs: Sequence[Run]) -> list[str]:
    """What was selected of one side, and what its profiles lack. Its runs mostly say the same."""
    first = runs[0]
    notes = [f"{first.name}: {first.selection}"] if first.selection else []
    if notes and len(runs) > 1:
        notes[0] += " The other runs likewise."
    tellers: dict[str, str] = {}
    for run in runs:
        for note in run.notes:
            tellers.setdefault(note, run.name)
    return notes + _limited(f"{name}: {note}" for note, name in tellers.items())


def _limited(warnings: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(warnings))
    rest = len(distinct) - _LISTED_WARNINGS
    return distinct[:_LISTED_WARNINGS] + ([f"and {rest:,} more like that"] if rest > 0 else [])


def _some(values: Iterable[object]) -> str:
    texts = sorted(map(str, values))
    more = " or others" if len(texts) > _LISTED_VALUES else ""
    return " or ".join(texts[:_LISTED_VALUES]) + more


def _machines(old: Sequence[Run], new: Sequence[Run]) -> list[str]:
    differences = []
    for key, title in _MACHINE.items():
        before = {getattr(run.origin, key) for run in old} - {None}
        after = {getattr(run.origin, key) for run in new} - {None}
        if before and after and before != after:
            differences.append(f"{title} {_some(before)}, then {_some(after)}")
    return [f"the machines differ: {'; '.join(differences)}"] if differences else []


def _shapes(pairs: list[Pair]) -> Iterator[str]:
    for pair in pairs:
        old = pair.old.shapes
        new = pair.new.shapes
        if old and new and old != new:
            before = _some(old - new or old)
            after = _some(new - old or new)
            yield f"{pair.label}: the input shapes differ: {before}, then {after}"


def _strangers(pairs: list[Pair]) -> Iterator[str]:
    for pair in pairs:
        old = pair.old.identity
        new = pair.new.identity
        if old.layer_names and new.layer_names and not have_similar_layers(old, new):
            yield f"{pair.label}: the sides share few layers, and may be different networks"


def _unequal_waits(pairs: list[Pair]) -> Iterator[str]:
    """Runs that were taken in turns share the machine's troubles, so only a difference is news."""
    for pair in pairs:
        old = pair.old.waited("p50")
        new = pair.new.waited("p50")
        if abs(new - old) >= _UNEQUAL_WAIT:
            yield (
                f"{pair.label}: inferences waited for a core, or were throttled, for about "
                f"{old:.0%} of their time in a usual old run, and {new:.0%} in a new one"
            )


def _waits(pairs: list[Pair]) -> Iterator[str]:
    for pair in pairs:
        for side, track in (("old", pair.old), ("new", pair.new)):
            share = track.waited("p50")
            if share >= _NOTABLE_WAIT:
                yield (
                    f"{pair.label}: the {side} inferences waited for a core, or were throttled, "
                    f"for about {share:.0%} of their time. `compare` allows for a busy machine"
                )
