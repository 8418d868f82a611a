"""Normalizations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts, present
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value


def widened(c: Context, x: Value) -> Value:
    """In at least float32."""
    return x if x.dtype == np.float64 else c.as_type(x, np.float32)


def _stashed(c: Context, x: Value, stash_type: int) -> Value:
    """The ops take statistics in at least float32, so only float64 has to be asked for."""
    return c.as_type(x, np.float64) if numpy_dtype(stash_type) == np.float64 else x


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
    y = c.layer_norm(_stashed(c, x, stash_type), scale, bias, axes=axes, epsilon=epsilon)
    y = c.as_type(y, x.dtype)
    c.require(y.shape == x.shape, f"the scale and bias must broadcast to {x.type}")
    if not (c.wants(1) or c.wants(2)):
        return y
    mean, variance = moments(c, widened(c, x), axes, keepdims=True)
    inverse = c.reciprocal(c.sqrt(c.add(variance, epsilon)))
    return y, c.as_type(mean, numpy_dtype(stash_type)), c.as_type(inverse, numpy_dtype(stash_type))


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    c: Context,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,  # the second op is ONNX Runtime's, and has no schema
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value | tuple[Value, Value]:
    axes = range(c.axis(axis, x.rank), x.rank)
    data = _stashed(c, x, stash_type)
    if scale.dtype != data.dtype:  # the result has the scale's type, so it must not pass a narrower
        data = c.as_type(data, np.float64) if scale.dtype == np.float64 else widened(c, data)
    y = c.as_type(c.rms_norm(data, scale, axes=axes, epsilon=epsilon), scale.dtype)
    c.require(y.shape == x.shape, f"the scale must broadcast to {x.type}")
    if not c.wants(1):
        return y
    wide = widened(c, data)
    mean_square = c.reduce_mean(c.mul(wide, wide), axes=axes, keepdims=True)
    inverse = c.reciprocal(c.sqrt(c.add(mean_square, epsilon)))
    return y, c.as_type(inverse, numpy_dtype(stash_type))


@converts("GroupNormalization")
def group_normalization(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
) -> Value:
    fits = x.rank > 1 and num_groups > 0 and x.shape[1] % num_groups == 0
    c.require(fits, f"cannot divide the channels of {x.type} into {num_groups} groups")
    count = num_groups if c.opset < 21 else x.shape[1]

    def per_channel(vector: Value) -> Value:
        c.require(vector.shape == (count,), f"needs {count} values, not {vector.type}")
        if count == x.shape[1]:
            return vector
        return c.repeat(vector, axis=0, count=x.shape[1] // count)

    operands = _stashed(c, x, stash_type), per_channel(scale), per_channel(bias)
    y = c.group_norm(*operands, groups=num_groups, epsilon=epsilon, channels_last=False)
    return c.as_type(y, x.dtype)


@converts("InstanceNormalization")
def instance_normalization(
    c: Context, x: Value, scale: Value, bias: Value, *, epsilon: float
) -> Value:
    fits = x.rank > 1 and scale.shape == bias.shape == x.shape[1:2]
    c.require(fits, f"needs a scale and a bias for each channel of {x.type}")
    return c.group_norm(
        x, scale, bias, groups=x.shape[1] or 1, epsilon=epsilon, channels_last=False
    )


@converts("MeanVarianceNormalization")
def mean_variance_normalization(
    c: Context,
    x: Value,
    *,
    axes: Sequence[int] | None = None,
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    if c.opset < 9:  # the experimental op, as ONNX Runtime has it
        c.require(axes is None, "the attribute 'axes' is not supported in this opset")
        c.require(x.rank > 0, "its input is a scalar")
        axes, epsilon = [i for i in range(min(x.rank, 4)) if i != 1 or across_channels], 0.0
    wide = widened(c, x)
    mean, variance = moments(c, wide, sorted(c.axes(axes or range(x.rank), x.rank)), keepdims=True)
    y = c.sub(wide, mean)
    if normalize_variance:
        y = c.div(y, c.add(c.sqrt(variance), epsilon))
    return c.as_type(y, x.dtype)


@converts("LpNormalization")
def lp_normalization(c: Context, x: Value, *, axis: int, p: int) -> Value:
    c.require(p in (1, 2), f"p must be 1 or 2, not {p}")
    return c.lp_normalize(x, axis=c.axis(axis, x.rank), p=p)


@converts("LRN")
def lrn(c: Context, x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    c.require(size > 0, f"the size must be positive, not {size}")
    axis = c.axis(1, x.rank)
    if size > (widest := 2 * x.shape[axis] + 1):  # the rest of the window is only padding
        size, alpha = widest, alpha * widest / size
    return c.local_response_norm(x, axis=axis, size=size, alpha=alpha, beta=beta, bias=bias)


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
        if vector.shape != channels:
            raise Error(f"needs {list(channels)} values, not {vector.type}")
    length = (scale.type.size,)
    flat = x if spatial and x.rank > 1 else c.reshape(x, shape=(x.shape[0], *length))

    def normalized(*statistics: Value) -> Value:
        vectors = [c.reshaped(v, length) for v in (scale, bias, *statistics)]
        return c.reshaped(c.batch_norm(flat, *vectors, axis=1, epsilon=epsilon), x.shape)

    # Before opset 14, asking for the statistics is what selects training.
    if not (training_mode if c.opset >= 14 else len(present(c.source.outputs)) > 1):
        return normalized(mean, variance)
    batch = moments(c, widened(c, flat), [0, *range(2, flat.rank)], keepdims=False)
    saved = [c.reshaped(c.as_type(each, mean.dtype), channels) for each in batch]
    running = [
        c.add(c.mul(old, momentum), c.mul(new, 1 - momentum))
        for old, new in zip((mean, variance), saved, strict=True)
    ]
    return normalized(*batch), *running, *saved
