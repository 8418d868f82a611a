"""Normalizations."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts, present
from jaxgraph.converters.tensors import numpy_dtype
from jaxgraph.ir.graph import Value


def moments(c: Context, x: Value, axes: list[int], keepdims: bool) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = c.reduce_mean(x, axes=axes, keepdims=True)
    centred = c.sub(x, mean)
    variance = c.reduce_mean(c.mul(centred, centred), axes=axes, keepdims=keepdims)
    return c.reshaped(mean, variance.shape), variance


@converts("LayerNormalization")
def layer_normalization(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,  # ONNX Runtime's tools write this op into opsets that have no schema for it
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value | tuple[Value, ...]:
    axes = list(range(c.axis(axis, x.rank), x.rank))
    y = c.layer_norm(x, scale, bias, axes=axes, epsilon=epsilon)
    c.require(y.shape == x.shape, f"the scale and bias must broadcast to {x.type}")
    if not (c.wants(1) or c.wants(2)):
        return y
    wide = c.as_type(x, np.float64 if x.dtype == np.float64 else np.float32)
    mean, variance = moments(c, wide, axes, keepdims=True)
    inverse = c.reciprocal(c.sqrt(c.add(variance, epsilon)))
    return y, c.as_type(mean, numpy_dtype(stash_type)), c.as_type(inverse, numpy_dtype(stash_type))


@converts("BatchNormalization")
def batch_normalization(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> Value | tuple[Value, ...]:
    # Without `spatial`, each position has statistics of its own. One axis is one channel.
    channels = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    for vector in (scale, bias, mean, variance):
        c.require(vector.shape == channels, f"needs {list(channels)} values, not {vector.type}")
    flat = x if spatial and x.rank > 1 else c.reshape(x, shape=(x.shape[0], scale.type.size))

    def normalized(*statistics: Value) -> Value:
        vectors = [c.reshaped(v, [v.type.size]) for v in (scale, bias, *statistics)]
        return c.reshaped(c.batch_norm(flat, *vectors, axis=1, epsilon=epsilon), x.shape)

    # Before opset 14, asking for the statistics is what selects training.
    if not (training_mode if c.opset >= 14 else len(present(c.source.outputs)) > 1):
        return normalized(mean, variance)
    wide = c.as_type(flat, np.float64 if x.dtype == np.float64 else np.float32)
    batch = moments(c, wide, [0, *range(2, flat.rank)], keepdims=False)
    saved = [c.reshaped(c.as_type(each, mean.dtype), channels) for each in batch]
    running = [
        c.add(c.mul(old, momentum), c.mul(new, 1 - momentum))
        for old, new in zip((mean, variance), saved, strict=True)
    ]
    return normalized(*batch), *running, *saved
