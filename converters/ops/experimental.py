"""The experimental ops that ONNX dropped in opset 10. ONNX Runtime still runs them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import along, crop, slice_
from jaxgraph.ir.graph import Value


@converts("Affine")
def affine(c: Context, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return c.add(c.mul(x, alpha), beta)


@converts("Scale")
def scale_(c: Context, x: Value, *, scale: float = 1.0) -> Value:
    return c.mul(x, scale)


@converts("ImageScaler")
def image_scaler(c: Context, x: Value, *, bias: Sequence[float], scale: float = 1.0) -> Value:
    _require_images(c, x)
    c.require(len(bias) == x.shape[1], f"needs a bias for each channel of {x.type}")
    return c.add(c.mul(x, scale), along(c, c.literal(np.array(bias), x.dtype), 1, 4))


@converts("ScaledTanh")
def scaled_tanh(c: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return c.mul(c.tanh(c.mul(x, beta)), alpha)


@converts("ParametricSoftplus")
def parametric_softplus(c: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return c.mul(c.softplus(c.mul(x, beta)), alpha)


@converts("Crop")
def crop_(
    c: Context, x: Value, *, border: Sequence[int], scale: Sequence[int] | None = None
) -> Value:
    """`scale` is the result's height and width, and overrides the right and bottom borders."""
    _require_images(c, x)
    c.require(len(border) == 4 and min(border) >= 0, "border must be four sizes from 0 up")
    c.require(not scale or len(scale) == 2, "scale must be a height and a width")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    ends = (top + scale[0], left + scale[1]) if scale else (height - bottom, width - right)
    fits = top <= ends[0] <= height and left <= ends[1] <= width
    c.require(fits, f"cannot crop {x.type} to rows {top} to {ends[0]}, columns {left} to {ends[1]}")
    return crop(c, x, {2: (top, ends[0]), 3: (left, ends[1])})


@converts("DynamicSlice")
def dynamic_slice(
    c: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return slice_(c, x, starts, ends, axes)


def _require_images(c: Context, x: Value) -> None:
    c.require(x.rank == 4, f"expected images of rank 4, not {x.type}")
