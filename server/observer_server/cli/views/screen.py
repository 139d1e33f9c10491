"""Lines for a terminal or a pipe. All text passes through `text`, so none of it is ever markup or an escape."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from observer.summary import terminal_text

_GAP = "  "
_PROSE_WIDTH = 110
_UNLIMITED = 1 << 20


class Styled(NamedTuple):
    words: str
    style: str = ""


Cell = str | Styled | None
"""None is something that was not measured."""


class Column(NamedTuple):
    title: str
    right: bool = False
    shrinks_to: int | None = None
    """The width down to which its text may be cut."""
    spare: int = 0
    """Where the table is too wide, columns go in the order of this, highest first. At 0 it always stays."""


def text(*parts: str | Styled) -> Text:
    return Text.assemble(*(_safe(part) for part in parts))


def _safe(cell: str | Styled) -> Styled:
    words, style = (cell, "") if isinstance(cell, str) else cell
    return Styled(words if words.isprintable() else terminal_text(words), style)


class Screen:
    """In a pipe, tables are as wide as they need to be unless COLUMNS says otherwise."""

    def __init__(self, *, everything: bool = False) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.width = self.console.width if sys.stdout.isatty() or "COLUMNS" in os.environ else _UNLIMITED
        self.lines: list[Text] = []
        self._everything = everything

    def heading(self, title: str, remark: str = "") -> None:
        self.blank()
        self.prose(Styled(title, "bold"), Styled(f"  {remark}" if remark else "", "dim"))

    def blank(self) -> None:
        if self.lines:
            self.lines.append(Text())

    def prose(self, *parts: str | Styled, lead: str | Styled = "") -> None:
        """Wrapped, with later lines hanging under the end of `lead`."""
        start = text(lead)
        indent = Text(" " * start.cell_len)
        room = max(min(self.width, _PROSE_WIDTH) - start.cell_len, 10)
        for line in text(*parts).wrap(self.console, room):
            line.rstrip()
            self.lines.append(Text.assemble(start, line))
            start = indent

    def note(self, words: str) -> None:
        self.prose(Styled(words, "dim"), lead="  ")

    def first[T](self, items: Sequence[T], count: int) -> Sequence[T]:
        # "and 1 more" would take the line that the item needs.
        return items if self._everything or len(items) <= count + 1 else items[:count]

    def table(self, columns: Sequence[Column], rows: Iterable[Sequence[Cell]], *, of: int = 0, indent: int = 2) -> None:
        """A column with nothing in it is left out. `of` is how many rows there could have been."""
        given = list(rows)
        cells = {
            index: [_safe(Styled("-", "dim") if row[index] is None else row[index] or "") for row in given]
            for index in range(len(columns))
            if any(row[index] for row in given)
        }
        if any(columns[index].title for index in cells):
            for index, column in cells.items():
                column.insert(0, _safe(Styled(columns[index].title, "dim")))
        natural = {index: max(cell_len(cell.words) for cell in column) for index, column in cells.items()}
        widths = _fit(columns, natural, self.width - indent)
        for row in zip(*(cells[index] for index in widths), strict=True):
            line = Text(" " * indent)
            for cell, (index, width) in zip(row, widths.items(), strict=True):
                line.append(_padded(cell.words, width, columns[index].right) + _GAP, cell.style or None)
            line.right_crop(len(line) - len(line.plain.rstrip()))
            self.lines.append(line)
        if of > len(given):
            self.note(f"and {of - len(given):,} more; --all prints them")

    def print(self) -> None:
        if self.console.is_terminal:
            self.console.print(Text("\n").join(self.lines), soft_wrap=True)
        else:
            sys.stdout.writelines(f"{line.plain}\n" for line in self.lines)


def _fit(columns: Sequence[Column], natural: dict[int, int], room: int) -> dict[int, int]:
    """Drop spare columns until the rest can fit, then share out the room among those that shrink."""

    def left_over(widths: dict[int, int]) -> int:
        return room - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    widths = {index: min(width, columns[index].shrinks_to or width) for index, width in natural.items()}
    for index in sorted(widths, key=lambda index: -columns[index].spare):
        if columns[index].spare and left_over(widths) < 0:
            del widths[index]
    cut = sorted((index for index in widths if widths[index] < natural[index]), key=lambda i: natural[i] - widths[i])
    for position, index in enumerate(cut):
        widths[index] = min(natural[index], widths[index] + max(left_over(widths), 0) // (len(cut) - position))
    return widths


def _padded(words: str, width: int, right: bool) -> str:
    size = cell_len(words)
    if size > width:
        # Paths and names mostly differ at their ends, so the middle goes.
        tail = width // 2
        return set_cell_size(words, width - tail - 1) + "…" + set_cell_size(words[: -2 * width : -1], tail)[::-1]
    return " " * (width - size) + words if right else words + " " * (width - size)
