"""What the ops of `ai.onnx.ml` share: tables from attributes, class labels and `post_transform`.

The specification is silent on much of this, and ONNX Runtime is followed.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from jaxgraph.converters.importing.context import Context, Inline
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import require_choice
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.converters.reading.tensors import as_constant
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Value
from jaxgraph.ops.lookup import order_key

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in TreeEnsemble's order
_NEARLY_ZERO = 1e-7

Attributes = Mapping[str, Any]

_with_text_labels: weakref.WeakKeyDictionary[SourceNode, Inline] = weakref.WeakKeyDictionary()


def table(c: Context, role: str, content: np.ndarray) -> Value:
    """An array that was made from the node's attributes. A large one is a weight."""
    content = np.ascontiguousarray(content)
    digest = hashlib.sha256(content.reshape(-1).data).hexdigest()[:16]  # weights go by their names
    constant = as_constant(f"{c.source.id}/{role}:{digest}", content, is_initializer=False)
    assert isinstance(constant, Constant)
    return c.constant(constant)


def numbers(attrs: Attributes, name: str, dtype: Any, *counts: int) -> np.ndarray:
    """A list attribute, or its `_as_tensor` twin. Its length must be among `counts`, if any."""
    if name in attrs and f"{name}_as_tensor" in attrs:
        raise Error(f"it has both {name} and {name}_as_tensor")
    given = attrs.get(f"{name}_as_tensor", attrs.get(name, ()))
    if isinstance(given, np.ndarray) and given.dtype.kind not in "fiu":
        raise Error(f"{name} must hold numbers, not {given.dtype}")
    with np.errstate(all="ignore"):
        array = np.asarray(given, dtype).reshape(-1)
    if counts and len(array) not in counts:
        expected = " or ".join(map(str, sorted(set(counts))))
        raise Error(f"{name} has {len(array)} entries, but must have {expected}")
    return array


def keys_around(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The keys of the nearest floats of this type at or below each value, and at or above it."""
    with np.errstate(all="ignore"):
        nearest = values.astype(dtype)
    keys = order_key(np, nearest)
    return keys - (nearest > values), keys + (nearest < values)


def as_rows(c: Context, x: Value) -> Value:
    """[rows, features]. A vector is one row."""
    c.require(x.rank in (1, 2), f"expected a row or a matrix of features, not {x.type}")
    return x if x.rank == 2 else c.reshape(x, shape=(1, *x.shape))


def column(c: Context, x: Value, index: int) -> Value:
    return c.gather(x, np.array([index]), axis=1)


def transformed(c: Context, scores: Value, transform: str) -> Value:
    """ONNX Runtime applies nothing but PROBIT to a single score."""
    require_choice(c, "post_transform", transform, TRANSFORMS)
    if transform == "PROBIT":
        return c.probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return c.sigmoid(scores)
    if transform == "SOFTMAX":
        return c.softmax(scores, axes=[1])
    is_zero = c.less_equal(c.abs(scores), _NEARLY_ZERO)
    return c.softmax(c.where(is_zero, -np.inf, scores), axes=[1])


def both_classes(c: Context, score: Value, transform: str, *, is_probability: bool) -> Value:
    """Two classes' scores from the second's, which is a probability or else a margin."""
    require_choice(c, "post_transform", transform, TRANSFORMS)
    is_complement = is_probability and transform != "LOGISTIC"
    scores = c.concat(c.sub(1, score) if is_complement else c.neg(score), score, axis=1)
    return transformed(c, scores, transform) if transform in ("LOGISTIC", "PROBIT") else scores


def first_largest(c: Context, scores: Value) -> Value:
    """As a scan with `>` finds it: a NaN wins only in the first place."""
    is_nan = c.is_nan(scores)
    best = c.arg_max(c.where(is_nan, -np.inf, scores), axis=1)
    return c.where(c.gather(is_nan, np.array(0), axis=1), 0, best)


def classifier(op_type: str, int_labels: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers `function(c, rows, classes, attrs)`, which gives each row's class and scores."""

    def register(function: Callable[..., tuple[Value, Value]]) -> Any:
        converts(op_type, domain=ML)(functools.partial(_classify, function, int_labels))
        return function

    return register


def _classify(
    function: Callable[..., tuple[Value, Value]],
    int_labels: str,
    c: Context,
    x: Value,
    /,
    **attrs: Any,
) -> tuple[Value, Value] | Inline:
    labels, texts = numbers(attrs, int_labels, np.int64), attrs.get("classlabels_strings")
    c.require(
        bool(len(labels)) != bool(texts), f"it needs either {int_labels} or classlabels_strings"
    )
    if texts:
        if c.source not in _with_text_labels:
            _with_text_labels[c.source] = _split_off_labels(c.source, int_labels, texts)
        return _with_text_labels[c.source]
    chosen, scores = function(c, as_rows(c, x), len(labels), attrs)
    chosen = c.reshaped(c.as_type(chosen, np.int64), scores.shape[:1])
    return c.gather(table(c, "labels", labels), chosen, axis=0), c.as_type(scores, np.float32)


def _split_off_labels(node: SourceNode, int_labels: str, texts: Sequence[str]) -> Inline:
    """The same classifier with its classes' positions for labels, and a lookup on the host."""
    positions, label = tuple(range(len(texts))), node.outputs[0]
    position = label and f"{node.id}/class of {label}"
    old = ("classlabels_strings", int_labels)
    scores = dataclasses.replace(
        node,
        id=f"{node.id}/scores",
        parent=node.id,
        outputs=(position, *node.outputs[1:]),
        attrs={k: v for k, v in node.attrs.items() if k not in old} | {int_labels: positions},
        raw_attrs=(
            *(each for each in node.raw_attrs if each.name not in old),
            helper.make_attribute(int_labels, positions),
        ),
    )
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    lookup = dataclasses.replace(
        scores,
        id=f"{node.id}/labels",
        op_type="CategoryMapper",
        inputs=(position,),
        outputs=(label,),
        attrs={"cats_int64s": positions, "cats_strings": texts},
        raw_attrs=(
            helper.make_attribute("cats_int64s", positions),
            helper.make_attribute("cats_strings", encoded),
        ),
    )
    return Inline([scores, lookup] if label else [scores])
