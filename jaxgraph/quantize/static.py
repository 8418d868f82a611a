"""The tensors of a convolutional network that get a calibrated scale.

A runtime has an integer kernel for a node only if its inputs and its result are all quantized. So
the scales run on from a convolution through its activation, and through sums and pools.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from jaxgraph.quantize import solvers
from jaxgraph.quantize.sites import Weight, attributes
from jaxgraph.quantize.statistics import Distribution

_FOLLOWERS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool")
# ONNX Runtime carries a tensor's scale on through these.
_CARRIERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_FLOAT8_ERROR = 0.027  # of rounding to 3 bits of mantissa


class Grid(NamedTuple):
    scale: np.float32
    zero: np.ndarray
    error: float
    means: np.ndarray | float  # of the channels

    @classmethod
    def of(cls, seen: Distribution, type: str | None) -> Grid:
        if type == "int8":
            scale, zero, error = seen.uint8_grid()
            return cls(scale, np.array(zero), error, seen.channel_means)
        scale = np.float32((max(seen.high, -seen.low) or 1) / solvers.LARGEST_FLOAT8)
        return cls(scale, np.zeros((), solvers.FLOAT8), _FLOAT8_ERROR, seen.channel_means)


def static_tensors(graph: onnx.GraphProto, weights: Iterable[Weight]) -> dict[str, str | None]:
    """For each, the tensor whose scale it takes, or None if only a convolution's input is meant."""
    wide = (weight for weight in weights if weight.matrix.dtype == np.float32)
    convs = {site.name for each in wide for site in each.sites if site.kind == "conv"}
    readers = collections.defaultdict[str, list[onnx.NodeProto]](list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    outputs = {each.name for each in graph.output}
    found: dict[str, str | None] = {}
    for node in graph.node:
        follows = node.op_type in _FOLLOWERS and not node.domain and len(node.output) == 1
        if node.name in convs:
            found.setdefault(node.input[0], None)
        elif not (follows and all(found.get(name) for name in node.input)):
            continue
        result, keeps_range = node.output[0], node.op_type == "MaxPool"
        match readers[result]:
            case [only] if only.op_type in ("Clip", "Relu") and result not in outputs:
                result, keeps_range = only.output[0], keeps_range and only.op_type == "Relu"
        if result not in outputs and not _must_stay_float(result, readers):
            found[result] = found[node.input[0]] if keeps_range else result
    return found


def _must_stay_float(name: str, readers: Mapping[str, list[onnx.NodeProto]]) -> bool:
    return any(
        _must_stay_float(x.output[0], readers) if x.op_type in _CARRIERS else _needs_float_input(x)
        for x in readers.get(name, ())
    )


def _needs_float_input(node: onnx.NodeProto) -> bool:
    """ONNX Runtime's integer AveragePool has no dilations, and miscounts a window past the pads."""
    if node.op_type != "AveragePool":
        return False
    attrs = attributes(node)
    return "dilations" in attrs or bool(attrs.get("ceil_mode") and attrs.get("count_include_pad"))
