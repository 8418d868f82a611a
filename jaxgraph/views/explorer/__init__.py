"""The explorer: one HTML page that links the drawn graph, ONNX, the IR, StableHLO and XLA's HLO.

`listings` makes the panes' lines, `redaction` keeps weights and paths out of them, and `document`
gathers all that the page knows. What comes from the model is escaped, or is JSON that never runs.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2

from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.provenance.profile import Profile
from jaxgraph.quantize.records import Quantization
from jaxgraph.serving.runner import Runner
from jaxgraph.util import atomic
from jaxgraph.views.explorer.document import document
from jaxgraph.views.explorer.overlay import Overlay, of_comparison, of_quantization

# In the order in which they build on each other.
_SCRIPTS = (
    *("elements", "program", "overlay", "search", "selection", "rows", "pane", "tree", "story"),
    *("flame", "boxes", "nesting", "layout", "scene", "colours", "viewport", "graph"),
    *("splitters", "main"),
)
_STYLES = ("page", "views", "graph")

_templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


class Report:
    """Made by `Program.report`. A notebook shows it inline."""

    def __init__(self, html: str, summary: str) -> None:
        self._html, self._summary = html, summary

    def __repr__(self) -> str:
        return f"<Report of {self._summary}, {len(self._html) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        """The page in a frame of its own origin, apart from the notebook and from other reports."""
        return _templates.from_string(_read("frame.html")).render(html=self._html)


def report(
    runner: Runner,
    path: atomic.PathLike | None,
    profile: Profile | None,
    overlay: Overlay | None = None,
) -> Report:
    runner.source.files.spare(path)
    content = document(runner, profile, overlay)
    html = render(content)
    if path is not None:
        atomic.write_text(path, html)
    return Report(html, content["summary"])


def report_errors(comparison: ModelComparison, path: atomic.PathLike | None) -> Report:
    for files in comparison._model_files:
        files.spare(path)
    return report(comparison._compile(), path, None, of_comparison(comparison))


def report_quantization(quantization: Quantization, path: atomic.PathLike | None) -> Report:
    return report(quantization._compile(), path, None, of_quantization(quantization))


def render(document: Mapping[str, Any]) -> str:
    style = "".join(_read(f"{name}.css") for name in _STYLES)
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # Nothing can be fetched, and no script or style applies but these two.
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    template = _templates.from_string(_read("page.html"))
    return template.render(document=document, style=style, script=script, policy=policy)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
