"""`--skip`, `--from` and `--to`: one filter between a reader and whatever takes its findings.

                    from                 to
    inferences   [-a-|--]  [--b--]   [--c-|--]    b and c begin in the stretch, and are kept whole
    deltas      ..|..|.|.....|.....|.....||....   only those that were counted wholly in it
    outages     [~~~~|~]                  |  [~]  the first touches it, so its loss is kept

Much is known only at a capture's end: when it began, if it comes from the flight recorder; which
inferences began first, since they are reported as they end; and what each layer is part of. So a
`_Survey` reads the whole file first, and `_Filter` then reads it again. Neither keeps executions.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from profiling_daemon.analysis.ancestry import Ancestry, is_of_kind
from profiling_daemon.analysis.model import (
    NONE,
    Culprit,
    Executions,
    Finding,
    Ints,
    Kind,
    Loss,
    Network,
    RuntimeEnd,
    Selected,
    Selection,
)
from profiling_daemon.analysis.reading import read_file
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.capture import Progress
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.errors import CaptureError
from profiling_daemon.quantities import format_duration, plural
from protocol.extension import Shortage


def read_selected(
    path: Path, selection: Selection | None, progress: Progress = lambda _: None
) -> Iterator[Finding]:
    """What `read_file` yields, less what a selection leaves out, and then a `Selected`."""
    if selection is None or selection == Selection():
        yield from read_file(path, progress)
        return
    if path.is_fifo() or path.is_char_device():
        raise CaptureError(
            f"cannot select from {path}: that reads it twice, which a pipe does not allow. "
            "Save it to a file first"
        )
    first = read_file(path, lambda position: progress(position // 2))
    with contextlib.closing(Ancestry()) as ancestry:
        survey = _Survey(first, selection.skip, ancestry)
        if selection.sparing:
            survey.spare_short_networks()
        if selection.is_stretch and not survey.has_starts:
            raise CaptureError(
                f"cannot take a stretch of {path}: it says how long inferences took, but not when. "
                "Its first inferences can still be skipped"
            )
        length_ns = survey.end_ns - survey.start_ns
        if selection.from_ns > length_ns:
            raise CaptureError(
                f"nothing is selected: {path} lasts {format_duration(length_ns)}, "
                f"and the stretch begins at {format_duration(selection.from_ns)}"
            )
        size = path.stat().st_size
        second = read_file(path, lambda position: progress((size + position) // 2))
        yield from _Filter(selection, survey, ancestry).apply(second)


def describe(selected: Selected) -> str:
    """Tells a person what the figures cover."""
    selection = selected.selection
    total = selected.inferences + selected.inferences_left_out
    terms = []
    if selection.is_stretch:
        start = format_duration(selected.start_ns - selected.capture_start_ns)
        end = format_duration(selected.end_ns - selected.capture_start_ns)
        terms.append(f"from {start if selection.from_ns else 'the start'} to {end}")
    if selection.sparing:
        terms.append("without warm-up")
    elif selection.skip:
        terms.append(f"without each network's first {selection.skip:,}")
    count = f"{selected.inferences:,}" if selected.inferences else "none"
    text = f"Selected {count} of {plural(total, 'inference')}: {', '.join(terms)}."
    if selected.losses_left_out:
        text += f" Outside that, data was lost in {plural(selected.losses_left_out, 'place')}."
    return text


class _Survey:
    """What must be known of the whole capture, before any of it can be judged."""

    def __init__(self, findings: Iterable[Finding], skip: int, ancestry: Ancestry) -> None:
        self._skip = skip
        self._ancestry = ancestry
        self.has_starts = True
        self._extent: list[int] = []  # of the executions
        # Of each network, the start and id of the inferences to skip, in that order.
        self.skipped: dict[int, Ints] = {}
        self._counts: defaultdict[int, int] = defaultdict(int)  # of each network's inferences
        self.last_start_ns: dict[int, int] = {}  # of each runtime's executions
        self.longest_ns: dict[int, int] = {}
        self.summary = Summary(self._taking_executions(findings), explain=False)
        known = [self.summary.start_ns, self.summary.end_ns, *self._extent]
        times = [time for time in known if time is not None]
        self.start_ns = min(times, default=0)
        self.end_ns = max(times, default=0)

    def spare_short_networks(self) -> None:
        """Skips at most a fifth of each network's inferences, and never its only one."""
        self.skipped = {
            network: earliest[: math.ceil(self._counts[network] / 5)]
            for network, earliest in self.skipped.items()
            if self._counts[network] > 1
        }

    def _taking_executions(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Passes the rest on. Adding executions up is most of a summary's cost."""
        for finding in findings:
            if isinstance(finding, Executions):
                self._add(finding)
            else:
                yield finding

    def _add(self, batch: Executions) -> None:
        self._ancestry.note(batch)
        if any(isinstance(each, Network) and not each.has_starts for each in batch.subjects):
            self.has_starts = False
        times = [*self._extent, int(batch.start.min()), int((batch.start + batch.duration).max())]
        self._extent = [min(times), max(times)]
        runtime = batch.runtime.id
        last_start_ns = int(batch.start.max())
        self.last_start_ns[runtime] = max(last_start_ns, self.last_start_ns.get(runtime, 0))
        self.longest_ns[runtime] = max(int(batch.duration.max()), self.longest_ns.get(runtime, 0))
        if self._skip:
            networks = self._ancestry.networks(batch)
            for network, (subject, part) in zip(networks, batch.groups(), strict=True):
                if isinstance(subject, Network):
                    self._add_inferences(network, batch.start[part], batch.id[part])

    def _add_inferences(self, network: int, starts: Ints, ids: Ints) -> None:
        self._counts[network] += len(starts)
        earliest = self.skipped.get(network, np.empty((0, 2), np.int64))
        if len(earliest) == self._skip and starts.min() > earliest[-1, 0]:
            return
        both = np.concatenate([earliest, np.column_stack([starts, ids])])
        self.skipped[network] = both[np.lexsort([both[:, 1], both[:, 0]])[: self._skip]]


class _Filter:
    def __init__(self, selection: Selection, survey: _Survey, ancestry: Ancestry) -> None:
        self._selection = selection
        self._survey = survey
        self._ancestry = ancestry
        # An end that was not given is open, so that what has no proper time is kept.
        self._from_ns = survey.start_ns + selection.from_ns if selection.from_ns else -NONE
        self._to_ns = NONE
        if selection.to_ns is not None and survey.start_ns + selection.to_ns < survey.end_ns:
            self._to_ns = survey.start_ns + selection.to_ns
        self._inferences = 0
        self._kept_inferences = 0
        self._first_left_out: dict[Network, int] = {}  # the start of each one's earliest
        self._previous_sample_ns: dict[Counter, int] = {}
        self._begun_counters: set[Counter] = set()
        self._counted_before: defaultdict[Counter, float] = defaultdict(int)
        self._losses_left_out = 0
        # By runtime:
        self._outages_around: dict[int, tuple[int, int]] = {}
        self._kept_until_ns: dict[int, int] = {}  # the end of the last execution that is kept
        self._doubtful_losses: dict[int, list[Loss]] = {}

    def apply(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for finding in findings:
            match finding:
                case Executions():
                    yield from self._executions(finding)
                case Sample():
                    yield from self._sample(finding)
                case Shortage():
                    yield from self._shortage(finding)
                case Loss():
                    yield from self._loss(finding)
                case RuntimeEnd():
                    yield from self._settle_losses(finding.runtime.id)
                    yield finding
                case _:
                    yield finding
        yield Selected(
            self._selection,
            capture_start_ns=self._survey.start_ns,
            capture_end_ns=self._survey.end_ns,
            start_ns=max(self._from_ns, self._survey.start_ns),
            end_ns=min(self._to_ns, self._survey.end_ns),
            inferences=self._kept_inferences,
            inferences_left_out=self._inferences - self._kept_inferences,
            losses_left_out=self._losses_left_out,
            first_left_out=self._first_left_out,
            counted_before=self._counted_before,
        )

    def _executions(self, batch: Executions) -> Iterator[Executions]:
        roots = self._ancestry.roots(batch)
        keep = (self._from_ns <= roots.start) & (roots.start < self._to_ns)
        for network in np.unique(roots.network).tolist():
            if network in self._survey.skipped:
                last_start, last_id = self._survey.skipped[network][-1]
                is_tied = roots.start == last_start
                is_later = np.where(is_tied, roots.id > last_id, roots.start > last_start)
                keep &= is_later | (roots.network != network)

        is_inference = is_of_kind(batch, Kind.INFERENCE)
        self._inferences += int(is_inference.sum())
        self._kept_inferences += int((is_inference & keep).sum())
        for subject, part in batch.groups():
            if isinstance(subject, Network) and not keep[part].all():
                start = int(batch.start[part][~keep[part]].min())
                self._first_left_out[subject] = min(start, self._first_left_out.get(subject, NONE))
        if keep.any():
            kept = batch.only(keep)
            until_ns = self._kept_until_ns.get(batch.runtime.id, 0)
            self._kept_until_ns[batch.runtime.id] = max(
                until_ns, int((kept.start + kept.duration).max())
            )
            yield kept

    def _sample(self, sample: Sample) -> Iterator[Sample]:
        counter = sample.counter
        if sample.timestamp_ns > self._to_ns:
            return
        if counter.absolute:
            if sample.timestamp_ns >= self._from_ns:
                yield sample
            return
        previous_ns = self._previous_sample_ns.get(counter, 0)
        self._previous_sample_ns[counter] = sample.timestamp_ns
        connected_ns = counter.runtime.connected_ns if counter.runtime else 0
        began_ns = sample.since_ns or previous_ns or connected_ns
        if min(began_ns, sample.timestamp_ns) < self._from_ns:
            self._counted_before[counter] += sample.value
            return
        if counter not in self._begun_counters and sample.interval_ns:
            # The sample before it is left out, so it must itself say when it began.
            sample = replace(sample, since_ns=sample.timestamp_ns - sample.interval_ns)
        self._begun_counters.add(counter)
        yield sample

    def _shortage(self, shortage: Shortage) -> Iterator[Shortage]:
        """Keeps, whole, one that a kept inference may overlap. That may run on past the stretch."""
        reach_ns = self._to_ns + self._survey.longest_ns.get(shortage.runtime, 0)
        if shortage.end_ns > self._from_ns and shortage.start_ns < reach_ns:
            yield shortage

    def _loss(self, loss: Loss) -> Iterator[Loss]:
        """Keeps a loss unless it is known to have cost the selection nothing."""
        is_placed = loss.dated and loss.times and loss.culprit is not Culprit.FILE
        if loss.runtime is None or not is_placed:  # nothing tells what time it covers
            yield loss
            return
        runtime = loss.runtime.id
        low_ns, high_ns = self._affected_time(runtime)
        # An inference that is kept may run on past the stretch. How far is known only at the end.
        reach_ns = self._to_ns + self._survey.longest_ns.get(runtime, 0)
        is_kept = [not time or low_ns <= time <= high_ns for time in loss.times]
        is_doubtful = [high_ns < time <= reach_ns for time in loss.times]
        self._losses_left_out += len(loss.times) - sum(is_kept)
        if any(is_doubtful):
            self._doubtful_losses.setdefault(runtime, []).append(loss.only(is_doubtful))
        if any(is_kept):
            yield loss.only(is_kept)

    def _affected_time(self, runtime: int) -> tuple[int, int]:
        """The times at which a runtime's losses may be told, if they reach into the stretch."""
        if runtime not in self._outages_around:
            summary = self._survey.summary.runtimes.get(runtime)
            if summary is None:  # the file has grown since the survey
                return -NONE, NONE
            low_ns, high_ns = summary.lost_time.widen(self._from_ns, self._to_ns)
            # A loss that no execution follows has no outage, and may last to the end.
            low_ns = min(low_ns, self._survey.last_start_ns.get(runtime, 0))
            self._outages_around[runtime] = (low_ns, high_ns)
        return self._outages_around[runtime]

    def _settle_losses(self, runtime: int) -> Iterator[Loss]:
        until_ns = self._kept_until_ns.get(runtime, 0)
        for loss in self._doubtful_losses.pop(runtime, []):
            is_kept = [time <= until_ns for time in loss.times]
            self._losses_left_out -= sum(is_kept)
            if any(is_kept):
                yield loss.only(is_kept)
