"""Decides when all has been said about an execution, and then puts it into the model.

Its name, an attribute or a child from another thread's packet may come after its end. If executions
were settled batch by batch, the result would depend on where a batch happens to end. So a finished
interval waits, for a stretch that is measured in bytes of its timeline:

    read since its end     less than _HORIZON    less than _PATIENCE    more
    it is complete         waits                 is settled             is settled
    it is not              waits                 waits                  is settled as it is

It is complete if its subject is understood and all its children are settled. A live reader cannot
wait for bytes that may never come. It settles what is complete at once, and counts seconds too.
"""

from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import NONE, Executions, Ints, Kind, Layer, Subject
from profiling_daemon.analysis.pipe.attributes import WaitingAttributes
from profiling_daemon.analysis.pipe.child_time import ChildTime
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.intervals import NOT_AN_INSTANT, IntervalMatcher, Intervals
from profiling_daemon.analysis.pipe.links import ExecutionLinks, Identities, KindCode
from profiling_daemon.analysis.pipe.records import Records
from profiling_daemon.analysis.pipe.subjects import Sighting, Subjects
from profiling_daemon.analysis.pipe.tables import Mask, group_starts, positions_in
from protocol.extension import RuntimeInfo

_HORIZON = 256 << 10
_PATIENCE = 4 << 20
_LIVE_PATIENCE_MS = 2000
_WAITING_GENERATIONS = 64  # of ancestors that wait for one late execution


@dataclass
class _Waiting(Intervals):
    turn: Ints  # how many intervals finished before it
    bytes_read: Ints  # of the timeline, by the end of its batch
    noticed_ms: Ints  # when a live reader first asked for it, or NONE


