"""Exporters of products, windows, normalizations and activations."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jaxgraph.converters.export.registry import FUSED_OPSET, Emitter, Ints, Pads, exports
from jaxgraph.converters.export.tensors import begins_then_ends
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import compose, invert
from jaxgraph.ops.axes import lowest


def swapped(e: Emitter, x: Value) -> Value:
    """With its last two axes exchanged, by one transpose even if it is itself a transpose."""
    perm = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if (inner := x.producer) is not None and inner.op == "transpose":
        x, perm = inner.inputs[0], compose(inner.attrs["perm"], perm)
    return x if list(perm) == sorted(perm) else e.transpose(x, perm=perm)


@exports("matmul")
def matmul(e: Emitter, a: Value, b: Value) -> Value:
    return e.onnx("MatMul", a, b)


@exports("einsum")
def einsum(e: Emitter, *operands: Value, equation: str) -> Value:
    e.require(operands[0].dtype.name != "bfloat16", "of bfloat16 before opset 28")
    return e.onnx("Einsum", *operands, equation=equation)


@exports("conv")
def conv(
    e: Emitter,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    groups: int,
    channels_last: bool,
) -> Value:
    geometry = _geometry(e, kernel.shape[2:], strides, pads, dilations, channels_last)
    return e.onnx("Conv", x, kernel, bias, group=groups, **geometry)


@exports("max_pool")
def max_pool(
    e: Emitter,
    x: Value,
    *,
    window: Ints,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    channels_last: bool,
) -> Value:
    if not _lie_within(pads, window):
        x = e.pad(x, lowest(x.dtype), pads=[(0, 0), (0, 0), *pads], mode="constant")
        pads = [(0, 0)] * len(window)
    return e.onnx("MaxPool", x, **_geometry(e, window, strides, pads, dilations, channels_last))


@exports("average_pool")
def average_pool(
    e: Emitter,
    x: Value,
    *,
    window: Ints,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    counted_pads: Pads,
    channels_last: bool,
) -> Value:
    counts_all = pads == counted_pads and _lie_within(pads, window)
    if not counts_all and np.any(counted_pads):  # ONNX counts all of its pads, or none
        x = e.pad(x, pads=[(0, 0), (0, 0), *counted_pads], mode="constant")
        pads = np.subtract(pads, counted_pads).tolist()
    e.require(_lie_within(pads, window), "with pads as wide as its window")
    geometry = _geometry(e, window, strides, pads, dilations, channels_last)
    return e.onnx("AveragePool", x, count_include_pad=int(counts_all), **geometry)


def _lie_within(pads: Pads, window: Ints) -> bool:
    """ONNX Runtime refuses any other pool."""
    return all(max(pair) < extent for pair, extent in zip(pads, window, strict=True))


def _geometry(
    e: Emitter, window: Ints, strides: Ints, pads: Pads, dilations: Ints, channels_last: bool
) -> dict[str, Any]:
    e.require(not channels_last, "with the channels last")
    e.require(bool(window), "without a spatial axis")
    flat = begins_then_ends(pads)
    e.require(min(flat) >= 0, "with negative pads")
    gaps = None if set(dilations) == {1} else dilations
    return {"kernel_shape": window, "strides": strides, "pads": flat, "dilations": gaps}


@exports("batch_norm")
def batch_norm(e: Emitter, x: Value, *vectors: Value, axis: int, epsilon: float) -> Value:
    e.require(axis == 1, "with the channels last")
    e.require(all(vector.dtype == x.dtype for vector in vectors), "of mixed types")
    return e.onnx("BatchNormalization", x, *vectors, epsilon=float(epsilon))


@exports("layer_norm", "rms_norm")
def norm(
    e: Emitter,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Ints,
    epsilon: float,
) -> Value:
    is_centred, first = e.root.op == "layer_norm", x.rank - len(axes)
    is_trailing = bool(axes) and sorted(axes) == list(range(first, x.rank))
    # ONNX's ops take their statistics in float32, even of float64.
    if is_trailing and x.dtype != np.float64 and e.opset >= (17 if is_centred else FUSED_OPSET):
        op_type, shape = "LayerNormalization" if is_centred else "RMSNormalization", x.shape[first:]
        attrs: dict[str, Any] = {"axis": -len(axes), "epsilon": float(epsilon)}
        if scale and all(v.shape == shape and v.dtype == x.dtype for v in e.root.inputs[1:]):
            return e.onnx(op_type, x, scale, bias, **attrs)
        wide = e.widened(x) if scale else x
        y = e.onnx(op_type, wide, e.literal(np.ones(shape, wide.dtype)), result=wide.type, **attrs)
    else:
        y = _standardized(e, e.widened(x), axes, epsilon, is_centred)
    return e.as_type(_affine(e, y, scale, bias), x.dtype)


@exports("skip_layer_norm")
def skip_layer_norm(
    e: Emitter, x: Value, skip: Value, *affine: Value, axes: Ints, epsilon: float
) -> Value:
    return e.layer_norm(e.add(x, skip), *affine, axes=axes, epsilon=epsilon)


@exports("embed_layer_norm")
def embed_layer_norm(
    e: Emitter, scale: Value, bias: Value, *terms: Value, axes: Ints, epsilon: float
) -> Value:
    return e.layer_norm(functools.reduce(e.add, terms), scale, bias, axes=axes, epsilon=epsilon)


@exports("group_norm")
def group_norm(
    e: Emitter,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float,
    channels_last: bool,
) -> Value:
    if channels_last:  # as in a model from TensorFlow
        perm = (0, x.rank - 1, *range(1, x.rank - 1))
        x = e.transpose(x, perm=perm)
        y = e.group_norm(x, scale, bias, groups=groups, epsilon=epsilon, channels_last=False)
        return e.transpose(y, perm=invert(perm))
    batch, channels, *spatial = x.shape
    if bias and spatial and x.dtype != np.float64 and len({v.dtype for v in e.root.inputs}) == 1:
        if groups == channels:
            return e.onnx("InstanceNormalization", x, scale, bias, epsilon=float(epsilon))
        e.require(e.opset >= 21, "with a scale for each channel before opset 21")
        attrs: dict[str, Any] = {"num_groups": groups, "epsilon": float(epsilon)}
        return e.onnx("GroupNormalization", x, scale, bias, **attrs)
    rows = e.reshaped(e.widened(x), (batch, groups, channels // groups * math.prod(spatial)))
    y = e.reshaped(e.layer_norm(rows, axes=[2], epsilon=epsilon), x.shape)
    scale, bias = (v and e.reshaped(v, [channels, *[1] * len(spatial)]) for v in (scale, bias))
    return e.as_type(_affine(e, y, scale, bias), x.dtype)


def _standardized(e: Emitter, x: Value, axes: Ints, epsilon: float, is_centred: bool) -> Value:
    if is_centred:
        x = e.sub(x, e.reduce_mean(x, axes=axes, keepdims=True))
    return e.div(x, e.sqrt(e.add(e.reduce_mean(e.pow(x, 2), axes=axes, keepdims=True), epsilon)))


def _affine(e: Emitter, x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = e.mul(x, e.as_type(scale, x.dtype)) if scale else x
    return e.add(x, e.as_type(bias, x.dtype)) if bias else x


@exports("gelu")
def gelu(e: Emitter, x: Value, *, approximate: bool) -> Value:
    if e.opset >= 20:
        return e.onnx("Gelu", x, approximate="tanh" if approximate else None)
    if approximate:
        cubic = e.add(x, e.mul(e.pow(x, 3), 0.044715))
        curve = e.tanh(e.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = e.erf(e.div(x, math.sqrt(2)))
    return e.mul(e.mul(x, e.add(curve, 1)), 0.5)


@exports("silu")
def silu(e: Emitter, x: Value) -> Value:
    return e.mul(x, e.sigmoid(x))


@exports("quick_gelu")
def quick_gelu(e: Emitter, x: Value, *, alpha: float) -> Value:
    return e.mul(x, e.sigmoid(e.mul(x, alpha)))


@exports("bias_activation")
def bias_activation(e: Emitter, x: Value, bias: Value, *, activation: str, **attrs: Any) -> Value:
    return e.emit(activation, e.add(x, bias), **attrs)


@exports("leaky_relu")
def leaky_relu(e: Emitter, x: Value, *, alpha: float) -> Value:
    return e.onnx("LeakyRelu", x, alpha=float(alpha))


@exports("hard_sigmoid")
def hard_sigmoid(e: Emitter, x: Value, *, alpha: float, beta: float) -> Value:
    return e.onnx("HardSigmoid", x, alpha=float(alpha), beta=float(beta))


@exports("elu")
def elu(e: Emitter, x: Value, *, alpha: float, input_scale: float, output_scale: float) -> Value:
    e.require(input_scale == 1, "that scales its input")
    if output_scale == 1:
        return e.onnx("Elu", x, alpha=float(alpha))
    return e.onnx("Selu", x, alpha=float(alpha), gamma=float(output_scale))
