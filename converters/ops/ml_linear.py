"""The linear models and support vector machines of `ai.onnx.ml`. They read features as float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.ml_parts import (
    ML,
    TRANSFORMS,
    Attributes,
    as_rows,
    both_classes,
    classifier,
    first_largest,
    numbers,
    table,
    transformed,
)
from jaxgraph.converters.ops.shape import crop, require_choice
from jaxgraph.ir.graph import Value

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
_LEAST_PROBABILITY = 1e-7  # of one class over another


def _matrix(c: Context, attrs: Attributes, name: str, rows: int, columns: int) -> np.ndarray:
    c.require(rows > 0 and columns > 0, f"{name} cannot be a matrix of {rows} by {columns}")
    return numbers(attrs, name, np.float32, rows * int(columns)).reshape(rows, -1)


def _products(c: Context, x: Value, attrs: Attributes, name: str, count: int) -> Value:
    """[rows, count]: each row times each of the attribute's vectors."""
    vectors = _matrix(c, attrs, name, count, x.shape[1])
    return c.matmul(c.as_type(x, np.float32), table(c, name, vectors.T))


def _affine(c: Context, x: Value, attrs: Attributes, count: int) -> Value:
    scores = _products(c, x, attrs, "coefficients", count)
    intercepts = numbers(attrs, "intercepts", np.float32, 0, count)
    return c.add(scores, table(c, "intercepts", intercepts)) if len(intercepts) else scores


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    c: Context, x: Value, *, targets: int, post_transform: str, **attrs: Any
) -> Value:
    return transformed(c, _affine(c, as_rows(c, x), attrs, targets), post_transform)


@classifier("LinearClassifier", "classlabels_ints")
def linear_classifier(c: Context, x: Value, classes: int, attrs: Attributes) -> tuple[Value, Value]:
    transform = attrs["post_transform"]
    if classes == 2 and len(attrs.get("coefficients", ())) == x.shape[1]:
        score = _affine(c, x, attrs, 1)
        return c.greater(score, 0), both_classes(c, score, transform, is_probability=True)
    scores = _affine(c, x, attrs, classes)
    return first_largest(c, scores), transformed(c, scores, transform)


def _kernel(c: Context, x: Value, attrs: Attributes, count: int) -> Value:
    """[rows, count]: each row against each support vector."""
    kind = attrs["kernel_type"]
    require_choice(c, "kernel_type", kind, _KERNELS)
    gamma, offset, degree = numbers(attrs, "kernel_params", np.float32, 0, 3).tolist() or [0.0] * 3
    if kind == "RBF":
        vectors = _matrix(c, attrs, "support_vectors", count, x.shape[1])
        return c.exp(c.mul(_squared_distances(c, x, vectors), -gamma))
    products = _products(c, x, attrs, "support_vectors", count)
    if kind == "LINEAR":
        return products
    products = c.add(c.mul(products, gamma), offset)
    return c.tanh(products) if kind == "SIGMOID" else c.pow(products, degree)


def _squared_distances(c: Context, x: Value, vectors: np.ndarray) -> Value:
    """|x|² - 2 x·v + |v|², which is a matmul. It cancels, and so is in float64."""
    x, vectors = c.cast(c.as_type(x, np.float32), to=np.float64), vectors.astype(np.float64)
    own = c.reduce_sum_square(x, axes=[1], keepdims=True)
    with np.errstate(all="ignore"):
        doubled, squares = -2 * vectors.T, (vectors**2).sum(1)
    rest = c.add(c.matmul(x, table(c, "support_vectors", doubled)), table(c, "squares", squares))
    distances = c.where(c.equal(own, np.inf), own, c.add(own, rest))
    return c.cast(distances, to=np.float32)


def _rho(c: Context, attrs: Attributes) -> np.ndarray:
    """For a machine with one offset, which exporters may repeat."""
    rho = numbers(attrs, "rho", np.float32)
    c.require(len(rho) > 0, "rho is empty")
    return rho[0]


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    c: Context, x: Value, *, n_supports: int, one_class: int, post_transform: str, **attrs: Any
) -> Value:
    require_choice(c, "post_transform", post_transform, TRANSFORMS)  # ONNX Runtime applies none
    x = _kernel(c, as_rows(c, x), attrs, n_supports) if n_supports else as_rows(c, x)
    score = c.add(_products(c, x, attrs, "coefficients", 1), _rho(c, attrs))
    return c.where(c.greater(score, 0), np.float32(1), np.float32(-1)) if one_class else score


@classifier("SVMClassifier", "classlabels_ints")
def svm_classifier(c: Context, x: Value, classes: int, attrs: Attributes) -> tuple[Value, Value]:
    counts = numbers(attrs, "vectors_per_class", np.int64, 0, classes).tolist()
    if not any(counts):
        return _linear_svm(c, x, classes, attrs)
    c.require(min(counts) >= 0, f"vectors_per_class has the negative count {min(counts)}")
    c.require(classes > 1, "it needs at least two classes")
    pairs, transform = classes * (classes - 1) // 2, attrs["post_transform"]
    rho = numbers(attrs, "rho", np.float32, pairs)
    coefficients = _matrix(c, attrs, "coefficients", classes - 1, sum(counts)).astype(np.float64)
    kernel = c.cast(_kernel(c, x, attrs, sum(counts)), to=np.float64)
    # Each class's vectors give a share of its contest with each other class.
    shares, start = [], 0
    for count in counts:
        own = table(c, "coefficients", coefficients[:, start : start + count].T)
        shares.append(c.matmul(crop(c, kernel, {1: (start, start + count)}), own))
        start += count
    first, second = np.triu_indices(classes, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    joined = c.concat(*shares, axis=1)
    margins = c.add(*(c.gather(joined, table(c, "pairs", each), axis=1) for each in places))
    margins = c.add(margins, table(c, "rho", rho.astype(np.float64)))

    wins = c.greater(margins, 0)
    wins = c.cast(c.concat(wins, c.not_(wins), axis=1), to=np.int32)
    contests = table(c, "contests", np.argsort(np.concatenate(places)).reshape(classes, -1))
    votes = c.reduce_sum(c.gather(wins, contests, axis=1), axes=[2], keepdims=False)
    chosen, scores = c.arg_max(votes, axis=1), c.cast(margins, to=np.float32)

    slopes = numbers(attrs, "prob_a", np.float32, 0, pairs)
    offsets = numbers(attrs, "prob_b", np.float32, len(slopes))
    if len(slopes):  # Platt's scaling
        logits = c.sub(c.mul(scores, table(c, "prob_a", -slopes)), table(c, "prob_b", offsets))
        odds = c.min(c.max(c.sigmoid(logits), _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
        scores = c.couple_pairs(odds, classes=classes)
    elif classes == 2:
        return chosen, both_classes(c, scores, transform, is_probability=transform != "NONE")
    return chosen, transformed(c, scores, transform)


def _linear_svm(c: Context, x: Value, classes: int, attrs: Attributes) -> tuple[Value, Value]:
    scores = c.add(_products(c, x, attrs, "coefficients", classes), _rho(c, attrs))
    chosen = first_largest(c, scores)
    if classes == 2 and not attrs.get("prob_a"):  # ONNX Runtime gives any high score to class 1
        best = c.reduce_max(scores, axes=[1], keepdims=False)
        is_probability = min(attrs["coefficients"]) >= 0
        is_high = c.greater_equal(best, 0.5) if is_probability else c.greater(best, 0)
        chosen = c.where(is_high, 1, chosen)
    return chosen, transformed(c, scores, attrs["post_transform"])
