"""Reads Arm NN's JSON profile: one network, whose workloads are layers with kernels inside them.

    inference_measurements                      an inference
      Execute                                     only groups the workloads, and is left out
        conv1_NeonConvolution2dWorkload_Execute   layer "conv1", type Convolution2d, on CpuAcc
          NeonKernelTimer/0: CpuIm2ColKernel        layer "conv1/CpuIm2ColKernel"

Before 23.08 a workload has no name but its type. Namesakes are numbered in the order in which they
run, which stays the same from one profile to the next. Whatever has no start times, as kernels
never do, is laid end to end from the start of what is around it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import Finding, Ints, Layer, Network
from profiling_daemon.analysis.profiles.armnn_events import Event, Kernel, Profile, parse
from profiling_daemon.analysis.profiles.remarks import BROKEN_OFF, Remarks, profile_runtime
from profiling_daemon.analysis.profiles.table import LATEST_NS, NO_ROW, Table
from profiling_daemon.quantities import plural

OPENING = re.compile(r'"ArmNN"\s*:\s*\{\s*"(?:Graph"|[a-z_]+_measurements)')

_INFERENCES = "inference_measurements"
_PREPARATION = {"optimize_measurements": "optimising", "loaded_network_measurements": "loading"}
_GROUPS = ("Execute", "layer_measurements")
_WORKLOAD = re.compile(r"(?:(?P<name>.*)_)??(?P<workload>[A-Z][A-Za-z0-9]*)_Execute", re.DOTALL)
_WORKLOAD_CLASS = re.compile(r"(?P<prefix>Neon|Cl|Ref)?(?P<type>[A-Z].*?)(?:Workload)?")
_BACKENDS = {"Neon": "CpuAcc", "Cl": "GpuAcc", "Ref": "CpuRef"}
_WORK_SIZES = re.compile(r" [GL]WS\[[\d, ]*\]")  # follow an OpenCL kernel's name


@dataclass(slots=True)
class _Placed:
    """A subject's executions in the table. Each list has one value for each inference."""

    layer: Layer | None  # None for the network
    rows: list[int]
    starts: Ints
    durations: Ints
    filled_until: Ints  # by what has been placed inside them


def read(pieces: Iterable[str], number: int) -> Iterator[Finding]:
    """The findings of a file's n-th profile, whose text starts at `OPENING`."""
    runtime = profile_runtime("Arm NN", number)
    reader = _Reader(parse(pieces), runtime.name)
    yield runtime
    yield from reader.table.batches(runtime, np.arange(len(reader.table)))
    yield from reader.remarks.findings(runtime, len(reader.table))


