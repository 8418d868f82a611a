"""jaxgraph runs ONNX models on JAX and XLA, and keeps their node names all the way down.

The public API is `__all__` here, in `jaxgraph.ir` and in `jaxgraph.rewrites`. The rest is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.util import display as _display

if TYPE_CHECKING:
    from jaxgraph.comparing import compare
    from jaxgraph.inference_session import InferenceSession
    from jaxgraph.interop.write_weights import write_weights
    from jaxgraph.limits import Limits
    from jaxgraph.model import Model, load
    from jaxgraph.program import Program
    from jaxgraph.provenance.comparison import diff
    from jaxgraph.provenance.dumps import annotate
    from jaxgraph.provenance.source_map import SourceMap
    from jaxgraph.stateful import StatefulProgram

__all__ = [
    "Error",
    "InferenceSession",
    "Limits",
    "Model",
    "PerformanceWarning",
    "Program",
    "SourceMap",
    "StatefulProgram",
    "annotate",
    "compare",
    "diff",
    "load",
    "write_weights",
]

# Imported on first use, so that the command's help does not wait for JAX.
_HOMES = {
    "InferenceSession": "inference_session",
    "Limits": "limits",
    "Model": "model",
    "Program": "program",
    "SourceMap": "provenance.source_map",
    "StatefulProgram": "stateful",
    "annotate": "provenance.dumps",
    "compare": "comparing",
    "diff": "provenance.comparison",
    "load": "model",
    "write_weights": "interop.write_weights",
}
_SUBMODULES = ("backend", "ir", "rewrites")


def _viewer() -> _display.Viewer:
    from jaxgraph.views import notebook

    return notebook


_display.viewer = _viewer


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
