"""Output. Results go to stdout and everything else to stderr, and a name is never markup."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, TextIO

from rich.console import Console

from jaxgraph.errors import Error, harmless

if TYPE_CHECKING:
    from jaxgraph.views.tabular import Table

_WIDTH_OF_A_PIPE = 10_000  # so that no name is broken across lines before grep sees it
_NEVER_FOLDED = 12  # characters, which is enough for any figure
_GUTTER = 3


def show(content: str | Table) -> None:
    if sys.stdout is None:
        raise Error("cannot write the output: stdout is closed")
    try:
        if isinstance(content, str):
            _write(sys.stdout, _plain(content.removesuffix("\n")))
        else:
            _write(sys.stdout, _rendered(content))
    except BrokenPipeError:
        pass  # `| head` has seen enough. The command's files and its status still count.
    except OSError as error:
        raise Error(f"cannot write the output: {error.strerror}") from None


def notice(message: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            _write(sys.stderr, _plain(message))


def _plain(text: str) -> str:
    return harmless(text.replace("\r\n", "\n").removesuffix("\r")) + "\n"


def _rendered(table: Table) -> str:
    console = Console(force_jupyter=False)  # also text under `%run`
    is_terminal = sys.stdout.isatty()
    console.width = max(console.width, _least_width(table)) if is_terminal else _WIDTH_OF_A_PIPE
    with console.capture() as captured:
        console.print(table)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _least_width(table: Table) -> int:
    """In a narrower one, figures would be cut in pieces and columns would vanish."""
    width = -_GUTTER
    for column in table.seen:
        texts = (entry.text for row in table.rows for entry in column.cell(row))
        width += min(max(map(len, (column.title or "", *texts))), _NEVER_FOLDED) + _GUTTER
    return width


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # What is left in the buffer would fail again as Python exits.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
