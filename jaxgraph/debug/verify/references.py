"""What `verify` takes to be right. A reference runs a whole model, or any excerpt of one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxgraph.compiler.options import Options
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL
from jaxgraph.debug.interpreter.trials import Bench
from jaxgraph.debug.verify import excerpts
from jaxgraph.errors import Error
from jaxgraph.util.extras import import_extra


class ReferenceFailed(Error):
    """The reference cannot run something, which says nothing about our result."""


class Reference(Protocol):
    name: str

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]: ...


class OnnxRuntime:
    """ONNX Runtime with its optimizations off. It reads the whole model from its file, if any."""

    name = "ONNX Runtime"

    def __init__(self, whole: SourceGraph, path: Path | None) -> None:
        try:
            self._runtime = import_extra("onnxruntime", "onnxruntime")
        except Error as error:
            raise ReferenceFailed(f"{error}.") from error.__cause__
        self._whole, self._path = whole, path

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]:
        feed, verb = {name: data for name, data in feed.items() if data is not None}, "load"
        try:
            if graph is self._whole and self._path and self._path.is_file():
                source: str | bytes = str(self._path)
            else:
                graph, feed = _for_feeding(graph, feed)
                source = excerpts.to_model(graph).SerializeToString()
            session, verb = self._session(source), "run"
            return dict(zip(graph.outputs, session.run(None, feed), strict=True))
        except Exception as error:  # its errors have no common base
            reason = str(error).strip().rstrip(".")
            raise ReferenceFailed(f"ONNX Runtime cannot {verb} the model: {reason}.") from error

    def _session(self, source: str | bytes) -> Any:
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        providers = ["CPUExecutionProvider"]
        return self._runtime.InferenceSession(source, options, providers, enable_fallback=False)


def _for_feeding(graph: SourceGraph, feed: dict[str, Any]) -> tuple[SourceGraph, dict[str, Any]]:
    """Feeds large weights, which saves copies, and embeds the types that NumPy cannot feed."""
    inputs, constants = dict(graph.inputs), dict(graph.constants)
    for name, constant in graph.constants.items():
        array = excerpts.content(constant)
        if name in feed or (array.dtype == np.float32 and array.size > LARGEST_LITERAL):
            del constants[name]
            inputs[name] = excerpts.declared(feed.setdefault(name, array))
    for name, data in list(feed.items()):
        if isinstance(data, np.ndarray) and data.dtype.isbuiltin == 2:
            del inputs[name]
            constants[name] = feed.pop(name)
    return dataclasses.replace(graph, inputs=inputs, constants=constants), feed


class Unoptimized:
    """Our own graph, without rules or fusion. It shares our import, and so its faults."""

    name = "the unoptimized graph"

    def __init__(self, bench: Bench, options: Options) -> None:
        self._bench, self._options = bench, options

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]:
        bench = self._bench.for_graph(graph, feed)
        return bench.step(self._options, measure=lambda *_: None).outputs
