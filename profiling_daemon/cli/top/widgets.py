"""The two kinds of widget that several parts of the screen are made of."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from rich.text import Text
from textual.widgets import DataTable, Static

Item = TypeVar("Item")

PADDING = 2  # columns, on the two sides of a text together
_SCROLLBAR = 1


def spare_width(screen_width: int, others: Iterable[int]) -> int:
    """The width that the other columns leave for one."""
    taken = sum(width + PADDING for width in others)
    return max(8, screen_width - taken - PADDING - _SCROLLBAR)


class Listing(DataTable[Text], Generic[Item]):
    """A table whose rows are replaced at every tick, while its cursor stays on the same item."""

    DEFAULT_CSS = "Listing { max-height: 100%; overflow-x: hidden; scrollbar-size-vertical: 1; }"

    def __init__(self, id: str, show_header: bool = True) -> None:
        super().__init__(id=id, cursor_type="row", show_header=show_header)
        self.items: Sequence[Item] = ()

    @property
    def chosen(self) -> Item | None:
        return self.items[self.cursor_row] if self.cursor_row < len(self.items) else None

    def show(
        self,
        items: Sequence[Item],
        columns: Iterable[tuple[Text, int]],
        rows: Iterable[Sequence[Text]],
    ) -> None:
        """Takes each column's title and width, and a row for each item."""
        chosen = self.chosen if self.show_cursor else None
        scroll = self.scroll_y
        self.items = items
        with self.prevent(DataTable.RowHighlighted):
            self.clear(columns=True)
            for title, width in columns:
                self.add_column(title, width=width)
            self.add_rows(rows)
            self.scroll_y = scroll
            places = (index for index, item in enumerate(items) if item is chosen)
            self.move_cursor(row=next(places, 0))


class Paragraphs(Static):
    """Texts that know how many rows they need, and show where they are cut."""

    def __init__(self) -> None:
        super().__init__()
        self.paragraphs: Sequence[Text] = ()

    def wrapped(self) -> list[Text]:
        width = max(self.app.size.width - PADDING, 1)
        return [line for text in self.paragraphs for line in text.wrap(self.app.console, width)]

    def show(self, rows: int) -> None:
        lines = self.wrapped()
        if 0 < rows < len(lines):
            last = lines[rows - 1]
            last.rstrip()
            last.truncate(self.app.size.width - PADDING - 1)
            last.append("…")
        self.update(Text("\n").join(lines[:rows]))
