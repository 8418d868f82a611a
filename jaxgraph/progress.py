"""Shows what a long compilation is doing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[str], None]]:
    """Gives a function that is told each phase as it begins."""
    yield lambda phase: None
