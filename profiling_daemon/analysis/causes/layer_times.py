"""The self time of each layer in each inference.

A layer is reported before the inference around it, perhaps many batches before. So it climbs as far
as its batch allows, and waits under the id of the ancestor that has yet to come:

    batch 1    conv (in block)            conv waits for `block`
    batch 2    block (in inference 7)     both wait for 7
    batch 3    inference 7                both are handed out
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.causes.explanation import LayerExcess
from profiling_daemon.analysis.causes.inferences import Fact, Inferences, Mask
from profiling_daemon.analysis.model import NONE, Executions, Ints, Kind, Layer, Network

_MAX_WAITING = 1 << 16  # a parent that was lost is awaited for ever
_MAX_LISTED = 12
_NOTABLE_PART = 0.02  # of an inference's excess
_SESSION = "InferenceSession"  # the type of a run of ONNX Runtime inside a program's span


@dataclass(frozen=True, slots=True)
class LayerTimes:
    """Executions of layers, each under the id of an execution around it."""

    owner: Ints
    layer: NDArray[Any]  # of `Layer` objects
    key: Ints  # the `id` of each of those, which NumPy can sort
    own: Ints
    is_profiled: Mask  # it is a session of ONNX Runtime, and has its nodes inside

    def __len__(self) -> int:
        return len(self.owner)

    @property
    def profiled_owners(self) -> Ints:
        return self.owner[self.is_profiled]

    def rows(self, which: Ints | Mask | slice) -> "LayerTimes":
        if isinstance(which, np.ndarray) and which.dtype == np.bool_:
            which = np.flatnonzero(which)  # once, and not for each column
        return LayerTimes(*(column[which] for column in self._columns()))

    @classmethod
    def joined(cls, tables: Sequence["LayerTimes"]) -> "LayerTimes":
        columns = zip(*(table._columns() for table in (NO_LAYERS, *tables)), strict=True)
        return cls(*map(np.concatenate, columns))

    def of(self, inferences: Ints) -> "LayerTimes":
        """Those of some inferences, summed."""
        ids = np.sort(inferences)  # they are few, and `np.isin` would sort the owners too
        is_wanted = ids.searchsorted(self.owner) < ids.searchsorted(self.owner, side="right")
        return self.rows(is_wanted).summed()

    def summed(self) -> "LayerTimes":
        """One row for all the runs of a layer under one owner, in order of owner."""
        if not len(self):
            return self
        ordered = self.rows(np.lexsort([self.key, self.owner]))
        differs = (np.diff(ordered.owner) != 0) | (np.diff(ordered.key) != 0)
        firsts = np.flatnonzero(np.append(True, differs))
        summed = ordered.rows(firsts)
        summed.own[:] = np.add.reduceat(ordered.own, firsts)
        summed.is_profiled[:] = np.logical_or.reduceat(ordered.is_profiled, firsts)
        return summed

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.owner, self.layer, self.key, self.own, self.is_profiled


_NO_INTS: Ints = np.empty(0, np.int64)
NO_LAYERS = LayerTimes(_NO_INTS, np.empty(0, object), _NO_INTS, _NO_INTS, np.empty(0, np.bool_))


class LayerGatherer:
    """Finds the inference of each layer of one runtime."""

    def __init__(self) -> None:
        self._waiting = NO_LAYERS

    def add(self, batch: Executions) -> dict[Network, LayerTimes]:
        """The layers of the inferences in a batch, each under its inference's id."""
        counts = np.diff(batch.bounds)
        is_layer = np.repeat([subject.kind is Kind.LAYER for subject in batch.subjects], counts)
        if not is_layer.any() and not len(self._waiting):
            return {}
        subject_of = np.repeat(np.arange(len(counts)), counts)
        arrived = _layers_in(batch, subject_of[is_layer], is_layer)
        layers = LayerTimes.joined([self._waiting, arrived])

        find = _Finder(batch)
        rows = find(layers.owner)
        parent_rows = np.full(len(is_layer), NONE)
        parent_rows[is_layer] = rows[len(self._waiting) :]
        top = _outermost(parent_rows)
        is_here = rows != NONE
        tops = top[np.where(is_here, rows, 0)]
        waits = ~is_here | is_layer[tops]
        layers.owner[is_here] = np.where(is_layer, batch.parent, batch.id)[tops[is_here]]
        self._waiting = layers.rows(waits & (layers.owner != NONE))
        if len(self._waiting) > 2 * _MAX_WAITING:
            self._waiting = self._waiting.summed().rows(slice(-_MAX_WAITING, None))

        finished = np.flatnonzero(~waits)
        finished = finished[np.argsort(subject_of[tops[finished]], kind="stable")]
        bounds = np.searchsorted(subject_of[tops[finished]], np.arange(len(counts) + 1))
        return {
            subject: layers.rows(finished[bounds[index] : bounds[index + 1]])
            for index, subject in enumerate(batch.subjects)
            if isinstance(subject, Network)
        }


