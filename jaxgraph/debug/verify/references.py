"""What `verify` takes to be right. A reference runs a whole model, or any excerpt of one."""

from __future__ import annotations

import dataclasses
import queue
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import numpy_helper

from jaxgraph.compiler.options import Options
from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL
from jaxgraph.debug.interpreter.trials import Bench
from jaxgraph.debug.verify import excerpts
from jaxgraph.errors import Error
from jaxgraph.ops.cast import bit_width
from jaxgraph.util.extras import import_extra


class ReferenceFailed(Error):
    """The reference cannot run something, which says nothing about our result."""


class Reference(Protocol):
    name: str

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]: ...


class OnnxRuntime:
    """ONNX Runtime with its optimizations off. It gets the model that was loaded, never a file.

    With `flushes` it takes subnormal numbers for zeros, as XLA does on the CPU.
    """

    name = "ONNX Runtime"

    def __init__(self, functions: Sequence[onnx.FunctionProto], flushes: bool = False) -> None:
        try:
            self._runtime = import_extra("onnxruntime", "onnxruntime")
        except Error as error:
            raise ReferenceFailed(f"{error}.") from error.__cause__
        self._functions, self._flushes = functions, flushes

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]:
        feed = {name: self._prepared(data) for name, data in feed.items() if data is not None}
        graph, feed = _for_feeding(graph, feed)
        verb = "load"
        try:
            files: dict[str, np.ndarray] = {}  # the session reads these for as long as it lives
            session, verb = self._session(graph, files), "run"
            results = _run_in_pool(session, feed) if self._flushes else session.run(None, feed)
            return dict(zip(graph.outputs, results, strict=True))
        except Exception as error:  # its errors have no common base
            reason = str(error).strip().rstrip(".")
            raise ReferenceFailed(f"ONNX Runtime cannot {verb} the model: {reason}.") from error

    def _prepared(self, data: Any) -> Any:
        if self._flushes and (small := subnormals(data)).any():
            return np.where(small, data * 0, data).astype(data.dtype)
        return data

    def _session(self, graph: SourceGraph, files: dict[str, np.ndarray]) -> Any:
        def encode(array: np.ndarray, name: str) -> onnx.TensorProto:
            array = self._prepared(array)
            if name in graph.constants and array.size > LARGEST_LITERAL and _is_plain(array):
                return _external(array, name, files)
            return numpy_helper.from_array(array, name)

        model = excerpts.to_model(graph, encode)
        model.functions.extend(self._functions)
        _ask_for_full_precision(model.graph)
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if self._flushes:
            # This sets the mode of the pool's thread. It would set the caller's too in a process's
            # first session, which this one never is: it only explains another's results.
            options.add_session_config_entry("session.set_denormal_as_zero", "1")
            options.intra_op_num_threads = 2
        if files:
            sizes = [each.size for each in files.values()]
            options.add_external_initializers_from_files_in_memory(
                [*files], [*files.values()], sizes
            )
        source, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        return self._runtime.InferenceSession(source, options, providers, enable_fallback=False)


def subnormals(data: Any) -> np.ndarray:
    """Which elements XLA's CPU code takes for zeros. It computes narrower types in float32."""
    if not (isinstance(data, np.ndarray) and data.dtype.name in ("float32", "float64", "bfloat16")):
        return np.array(False)
    smallest = np.finfo(np.float64 if data.dtype == np.float64 else np.float32).smallest_normal
    return np.asarray((data != 0) & (abs(data) < smallest))


def may_round(node: SourceNode) -> bool:
    """Whether the node lets a runtime round its input to a narrower type, which we never do."""
    return node.op_type == "MatMulNBits" and node.attrs.get("accuracy_level", 0) > 1


def _ask_for_full_precision(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 1
            elif attribute.HasField("g"):
                _ask_for_full_precision(attribute.g)


def _run_in_pool(session: Any, feed: dict[str, Any]) -> list[Any]:
    done = queue.SimpleQueue[tuple[list[Any], str]]()
    session.run_async(None, feed, lambda results, _, error: done.put((results, error)), None)
    results, error = done.get()
    if error:
        raise RuntimeError(error)
    return results


def _is_plain(array: np.ndarray) -> bool:
    """Whether its memory is what ONNX would store."""
    return array.dtype != np.object_ and bit_width(array.dtype) >= 8


def _external(array: np.ndarray, name: str, files: dict[str, np.ndarray]) -> onnx.TensorProto:
    """A tensor whose data is a file in memory, since a message holds at most 2 GiB.

    Feeding it would not do: some kernels go wrong if only a part of their weights is constant.
    """
    location, type = str(len(files)), onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    files[location] = array.ravel().view(np.uint8)
    tensor = onnx.TensorProto(name=name, data_type=type, dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def _for_feeding(graph: SourceGraph, feed: dict[str, Any]) -> tuple[SourceGraph, dict[str, Any]]:
    """Makes each name an input or a constant. Types that NumPy cannot feed become constants."""
    given = {name: data for name, data in feed.items() if is_foreign(data)}
    constants = {name: each for name, each in graph.constants.items() if name not in feed} | given
    inputs = {name: type for name, type in graph.inputs.items() if name not in constants}
    feed = {name: data for name, data in feed.items() if name not in given}
    return dataclasses.replace(graph, inputs=inputs, constants=constants), feed


def is_foreign(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.isbuiltin == 2


class Unoptimized:
    """Our own graph, without rules or fusion. It shares our import, and so its faults."""

    name = "the unoptimized graph"

    def __init__(self, bench: Bench, options: Options) -> None:
        self._bench, self._options = bench, options

    def run(self, graph: SourceGraph, feed: Mapping[str, Any]) -> dict[str, Any]:
        bench = self._bench.for_graph(graph, feed)
        return bench.step(self._options, measure=lambda *_: None).outputs
