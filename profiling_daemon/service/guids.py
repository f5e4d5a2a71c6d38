"""Identifiers for timeline records."""

import hashlib
import itertools

from protocol.timeline import STATIC


class GuidGenerator:
    """Safe to share between threads. Send every dynamic GUID that you take: readers count a hole as a loss."""

    def __init__(self) -> None:
        self._dynamic = itertools.count()

    def next(self) -> int:
        return next(self._dynamic)

    def take(self, count: int) -> int:
        """The first of `count` consecutive GUIDs."""
        return next(itertools.islice(self._dynamic, count - 1, None)) - count + 1

    @staticmethod
    def static(text: str) -> int:
        """The same in every process, and never a dynamic GUID."""
        digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest, "little") | STATIC
