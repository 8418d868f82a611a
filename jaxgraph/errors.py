"""What jaxgraph raises and warns with."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that a user's input can cause."""


class PerformanceWarning(UserWarning):
    """The result is right, but something makes it slower than it could be."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence with the nearest candidates, to append to a message; empty if none is near."""
    candidates = list(candidates)
    near = [other for other in candidates if other.lower() == name.lower()][:3]
    near = near or difflib.get_close_matches(name, candidates)
    near = near or [other for other in candidates if name.lower() in other.lower()][:3]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
