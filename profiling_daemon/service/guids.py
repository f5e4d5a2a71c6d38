"""Identifiers for timeline records."""

import hashlib
import itertools
from collections.abc import Iterator

from protocol.timeline import STATIC


class GuidGenerator:
    """Makes GUIDs, for any thread.

    Send every dynamic GUID that you take, since readers count a hole in the numbers as a loss.
    """

    def __init__(self) -> None:
        self._dynamic = itertools.count()

    def next(self) -> int:
        return next(self._dynamic)

    def take(self, count: int) -> int:
        """The first of `count` consecutive GUIDs."""
        return next(itertools.islice(self._dynamic, count - 1, None)) - count + 1

    def runs(self, length: int) -> Iterator[tuple[int, ...]]:
        """Dynamic GUIDs without end, `length` at a time. Each run is taken when it is asked for."""
        return zip(*[self._dynamic] * length, strict=False)

    @staticmethod
    def static(text: str) -> int:
        """The same in every process, and never a dynamic GUID."""
        digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest, "little") | STATIC
