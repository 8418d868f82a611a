"""A card as HTML. Whatever the size of the model, this is where it is cut to a screenful."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from jaxgraph.ir.printer import printable
from jaxgraph.util.display import shortened
from jaxgraph.views.tabular import Table

_LIMITS = {"rows": 30, "entries": 8, "lines": 60, "listings": 6, "notes": 8}
_ROWS_BEFORE_AN_ALARM = 8
_COMMENT = re.compile(r"(.*? -> [^#]*)(# .*)")


@dataclass(frozen=True)
class Card:
    """All of it is plain text. A fact that is empty is left out."""

    title: str = ""
    headline: str = ""
    is_alarming: bool = False
    facts: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    table: Table | None = None
    listings: Mapping[str, str] = field(default_factory=dict)  # by caption


def render(card: Card) -> str:
    return _template().render(card=card, limits=_LIMITS)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": _short, "window": _window, "commented": _commented}
    return environment.get_template("card.html")


def _short(text: str, length: int = 160) -> str:
    return shortened(printable(text), length)


def _window(table: Table) -> tuple[int, Sequence[Any]]:
    """The first row to show, and the rows. They include the first that is alarming."""
    size = _LIMITS["rows"]
    alarm = next((i for i, row in enumerate(table.rows) if table.is_alarming(row)), 0)
    start = 0 if alarm < size - _ROWS_BEFORE_AN_ALARM else alarm - _ROWS_BEFORE_AN_ALARM
    start = max(min(start, len(table.rows) - size), 0)
    return start, table.rows[start : start + size]


def _commented(line: str) -> tuple[str, str]:
    """A line of the IR's listing, and apart from it the symbols at its end."""
    line = _short(line, 400)
    match = _COMMENT.fullmatch(line)
    return (match[1], match[2]) if match else (line, "")