def _layers_in(batch: Executions, subject_of: Ints, is_layer: Mask) -> LayerTimes:
    subjects = np.fromiter(batch.subjects, object)
    keys = np.fromiter(map(id, batch.subjects), np.int64)
    is_session = np.array([isinstance(each, Layer) and each.type == _SESSION for each in subjects])
    return LayerTimes(
        owner=batch.parent[is_layer],
        layer=subjects[subject_of],
        key=keys[subject_of],
        own=batch.own[is_layer],
        is_profiled=is_session[subject_of] & batch.has_children[is_layer],
    )


class _Finder:
    """Gives the row of each id among a batch's inferences and layers, or NONE."""

    def __init__(self, batch: Executions) -> None:
        is_wanted = [isinstance(subject, Network | Layer) for subject in batch.subjects]
        rows = np.flatnonzero(np.repeat(is_wanted, np.diff(batch.bounds)))
        rows = rows[np.argsort(batch.id[rows], kind="stable")]
        self._rows = np.append(rows, NONE)
        self._ids = np.append(batch.id[rows], NONE)

    def __call__(self, ids: Ints) -> Ints:
        places = np.searchsorted(self._ids, ids)
        return np.where(self._ids[places] == ids, self._rows[places], NONE)


def _outermost(parent_rows: Ints) -> Ints:
    top = np.where(parent_rows == NONE, np.arange(len(parent_rows)), parent_rows)
    # Each round doubles the generations that are climbed. A damaged file may have a circle.
    for _ in range(len(top).bit_length()):
        higher = top[top]
        if np.array_equal(higher, top):
            break
        top = higher
    return top


def layer_excesses(
    times: LayerTimes, slow: Inferences, row: int, peers: Inferences
) -> tuple[LayerExcess, ...]:
    """The layers in which an inference took longer than its peers. `times` comes from `of`."""
    own, _, own_between = _whole_ones(times, slow.rows(slice(row, row + 1)))
    theirs, peer_of, their_between = _whole_ones(times, peers)
    if not len(own) or not len(theirs):
        return ()

    # One line for each peer. A layer that did not run in it took no time.
    peers_own = np.zeros((len(their_between), len(own) + 1), np.int64)
    places = np.minimum(np.searchsorted(own.key, theirs.key), len(own) - 1)
    is_common = own.key[places] == theirs.key
    peers_own[peer_of[is_common], places[is_common]] = theirs.own[is_common]
    peers_own[:, -1] = their_between
    usual = np.sort(peers_own, axis=0)[(len(their_between) - 1) // 2]
    taken = np.append(own.own, own_between)

    excesses = np.maximum(taken - usual, 0)
    notable = np.flatnonzero(excesses > _NOTABLE_PART * excesses.sum())
    if not len(notable):  # it is spread thinly
        notable = np.flatnonzero(excesses)
    layers = np.append(own.layer, np.array([None]))
    listed = [LayerExcess(layers[index], int(taken[index]), int(usual[index])) for index in notable]
    listed.sort(key=_rank)
    return tuple(listed[:_MAX_LISTED])


def _rank(item: LayerExcess) -> tuple[int, str, int]:
    layer = item.layer
    return (-item.excess_ns, layer.name or "", layer.order) if layer else (-item.excess_ns, "", -1)


def _whole_ones(times: LayerTimes, inferences: Inferences) -> tuple[LayerTimes, Ints, Ints]:
    """Leaves out the inferences that lack some of their layers, and numbers the rest from 0.

    Gives their layers, the number of each layer's inference, and their times between layers.
    """
    firsts = times.owner.searchsorted(inferences[Fact.ID])
    pasts = times.owner.searchsorted(inferences[Fact.ID], side="right")
    parts = [np.arange(first, past) for first, past in zip(firsts, pasts, strict=True)]
    in_layers = np.array([times.own[part].sum() for part in parts], np.int64)
    between = inferences[Fact.BETWEEN_LAYERS]
    is_whole = (between != NONE) & (between >= inferences[Fact.DURATION] - in_layers)
    is_whole &= firsts < pasts
    rows = np.concatenate([_NO_INTS, *itertools.compress(parts, is_whole)])
    numbers = np.repeat(np.arange(is_whole.sum()), (pasts - firsts)[is_whole])
    return times.rows(rows), numbers, between[is_whole]
