"""Output. Results go to stdout and everything else to stderr, and a name is never markup."""

from __future__ import annotations

import sys

from rich.console import Console, RenderableType

from jaxgraph.ir.printer import printable

_WIDTH_OF_A_PIPE = 10_000  # so that no name is broken across lines before grep sees it


def show(content: RenderableType) -> None:
    if isinstance(content, str):
        print(_harmless(content.removesuffix("\n"), sys.stdout.encoding))
    else:
        width = None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE
        Console(width=width, force_jupyter=False).print(content)  # also text under `%run`


def notice(message: str) -> None:
    print(_harmless(message, sys.stderr.encoding), file=sys.stderr)


def _harmless(text: str, encoding: str | None) -> str:
    lines = (line.removesuffix("\r").expandtabs() for line in text.split("\n"))
    encoding = encoding or "utf-8"
    return "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
