"""Fit a table to a width, with one line for each row.

Ids and numbers are never cut. Text is cut down to its column's `min_width`, and if the table is still too wide, its
least important columns are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.text import Text

from rverify.base.text import printable

_GAP = 2


class Column(NamedTuple):
    """One column of a table, with a cell for each row. A column whose cells are all None or empty is not shown."""

    heading: str
    cells: Sequence[object]
    min_width: int | None = None  # how far its cells may be cut; None if they may not be
    drop_order: int | None = None  # on a narrow screen, columns go in this order, from 1; None if it always stays
    align: Literal["left", "right"] = "left"
    group: str = ""  # a heading over several neighbouring columns


class FittedTable(NamedTuple):
    """The lines of a table."""

    header: Text
    rows: list[Text]
    group_offsets: dict[str, int]  # where on the line each group of columns begins


class _SizedColumn:
    """A column's cells as text, and the width that it has been given so far."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self.cells = [_as_text(cell) for cell in column.cells]
        self.full_width = max(len(column.heading), *(cell.cell_len for cell in self.cells))
        self.width = min(self.full_width, column.min_width or self.full_width)

    def padded(self, cell: Text) -> Text:
        """Return a cell at exactly the column's width."""
        cell = cell.copy()
        cell.truncate(self.width, overflow="ellipsis")
        cell.align(self.column.align, self.width)
        return cell


def fit_table(columns: Sequence[Column], screen_width: int) -> FittedTable:
    """Return the lines of a table that has at least one row. They fit, unless the columns that always stay do not."""
    shown = [_SizedColumn(column) for column in columns if any(cell not in (None, "") for cell in column.cells)]
    _drop_columns(shown, screen_width)
    _widen_columns(shown, screen_width)

    group_offsets: dict[str, int] = {}
    offset = 0
    for sized in shown:
        if sized.column.group:
            group_offsets.setdefault(sized.column.group, offset)
        offset += sized.width + _GAP

    gap = Text(" " * _GAP)
    header = gap.join(sized.padded(Text(sized.column.heading, "bold")) for sized in shown)
    padded_columns = [map(sized.padded, sized.cells) for sized in shown]
    return FittedTable(header, [gap.join(cells) for cells in zip(*padded_columns)], group_offsets)


def _as_text(cell: object) -> Text:
    if isinstance(cell, Text):
        return cell
    if cell in (None, ""):
        return Text("-", "dim")
    return Text(printable(str(cell)))


def _table_width(shown: Sequence[_SizedColumn]) -> int:
    return sum(sized.width for sized in shown) + _GAP * (len(shown) - 1)


def _drop_columns(shown: list[_SizedColumn], screen_width: int) -> None:
    """Take out the least important columns until the rest fit."""
    optional = [sized for sized in shown if sized.column.drop_order]
    for sized in sorted(optional, key=lambda sized: sized.column.drop_order or 0):
        if _table_width(shown) > screen_width:
            shown.remove(sized)


def _widen_columns(shown: Sequence[_SizedColumn], screen_width: int) -> None:
    """Give the spare width to the columns that are cut, the narrowest first."""
    for _ in range(screen_width - _table_width(shown)):
        cut = [sized for sized in shown if sized.width < sized.full_width]
        if not cut:
            return
        min(cut, key=lambda sized: sized.width).width += 1
