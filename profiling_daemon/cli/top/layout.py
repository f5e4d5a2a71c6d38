"""Divides the screen's rows among its parts.

Together they may want more than there is: a long note, a loss and a question alone can fill half of
24 rows. So rows are granted in rounds. Each part gets the least that is of use before any gets
more, and nothing is ever pushed off the screen.
"""

from collections.abc import Mapping
from enum import Enum, auto


class Part(Enum):
    """From the top down. A part's rows include its heading."""

    RUNTIMES = auto()
    SLOW = auto()
    DETAIL = auto()  # the chosen runtime's layers, or the chosen slow inference
    NOTES = auto()
    TRENDS = auto()
    LOSSES = auto()
    MESSAGE = auto()


def divide(rows: int, wanted: Mapping[Part, int], is_slow_open: bool) -> dict[Part, int]:
    """The rows of each part. The detail gets what is left over, whatever it wanted."""
    rounds = [
        (Part.RUNTIMES, 2),
        (Part.LOSSES, 1),
        (Part.MESSAGE, 3),
        (Part.RUNTIMES, 3),
        (Part.SLOW, 2),
        (Part.DETAIL, 4),
        (Part.TRENDS, 2),
        (Part.NOTES, 2),
        (Part.LOSSES, 3),
    ]
    if is_slow_open:
        rounds += [(Part.SLOW, 4), (Part.DETAIL, 8), (Part.SLOW, rows)]
    else:
        rounds += [
            (Part.DETAIL, 7),
            (Part.SLOW, 1 + rows // 7),
            (Part.RUNTIMES, 1 + rows // 4),
            (Part.NOTES, rows // 4),
        ]
    rounds.append((Part.TRENDS, 2 + rows // 6))

    granted = dict.fromkeys(Part, 0)
    left = max(rows, 0)
    for part, most in rounds:
        more = min(min(most, wanted.get(part, most)) - granted[part], left)
        if more > 0:
            granted[part] += more
            left -= more
    granted[Part.DETAIL] += left
    return granted
