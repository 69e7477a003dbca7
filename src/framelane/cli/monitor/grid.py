"""Lays a table out as lines, which can be scrolled, and gives up columns where they do not fit."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.text import Text

from framelane._text import printable

_NAME_WIDTH = 20  # What the first column keeps while there is another to give up.


class Column(NamedTuple):
    title: str
    worth: int  # The lowest goes first.
    align: Literal["left", "right"] = "right"
    width: int = 0  # At least, so that changing figures do not move their neighbours.
    optional: bool = False  # Left out while no row has it.


Row = dict[str, Text]  # By the column's title. A missing cell is blank.


def cell(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def lay_out(columns: Sequence[Column], rows: Sequence[Row], width: int) -> list[Text]:
    """The heading, and a line for each row. The first column holds names, and may be cut."""
    columns = [c for c in columns if not c.optional or any(c.title in row for row in rows)]
    rows = [{column.title: Text(column.title) for column in columns}, *rows]
    widths = {
        column: max(
            column.width, *(row[column.title].cell_len for row in rows if column.title in row)
        )
        for column in columns
    }
    names, *others = columns

    def room_for_names(gap: int) -> int:
        return width - sum(gap + widths[column] for column in others)

    while others and room_for_names(1) < min(widths[names], _NAME_WIDTH):
        others.remove(min(others, key=lambda column: column.worth))
    gap = 2 if room_for_names(2) >= widths[names] else 1
    widths[names] = min(widths[names], room_for_names(gap))
    heading, *lines = (
        Text(" " * gap).join(_fit(row, column, widths[column]) for column in (names, *others))
        for row in rows
    )
    for line in (heading, *lines):
        line.rstrip()
    heading.stylize("bold reverse")
    return [heading, *lines]


def _fit(row: Row, column: Column, width: int) -> Text:
    text = row.get(column.title, Text()).copy()
    text.truncate(width, overflow="ellipsis")
    text.align(column.align, width)
    return text
