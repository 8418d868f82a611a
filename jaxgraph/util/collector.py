"""Keeps Python's cycle collector from walking a large graph again and again while it is edited."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Of threads that overlap here, the one that paused the collector resumes it."""
    was_enabled = gc.isenabled()
    if was_enabled:  # or it could undo, for good, another thread's resuming in between
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
