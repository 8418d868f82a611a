"""The explorer: one HTML page that links the ONNX nodes, the IR, StableHLO and XLA's HLO.

`listings` makes the panes' lines, `redaction` keeps weights and paths out of them, `document`
gathers all that the page knows, and `page` puts it between the styles and the scripts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxgraph.compiler.compilation import Compilation
from jaxgraph.util import atomic
from jaxgraph.views.explorer import page
from jaxgraph.views.explorer.document import document

if TYPE_CHECKING:
    from jaxgraph.provenance.profile import Profile


class Report:
    """Made by `Program.report`. A notebook shows it inline."""

    def __init__(self, html: str, summary: str) -> None:
        self._html, self._summary = html, summary

    def __repr__(self) -> str:
        return f"<Report of {self._summary}, {len(self._html) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        return page.framed(self._html)


def report(
    compilation: Compilation, path: atomic.PathLike | None, profile: Profile | None
) -> Report:
    content = document(compilation, profile)
    html = page.render(content)
    if path is not None:
        atomic.write_text(path, html)
    return Report(html, content["summary"])
