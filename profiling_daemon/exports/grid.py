"""A table of ready-made texts, which the terminal and the page each draw in their own way."""

from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Grid:
    """Each row gives its cells by their columns' titles. A cell that it leaves out is empty."""

    columns: list[GridColumn]
    rows: list[dict[str, Cell]]

    def cells(self, row: dict[str, Cell]) -> list[Cell]:
        """A row's cells, from left to right."""
        return [row.get(column.title, "") for column in self.columns]
