"""The ops of `ai.onnx.ml` that prepare numeric features."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context, NeedsHost
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.ml_parts import ML, Attributes, keys_around, numbers, table
from jaxgraph.converters.ops.shape import crop, require_choice
from jaxgraph.ir.graph import Value
from jaxgraph.ops.lookup import order_key


def _per_feature(c: Context, x: Value, attrs: Attributes, name: str, dtype: Any) -> Value:
    """An attribute with one number for all features, or one for each."""
    c.require(x.rank > 0, f"expected features, not {x.type}")
    is_single = len(attrs.get(name, ())) == 1
    values = numbers(attrs, name, dtype, 1, 1 if is_single else int(x.shape[-1]))
    return table(c, name, values)


@converts("Scaler", domain=ML)
def scaler(c: Context, x: Value, **attrs: Any) -> Value:
    x = x if x.type.is_float else c.cast(x, to=np.float32)
    offset, scale = (_per_feature(c, x, attrs, name, x.dtype) for name in ("offset", "scale"))
    return c.as_type(c.mul(c.sub(x, offset), scale), np.float32)


@converts("Normalizer", domain=ML)
def normalizer(c: Context, x: Value, *, norm: str) -> Value:
    require_choice(c, "norm", norm, ("MAX", "L1", "L2"))
    c.require(x.rank in (1, 2), f"expected a row or a matrix of features, not {x.type}")
    x, axis = c.as_type(x, np.float32), x.rank - 1
    if norm != "MAX":
        return c.lp_normalize(x, axis=axis, p=1 if norm == "L1" else 2)
    largest = c.reduce_max(c.where(c.is_nan(x), -np.inf, x), axes=[axis], keepdims=True)
    return c.div(x, c.where(c.equal(largest, 0), 1, largest))


@converts("Imputer", domain=ML)
def imputer(c: Context, x: Value, **attrs: Any) -> Value:
    kind = "float" if x.type.is_float else "int64"
    values = _per_feature(c, x, attrs, f"imputed_value_{kind}s", x.dtype)
    replaced = np.array(attrs[f"replaced_value_{kind}"], x.dtype if x.type.is_float else np.int64)
    keys = c.order_key(x) if x.type.is_float else c.as_type(x, np.int64)
    return c.where(c.equal(keys, order_key(np, replaced)), values, x)


@converts("Binarizer", domain=ML)
def binarizer(c: Context, x: Value, *, threshold: float) -> Value:
    c.require(not math.isnan(threshold), "the threshold is NaN")
    real = x if x.type.is_float else c.cast(x, to=np.float64)
    below, _ = keys_around(np.array([threshold]), real.dtype)
    return c.cast(c.greater(c.order_key(real), below[0]), to=x.dtype)


@converts("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(c: Context, x: Value, indices: Value) -> Value:
    c.require(x.rank > 0, f"expected features, not {x.type}")
    x = x if x.rank > 1 else c.reshape(x, shape=(1, *x.shape))
    require_in_range(c, indices, x.shape[-1], "position")
    return c.gather(x, c.reshaped(indices, [math.prod(indices.shape)]), axis=x.rank - 1)


@converts("FeatureVectorizer", domain=ML)
def feature_vectorizer(c: Context, *inputs: Value, **attrs: Any) -> Value:
    """Each input is cut to its width, or filled up with zeros."""
    widths, parts = numbers(attrs, "inputdimensions", np.int64, len(inputs)).tolist(), []
    for x, width in zip(inputs, widths, strict=True):
        c.require(x.rank > 0 and width >= 0, f"cannot take {width} features of {x.type}")
        shape = (x.shape[0], math.prod(x.shape[1:])) if x.rank > 1 else (1, x.shape[0])
        x, given = c.reshaped(c.as_type(x, np.float32), shape), int(shape[1])
        if given < width:
            x = c.pad(x, pads=[(0, 0), (0, width - given)], mode="constant")
        parts.append(crop(c, x, {1: (0, width)}))
    return c.concat(*parts, axis=1)


def _positions(c: Context, x: Value, keys: np.ndarray, *, last: bool) -> Value:
    """Each element's first or last position among the keys, or their number if it is not there."""
    count, keys = len(keys), order_key(np, keys)
    c.require(count > 0, "it has no keys or categories for numbers")
    ordered, places = np.unique(keys[::-1] if last else keys, return_index=True)
    places = np.append(count - 1 - places if last else places, count)
    found = c.find_sorted(c.order_key(x), table(c, "keys", ordered))
    return c.gather(table(c, "places", places), found, axis=0)


@converts("OneHotEncoder", domain=ML)
def one_hot_encoder(c: Context, x: Value, *, zeros: int, **attrs: Any) -> Value:
    categories = numbers(attrs, "cats_int64s", np.int64)
    whole = c.as_type(x, np.int64)
    if x.type.is_float:  # XLA makes 0 of a NaN, which may be a category
        whole = c.where(c.is_nan(x), np.iinfo(np.int64).min, whole)
    positions = _positions(c, whole, categories, last=True)
    if not zeros:
        require_in_range(c, positions, len(categories), "category")
    positions = c.reshape(positions, shape=(*x.shape, 1))
    return c.cast(c.equal(positions, c.iota(size=len(categories), dtype=np.int64)), to=np.float32)


def _labels(c: Context, attrs: Attributes, role: str) -> np.ndarray:
    types = {"floats": np.float32, "int64s": np.int64, "strings": object, "tensor": None}
    given = [np.array(attrs[f"{role}_{x}"], types[x]) for x in types if f"{role}_{x}" in attrs]
    c.require(len(given) == 1, f"it needs one attribute {role}_*, but has {len(given)}")
    return given[0].reshape(-1)


@converts("LabelEncoder", domain=ML)
def label_encoder(c: Context, x: Value, **attrs: Any) -> Value:
    if c.opset < 2 or (values := _labels(c, attrs, "values")).dtype == np.object_:
        raise NeedsHost("it makes strings")
    keys = _labels(c, attrs, "keys")
    c.require(keys.dtype == x.dtype, f"its keys are {keys.dtype}, but its input is {x.dtype}")
    c.require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    c.require(values.dtype.kind in "fi", f"its values cannot be {values.dtype}")
    name = "default_float" if values.dtype.kind == "f" else "default_int64"
    name = "default_tensor" if "default_tensor" in attrs else name
    values = np.append(values, numbers(attrs, name, values.dtype, 1))
    return c.gather(table(c, "values", values), _positions(c, x, keys, last=False), axis=0)
