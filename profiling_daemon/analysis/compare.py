"""What changed between two captures, and whether by more than their noise."""

import difflib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from profiling_daemon.analysis.findings import Row
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import NetworkSummary, RowSummary, Summary

FEWEST_EXECUTIONS = 5  # fewer say nothing about noise
_BLOCKS = 8
_SIGMAS = 3
_MAD_TO_SIGMA = 1.4826
_LEAST_IMPACT = (
    0.02  # of an inference's time; layers of a microsecond differ by half between equal runs
)


@dataclass(frozen=True, slots=True, eq=False)
class _Network:
    process: str
    summary: NetworkSummary

    @property
    def layer_names(self) -> set[str | None]:
        return {row.name for row in self.summary.layers}


def noise(values: Distribution) -> float | None:
    """How far the median wanders within a run. Neighbouring executions are alike, so it is taken from long blocks."""
    if values.count < FEWEST_EXECUTIONS:
        return None
    thinned = np.array(values.thinned)
    medians = np.array(
        [np.median(block) for block in np.array_split(thinned, min(_BLOCKS, len(thinned)))]
    )
    low, high = np.percentile(thinned, [25, 75])
    sampling = (high - low) / math.sqrt(values.count)
    return float(max(_MAD_TO_SIGMA * np.median(abs(medians - np.median(medians))), sampling))


def compare(old: Summary, new: Summary, threshold: float | None) -> Document:
    networks = [
        _compare(before, after, threshold)
        for before, after in _pair(_networks(old), _networks(new))
    ]
    rows = [row for network in networks for row in (network["inferences"], *network["layers"])]
    return {
        "regression": any(row["regression"] for row in rows),
        "inconclusive": any(row["inconclusive"] for row in rows),
        "judged": any(row["noise_ns"] is not None for row in rows),
        "complete": not old.losses and not new.losses,
        "networks": networks,
    }


def _networks(summary: Summary) -> list[_Network]:
    return [
        _Network(r.info.process, network)
        for r in summary.runtimes.values()
        for network in r.networks.values()
    ]


def _likeness(old: _Network, new: _Network) -> tuple[float, ...]:
    name, names = old.summary.row.network_name, (old.layer_names, new.layer_names)
    if name != new.summary.row.network_name:
        return (0,)
    shared = len(names[0] & names[1]) / max(1, len(names[0] | names[1]))
    return (name is not None) + shared, difflib.SequenceMatcher(
        None, old.process, new.process
    ).ratio()


def _pair(
    old: list[_Network], new: list[_Network]
) -> Iterator[tuple[_Network | None, _Network | None]]:
    """GUIDs and pids differ between runs, so networks are matched by name, or else by their layers' names."""
    partners: dict[_Network, _Network] = {}
    unmatched = dict.fromkeys(old)
    scored = [(_likeness(*pair), pair) for pair in itertools.product(old, new)]
    for likeness, (before, after) in sorted(scored, key=lambda item: item[0], reverse=True):
        if before in unmatched and after not in partners and (likeness[0] or len(scored) == 1):
            partners[after] = before
            del unmatched[before]
    yield from ((partners.get(after), after) for after in new)
    yield from ((before, None) for before in unmatched)


def _named_layers(network: _Network | None) -> list[RowSummary]:
    """In the order in which they were made. Layers with no name cannot be matched."""
    layers = network.summary.layers.values() if network else ()
    named = [layer for layer in layers if layer.row.name is not None]
    return sorted(named, key=lambda layer: (layer.row.subject, layer.row.backend or ""))


def _pair_layers(
    old: list[RowSummary], new: list[RowSummary]
) -> list[tuple[RowSummary | None, RowSummary | None]]:
    """By name and backend. What is left is matched by name alone, as a layer that has moved to another backend."""
    partners: dict[Row, RowSummary] = {}
    unmatched = {layer.row: layer for layer in new}
    for identity in (attrgetter("name", "backend"), attrgetter("name")):
        namesakes: defaultdict[object, deque[Row]] = defaultdict(deque)
        for row in unmatched:
            namesakes[identity(row)].append(row)
        for layer in old:
            if layer.row not in partners and namesakes[identity(layer.row)]:
                partners[layer.row] = unmatched.pop(namesakes[identity(layer.row)].popleft())
    return [
        *((layer, partners.get(layer.row)) for layer in old),
        *((None, layer) for layer in unmatched.values()),
    ]


def _compare(old: _Network | None, new: _Network | None, threshold: float | None) -> Document:
    either = new or old
    assert either
    wholes = [network.summary.inferences if network else None for network in (old, new)]
    inferences = _change(wholes[0], wholes[1], threshold, 0)
    layers = []
    for before, after in _pair_layers(_named_layers(old), _named_layers(new)):
        layer = after or before
        assert layer
        each = layer.durations.count / wholes[1].durations.count if wholes[1] else 1
        least = _LEAST_IMPACT * (inferences["old_p50_ns"] or 0) / each
        change = _change(before, after, threshold, least)
        lacking = {"added": old, "removed": new}.get(change["status"])
        if lacking and None in lacking.layer_names:
            change["status"] = "unnamed"
        backends = {
            "backend": layer.row.backend,
            "old_backend": before.row.backend if before else None,
        }
        layers.append({"name": layer.row.name, **backends, **change})
    layers.sort(key=lambda row: -abs((row["new_p50_ns"] or 0) - (row["old_p50_ns"] or 0)))
    title = either.summary.row.network_title
    return {"process": either.process, "title": title, "inferences": inferences, "layers": layers}


def _change(
    old: RowSummary | None, new: RowSummary | None, threshold: float | None, least_ns: float
) -> Document:
    before, after = (row.durations.percentile(50) if row else None for row in (old, new))
    result: Document = {
        "status": "added" if old is None else "removed" if new is None else "unjudged",
        "old_count": old.durations.count if old else 0,
        "new_count": new.durations.count if new else 0,
        "old_p50_ns": before,
        "new_p50_ns": after,
        "change": after / before - 1 if before and after is not None else None,
        "noise_ns": None,
        "regression": False,
        "inconclusive": False,
    }
    if before is None or after is None:
        return result
    spreads = [spread for row in (old, new) if row and (spread := noise(row.durations)) is not None]
    if len(spreads) == 2:
        result["noise_ns"] = bound = round(_SIGMAS * math.hypot(*spreads))
        result["status"] = (
            "same" if abs(after - before) <= bound else "slower" if after > before else "faster"
        )
    if threshold is not None and after - before > max(threshold * before, least_ns):
        result["regression" if result["status"] == "slower" else "inconclusive"] = True
    return result
