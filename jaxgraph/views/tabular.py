"""One description of a table, which the terminal, a notebook and pandas each read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

from jaxgraph.ir.printer import printable
from jaxgraph.util.extras import import_extra

INFERRED_NOTE = "~ inferred from dataflow; XLA did not record it"


class Entry(NamedTuple):
    """A cell is a list of these. The text is printable, and is never read as markup."""

    text: str
    is_inferred: bool = False


@dataclass(frozen=True)
class Column:
    """pandas gets the values under `key`, and people see them under `title`. Either may be None.

    A value is the row's attribute `key`, unless `read` says otherwise. One of None is left blank,
    and a tuple is a list of names. `format` makes it a column of numbers.
    """

    key: str | None
    title: str | None = None
    read: Callable[[Any], Any] | None = None
    format: str | None = None
    marks_inferred: bool = False

    def value(self, row: Any) -> Any:
        return self.read(row) if self.read else getattr(row, self.key or "")

    def cell(self, row: Any) -> list[Entry]:
        value = self.value(row)
        if value is None:
            return []
        if isinstance(value, tuple):
            inferred = set(row.inferred if self.marks_inferred else ())
            return [Entry(printable(name), name in inferred) for name in value]
        return [Entry(format(value, self.format) if self.format else printable(str(value)))]


def unseen(*keys: str) -> list[Column]:
    """Columns that only pandas gets."""
    return [Column(key) for key in keys]


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Any]
    summary: str = ""
    is_alarming: Callable[[Any], bool] = lambda row: False
    unfolded: Sequence[Any] | None = None  # for pandas, if `rows` are folded or cut

    @property
    def seen(self) -> list[Column]:
        return [column for column in self.columns if column.title is not None]

    def footnote(self, rows: Sequence[Any]) -> str:
        has_marks = any(column.marks_inferred for column in self.columns)
        note = INFERRED_NOTE if has_marks and any(row.inferred for row in rows) else ""
        return "; ".join(filter(None, (printable(self.summary), note)))

    def to_pandas(self) -> Any:
        pandas = import_extra("pandas", "notebook")
        columns = [column for column in self.columns if column.key is not None]
        records = [[column.value(row) for column in columns] for row in self.unfolded or self.rows]
        return pandas.DataFrame(records, columns=[column.key for column in columns])

    def __rich__(self) -> rich.console.RenderableType:
        columns = self.seen
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column in columns:
            title = Text(printable(column.title or ""))
            table.add_column(title, justify="right" if column.format else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text("\n").join(map(_text, each.cell(row))) for each in columns))
        if not (footnote := Text(self.footnote(self.rows), "dim")):
            return table
        return rich.console.Group(table, footnote) if self.rows else footnote


def _text(entry: Entry) -> Text:
    return Text(f"~{entry.text}", "italic") if entry.is_inferred else Text(entry.text)
