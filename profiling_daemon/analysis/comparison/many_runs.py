"""Puts a comparison's questions to `runs/judging.py`, which takes a run as the unit of noise."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from profiling_daemon.analysis.comparison.digest import Times
from profiling_daemon.analysis.comparison.figures import FEWEST_FOR_A_TAIL, Figure
from profiling_daemon.analysis.comparison.questions import Answer, Question, is_several_times
from profiling_daemon.analysis.runs.judging import Judgement, Measure, judge


def answers(
    questions: Sequence[Question], paired: bool, threshold: float | None
) -> tuple[list[Answer], bool]:
    """The answers in their order, and whether more runs are not needed."""
    verdict = judge([_measure(question) for question in questions], paired, threshold)
    found = [
        _short_tail(question, judgement, threshold)
        if _is_short_tail(question)
        else _answer(judgement)
        for question, judgement in zip(questions, verdict.judgements, strict=True)
    ]
    return found, verdict.clear


def _measure(question: Question) -> Measure:
    row = question.row
    gates = question.gates and not _is_short_tail(question)
    return Measure(row.family, _times(question.old), _times(question.new), row.least_ns, gates)


def _times(figures: list[Figure | None]) -> list[float | None]:
    return [figure.ns if figure else None for figure in figures]


def _is_short_tail(question: Question) -> bool:
    if question.statistic != "p99":
        return False
    return min(_usual_count(question.row.old), _usual_count(question.row.new)) < FEWEST_FOR_A_TAIL


def _usual_count(runs: list[Times | None]) -> float:
    return median([times.count for times in runs if times] or [0])


def _short_tail(question: Question, judgement: Judgement, threshold: float | None) -> Answer:
    change = judgement.change
    is_past_bar = threshold is not None and change is not None and change > threshold
    return Answer(
        "unjudged",
        judgement.old_ns,
        judgement.new_ns,
        change,
        inconclusive=question.gates and is_past_bar,
        doubt=None if change is None else "few",
    )


def _answer(judgement: Judgement) -> Answer:
    old_ns = judgement.old_ns
    new_ns = judgement.new_ns
    if old_ns is None or new_ns is None:
        return Answer("unjudged", old_ns, new_ns)
    answer = Answer(
        judgement.status,
        old_ns,
        new_ns,
        judgement.change,
        judgement.low,
        judgement.high,
        judgement.regression,
        judgement.inconclusive,
    )
    if judgement.low is None or judgement.change is None:
        return replace(answer, doubt="few")
    noise_ns = round((judgement.change - judgement.low) * old_ns)
    answer = replace(answer, noise_ns=noise_ns, is_judged=True)
    if answer.status == "same" and is_several_times(old_ns, new_ns):
        return replace(answer, status="unjudged", doubt="few")
    return replace(answer, doubt="noise") if answer.inconclusive else answer