class _Reader:
    def __init__(self, profile: Profile, name: str) -> None:
        self.table = Table()
        self.remarks = Remarks()
        self._shapes = profile.shapes
        self._network = Network("1", f"{name} network")
        self._unmeasured = 0  # timers that are all zero
        self._uneven = 0  # timers that lack a value for some inference, or have too many
        self._outlasted = 0  # layers whose kernels took longer than they did

        sections = profile.sections
        steps = {
            step: int(sections[key].durations.sum())
            for key, step in _PREPARATION.items()
            if key in sections
        }
        self.remarks.note_preparation(steps)
        inferences = sections.get(_INFERENCES)
        if inferences and inferences.durations.any():
            self._add_inferences(inferences)
        elif inferences and len(inferences.durations):
            self.remarks.notes.append("every inference's time is zero, which means not measured.")
        elif profile.is_whole and inferences and inferences.events:
            self.remarks.losses.append("the inferences' times are not all numbers with a unit")
        elif profile.is_whole and not sections:
            self.remarks.notes.append(
                "the profile has only the graph. Times need ProfilingDetailsMethod::"
                "DetailsWithEvents, or ExecuteNetwork's --output-network-details."
            )
        elif profile.is_whole:
            self.remarks.notes.append(
                "the profiler saw no inference. Enable it before they run. "
                "It never sees those of the asynchronous Execute."
            )
        self._network.lacks_times = bool(self._unmeasured or self._uneven or not profile.is_whole)
        self._remark(profile.is_whole)

    def _add_inferences(self, event: Event) -> None:
        durations = event.durations
        starts = event.starts
        if len(starts) != len(durations) or not starts.all():
            self._network.has_starts = False
            starts = (np.cumsum(durations) - durations).clip(0, LATEST_NS)
            self.remarks.notes.append(
                "the profile has no start times, so the rate of inferences is not known."
            )
        subject = self.table.declare(self._network)
        times = zip(starts.tolist(), durations.tolist(), strict=True)
        rows = [self.table.add(subject, start, duration) for start, duration in times]
        self._add_events(event, _Placed(None, rows, starts, durations, starts))

    def _add_events(self, outer: Event, around: _Placed) -> None:
        events = list(_ungrouped(outer.events))
        layers = [self._layer(event.name, around.layer) for event in events]
        _tell_apart(layers)
        for event, layer in zip(events, layers, strict=True):
            if not self._is_usable(event.durations, around):
                continue
            has_starts = len(event.starts) == len(around.rows) and bool(event.starts.all())
            layer.has_starts = has_starts and self._network.has_starts
            starts = event.starts if layer.has_starts else around.filled_until
            shapes = self._shapes.get(event.guid, ("", ""))
            placed = self._place(layer, starts, event.durations, around, shapes)
            self._add_kernels(event.kernels, layer, placed)
            self._add_events(event, placed)

    def _add_kernels(self, kernels: list[Kernel], parent: Layer, around: _Placed) -> None:
        names = [_WORK_SIZES.sub("", kernel.name) for kernel in kernels]
        layers = [
            Layer(self._network, f"{parent.name}/{name}", name.partition("/")[0], parent.backend)
            for name in names
        ]
        _tell_apart(layers)
        for kernel, layer in zip(kernels, layers, strict=True):
            if self._is_usable(kernel.durations, around):
                layer.parent = parent
                layer.has_starts = False
                self._place(layer, around.filled_until, kernel.durations, around)
        if (around.filled_until > around.starts + around.durations).any():
            self._outlasted += 1

    def _layer(self, event_name: str, parent: Layer | None) -> Layer:
        layer = Layer(self._network, event_name, parent=parent)
        workload = _WORKLOAD.fullmatch(event_name)
        parts = workload and _WORKLOAD_CLASS.fullmatch(workload["workload"])
        if workload and parts:
            layer.name = workload["name"] or parts["type"]
            layer.type = parts["type"]
            layer.backend = _BACKENDS.get(parts["prefix"])
        if parent:
            layer.name = f"{parent.name}/{layer.name}"
        return layer

    def _is_usable(self, durations: Ints, around: _Placed) -> bool:
        """Whether a timer has a time for each inference. One that has not is counted."""
        if len(durations) != len(around.rows):
            self._uneven += 1
            return False
        if not durations.any():
            self._unmeasured += 1
            return False
        return True

    def _place(
        self,
        layer: Layer,
        starts: Ints,
        durations: Ints,
        around: _Placed,
        shapes: tuple[str, str] = ("", ""),
    ) -> _Placed:
        """Adds a layer's executions. A time of zero means that it did not run."""
        layer.order = len(self.table.subjects)
        subject = self.table.declare(layer)
        rows = []
        executions = zip(starts.tolist(), durations.tolist(), around.rows, strict=True)
        for start, duration, parent in executions:
            if duration and parent != NO_ROW:
                rows.append(self.table.add(subject, start, duration, parent, shapes=shapes))
            else:
                rows.append(NO_ROW)
        around.filled_until = np.minimum(starts + durations, LATEST_NS)
        return _Placed(layer, rows, starts, durations, filled_until=starts)

    def _remark(self, is_whole: bool) -> None:
        if self._unmeasured:
            self.remarks.notes.append(
                f"not measured, and so not listed: {plural(self._unmeasured, 'timer')} with only "
                "zeros. Any time that they took counts towards what is around them."
            )
        if self._outlasted:
            self.remarks.notes.append(
                f"the kernels of {plural(self._outlasted, 'layer')} took longer than the layer, "
                "which only queued them. A layer that waited for them counts that time again."
            )
        if not is_whole:
            self.remarks.losses.append(
                f"{BROKEN_OFF}. The layers after that place are missing, "
                "and their time counts as between layers"
            )
        elif self._uneven:
            self.remarks.losses.append(
                "left out, for not having one number for each inference: "
                f"{plural(self._uneven, 'timer')}"
            )


def _ungrouped(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        if event.name in _GROUPS:
            yield from event.events
        else:
            yield event


def _tell_apart(layers: list[Layer]) -> None:
    """Numbers each layer that has the name of an earlier one: `Activation`, `Activation (2)`."""
    seen: Counter[str | None] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        if seen[layer.name] > 1:
            layer.name = f"{layer.name} ({seen[layer.name]})"
