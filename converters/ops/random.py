"""Random draws, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.elementwise import widened
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(
    c: Context,
    like: Value | None = None,
    *,
    low: float,
    high: float,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    return _draw(c, "random_uniform", _result_type(c, like, shape, dtype), seed, high - low, low)


@converts("RandomNormal", "RandomNormalLike")
def random_normal(
    c: Context,
    like: Value | None = None,
    *,
    mean: float,
    scale: float,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    return _draw(c, "random_normal", _result_type(c, like, shape, dtype), seed, scale, mean)


def _result_type(
    c: Context, like: Value | None, shape: Sequence[int] | None, dtype: int | None
) -> TensorType:
    if like is not None:
        c.require(shape is None, "takes its shape from its input")
        return TensorType(like.dtype if dtype is None else numpy_dtype(dtype), like.shape)
    c.require(shape is not None and min(shape, default=0) >= 0, f"cannot have the shape {shape}")
    return TensorType(np.float32 if dtype is None else numpy_dtype(dtype), shape or ())


def _draw(
    c: Context, op: str, type: TensorType, seed: float | None, scale: float = 1, offset: float = 0
) -> Value:
    c.require(type.is_float and type.dtype.itemsize > 1, f"cannot draw {type}")
    y = c.emit(op, shape=type.shape, dtype=type.dtype, **c.randomness(seed))
    if (scale, offset) == (1, 0):
        return y
    return c.as_type(c.add(c.mul(widened(c, y), scale), offset), type.dtype)


@converts("Bernoulli")
def bernoulli(
    c: Context, x: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    probability = widened(c, x)
    drawn = c.less(_draw(c, "random_uniform", probability.type, seed), probability)
    return c.as_type(drawn, x.dtype if dtype is None else numpy_dtype(dtype))


@converts("Multinomial")
def multinomial(
    c: Context, logits: Value, *, dtype: int, sample_size: int, seed: float | None = None
) -> Value:
    c.require(logits.rank == 2 and logits.shape[1] > 0, f"{logits.type} is not [batch, classes]")
    c.require(sample_size >= 0, "sample_size is negative")
    result = numpy_dtype(dtype)
    c.require(result in (np.int32, np.int64), f"cannot number the classes in {result}")
    return c.random_categorical(logits, samples=sample_size, dtype=result, **c.randomness(seed))


@converts("Dropout")
def dropout(
    c: Context,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    is_test: int = 1,  # before opset 7
) -> Value | tuple[Value, Value]:
    mask_type = np.bool_ if c.opset >= 10 else x.dtype
    if is_test and (training_mode is None or _is_known_zero(c, training_mode)):
        return (x, c.full(x.shape, 1, mask_type)) if c.wants(1) else x
    wide = widened(c, x)
    if not isinstance(ratio, Value):
        ratio = c.literal(0.5 if ratio is None else ratio, wide.dtype)
    ratio = c.as_type(c.reshaped(ratio, ()), wide.dtype)
    if training_mode is not None:
        ratio = c.where(c.reshaped(training_mode, ()), ratio, 0)
    kept = c.greater_equal(_draw(c, "random_uniform", wide.type, seed), ratio)
    y = c.as_type(c.where(kept, c.div(wide, c.sub(1, ratio)), 0), x.dtype)
    return (y, c.as_type(kept, mask_type)) if c.wants(1) else y


def _is_known_zero(c: Context, x: Value) -> bool:
    content = c.known(x)
    return content is not None and not content.any()
