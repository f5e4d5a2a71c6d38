"""Finds the first lane that is free at some time, without looking at every lane.

Ten thousand concurrent tasks need as many lanes. So the times from which lanes are free are the
leaves of a binary tree, in which each node has the earliest time below it:

             20                 a task that starts at 25 goes right at the root,
        40        20            since nothing on the left is free before 40,
      40  70    20  90          and so takes lane 2

Node n has the children 2n and 2n + 1, and the root is node 1.
"""

import math

_UNUSED = -math.inf  # a lane that nothing has taken is free at any time


class FreeLanes:
    def __init__(self) -> None:
        self._leaves = 1
        self._free_from: list[float] = [_UNUSED, _UNUSED]

    def take(self, start: int, end: int) -> int:
        """Occupies the first lane that is free from `start`, and returns its number."""
        if self._free_from[1] > start:
            self._double()
        tree = self._free_from
        node = 1
        while node < self._leaves:
            node *= 2
            if tree[node] > start:
                node += 1
        number = node - self._leaves
        tree[node] = end
        while node > 1:
            node //= 2
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        return number

    def _double(self) -> None:
        leaves = self._free_from[self._leaves :] + [_UNUSED] * self._leaves
        self._leaves *= 2
        tree = [_UNUSED] * self._leaves + leaves
        for node in reversed(range(1, self._leaves)):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        self._free_from = tree
