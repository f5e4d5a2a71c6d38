"""What changed between two captures, and whether by more than their noise.

Two equal runs never give equal times, and no id stays the same from one run to the next. So:

1. Networks are paired by name, or else by their layers' names. Layers are paired by name and
   backend, and what is left by name alone.
2. Each side's noise is how far its median wanders within its own run.
3. A median has changed if it moved by more than three times the two noises together. That is a
   regression if it also grew past the user's threshold.

For example, a median that goes from 10 ms to 11 ms, with 0.1 ms of noise on each side, is slower:
the bound is 0.42 ms. With 0.5 ms on each side it is within noise, and at a threshold of 5% the
comparison is inconclusive.
"""

import difflib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from statistics import median, quantiles
from typing import NamedTuple

from profiling_daemon.analysis.model import Layer
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import NetworkSummary, Summary, Timings

FEWEST_EXECUTIONS = 5  # fewer say nothing about noise
_BLOCKS = 8  # a run is cut into this many, to see how far its median wanders
_SIGMAS = 3
_MAD_TO_SIGMA = 1.4826  # from a median absolute deviation to a standard one, for a normal spread
# A layer must add this share of an inference's time to be a regression. Layers of a microsecond
# differ by half between equal runs.
_LEAST_IMPACT = 0.02


@dataclass(frozen=True, eq=False)
class _NetworkInProcess:
    process: str
    summary: NetworkSummary

    @cached_property
    def layer_names(self) -> set[str | None]:
        return {layer.name for layer in self.summary.layers}


class _Likeness(NamedTuple):
    """How alike two networks are. The second field only breaks ties."""

    of_names: float  # 0 if nothing suggests that they are the same network
    of_processes: float


def _noise(values: Distribution) -> float | None:
    """How far the median wanders within a run, or None with too few values.

    Neighbouring executions are alike, so it is taken from the medians of long blocks.
    """
    if values.count < FEWEST_EXECUTIONS:
        return None
    thinned = values.thinned
    blocks = min(_BLOCKS, len(thinned))
    size, longer_blocks = divmod(len(thinned), blocks)
    bounds = [block * size + min(block, longer_blocks) for block in range(blocks + 1)]
    medians = [median(thinned[first:past]) for first, past in itertools.pairwise(bounds)]
    middle = median(medians)
    between_blocks = _MAD_TO_SIGMA * median([abs(each - middle) for each in medians])
    low, _, high = quantiles(thinned, method="inclusive")
    of_sampling = (high - low) / math.sqrt(values.count)
    return float(max(between_blocks, of_sampling))


def compare(old: Summary, new: Summary, threshold: float | None) -> Document:
    """Builds what `diff --json` prints. `threshold` is a fraction of the old median."""
    pairs = _pair_networks(_networks(old), _networks(new))
    networks = [_compare_networks(before, after, threshold) for before, after in pairs]
    rows = [row for network in networks for row in (network["inferences"], *network["layers"])]
    return {
        "regression": any(row["regression"] for row in rows),
        "inconclusive": any(row["inconclusive"] for row in rows),
        "judged": any(row["noise_ns"] is not None for row in rows),
        "complete": not old.losses and not new.losses,
        "networks": networks,
    }


def _networks(summary: Summary) -> list[_NetworkInProcess]:
    return [
        _NetworkInProcess(runtime.info.process, network)
        for runtime in summary.runtimes.values()
        for network in runtime.networks.values()
    ]


def _likeness(old: _NetworkInProcess, new: _NetworkInProcess) -> _Likeness:
    name = old.summary.network.name
    if name != new.summary.network.name:
        return _Likeness(0, -1)
    old_layers = old.layer_names
    new_layers = new.layer_names
    of_names = len(old_layers & new_layers) / max(1, len(old_layers | new_layers))
    if name is not None:
        of_names += 1
    return _Likeness(of_names, difflib.SequenceMatcher(None, old.process, new.process).ratio())


def _pair_networks(
    old: list[_NetworkInProcess], new: list[_NetworkInProcess]
) -> Iterator[tuple[_NetworkInProcess | None, _NetworkInProcess | None]]:
    """Pairs the most alike first. If each side has one network, the two are paired in any case."""
    partners: dict[_NetworkInProcess, _NetworkInProcess] = {}
    unmatched = dict.fromkeys(old)
    likenesses = {pair: _likeness(*pair) for pair in itertools.product(old, new)}
    for before, after in sorted(likenesses, key=likenesses.__getitem__, reverse=True):
        are_free = before in unmatched and after not in partners
        if are_free and (likenesses[before, after].of_names or len(likenesses) == 1):
            partners[after] = before
            del unmatched[before]
    yield from ((partners.get(after), after) for after in new)
    yield from ((before, None) for before in unmatched)


