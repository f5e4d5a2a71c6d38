"""Works out what each life was an execution of: which layer, of which network, inside which span.

What is said about a span may come after its end: its name, a measurement, or a child from another thread's packet. If
spans were settled batch by batch, the result would depend on where a batch happens to end. So a finished life waits
until `_HORIZON` more bytes of its timeline have been read. If it is then not understood, or has a child that is not
settled, it waits on, up to `_PATIENCE`. A live reader cannot wait for bytes that may never come, and counts seconds.
"""

import numpy as np

from profiling_daemon.analysis.model import (
    Attribute,
    AttributeValues,
    Executions,
    Kind,
    Layer,
    Subject,
    ValueType,
)
from profiling_daemon.analysis.pipe.columns import (
    NONE,
    Ints,
    Lookup,
    Mask,
    Records,
    runs,
    signed,
    unsigned,
)
from profiling_daemon.analysis.pipe.coverage import Coverage
from profiling_daemon.analysis.pipe.lives import CLASS, DURATION, GUID, START, THREAD, Lives
from profiling_daemon.analysis.pipe.names import Names
from profiling_daemon.analysis.pipe.subjects import Subjects
from protocol.extension import RuntimeInfo
from protocol.timeline import MEASUREMENT_PREFIX, Link
from protocol.vocabulary import CLOCK_READINGS

_HORIZON = 256 << 10
_PATIENCE = 4 << 20
_LIVE_PATIENCE_MS = 2000
_WAITING_MEASUREMENTS = 1 << 18
_WAITING_GENERATIONS = 64  # of ancestors that wait for one late span
# Further rows of a table of lives
_TURN = CLASS + 1  # how many lives finished before it
_BYTES = CLASS + 2  # how much of the timeline had been read by the end of its batch
_NOTICED_MS = CLASS + 3  # when a live reader first asked for it
_KINDS = list(Kind)
_INFERENCE, _LAYER, _ENTITY, _INSTANT = range(4)


