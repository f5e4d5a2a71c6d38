"""A table of ready-made texts, which the terminal and the page each draw in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from profiling_daemon.quantities import plural

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class GridColumn:
    title: str
    holds_figures: bool  # figures are aligned to the right, and never cut or folded


def text_columns(*titles: str) -> list[GridColumn]:
    return [GridColumn(title, holds_figures=False) for title in titles]


def figure_columns(*titles: str) -> list[GridColumn]:
    return [GridColumn(title, holds_figures=True) for title in titles]


@dataclass(frozen=True, slots=True)
class Share:
    """A cell that is drawn with a bar."""

    fraction: float

    def __str__(self) -> str:
        return f"{self.fraction:.1%}"


Cell = str | Share
Row = dict[str, Cell]


@dataclass(frozen=True, slots=True)
class Grid:
    """Each row gives its cells by their columns' titles. A cell that it leaves out is empty."""

    columns: list[GridColumn]
    rows: list[Row]
    spare: Sequence[str] = ()  # the columns to give up for lack of room, the least useful first

    def cells(self, row: Row) -> list[Cell]:
        """A row's cells, from left to right."""
        return [row.get(column.title, "") for column in self.columns]


def first(items: list[_Item], top: int) -> tuple[list[_Item], list[_Item]]:
    """The items to show, and the rest. A `top` of 0 shows all."""
    return (items[:top], items[top:]) if top else (items, [])


def left_out(count: int, noun: str) -> str:
    """The name of a last row, which stands for those that are not shown."""
    return f"({plural(count, f'more {noun}')})"
