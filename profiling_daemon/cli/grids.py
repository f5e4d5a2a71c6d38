"""Draws a grid in a terminal's width, with one line for each row.

Figures are never cut. To make room, the bars shrink, the grid's spare columns go one by one, and
long texts lose their middle.
"""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from profiling_daemon.cli.shorten import shortened
from profiling_daemon.cli.text import printable
from profiling_daemon.exports.grid import Grid, GridColumn, Share

_SPACE = "  "
_BAR_WIDTHS = (16, 10, 5)
_EIGHTHS = ("", "▏", "▎", "▍", "▌", "▋", "▊", "▉")
# Texts are cut to these widths before a column is given up, and no further than the last.
_NAME_WIDTH = 44
_TIGHT_NAME_WIDTH = 24
_OTHER_TEXT_WIDTH = 14
_LEAST_TEXT_WIDTH = 10
_LAST_SPARES = 2  # these go only if a name would be tight


def print_grid(out: Console, grid: Grid) -> None:
    """Prints a grid and an empty line, unless it has no rows."""
    if not grid.rows:
        return
    texts = {
        column: [column.title, *(printable(row.get(column.title, "")) for row in grid.rows)]
        for column in grid.columns
    }
    widths = _fit({column: max(map(cell_len, texts[column])) for column in texts}, grid, out.width)
    drawn = []
    for column, width in widths.items():
        cells = _aligned(texts[column], column, width)
        if any(isinstance(row.get(column.title), Share) for row in grid.rows):
            room = 0 if out.options.ascii_only else out.width - _whole(widths)
            cells = _with_bars(cells, grid, column, room)
        drawn.append(cells)
    heading, *lines = (_SPACE.join(cells).rstrip() for cells in zip(*drawn, strict=True))
    out.print(Text(heading, "bold"), soft_wrap=True)
    # Rich would take seconds to lay out 50,000 lines that are ready.
    print(*lines, "", sep="\n", file=out.file)


def share_bar(share: Share, width: int) -> Text:
    """A bar that fills `width` columns at 100%, followed by the percentage."""
    return Text.assemble((_bar(share, width), "blue"), f"{share!s:>6}")


def _bar(share: Share, width: int) -> str:
    full_blocks, eighths = divmod(round(share.fraction * width * 8), 8)
    return ("█" * full_blocks + _EIGHTHS[eighths]).ljust(width)


def _with_bars(cells: list[str], grid: Grid, column: GridColumn, room: int) -> list[str]:
    width = next((width for width in _BAR_WIDTHS if width < room), 0)
    if not width:
        return cells
    shares = [None, *(row.get(column.title) for row in grid.rows)]
    return [
        f"{cell} {_bar(share, width) if isinstance(share, Share) else ' ' * width}"
        for cell, share in zip(cells, shares, strict=True)
    ]


def _aligned(texts: list[str], column: GridColumn, width: int) -> list[str]:
    if column.holds_figures:
        return [text.rjust(width) for text in texts]
    short = shortened(texts, width)
    forms = (short.get(text, text) for text in texts)
    return [form + " " * (width - cell_len(form)) for form in forms]


def _whole(widths: dict[GridColumn, int]) -> int:
    return sum(widths.values()) + len(_SPACE) * (len(widths) - 1)


def _fit(natural: dict[GridColumn, int], grid: Grid, room: int) -> dict[GridColumn, int]:
    """Chooses the columns, and the width of each."""
    widths = dict(natural)
    for position, title in enumerate(grid.spare):
        is_dear = position >= len(grid.spare) - _LAST_SPARES
        if _whole(_capped(widths, _TIGHT_NAME_WIDTH if is_dear else _NAME_WIDTH)) <= room:
            break
        widths = {column: width for column, width in widths.items() if column.title != title}
    name, *others = (column for column in widths if not column.holds_figures)
    limits = [(column, _OTHER_TEXT_WIDTH) for column in others] + [(name, _TIGHT_NAME_WIDTH)]
    limits += [(column, _LEAST_TEXT_WIDTH) for column in (*others, name)]
    for column, least in limits:
        excess = max(_whole(widths) - room, 0)
        widths[column] = max(widths[column] - excess, min(widths[column], least))
    return widths


def _capped(widths: dict[GridColumn, int], name_width: int) -> dict[GridColumn, int]:
    """The widths, with the texts cut as far as is still comfortable."""
    capped = dict(widths)
    name, *others = (column for column in widths if not column.holds_figures)
    capped[name] = min(widths[name], name_width)
    for column in others:
        capped[column] = min(widths[column], _OTHER_TEXT_WIDTH)
    return capped
