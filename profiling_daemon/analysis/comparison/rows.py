"""One network's part of a comparison: its rows, what is asked of each, and their documents."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from profiling_daemon.analysis.comparison.digest import Times
from profiling_daemon.analysis.comparison.figures import STATISTICS
from profiling_daemon.analysis.comparison.histogram import distribution
from profiling_daemon.analysis.comparison.pairing import LayerKey, pair_layers
from profiling_daemon.analysis.comparison.questions import Answer, Criteria, Question, Row
from profiling_daemon.analysis.comparison.sides import Pair, Track
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.runs.judging import Family

# A layer must add this share of an inference's time to be a regression. Layers of a microsecond
# differ by half between equal runs.
_LEAST_IMPACT = 0.02
_LEAST_CHANGE_OF_CALLS = 0.1  # for a count that varies from one inference to the next

Answers = Mapping[Question, Answer]


@dataclass(frozen=True, slots=True)
class _Asked:
    row: Row
    names: Document
    questions: list[Question]


class NetworkRows:
    """Have its `questions` answered, and then ask for its `document`."""

    def __init__(self, pair: Pair, criteria: Criteria) -> None:
        self._pair = pair
        self._on = criteria.on
        old_medians = [times.figures["p50"].ns for times in pair.old.inferences if times]
        self._least_impact_ns = _LEAST_IMPACT * median(old_medians or [0])
        row = Row(Family.INFERENCES, pair, pair.old.inferences, pair.new.inferences)
        questions = [Question(row, each, gates=each in self._on) for each in STATISTICS]
        self._inferences = _Asked(row, {}, questions)
        self._layers = [self._layer(before, after) for before, after in _layer_pairs(pair)]
        # Fusing layers moves time from one type to another, which is no regression.
        types_gate = len(pair.old.runs) > 1 and pair.old.type_of == pair.new.type_of
        names = dict.fromkeys([*pair.old.types, *pair.new.types])
        self._types = [self._type(name, types_gate) for name in names]

    @property
    def questions(self) -> Iterator[Question]:
        for asked in (self._inferences, *self._types, *self._layers):
            yield from asked.questions

    def document(self, answers: Answers) -> Document:
        pair = self._pair
        return {
            "process": pair.either.identity.process,
            "title": pair.either.title,
            "heading": pair.either.heading,
            "inferences": _row(self._inferences, answers),
            "old_inferences_with_layers": pair.old.inferences_with_layers,
            "new_inferences_with_layers": pair.new.inferences_with_layers,
            "distribution": distribution(pair.old.latency_steps, pair.new.latency_steps),
            "types": _by_change([_row(asked, answers) for asked in self._types]),
            "layers": _by_change([_row(asked, answers) for asked in self._layers]),
        }

    def _layer(self, before: LayerKey | None, after: LayerKey | None) -> _Asked:
        pair = self._pair
        new = pair.new.layer(after)
        least_ns = self._least_impact_ns / (_calls(new) or 1)
        row = Row(Family.LAYERS, pair, pair.old.layer(before), new, least_ns)
        # A layer's tail is wherever an interruption happened to fall, so it is only shown.
        questions = [
            Question(row, statistic, gates=statistic in self._on and statistic != "p99")
            for statistic in dict.fromkeys(["p50", *self._on])
        ]
        key = after or before
        assert key
        names = {
            "name": key.name,
            "type": (pair.new if after else pair.old).type_of[key],
            "backend": key.backend,
            "old_backend": before.backend if before else None,
        }
        return _Asked(row, names, questions)

    def _type(self, name: str | None, gates: bool) -> _Asked:
        pair = self._pair
        old = pair.old.of_type(name)
        new = pair.new.of_type(name)
        row = Row(Family.TYPES, pair, old, new, self._least_impact_ns)
        questions = [Question(row, each, gates and each in self._on) for each in ("p50", "mean")]
        return _Asked(row, {"type": name}, questions)


def _layer_pairs(pair: Pair) -> Iterator[tuple[LayerKey | None, LayerKey | None]]:
    old = list(pair.old.type_of)
    new = list(pair.new.type_of)
    partners = pair_layers(old, new)
    successors = {before: new[after] for after, before in partners.items()}
    yield from ((key, successors.get(index)) for index, key in enumerate(old))
    yield from ((None, key) for index, key in enumerate(new) if index not in partners)


def _by_change(rows: list[Document]) -> list[Document]:
    return sorted(rows, key=lambda row: -abs((row["new_p50_ns"] or 0) - (row["old_p50_ns"] or 0)))


def _row(asked: _Asked, answers: Answers) -> Document:
    row = asked.row
    absence = _absence(row)
    changes = {
        question.statistic: _change(question, answers[question], absence)
        for question in asked.questions
    }
    of_median = answers[asked.questions[0]]
    is_inferences = row.family is Family.INFERENCES
    old_calls = None if is_inferences else _calls(row.old)
    new_calls = None if is_inferences else _calls(row.new)
    return {
        **asked.names,
        "status": absence or of_median.status,
        "old_count": sum(times.count for times in row.old if times),
        "new_count": sum(times.count for times in row.new if times),
        "old_p50_ns": of_median.old_ns,
        "new_p50_ns": of_median.new_ns,
        "change": of_median.change,
        "noise_ns": of_median.noise_ns,
        "regression": any(change["regression"] for change in changes.values()),
        "inconclusive": any(change["inconclusive"] for change in changes.values()),
        "old_calls": old_calls,
        "new_calls": new_calls,
        "calls_changed": _have_calls_changed(old_calls, new_calls),
        **{statistic: changes.get(statistic) for statistic in STATISTICS},
    }


def _change(question: Question, answer: Answer, absence: str | None) -> Document:
    change: Document = {
        "status": absence or answer.status,
        "old_ns": answer.old_ns,
        "new_ns": answer.new_ns,
        "change": answer.change,
        "low": answer.low,
        "high": answer.high,
        "regression": answer.regression,
        "inconclusive": answer.inconclusive,
        "doubt": answer.doubt,
    }
    if question.row.family is Family.INFERENCES:
        change["old_runs_ns"] = [figure.ns if figure else None for figure in question.old]
        change["new_runs_ns"] = [figure.ns if figure else None for figure in question.new]
    return change


def _absence(row: Row) -> str | None:
    """The status of a row that only one side has a time for."""
    if any(row.old) == any(row.new):
        return None
    if any(row.new):
        return _why_unknown(row.family, row.pair.old) or "added"
    return _why_unknown(row.family, row.pair.new) or "removed"


def _why_unknown(family: Family, side: Track) -> str | None:
    """Why a side may have run something that it has no time for."""
    runs = side.present
    if not runs:
        return None
    if family is Family.LAYERS and any(run.has_unnamed_layers for run in runs):
        return "unnamed"
    if family is Family.LAYERS and not side.type_of:
        return "unrecorded"
    if family is Family.TYPES and not any(run.types for run in runs):
        return "unrecorded"
    return "unmeasured" if any(run.lacks_times for run in runs) else None


def _calls(runs: list[Times | None]) -> float | None:
    calls = [times.calls for times in runs if times]
    return float(median(calls)) if calls else None


def _have_calls_changed(old: float | None, new: float | None) -> bool:
    if old is None or new is None:
        return False
    if old.is_integer() and new.is_integer():
        return old != new
    return abs(new - old) > _LEAST_CHANGE_OF_CALLS * old
