"""Works out what each life was an execution of: which layer, of which network, inside which span."""

import numpy as np

from profiling_daemon.analysis.columns import NONE, Ints, Lookup, Mask, Records, runs, signed, unsigned
from profiling_daemon.analysis.findings import Kind, Measured, Row, Spans
from profiling_daemon.analysis.lives import CLASS, DURATION, GUID, START, THREAD, Lives, covered
from profiling_daemon.analysis.names import Names
from protocol.extension import RuntimeInfo
from protocol.timeline import MEASUREMENT_PREFIX, Link

_PATIENCE = 3  # batches that a life waits for a declaration, which may come after its use
_WAITING_MEASUREMENTS = 1 << 18
_PARENT, _AGE = CLASS + 1, CLASS + 2  # further rows of a table of lives
_KINDS = list(Kind)
_INFERENCE, _LAYER, _ENTITY, _INSTANT = range(4)


class SpanFinder:
    def __init__(self) -> None:
        self.names = Names()
        self.lives = Lives()
        self.joined_at: int | None = None  # the first GUID that we were there for, if we joined in mid-flow
        self._rows: dict[tuple[int, int, int], Row] = {}
        self._inferences = Lookup()  # -> its network
        self._executions = Lookup()  # -> its workload
        self._parents = Lookup()  # execution -> its inference
        self._nesting = Lookup()  # execution -> the execution around it
        self._workloads = Lookup(capacity=1 << 15)  # -> its layer, for those that last one inference
        self._backends = Lookup(capacity=1 << 15)
        self._titles = Lookup()  # backend entity -> its name
        self._covered = Lookup()
        self._measurements = np.empty((3, 0), np.int64)  # span, attribute, nanoseconds
        self._waiting = np.empty((_AGE + 1, 0), np.int64)
        self._excused: set[int] = set()
        self._abandoned = [0, 0]

    @property
    def unfinished(self) -> tuple[int, int]:
        """Inferences and layers that were seen only in part."""
        return self._abandoned[0] + len(self._inferences.keys), self._abandoned[1] + len(self._executions.keys)

    def read(self, records: Records, offset_ns: int) -> None:
        self._note_links(records)
        lives = self.lives.read(records, self.names)
        lives[START] += offset_ns
        nested = self._nesting.get(lives[GUID])
        parent = np.where(nested == NONE, self._parents.get(lives[GUID]), nested)
        known = parent != NONE
        parents, time = covered(parent[known], lives[START, known], lives[DURATION, known])
        self._covered.add(parents, time + self._covered.get(parents, 0))
        self._waiting = np.concatenate([self._waiting, np.vstack([lives, parent, parent * 0])], axis=1)

    def take(self, runtime: RuntimeInfo, everything: bool = False) -> Spans | None:
        """The lives that are understood, or have waited long enough."""
        lives = self._waiting
        kind, network, subject, workload, ready = self._identify(lives)
        ready |= everything | (lives[_AGE] >= _PATIENCE)
        if not ready.all():
            ready &= ~np.isin(lives[GUID], lives[_PARENT, ~ready]) | (lives[_AGE] > _PATIENCE)
        self._waiting = lives.compress(~ready, axis=1)
        self._waiting[_AGE] += 1
        done = lives[GUID, ready & (kind != _INSTANT)]
        chosen = np.flatnonzero(ready & ~self._cut_by_joining(ready & (subject == NONE) & (kind == _LAYER), workload))
        chosen = chosen[np.lexsort([_ranks(subject[chosen]), _ranks(network[chosen]), kind[chosen].astype(np.uint8)])]
        spans = self._spans(
            runtime, lives.take(chosen, axis=1), *(c[chosen] for c in (kind, network, subject, workload))
        )
        for table in (self._inferences, self._executions, self._parents, self._nesting, self._covered):
            table.discard(done)
        self._abandoned[0] += len(self._inferences.trim())
        self._abandoned[1] += len(self._executions.trim())
        for table in (self._parents, self._nesting, self._covered, self._workloads, self._backends, self._titles):
            table.trim()
        return spans if len(chosen) else None

    def _note_links(self, records: Records) -> None:
        word = self.names.word
        labels, links, data = (records.links[link] for link in (Link.LABEL, Link.RETENTION, Link.DATA))
        typed = labels.attribute == word("type")
        inferences = labels.head[typed & (labels.tail == word("inference"))]
        self._inferences.add(inferences, self._executions.get(inferences))
        self._executions.discard(inferences)
        for table, attribute in ((self._backends, "backendId"), (self._titles, "name")):
            chosen = labels.attribute == word(attribute)
            table.add(labels.head[chosen], labels.tail[chosen])
        head, tail = (column[links.attribute == word("execution_of")] for column in (links.head, links.tail))
        of_network = self._inferences.find(tail)[1] | np.isin(head, self.names.networks)
        self._inferences.add(tail[of_network], head[of_network])
        self._executions.add(tail[~of_network], head[~of_network])
        head, tail = (column[links.attribute == word("child")] for column in (links.head, links.tail))
        of_layer = np.isin(tail, labels.head[typed & (labels.tail == word("workload"))], kind="sort")
        self._workloads.add(tail[of_layer], head[of_layer])
        self._parents.add(tail[~of_layer], head[~of_layer])
        nested = links.attribute == word("nested")
        self._nesting.add(links.tail[nested], links.head[nested])
        if len(data.at):
            known = [a for a in np.unique(data.attribute).tolist() if self._measurement_name(a) is not None]
            new = np.array([data.head, data.attribute, data.tail])[:, np.isin(data.attribute, known)]
            self._measurements = np.concatenate([self._measurements[:, -_WAITING_MEASUREMENTS:], new], axis=1)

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
            class_names = np.array([signed(known.get(unsigned(c), NONE)) for c in classes.tolist()])[inverse]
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
        claims = [NONE if found is None or found.network is None else signed(found.network) for found in declared]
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

    def _spans(
        self, runtime: RuntimeInfo, lives: Ints, kind: Ints, network: Ints, subject: Ints, workload: Ints
    ) -> Spans:
        firsts = np.unique(np.concatenate([runs(kind), runs(network), runs(subject)]))
        keys = zip(*(column[firsts].tolist() for column in (kind, network, subject)), strict=True)
        backends = self._backends.get(workload[firsts]).tolist()
        rows = []
        for key, sample, backend in zip(keys, workload[firsts].tolist(), backends, strict=True):
            if (row := self._rows.get(key)) is None:
                row = self._rows[key] = Row(self.names, _KINDS[key[0]], key[1], key[2])
            if row.backend is None and row.kind is Kind.LAYER and row.subject != NONE:
                row.backend = self.names.mark(sample, "backendId") or self.names.label(backend)
            rows.append(row)
        own = np.maximum(lives[DURATION] - self._covered.get(lives[GUID], 0), 0)
        columns = lives[GUID], lives[_PARENT], lives[THREAD], lives[START], lives[DURATION], own
        measured = self._measured(np.where(kind == _INSTANT, NONE, lives[GUID]), rows, firsts)
        return Spans(runtime, rows, [*firsts.tolist(), len(kind)], *columns, measured)

    def _measured(self, guids: Ints, rows: list[Row], firsts: Ints) -> list[Measured]:
        if not self._measurements.size:
            return []
        places = Lookup()
        places.add(guids, np.arange(len(guids)))
        span = places.get(self._measurements[0])
        (_, attribute, value), self._measurements = (self._measurements[:, m] for m in (span != NONE, span == NONE))
        span = span[span != NONE]
        row = np.searchsorted(firsts, span, side="right") - 1
        order = np.lexsort([attribute, row])
        groups = np.split(order, np.union1d(runs(row[order]), runs(attribute[order]))[1:]) if len(order) else []
        return [
            Measured(rows[row[group[0]]], self._measurement_name(attribute[group[0]]) or "", span[group], value[group])
            for group in groups
        ]

    def _measurement_name(self, attribute: int) -> str | None:
        text = self.names.label(attribute) or ""
        return text.removeprefix(MEASUREMENT_PREFIX) if text.startswith(MEASUREMENT_PREFIX) else None


def _ranks(guids: Ints) -> np.ndarray[tuple[int, ...], np.dtype[np.unsignedinteger]]:
    """Small numbers in the same order, which NumPy sorts several times as fast."""
    ordered = np.sort(guids)
    distinct = ordered[runs(ordered)]
    return np.searchsorted(distinct, guids).astype(np.min_scalar_type(len(distinct)))
