"""What jaxgraph raises and warns with."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_UNUSUAL = re.compile(r"[^\n\t -~]")


class Error(Exception):
    """The base of every error that a user's input can cause."""

    def __str__(self) -> str:
        return harmless(super().__str__())  # it may quote a file, or another library's message


class PerformanceWarning(UserWarning):
    """The result is right, but something makes it slower than it could be."""


def harmless(text: str) -> str:
    """With an escape for each character that could drive a terminal. Lines and tabs stay."""
    return _UNUSUAL.sub(lambda x: x[0] if x[0].isprintable() else ascii(x[0])[1:-1], text)


def did_you_mean(name: object, candidates: Iterable[str]) -> str:
    """A sentence with the nearest candidates, to append to a message; empty if none is near."""
    name, candidates = str(name), list(candidates)
    near = [other for other in candidates if other.lower() == name.lower()][:3]
    near = near or difflib.get_close_matches(name, candidates)
    near = near or [other for other in candidates if name.lower() in other.lower()][:3]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
