"""Writes plain text and grids as GitHub's Markdown, so that others' text stays text.

Backslashes are not enough. GitHub looks for `@name`, `#12` and `:emoji:` after it has parsed the
Markdown, and passes over only code. So a name in a table is always code, and so is each word of a
sentence that is not plainly a word or a number.
"""

import re

from profiling_daemon.escapes import printable
from profiling_daemon.exports.grid import Grid

_LONGEST_NAME = 200
_LONGEST_SENTENCE = 600
_QUOTED_COMMAND = (
    r"`(?:--|profiling-daemon |compare|diff|report|run)[^`]*`"  # as our own advice has them
)
_WORD = re.compile(rf"(?P<command>{_QUOTED_COMMAND})(?=[.,]?(?: |$))|[^ ]+")
_PLAIN = re.compile(r"\(?(?:[A-Za-zµ]+(?:['-][a-z]+)*'?|p50|p99|[+-]?[0-9][0-9,.]*%?)\)?")
_LIST_NUMBER = re.compile(r"^( *[0-9]+)([.)])")


def code(text: str) -> str:
    """A name or a command, as a code span."""
    return _span(_shortened(text, _LONGEST_NAME))


def sentence(text: str) -> str:
    """Text that may hold names anywhere, for a paragraph, a heading or an item of a list."""
    written = _WORD.sub(_word, _shortened(text, _LONGEST_SENTENCE).strip())
    return _LIST_NUMBER.sub(r"\1\\\2", written)


def table(grid: Grid, has_names: bool = True) -> list[str]:
    """A grid's lines. Only its first column may hold others' text."""
    if not grid.rows:
        return []
    lines = [
        _row([column.title for column in grid.columns]),
        _row(["--:" if column.holds_figures else "---" for column in grid.columns]),
    ]
    for row in grid.rows:
        name, *others = map(str, grid.cells(row))
        # What the terminal shouts is bold, and a figure stays on one line with its unit.
        cells = [f"**{cell}**" if cell.isupper() else cell for cell in others]
        cells = [re.sub(r"(?<=\d) (?=[nµm]?s$)", "&nbsp;", cell) for cell in cells]
        lines.append(_row([code(name) if has_names else name, *cells]))
    return lines


def _row(cells: list[str]) -> str:
    """A pipe would end its cell, even inside code."""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _word(match: re.Match[str]) -> str:
    word = match[0].rstrip(".,:;")
    punctuation = match[0][len(word) :]
    if match["command"] or _PLAIN.fullmatch(word):
        return match[0]
    return _span(word) + punctuation if word else _span(punctuation)


def _span(text: str) -> str:
    """The fence is longer than any run of backticks inside. Parsers drop the padding."""
    if not text.strip():
        return "` `"
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest + 1)
    padding = " " if longest or text != text.strip() else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _shortened(text: str, longest: int) -> str:
    """Printable text, without its middle if it is too long. A sentence's figures are at its end."""
    text = printable(text)
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]}…{text[-longest // 2 :]}"
