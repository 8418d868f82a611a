"""Shows what a long compilation is doing, in a notebook or on a terminal, while it lasts."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from jaxgraph.util.ahead import is_ahead

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25
_WIDEST_BAR = 30
_PHASES = {
    "import": "importing the model",
    "pad": "padding to a bucket",
    "rewrite": "rewriting",
    "lower": "lowering to StableHLO",
    "compile": "compiling in XLA",
}

# There is one status line, so compilations that overlap take turns.
_turn = threading.Lock()

Status = Callable[[str], None]  # shows a text in place of the last one; the empty text erases


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[str], None]]:
    """Gives a function that is told each phase as it begins."""
    with _showing("import") as begin:
        yield begin


@contextlib.contextmanager
def counting(task: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """A bar, and a function that is told how many steps are done and which one begins."""

    def bar(done: int, step: str) -> str:
        width = min(total, _WIDEST_BAR)
        filled = done * width // max(total, 1)
        return f"{task} [{'#' * filled}{'.' * (width - filled)}] {step}".rstrip()

    with _showing(bar(0, "")) as show:
        yield lambda done, step: show(bar(done, step))


@contextlib.contextmanager
def _showing(first: str) -> Iterator[Callable[[str], None]]:
    status = _notebook_status() or _terminal_status()
    if status is None or is_ahead():
        yield lambda phase: None
        return
    phases, done = [first], threading.Event()
    # XLA does not return until it has finished, so another thread keeps the time. The context
    # tells Jupyter which cell it belongs to.
    context = contextvars.copy_context()
    ticker = threading.Thread(target=context.run, args=(_tick, status, phases, done))
    try:
        ticker.start()
        yield phases.append
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()


def _tick(status: Status, phases: list[str], done: threading.Event) -> None:
    start, pause = time.monotonic(), _QUIET_SECONDS
    while not done.wait(pause):
        pause = _TICK_SECONDS
        if _turn.acquire(blocking=False):
            break
    else:
        return
    try:
        with contextlib.suppress(OSError, ValueError):  # the terminal was closed
            while not done.is_set():
                phase = _PHASES.get(phases[-1], phases[-1])
                status(f"jaxgraph: {phase}, {time.monotonic() - start:.0f} s")
                done.wait(_TICK_SECONDS)
            status("")
    finally:
        _turn.release()


def _notebook_status() -> Status | None:
    ipython: Any = sys.modules.get("IPython")  # a kernel has imported it already
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    handle = None

    def status(text: str) -> None:
        nonlocal handle
        content = {"text/plain": text, "text/html": text and f"<small>{text}</small>"}
        if handle is None:
            handle = ipython.display.display(content, raw=True, display_id=True)
        else:  # clear_output would also take what else the cell has printed
            handle.update(content, raw=True)

    return status


def _terminal_status() -> Status | None:
    stream: TextIO = sys.stderr
    try:
        columns = os.get_terminal_size(stream.fileno()).columns or 80
    except (AttributeError, OSError, ValueError):  # a pipe, a file, or no stream at all
        return None
    if os.environ.get("TERM") == "dumb":
        return None

    def status(text: str) -> None:
        # The cursor rests at the start of the line, so that a warning overwrites the status.
        stream.write(f"\r\x1b[K{text[: columns - 1]}\r")
        stream.flush()

    return status
