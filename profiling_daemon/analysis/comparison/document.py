"""The comparison as a document: what `diff --json` prints, and its other forms are drawn from."""

import dataclasses
from collections.abc import Sequence

from profiling_daemon.analysis.comparison import many_runs, one_run
from profiling_daemon.analysis.comparison.caveats import notes_of, warnings_of
from profiling_daemon.analysis.comparison.digest import Run
from profiling_daemon.analysis.comparison.figures import FEWEST_EXECUTIONS, FEWEST_FOR_A_TAIL
from profiling_daemon.analysis.comparison.questions import Criteria
from profiling_daemon.analysis.comparison.rows import Answers, NetworkRows
from profiling_daemon.analysis.comparison.sides import Pair, pair_sides
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.runs import judging
from profiling_daemon.quantities import plural

_CHANGES = {"slower", "faster", "added", "removed"}


def compare(
    old: Sequence[Run],
    new: Sequence[Run],
    criteria: Criteria,
    paired: bool = False,
    warnings: Sequence[str] = (),
    names: tuple[str, str] = ("old", "new"),
) -> Document:
    """Builds the document. Its keys are public, so a released one keeps its name and meaning.

    `paired` says that the runs at each index were taken one after the other.
    """
    is_single = len(old) == len(new) == 1
    paired = paired and not is_single
    pairs = pair_sides(old, new)
    parts = [NetworkRows(pair, criteria) for pair in pairs]
    questions = [question for part in parts for question in part.questions]
    if is_single:
        found = [one_run.answer(question, criteria.threshold) for question in questions]
        clear = False
    else:
        found, clear = many_runs.answers(questions, paired, criteria.threshold)
    answers = dict(zip(questions, found, strict=True))
    networks = [part.document(answers) for part in parts]

    fewest_runs = 1 if is_single else judging.FEWEST_RUNS
    why_unjudged = _why_unmatched(pairs, fewest_runs) or _why_too_few(answers, criteria, is_single)
    result: Document = {
        "regression": any(answer.regression for answer in found),
        "inconclusive": any(answer.inconclusive for answer in found),
        "judged": why_unjudged is None,
        "why_unjudged": why_unjudged,
        "complete": not any(run.losses for run in (*old, *new)),
        "clear": clear,
        "threshold": criteria.threshold,
        "on": list(criteria.on),
        "paired": paired,
        "method": one_run.METHOD if is_single else judging.method(paired),
        "confidence": None if is_single else judging.CONFIDENCE,
        "old": _side(names[0], old),
        "new": _side(names[1], new),
        "warnings": [*warnings, *warnings_of(old, new, pairs, paired)],
        "notes": [*notes_of(old), *notes_of(new)],
        "networks": networks,
    }
    return {"verdict": _verdict(result), **result}


def _side(name: str, runs: Sequence[Run]) -> Document:
    return {"name": name, "runs": len(runs), "origin": dataclasses.asdict(runs[0].origin)}


def _why_unmatched(pairs: list[Pair], fewest_runs: int) -> str | None:
    """Names a network that is gone. One of several copies, as in a pool of workers, may go."""
    if pairs and not any(pair.old.present and pair.new.present for pair in pairs):
        old = next((pair.label for pair in pairs if pair.old.present), "none")
        new = next((pair.label for pair in pairs if pair.new.present), "none")
        return f"the sides have no network in common. The old has {old}; the new has {new}"
    remaining = {
        track.identity.name or track.identity.layer_names
        for pair in pairs
        if pair.new.runs_with_inferences >= fewest_runs
        for track in (pair.old, pair.new)
        if track.present
    }
    gone = [
        pair
        for pair in pairs
        if pair.old.runs_with_inferences >= fewest_runs
        and (pair.old.identity.name or pair.old.identity.layer_names) not in remaining
    ]
    if not gone:
        return None
    runs = gone[0].new.runs_with_inferences
    where = f"in only {plural(runs, 'run')} of the new side" if runs else "only on the old side"
    more = f", like {plural(len(gone) - 1, 'other network')}" if len(gone) > 1 else ""
    return f"{gone[0].label} has inferences {where}{more}"


def _why_too_few(answers: Answers, criteria: Criteria, is_single: bool) -> str | None:
    """A gate that cannot fail must not pass, so each statistic needs a row that was judged."""
    judged = {each.statistic for each, answer in answers.items() if each.gates and answer.is_judged}
    lacking = set(criteria.on) - judged
    if not lacking:
        return None
    if lacking == {"p99"}:
        where = "on each side" if is_single else "in each run, after its warm-up"
        return f"p99 takes {FEWEST_FOR_A_TAIL} inferences of a network {where}"
    if is_single:
        needed = f"{FEWEST_EXECUTIONS} inferences of a network in both"
    else:
        needed = f"a network in {judging.FEWEST_RUNS} runs of each side"
    return f"nothing could be judged: that takes {needed}"


def _verdict(result: Document) -> str:
    if result["regression"]:
        return "regression"
    if not result["judged"]:
        return "unjudged"
    if result["threshold"] is not None:
        return "inconclusive" if result["inconclusive"] else "passed"
    has_changed = any(_has_changed(network, result["on"]) for network in result["networks"])
    return "changed" if has_changed else "same"


def _has_changed(network: Document, on: list[str]) -> bool:
    """A tail that moved counts, whichever statistics were asked for."""
    rows = [network["inferences"], *network["types"], *network["layers"]]
    statuses = {row[each]["status"] for row in rows for each in on if row[each]}
    statuses.add(network["inferences"]["p99"]["status"])
    return bool(statuses & _CHANGES) or any(row["calls_changed"] for row in rows)
