"""Cuts the middle out of a column's long names, so that they still tell its rows apart.

Layers' names differ in numbers and last words, and no fixed cut keeps those for every model:

    encoder.stages.3.layers.0.convolution    ->  en…3.layers.0.convolution
    /encoder/layer.5/intermediate/MatMul     ->  /encoder/layer.5/…/MatMul

So every place for the cut is tried, and the whole column takes the best. Names that look alike even
then show the part in which they differ, and as a last resort a number.
"""

import os.path
from collections.abc import Iterable

from rich.cells import cell_len

_GAP = "…"
_MAX_TRIED = 200  # names, in the search for the best cut
_CONTEXT = 6  # characters kept before a difference


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """A form of at most `width` columns for each name that is wider."""
    distinct = list(dict.fromkeys(names))
    long = [name for name in distinct if cell_len(name) > width]
    if not long:
        return {}
    head = _best_head(long[:_MAX_TRIED], width)
    lookalikes: dict[str, list[str]] = {}
    for name in long:
        lookalikes.setdefault(_cut(name, head, width), []).append(name)

    forms: dict[str, str] = {}
    taken = set(distinct)
    for form, group in lookalikes.items():
        shared = len(os.path.commonprefix(group))  # noqa: RUF071 - these are no paths
        for name in group:
            if len(group) > 1:
                form = _around(name, shared, width)
            if form in taken:
                number = f" ~{len(forms) + 1}"
                form = _cut(name, head // 2, width - len(number)) + number
            forms[name] = form
            taken.add(form)
    return forms


def _best_head(names: list[str], width: int) -> int:
    """How many columns to keep before the cut."""

    def merit(head: int) -> tuple[int, int, int]:
        forms = [_cut(name, head, width) for name in names]
        digits = sum(map(str.isdigit, "".join(forms)))
        return len(set(forms)), digits, -abs(head - width // 3)

    return max(range(max(width * 3 // 4, 1)), key=merit)


def _around(name: str, difference: int, width: int) -> str:
    """Shows the part of a name at which it begins to differ from others."""
    lead = _start(name, width // 5) + _GAP
    room = width - cell_len(lead)
    rest = name[max(difference - min(_CONTEXT, room // 4), 0) :]
    return lead + _cut(rest, room * 2 // 3, room)


def _cut(name: str, head: int, width: int) -> str:
    """Keeps `head` columns after any indentation, and as much of the end as fits."""
    if cell_len(name) <= width:
        return name
    indent = len(name) - len(name.lstrip(" "))
    start = _start(name, min(indent + head, width * 3 // 4))
    end = _start(name[::-1], width - cell_len(start) - 1)[::-1]
    return start + _GAP + end


def _start(text: str, width: int) -> str:
    """The longest start that fits. A character may take two columns."""
    text = text[: max(width, 0)]
    while text and cell_len(text) > width:
        text = text[:-1]
    return text
