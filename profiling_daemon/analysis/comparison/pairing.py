"""Finds which network or layer of one run is which of another, in time that follows their number.

Networks that agree in everything are paired at once. The rest are taken a few at a time. Each is
held against a few candidates, which an index finds by its rarest traits, and the most alike are
paired first.
"""

import difflib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

_Item = TypeVar("_Item")

_FEW = 16
# Unrelated networks often share a few names, such as `input` and `conv1`.
_LEAST_SHARED_NAMES = 0.2
_MOSTLY = 0.5
_LONGEST_PROCESS_NAME = 64  # of what is compared, since difflib takes quadratic time


class Identity(NamedTuple):
    """What a network is known by."""

    name: str | None
    process: str
    layer_names: frozenset[str]
    types: frozenset[tuple[str, int]]  # each with how many layers have it


class LayerKey(NamedTuple):
    name: str
    backend: str | None
    namesakes_before: int


class _Likeness(NamedTuple):
    """Each field only breaks the ties of those before it."""

    has_same_name: bool
    of_layers: float
    of_types: float
    of_processes: float


def pair_layers(old: Sequence[LayerKey], new: Sequence[LayerKey]) -> dict[int, int]:
    """For each new index that has one, the old index. A layer may have changed its backend."""
    partners: dict[int, int] = {}
    _pair_equal(old, new, attrgetter("name", "backend"), partners)
    _pair_equal(old, new, attrgetter("name"), partners)
    return partners


def pair_networks(old: Sequence[Identity], new: Sequence[Identity]) -> dict[int, int]:
    """For each new index that has one, the old index."""
    if len(old) == len(new) == 1 and _is_nothing_against(old[0], new[0]):
        return {0: 0}
    partners: dict[int, int] = {}
    _pair_equal(old, new, lambda identity: identity, partners)
    candidates = _Candidates(old, taken=set(partners.values()))
    waiting = [index for index in range(len(new)) if index not in partners]
    for first in range(0, len(waiting), _FEW):
        likenesses = {
            (after, before): _likeness(old[before], new[after])
            for after in waiting[first : first + _FEW]
            for before in candidates.like(new[after])
            if _may_be_same(old[before], new[after])
        }
        for after, before in sorted(likenesses, key=likenesses.__getitem__, reverse=True):
            if after not in partners and candidates.take(before):
                partners[after] = before
    return partners


def have_similar_layers(old: Identity, new: Identity) -> bool:
    """Whether enough of their layers agree, by name or else by type."""
    return _shared_names(old, new) >= _LEAST_SHARED_NAMES or _shared_types(old, new) >= _MOSTLY


def _pair_equal(
    old: Sequence[_Item],
    new: Sequence[_Item],
    key: Callable[[_Item], Hashable],
    partners: dict[int, int],
) -> None:
    """Adds to `partners` those that are still free and have equal keys, in their order."""
    taken = set(partners.values())
    free: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for index, item in enumerate(old):
        if index not in taken:
            free[key(item)].append(index)
    for index, item in enumerate(new):
        if index not in partners and free[key(item)]:
            partners[index] = free[key(item)].popleft()


class _Candidates:
    """The old networks that are still free, by their traits."""

    def __init__(self, networks: Sequence[Identity], taken: set[int]) -> None:
        self._free = {index: each for index, each in enumerate(networks) if index not in taken}
        # A plain dict gets slow to iterate once many of its first keys are deleted.
        self._having: defaultdict[Hashable, OrderedDict[int, None]] = defaultdict(OrderedDict)
        for index, network in self._free.items():
            for trait in _traits(network):
                self._having[trait][index] = None

    def like(self, network: Identity) -> list[int]:
        """A few that share its rarest traits."""
        found: set[int] = set()
        for sharers in sorted((self._having[trait] for trait in _traits(network)), key=len):
            for index in sharers:
                found.add(index)
                if len(found) == _FEW:
                    return sorted(found)
        return sorted(found)

    def take(self, index: int) -> bool:
        """Whether it was still free."""
        if index not in self._free:
            return False
        for trait in _traits(self._free.pop(index)):
            del self._having[trait][index]
        return True


def _traits(network: Identity) -> Iterator[Hashable]:
    yield "name and process", network.name, network.process
    yield "name", network.name
    yield from (("layer", name) for name in sorted(network.layer_names))


def _is_nothing_against(old: Identity, new: Identity) -> bool:
    """Whether two networks can be told apart neither by their names nor by their layers."""
    return old.name == new.name and not (old.layer_names and new.layer_names)


def _may_be_same(old: Identity, new: Identity) -> bool:
    if old.name != new.name:
        return _shared_names(old, new) >= _MOSTLY
    return old.name is not None or have_similar_layers(old, new)


def _likeness(old: Identity, new: Identity) -> _Likeness:
    processes = difflib.SequenceMatcher(
        a=old.process[-_LONGEST_PROCESS_NAME:], b=new.process[-_LONGEST_PROCESS_NAME:]
    )
    return _Likeness(
        old.name == new.name, _shared_names(old, new), _shared_types(old, new), processes.ratio()
    )


def _shared_names(old: Identity, new: Identity) -> float:
    shared = len(old.layer_names & new.layer_names)
    return shared / max(len(old.layer_names) + len(new.layer_names) - shared, 1)


def _shared_types(old: Identity, new: Identity) -> float:
    old_types = Counter(dict(old.types))
    new_types = Counter(dict(new.types))
    return (old_types & new_types).total() / max((old_types | new_types).total(), 1)