class SpanFinder:
    def __init__(self) -> None:
        self.names = Names()
        self.lives = Lives()
        self.joined_at: int | None = (
            None  # the first GUID that we were there for, if we joined in mid-flow
        )
        self.subjects = Subjects(self.names)
        self.layers_run: set[Layer] = set()
        self._inferences = Lookup()  # -> its network
        self._executions = Lookup()  # -> its workload
        self._parents = Lookup()  # execution -> its inference
        self._nesting = Lookup()  # execution -> the execution around it
        self._workloads = Lookup(
            capacity=1 << 15
        )  # -> its layer, for those that last one inference
        self._backends = Lookup(capacity=1 << 15)
        self._titles = Lookup()  # backend entity -> its name
        self._coverage = Coverage()
        self._measurements = np.empty((3, 0), np.int64)  # span, attribute, nanoseconds
        self._waiting = np.empty((_NOTICED_MS + 1, 0), np.int64)
        self._finished = 0
        self._bytes = 0
        self._excused: set[int] = set()
        self._abandoned = [0, 0]

    @property
    def unfinished(self) -> tuple[int, int]:
        """Inferences and layers that were seen only in part."""
        return self._abandoned[0] + len(self._inferences.keys), self._abandoned[1] + len(
            self._executions.keys
        )

    def read(self, records: Records, offset_ns: int, untimed: Ints) -> None:
        """The `untimed` inferences are left out."""
        self._note_links(records)
        self._note_measurements(records)
        lives = self.lives.read(records, self.names)
        if len(untimed):
            lives = lives.compress(~np.isin(lives[GUID], untimed), axis=1)
            self._inferences.discard(untimed)
        lives[START] += offset_ns
        count = lives.shape[1]
        self._bytes += len(records.data)
        stamps = [
            self._finished + np.arange(count),
            np.full(count, self._bytes),
            np.full(count, NONE),
        ]
        self._finished += count
        self._waiting = np.concatenate([self._waiting, np.vstack([lives, *stamps])], axis=1)

    def take(self, runtime: RuntimeInfo) -> Executions | None:
        """The spans that the timeline has left far enough behind."""
        behind = self._bytes - self._waiting[_BYTES]
        return self._settle(runtime, behind[behind >= _HORIZON] >= _PATIENCE)

    def take_live(self, runtime: RuntimeInfo, now: float) -> Executions | None:
        """Every span that is understood, or has waited long enough. `now` is in seconds."""
        now_ms = int(now * 1000)
        noticed = self._waiting[_NOTICED_MS]
        noticed[noticed == NONE] = now_ms
        overdue = (now_ms - noticed >= _LIVE_PATIENCE_MS) | (
            self._bytes - self._waiting[_BYTES] >= _PATIENCE
        )
        return self._settle(runtime, overdue)

    def take_all(self, runtime: RuntimeInfo) -> Executions | None:
        return self._settle(runtime, np.ones(self._waiting.shape[1], np.bool_))

    def forget_labels(self) -> None:
        """Keeps a live reader's memory bounded, however many names a runtime makes up."""
        if self.names.crowded:
            unsettled = self._titles.get(
                np.concatenate([self.lives.unfinished, self._waiting[GUID]])
            )
            self.names.prune([*unsettled.tolist(), *self.subjects.entity_labels])

    def _settle(self, runtime: RuntimeInfo, overdue: Mask) -> Executions | None:
        """Considers as many of the waiting lives as `overdue` is long."""
        spans = self._settle_first(runtime, overdue) if len(overdue) else None
        self._abandoned[0] += len(self._inferences.trim())
        self._abandoned[1] += len(self._executions.trim())
        for table in (self._parents, self._nesting, self._workloads, self._backends, self._titles):
            table.trim()
        return spans

    def _settle_first(self, runtime: RuntimeInfo, overdue: Mask) -> Executions | None:
        lives, later = np.split(self._waiting, [len(overdue)], axis=1)
        guid = lives[GUID]
        kind, network, subject, workload, understood = self._identify(lives)
        nested = self._nesting.get(guid)
        parent = np.where(nested == NONE, self._parents.get(guid), nested)
        ready = (understood & ~self._await_children(guid)) | overdue
        turn = _after_descendants(np.where(ready, lives[_TURN], NONE), guid, parent)
        turn = np.where((turn == NONE) & overdue, lives[_TURN], turn)
        ready = turn != NONE
        self._waiting = np.concatenate([lives.compress(~ready, axis=1), later], axis=1)

        done = ready & (kind != _INSTANT)
        start = lives[START, done]
        end = start + lives[DURATION, done]
        self._coverage.add(parent[done], start, end)
        own = lives[DURATION].copy()
        own[done] -= self._coverage.take(guid[done], start, end)
        for table in (self._inferences, self._executions, self._parents, self._nesting):
            table.discard(guid[done])

        chosen = np.flatnonzero(
            ready & ~self._cut_by_joining(ready & (subject == NONE) & (kind == _LAYER), workload)
        )
        if not len(chosen):
            return None
        backend = np.where((kind == _LAYER) & (subject != NONE), self._backends_of(workload), NONE)
        keys = np.array([kind, network, subject, backend]).take(chosen, axis=1)
        order = np.lexsort([_ranks(key) for key in keys[::-1]])
        chosen = chosen[order]
        rows, firsts = self._group(keys.take(order, axis=1))
        measured = self._measured(np.where(kind == _INSTANT, NONE, guid)[chosen], rows, firsts)
        columns = guid, parent, lives[THREAD], lives[START], lives[DURATION], own, turn
        guid, parent, thread, start, duration, own, turn = (column[chosen] for column in columns)
        bounds = [*firsts.tolist(), len(chosen)]
        return Executions(
            runtime, rows, bounds, guid, parent, thread, start, duration, own, turn, measured
        )

    def _await_children(self, guids: Ints) -> Mask:
        """Which of these spans have a child that is not among them."""
        awaiting = []
        for table in (self._parents, self._nesting):
            rows, found = table.find(guids)
            awaiting.append(np.delete(table.columns[0], rows[found]))
        return np.isin(guids, np.concatenate(awaiting))

    def _note_links(self, records: Records) -> None:
        """An entity's type says what its links mean, and may come before them or after."""
        word = self.names.word
        labels, links = records.links[Link.LABEL], records.links[Link.RETENTION]
        typed = labels.attribute == word("type")
        _move(
            labels.head[typed & (labels.tail == word("inference"))],
            self._executions,
            self._inferences,
        )
        _move(
            labels.head[typed & (labels.tail == word("workload"))], self._parents, self._workloads
        )
        for table, attribute in ((self._backends, "backendId"), (self._titles, "name")):
            chosen = labels.attribute == word(attribute)
            table.add(labels.head[chosen], labels.tail[chosen])
        head, tail = (
            column[links.attribute == word("execution_of")] for column in (links.head, links.tail)
        )
        of_network = self._inferences.find(tail)[1] | np.isin(head, self.names.networks)
        self._inferences.add(tail[of_network], head[of_network])
        self._executions.add(tail[~of_network], head[~of_network])
        head, tail = (
            column[links.attribute == word("child")] for column in (links.head, links.tail)
        )
        of_layer = self._workloads.find(tail)[1]
        self._workloads.add(tail[of_layer], head[of_layer])
        self._parents.add(tail[~of_layer], head[~of_layer])
        nested = links.attribute == word("nested")
        self._nesting.add(links.tail[nested], links.head[nested])

    def _note_measurements(self, records: Records) -> None:
        """A data link whose attribute has no text yet may turn out to be a measurement."""
        data = records.links[Link.DATA]
        if len(data.at):
            possible = [
                attribute
                for attribute in np.unique(data.attribute).tolist()
                if self.names.label(attribute) is None
                or self._measurement_name(attribute) is not None
            ]
            new = np.array([data.head, data.attribute, data.tail])[
                :, np.isin(data.attribute, possible)
            ]
            self._measurements = np.concatenate(
                [self._measurements[:, -_WAITING_MEASUREMENTS:], new], axis=1
            )

    def _identify(self, lives: Ints) -> tuple[Ints, Ints, Ints, Ints, Mask]:
        guid, owners = lives[GUID], self.names.owners
        workload = self._executions.get(guid)
        is_inference = self._inferences.find(guid)[1]
        lasting = owners.find(workload)[1]
        subject = owners.get(workload)
        subject[~lasting] = self._workloads.get(workload[~lasting])
        ready = subject != NONE
        subject = np.where(lasting & ~ready, workload, subject)
        network = self._inferences.get(np.where(is_inference, guid, self._parents.get(guid)))
        if (orphans := (network == NONE) & (workload != NONE)).any():
            network[orphans] = self._networks_of(workload[orphans], subject[orphans])
        ready = (ready | is_inference) & (network != NONE)
        kind = np.where(is_inference, _INFERENCE, _LAYER)
        if (others := (lives[CLASS] != 0) | (~is_inference & (workload == NONE))).any():
            classes, inverse = np.unique(lives[CLASS, others], return_inverse=True)
            known = self.names.structure.event_classes
            class_names = np.array(
                [signed(known.get(unsigned(c), NONE)) for c in classes.tolist()]
            )[inverse]
            instant = lives[CLASS, others] != 0
            kind[others] = np.where(instant, _INSTANT, _ENTITY)
            subject[others] = np.where(instant, class_names, self._titles.get(guid[others]))
            network[others], ready[others] = NONE, subject[others] != NONE
        return kind, network, subject, workload, ready

    def _networks_of(self, workload: Ints, layer: Ints) -> Ints:
        """For executions whose inference has not come yet, or never will."""
        network = self.names.owners.get(workload, column=1)
        layers, inverse = np.unique(layer[network == NONE], return_inverse=True)
        declared = [self.names.structure.layers.get(unsigned(guid)) for guid in layers.tolist()]
        claims = [
            NONE if found is None or found.network is None else signed(found.network)
            for found in declared
        ]
        network[network == NONE] = np.array(claims, np.int64)[inverse]
        return network

    def _cut_by_joining(self, unknown: Mask, workload: Ints) -> Mask:
        """A workload that was declared just before we joined has one execution, which cannot be named."""
        cut = np.zeros(len(unknown), np.bool_)
        if self.joined_at is not None and unknown.any():
            places = np.flatnonzero(unknown & (workload <= self.joined_at) & (workload >= 0))
            guids, firsts = np.unique(workload[places], return_index=True)
            for guid, place in zip(guids.tolist(), places[firsts].tolist(), strict=True):
                cut[place] = guid not in self._excused
                self._excused.add(guid)
            self._abandoned[1] += int(cut.sum())
        return cut

    def _backends_of(self, workload: Ints) -> Ints:
        backend = self.names.owners.get(workload, column=2)
        unknown = backend == NONE
        backend[unknown] = self._backends.get(workload[unknown])
        return backend

    def _group(self, keys: Ints) -> tuple[list[Subject], Ints]:
        """The rows of spans that are sorted by kind, network, subject and backend, and where each row's begin."""
        firsts = np.unique(np.concatenate([runs(key) for key in keys]))
        rows: list[Subject] = []
        for kind, network, subject, backend in keys[:, firsts].T.tolist():
            if kind == _INFERENCE:
                rows.append(self.subjects.network(network))
            elif kind == _LAYER:
                layer = self.subjects.layer(network, subject, backend)
                self.layers_run.add(layer)
                rows.append(layer)
            else:
                rows.append(self.subjects.entity(_KINDS[kind], subject))
        return rows, firsts

    def _measured(self, guids: Ints, rows: list[Subject], firsts: Ints) -> list[AttributeValues]:
        if not self._measurements.size:
            return []
        places = Lookup()
        places.add(guids, np.arange(len(guids)))
        span = places.get(self._measurements[0])
        (_, attribute, value), self._measurements = (
            self._measurements[:, m] for m in (span != NONE, span == NONE)
        )
        span = span[span != NONE]
        row = np.searchsorted(firsts, span, side="right") - 1
        order = np.lexsort([attribute, row])
        groups = (
            np.split(order, np.union1d(runs(row[order]), runs(attribute[order]))[1:])
            if len(order)
            else []
        )
        names = [self._measurement_name(attribute[group[0]]) for group in groups]
        return [
            AttributeValues(rows[row[group[0]]], _measurement(name), span[group], value[group])
            for name, group in zip(names, groups, strict=True)
            if name is not None
        ]

    def _measurement_name(self, attribute: int) -> str | None:
        text = self.names.label(attribute) or ""
        return (
            text.removeprefix(MEASUREMENT_PREFIX) if text.startswith(MEASUREMENT_PREFIX) else None
        )


