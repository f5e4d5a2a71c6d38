"""Follows each network through the runs of its side, and pairs it with one of the other side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from profiling_daemon.analysis.comparison.digest import NetworkRun, Run, Times
from profiling_daemon.analysis.comparison.pairing import Identity, LayerKey, pair_networks


@dataclass(frozen=True)
class Track:
    """One network on one side. It is empty for a side that lacks the network."""

    runs: list[NetworkRun | None]  # None where a run lacks it

    @cached_property
    def present(self) -> list[NetworkRun]:
        return [run for run in self.runs if run]

    @property
    def identity(self) -> Identity:
        return self.present[0].identity

    @property
    def inferences(self) -> list[Times | None]:
        return [run.inferences if run else None for run in self.runs]

    @property
    def runs_with_inferences(self) -> int:
        return sum(times is not None for times in self.inferences)

    @property
    def inferences_with_layers(self) -> int:
        return sum(run.inferences_with_layers for run in self.present)

    @cached_property
    def type_of(self) -> dict[LayerKey, str | None]:
        """Every layer that some run has, with its type."""
        return {key: kind for run in self.present for key, kind in run.type_of.items()}

    @property
    def types(self) -> list[str | None]:
        return list(dict.fromkeys(name for run in self.present for name in run.types))

    @property
    def shapes(self) -> set[str]:
        return {shape for run in self.present for shape in run.shapes}

    @property
    def latency_steps(self) -> Counter[int]:
        return sum((run.latency_steps for run in self.present), Counter())

    def layer(self, key: LayerKey | None) -> list[Times | None]:
        return [run.layers.get(key) if run and key else None for run in self.runs]

    def of_type(self, name: str | None) -> list[Times | None]:
        return [run.types.get(name) if run else None for run in self.runs]

    def waited(self, statistic: str) -> float:
        """The share of a statistic that went to waiting for a core, in a usual run."""
        return median([run.waited.get(statistic, 0) for run in self.present] or [0])


@dataclass(frozen=True)
class Pair:
    """One network on both sides."""

    old: Track
    new: Track

    @property
    def either(self) -> NetworkRun:
        """A run to take its names from."""
        return (self.new.present or self.old.present)[0]

    @property
    def label(self) -> str:
        return f"{self.either.identity.process}, {self.either.heading}"


def pair_sides(old_runs: Sequence[Run], new_runs: Sequence[Run]) -> list[Pair]:
    """The new side's networks in their order, and then those that only the old side has."""
    old = _tracks(old_runs)
    new = _tracks(new_runs)
    partners = pair_networks([track.identity for track in old], [track.identity for track in new])
    not_in_old = Track([None] * len(old_runs))
    not_in_new = Track([None] * len(new_runs))
    pairs = [
        Pair(old[partners[index]] if index in partners else not_in_old, track)
        for index, track in enumerate(new)
    ]
    taken = set(partners.values())
    pairs += [Pair(track, not_in_new) for index, track in enumerate(old) if index not in taken]
    return pairs


def _tracks(runs: Sequence[Run]) -> list[Track]:
    identities: list[Identity] = []
    found: list[list[NetworkRun | None]] = []
    for number, run in enumerate(runs):
        partners = pair_networks(identities, [network.identity for network in run.networks])
        for index, network in enumerate(run.networks):
            if index not in partners:
                partners[index] = len(found)
                identities.append(network.identity)
                found.append([None] * len(runs))
            found[partners[index]][number] = network
    return [Track(each) for each in found]