def _named_layers(layers: dict[Layer, Timings]) -> list[Layer]:
    """The layers that have a name to be paired by, in the order in which they were made."""
    named = [layer for layer in layers if layer.name is not None]
    return sorted(named, key=lambda layer: (layer.order, layer.backend or ""))


def _pair_layers(old: list[Layer], new: list[Layer]) -> Iterator[tuple[Layer | None, Layer | None]]:
    """Pairs by name and backend, then by name alone, for a layer that changed its backend."""
    partners: dict[Layer, Layer] = {}
    unmatched = dict.fromkeys(new)
    for identity in (attrgetter("name", "backend"), attrgetter("name")):
        candidates: defaultdict[object, deque[Layer]] = defaultdict(deque)
        for layer in unmatched:
            candidates[identity(layer)].append(layer)
        for layer in old:
            if layer not in partners and candidates[identity(layer)]:
                partners[layer] = candidates[identity(layer)].popleft()
                del unmatched[partners[layer]]
    yield from ((layer, partners.get(layer)) for layer in old)
    yield from ((None, layer) for layer in unmatched)


def _compare_networks(
    old: _NetworkInProcess | None, new: _NetworkInProcess | None, threshold: float | None
) -> Document:
    either = new or old
    assert either
    old_inferences = old.summary.inferences if old else None
    new_inferences = new.summary.inferences if new else None
    inferences = _change(old_inferences, new_inferences, threshold, least_ns=0)
    side_without_them = _side_without(inferences, old, new)
    if side_without_them and side_without_them.summary.network.lacks_times:
        inferences["status"] = "unmeasured"
    least_impact_ns = _LEAST_IMPACT * (inferences["old_p50_ns"] or 0)
    old_layers = old.summary.layers if old else {}
    new_layers = new.summary.layers if new else {}
    new_with_layers = new.summary.inferences_with_layers if new else 0
    layers = []
    for before, after in _pair_layers(_named_layers(old_layers), _named_layers(new_layers)):
        old_timings = old_layers[before] if before else None
        new_timings = new_layers[after] if after else None
        runs_per_inference = 1.0
        if new_timings and new_with_layers:
            runs_per_inference = new_timings.durations.count / new_with_layers
        change = _change(old_timings, new_timings, threshold, least_impact_ns / runs_per_inference)
        side_without_it = _side_without(change, old, new)
        if side_without_it and None in side_without_it.layer_names:
            change["status"] = "unnamed"
        elif side_without_it and not side_without_it.layer_names:
            change["status"] = "unrecorded"
        elif side_without_it and side_without_it.summary.network.lacks_times:
            change["status"] = "unmeasured"
        layer = after or before
        assert layer
        layers.append(
            {
                "name": layer.name,
                "backend": layer.backend,
                "old_backend": before.backend if before else None,
                **change,
            }
        )
    layers.sort(key=lambda row: -abs((row["new_p50_ns"] or 0) - (row["old_p50_ns"] or 0)))
    title = either.summary.network.title
    return {
        "process": either.process,
        "title": title,
        "inferences": inferences,
        "old_inferences_with_layers": old.summary.inferences_with_layers if old else 0,
        "new_inferences_with_layers": new_with_layers,
        "layers": layers,
    }


def _side_without(
    change: Document, old: _NetworkInProcess | None, new: _NetworkInProcess | None
) -> _NetworkInProcess | None:
    """The network that has no time for what the other has one for."""
    return {"added": old, "removed": new}.get(change["status"])


def _change(
    old: Timings | None, new: Timings | None, threshold: float | None, least_ns: float
) -> Document:
    """Judges one median. Growth of up to `least_ns` is never held against it."""
    result: Document = {
        "status": "unjudged",
        "old_count": old.durations.count if old else 0,
        "new_count": new.durations.count if new else 0,
        "old_p50_ns": old.durations.percentile(50) if old else None,
        "new_p50_ns": new.durations.percentile(50) if new else None,
        "change": None,
        "noise_ns": None,
        "regression": False,
        "inconclusive": False,
    }
    if old is None:
        return result | {"status": "added"}
    if new is None:
        return result | {"status": "removed"}
    old_ns = result["old_p50_ns"]
    growth_ns = result["new_p50_ns"] - old_ns
    if old_ns:
        result["change"] = result["new_p50_ns"] / old_ns - 1
    old_noise = _noise(old.durations)
    new_noise = _noise(new.durations)
    if old_noise is not None and new_noise is not None:
        result["noise_ns"] = round(_SIGMAS * math.hypot(old_noise, new_noise))
        if abs(growth_ns) <= result["noise_ns"]:
            result["status"] = "same"
        else:
            result["status"] = "slower" if growth_ns > 0 else "faster"
    if threshold is not None and growth_ns > max(threshold * old_ns, least_ns):
        result["regression"] = result["status"] == "slower"
        result["inconclusive"] = not result["regression"]
    return result