def _measurement(name: str) -> Attribute:
    value_type = ValueType.MOMENT if name.endswith(CLOCK_READINGS) else ValueType.TIME
    return Attribute(name, value_type, measured=True)


def _move(guids: Ints, source: Lookup, target: Lookup) -> None:
    """Gives each GUID a row in `target`: the one that it has, or else its row of `source`, or else NONE."""
    guids = guids[~target.find(guids)[1]]
    target.add(guids, source.get(guids))
    source.discard(guids)


def _after_descendants(turn: Ints, guid: Ints, parent: Ints) -> Ints:
    """Raises each span's turn to the latest of its descendants'."""
    places = Lookup()
    places.add(guid, np.arange(len(guid)))
    parent_place = places.get(parent)
    children = np.flatnonzero(parent_place != NONE)
    parent_place = parent_place[children]
    for _ in range(_WAITING_GENERATIONS):
        late = turn[children] > turn[parent_place]
        if not late.any():
            break
        np.maximum.at(turn, parent_place[late], turn[children[late]])
    return turn


def _ranks(guids: Ints) -> np.ndarray[tuple[int, ...], np.dtype[np.unsignedinteger]]:
    """Small numbers in the same order, which NumPy sorts several times as fast."""
    ordered = np.sort(guids)
    distinct = ordered[runs(ordered)]
    return np.searchsorted(distinct, guids).astype(np.min_scalar_type(len(distinct)))
