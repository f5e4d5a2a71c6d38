"""Streams a profile's text through a JSON parser, and keeps what came before any damage."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ijson

from profiling_daemon.onnx_profile import unescaped

# How ijson's parsers, in C and in Python, object to text after a whole document.
_AFTER_THE_END = ("trailing garbage", "Additional data")
_LONGEST_UNIT = 1 << 16  # characters


class Parser:
    """Iterates over what one of ijson's coroutines finds in a profile's text.

    The text may go on after the profile, with a program's log. It may also stop early, or be
    interrupted. Afterwards, `is_whole` tells which it was.
    """

    def __init__(self, pieces: Iterable[str], coroutine: Callable[..., Any], **options: Any):
        self.is_whole = False
        self._pieces = pieces
        self._found = ijson.sendable_list()
        self._coroutine = coroutine(self._found, use_float=True, **options)

    def __iter__(self) -> Iterator[Any]:
        try:
            for piece in filter(None, self._pieces):  # an empty one would mean the end
                self._coroutine.send(piece.encode())
                yield from self._found
                self._found.clear()
            self._coroutine.close()
            self.is_whole = True
        except (ijson.JSONError, UnicodeError) as error:
            self.is_whole = any(words in str(error) for words in _AFTER_THE_END)
        yield from self._found


def escape_names(pieces: Iterable[str], name: re.Pattern[str], boundary: str) -> Iterator[str]:
    """Makes JSON of a text in which names stand as they are, with quotes or control characters.

    `name` has three groups: what is before a name, the name, and what is after it. None of its
    matches crosses the start of a `boundary`, so that is where pieces are cut.
    """

    def escape(match: re.Match[str]) -> str:
        before, text, after = match.groups()
        return before + json.dumps(unescaped(text))[1:-1] + after

    held = ""
    for piece in pieces:
        text = held + piece
        cut = text.rfind(boundary)
        if cut < 0 or len(text) - cut > _LONGEST_UNIT:  # another tool has laid the text out anew
            cut = len(text)
        yield name.sub(escape, text[:cut])
        held = text[cut:]
    yield name.sub(escape, held)