class ExecutionAssembler:
    """Takes one runtime's records, and hands out its executions."""

    def __init__(self, declarations: KnownDeclarations) -> None:
        self.subjects = Subjects(declarations)
        # If we joined in mid-flow: the highest GUID of the first packet that had an event.
        self.joined_at: int | None = None
        self._declarations = declarations
        self._intervals = IntervalMatcher(declarations)
        self._links = ExecutionLinks(declarations)
        self._attributes = WaitingAttributes(declarations)
        self._child_time = ChildTime()
        self._waiting = _Waiting.empty()
        self._finished = 0
        self._bytes_read = 0
        self._workloads_cut_by_joining: set[int] = set()
        self._layers_run: set[Layer] = set()

    @property
    def unfinished_inferences(self) -> int:
        """How many inferences were seen only in part."""
        return self._links.unfinished_inferences

    @property
    def unfinished_layers(self) -> int:
        """How many executions of layers were seen only in part."""
        return self._links.unfinished_layers + len(self._workloads_cut_by_joining)

    @property
    def backwards(self) -> int:
        """How many executions were left out for ending before they began."""
        return self._intervals.backwards

    @property
    def dropped_attributes(self) -> int:
        """How many values of attributes arrived, and could not be given to an execution."""
        return self._attributes.dropped

    @property
    def has_unnamed_layers(self) -> bool:
        return any(layer.name is None for layer in self._layers_run)

    def read(self, records: Records, clock_offset_ns: int, left_out: Ints) -> None:
        """Takes a batch. The inferences in `left_out` are neither handed out nor counted."""
        self._links.read(records)
        self._attributes.read(records)
        intervals = self._intervals.read(records)
        if len(left_out):
            intervals = intervals[~np.isin(intervals.guid, left_out)]
            self._links.forget(left_out)
        intervals.start = intervals.start + clock_offset_ns
        self._bytes_read += len(records.data)
        count = len(intervals)
        arrivals = _Waiting(
            **vars(intervals),
            turn=self._finished + np.arange(count),
            bytes_read=np.full(count, self._bytes_read),
            noticed_ms=np.full(count, NONE),
        )
        self._waiting = self._waiting.followed_by(arrivals)
        self._finished += count

    def take(self, runtime: RuntimeInfo) -> Executions | None:
        """The executions that the timeline has left far enough behind."""
        behind = self._bytes_read - self._waiting.bytes_read
        return self._settle(runtime, overdue=behind[behind >= _HORIZON] >= _PATIENCE)

    def take_live(self, runtime: RuntimeInfo, now: float) -> Executions | None:
        """Every execution that is complete, or has waited long enough. `now` is in seconds."""
        now_ms = int(now * 1000)
        waiting = self._waiting
        waiting.noticed_ms = np.minimum(waiting.noticed_ms, now_ms)
        overdue = now_ms - waiting.noticed_ms >= _LIVE_PATIENCE_MS
        overdue |= self._bytes_read - waiting.bytes_read >= _PATIENCE
        return self._settle(runtime, overdue)

    def take_all(self, runtime: RuntimeInfo) -> Executions | None:
        return self._settle(runtime, overdue=np.ones(len(self._waiting), np.bool_))

    def forget_labels(self) -> None:
        """Keeps a live reader's memory bounded, however many names a runtime makes up."""
        if self._declarations.crowded:
            unsettled = np.concatenate([self._intervals.unfinished, self._waiting.guid])
            names = self._links.name_labels(unsettled).tolist()
            in_use = [*names, *self.subjects.entity_labels, *self._attributes.labels]
            self._declarations.prune(in_use)

    def _settle(self, runtime: RuntimeInfo, overdue: Mask) -> Executions | None:
        """Considers the oldest of the waiting intervals: as many as `overdue` is long."""
        executions = None
        if len(overdue):
            intervals, identities, parent = self._remove_ready(overdue)
            executions = self._assemble(runtime, intervals, identities, parent)
            self._links.forget(intervals.guid[identities.kind != KindCode.INSTANT])
        self._links.trim()
        return executions

    def _remove_ready(self, overdue: Mask) -> tuple[_Waiting, Identities, Ints]:
        """Takes out the intervals that need wait no longer, and gives each its final turn.

        Returns them, what they are, and their parents.
        """
        oldest = self._waiting[: len(overdue)]
        identities = self._links.identify(oldest.guid, oldest.instant_class)
        complete = identities.understood & ~self._links.awaits_children(oldest.guid)
        # NONE is later than any turn, so an interval that must wait holds its ancestors back.
        turn = np.where(complete | overdue, oldest.turn, NONE)
        parent = self._links.parents(oldest.guid)
        turn = _after_descendants(turn, oldest.guid, parent)
        turn = np.where((turn == NONE) & overdue, oldest.turn, turn)
        is_ready = turn != NONE
        self._waiting = oldest[~is_ready].followed_by(self._waiting[len(overdue) :])
        ready = oldest[is_ready]
        ready.turn = turn[is_ready]
        return ready, identities[is_ready], parent[is_ready]

    def _assemble(
        self, runtime: RuntimeInfo, intervals: _Waiting, identities: Identities, parent: Ints
    ) -> Executions | None:
        own, has_children = self._take_children(intervals, parent)
        kept = np.flatnonzero(~self._cut_by_joining(identities))
        if not len(kept):
            return None
        # `lexsort` sorts by its last key first.
        order = kept[np.lexsort([_ranks(key[kept]) for key in reversed(_subject_key(identities))])]
        intervals = intervals[order]
        identities = identities[order]

        firsts = group_starts(*_subject_key(identities))
        bounds = np.append(firsts, len(order))
        subjects = self._subjects_of(identities[firsts])
        self._layers_run.update(subject for subject in subjects if isinstance(subject, Layer))
        self._place_layers(intervals, identities.kind == KindCode.LAYER, subjects, bounds)
        # An instant has the GUID of its entity, whose attributes are not the instant's.
        owners = np.where(identities.kind == KindCode.INSTANT, NONE, intervals.guid)
        columns = self._attributes.take(owners, subjects, bounds)
        return Executions(
            runtime,
            subjects,
            bounds.tolist(),
            id=intervals.guid,
            parent=parent[order],
            thread=intervals.thread,
            start=intervals.start,
            duration=intervals.duration,
            own=own[order],
            has_children=has_children[order],
            turn=intervals.turn,
            attributes=[column for column in columns if not column.attribute.evidence],
            evidence=[column for column in columns if column.attribute.evidence],
        )

    def _take_children(self, intervals: Intervals, parent: Ints) -> tuple[Ints, Mask]:
        """Each interval's duration less the time in which a child ran, and whether it had one."""
        lasts = intervals.instant_class == NOT_AN_INSTANT
        start = intervals.start[lasts]
        end = start + intervals.duration[lasts]
        self._child_time.add(parent[lasts], start, end)
        has_children = np.zeros(len(intervals), np.bool_)
        covered, has_children[lasts] = self._child_time.take(intervals.guid[lasts], start, end)
        own = intervals.duration.copy()
        own[lasts] -= covered
        return own, has_children

    def _cut_by_joining(self, identities: Identities) -> Mask:
        """Finds the executions of workloads that Arm NN declared just before we joined.

        An input or output workload has one execution, which then cannot be named. It counts as
        unfinished. A second execution shows a lasting workload, whose declaration is missing.
        """
        cut = np.zeros(len(identities), np.bool_)
        if self.joined_at is None:
            return cut
        unknown = (identities.kind == KindCode.LAYER) & (identities.subject == NONE)
        earlier = (identities.workload >= 0) & (identities.workload <= self.joined_at)
        rows = np.flatnonzero(unknown & earlier)
        workloads, firsts = np.unique(identities.workload[rows], return_index=True)
        for workload, row in zip(workloads.tolist(), rows[firsts].tolist(), strict=True):
            cut[row] = workload not in self._workloads_cut_by_joining
            self._workloads_cut_by_joining.add(workload)
        return cut

    def _subjects_of(self, identities: Identities) -> list[Subject]:
        subjects: list[Subject] = []
        columns = (key.tolist() for key in _subject_key(identities))
        of_layer = KindCode.LAYER.value  # read once, as an enum's members are slow to get
        for kind, network, subject, backend in zip(*columns, strict=True):
            if kind == of_layer:
                subjects.append(self.subjects.layer(network, subject, backend))
            elif kind == KindCode.INFERENCE:
                subjects.append(self.subjects.network(network))
            elif kind == KindCode.ENTITY:
                subjects.append(self.subjects.entity(Kind.ENTITY, subject))
            else:
                subjects.append(self.subjects.entity(Kind.INSTANT, subject))
        return subjects

    def _place_layers(
        self, intervals: Intervals, is_layer: Mask, subjects: list[Subject], bounds: Ints
    ) -> None:
        """Tells `subjects` what was around each layer's earliest execution, where that is known."""
        counts = np.diff(bounds)
        earliest = np.repeat([self.subjects.earliest_start(each) for each in subjects], counts)
        rows = np.flatnonzero(is_layer & (intervals.start <= earliest))
        if not len(rows):
            return
        group = np.searchsorted(bounds, rows, side="right") - 1
        outer = self._links.outer_executions(intervals.guid[rows])
        around = self._links.identify(outer, np.full(len(outer), NOT_AN_INSTANT))

        order = np.lexsort([intervals.guid[rows], intervals.start[rows], group])
        order = order[((outer == NONE) | around.understood)[order]]
        chosen = order[group_starts(group[order])]
        sightings = []
        for index, start, execution, outer_subject in zip(
            group[chosen].tolist(),
            intervals.start[rows[chosen]].tolist(),
            intervals.guid[rows[chosen]].tolist(),
            self._subjects_of(around[chosen]),
            strict=True,
        ):
            layer = subjects[index]
            assert isinstance(layer, Layer)
            parent = outer_subject if isinstance(outer_subject, Layer) else None
            sightings.append((layer, Sighting(start, execution, parent)))
        self.subjects.place_layers(sightings)


def _subject_key(identities: Identities) -> list[Ints]:
    """The columns in which the executions of one subject agree."""
    return [identities.kind, identities.network, identities.subject, identities.backend]


def _after_descendants(turn: Ints, guid: Ints, parent: Ints) -> Ints:
    """Raises each execution's turn to the latest of its descendants'."""
    parent_row = positions_in(guid, parent)
    children = np.flatnonzero(parent_row != NONE)
    parent_row = parent_row[children]
    for _ in range(_WAITING_GENERATIONS):
        late = turn[children] > turn[parent_row]
        if not late.any():
            break
        np.maximum.at(turn, parent_row[late], turn[children[late]])
    return turn


def _ranks(guids: Ints) -> np.ndarray[tuple[int, ...], np.dtype[np.unsignedinteger]]:
    """Small numbers in the same order, which NumPy sorts several times as fast."""
    if (guids == guids[0]).all():
        return np.zeros(len(guids), np.uint8)
    ordered = np.sort(guids)
    distinct = ordered[group_starts(ordered)]
    return np.searchsorted(distinct, guids).astype(np.min_scalar_type(len(distinct)))
