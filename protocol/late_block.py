"""Finds each layer's workload when Arm NN declares a network that had already loaded.

Activated after a load, Arm NN links every layer to every workload. We call those links the *late
block*. The k-th layer really owns the k-th workload:

    conv -> w1, w2, w3      conv owns w1
    relu -> w1, w2, w3      relu owns w2
    pool -> w1, w2, w3      pool owns w3

That holds only while no layer is missing. So counting stops at the first sign of a lost packet: a
list of workloads that differs from the first, or a connection from a layer that was not declared.
"""

from collections.abc import Iterable

from protocol.timeline import STATIC


def is_late(workload: int, layer_declared_at: int) -> bool:
    """Whether a workload is older than its layer's declaration. Dynamic GUIDs count up."""
    return workload < layer_declared_at < STATIC


class LateBlock:
    """The late links of one network."""

    def __init__(self) -> None:
        self._declared: set[int] = set()
        self._layers: list[int] = []
        self._workloads: list[int] = []  # as the first layer listed them
        self._position = 0  # in the current layer's list
        self._trusted: int | None = None  # how many layers came before a loss, if there was one

    @property
    def entries(self) -> int:
        return len(self._layers) + len(self._workloads)

    def add_layer(self, layer: int) -> None:
        self._declared.add(layer)

    def add_connection(self, source: int) -> None:
        if source not in self._declared:
            self._distrust_from(len(self._layers))

    def add_link(self, layer: int, workload: int) -> None:
        if not self._layers or self._layers[-1] != layer:
            if self._position != len(self._workloads):
                self._distrust_from(len(self._layers))
            self._layers.append(layer)
            self._position = 0
        if len(self._layers) == 1:
            self._workloads.append(workload)
        elif self._workloads[self._position : self._position + 1] != [workload]:
            self._distrust_from(min(self._position, len(self._layers) - 1))
        self._position += 1

    def proved(self) -> Iterable[tuple[int, int]]:
        """Each layer whose workload is certain, with that workload."""
        return zip(self._layers[: self._trusted], self._workloads, strict=False)

    def _distrust_from(self, index: int) -> None:
        self._trusted = index if self._trusted is None else min(index, self._trusted)
