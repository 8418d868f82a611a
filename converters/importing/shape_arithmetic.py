"""Evaluates ops on small tensors whose elements are sizes, some of them open.

    Shape(x) = [1, n, 384]   Gather(·, 1) = n   Concat(·, [-1]) = [n, -1]   Equal(·, -1) = [F, T]

Such a tensor is a NumPy array of objects. A comparison is decided at once, under a guard.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir import dims
from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import is_float
from jaxgraph.ops.registry import OPS

LARGEST = 64  # elements
_MOST_DECISIONS = 16  # a longer comparison is data, and its guards would only pin the dimension
_MOST_ARGUMENTS = 8

# op -> which operands hold the elements that it moves. The others must be constants.
_MOVES = {"gather": slice(1), "where": slice(1, 3)} | dict.fromkeys(
    ("broadcast", "concat", "flip", "reshape", "slice", "split", "tile", "transpose"), slice(None)
)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum,
    "reduce_prod": np.prod,
    "reduce_max": np.max,
    "reduce_min": np.min,
}
_DECIDING: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "max": dims.maximum,
    "min": dims.minimum,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_DECIDING,
    "abs": abs,
    "add": operator.add,
    "cast": lambda a: a,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "mod": operator.mod,
    "mul": operator.mul,
    "neg": operator.neg,
    "sub": operator.sub,
}


@dataclass(frozen=True)
class Formula:
    """An element that is no polynomial, such as a size cast to a float and scaled."""

    function: Callable[..., np.ndarray]
    arguments: tuple[int, ...]


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The results' elements, if they can be told. A constant operand is an ordinary array."""
    definition = OPS[node.op]
    if definition.fold is None or any(value.type.size > LARGEST for value in node.outputs):
        return None
    if node.op in _MOVES:
        data = range(len(operands))[_MOVES[node.op]]
        if any(x.dtype == object for i, x in enumerate(operands) if i not in data):
            return None
        arrays = [x.astype(object) if i in data else x for i, x in enumerate(operands)]
        results = definition.fold(*arrays, **node.attrs)
    elif node.op in _REDUCTIONS and node.output.dtype == np.int64:
        results = _REDUCTIONS[node.op](
            operands[0], node.attrs["axes"], keepdims=node.attrs["keepdims"]
        )
    elif definition.elementwise and _is_tractable(node, operands):
        element = np.frompyfunc(functools.partial(_element, node), len(operands), 1)
        results = element(*(x.astype(object) for x in operands))
    else:
        return None
    return [boxed(each) for each in (results if node.op == "split" else [results])]


def boxed(content: Any) -> np.ndarray:
    """As an array of objects. NumPy hands over a single element bare."""
    if isinstance(content, np.ndarray):
        return content.astype(object)
    array = np.empty((), object)
    array[()] = content
    return array


def _is_tractable(node: Node, operands: Sequence[np.ndarray]) -> bool:
    formulas = [each for x in operands for each in x.flat if isinstance(each, Formula)]
    is_deciding = node.op in _DECIDING or node.output.dtype == np.bool_
    is_short = not is_deciding or node.output.type.size <= _MOST_DECISIONS
    return is_short and all(len(each.arguments) <= _MOST_ARGUMENTS for each in formulas)


def _element(node: Node, *elements: Any) -> Any:
    dtype = node.output.dtype
    is_whole = all(value.type.is_integer for value in node.inputs) and not is_float(dtype)
    divides_by_zero = node.op in ("div", "mod") and is_whole and elements[1] == 0
    if node.op in _ON_INTEGERS and is_whole and not divides_by_zero:
        result = _ON_INTEGERS[node.op](*elements)
        if dtype == np.bool_:
            return bool(result)
        if int(jnp.iinfo(dtype).min) <= result <= int(jnp.iinfo(dtype).max):
            return result
    parts = [_formula(x, value.dtype) for x, value in zip(elements, node.inputs, strict=True)]
    fold, attrs = OPS[node.op].fold, node.attrs

    def function(*sizes: int) -> np.ndarray:
        given = iter(sizes)
        arrays = [part.function(*itertools.islice(given, len(part.arguments))) for part in parts]
        with np.errstate(all="ignore"):
            return np.asarray(fold(*arrays, **attrs)).astype(dtype)  # type: ignore[misc]

    arguments = tuple(size for part in parts for size in part.arguments)
    if is_float(dtype) or dtype.kind == "c":
        return Formula(function, arguments) if arguments else function()[()]
    result = dims.call(lambda *sizes: int(function(*sizes)), *arguments)
    return bool(result) if dtype == np.bool_ else result


def _formula(element: Any, dtype: np.dtype) -> Formula:
    if isinstance(element, Formula):
        return element
    if dims.is_open(element):
        return Formula(lambda size: np.array(size).astype(dtype), (element,))
    return Formula(lambda: np.array(dims.simplified(element), dtype), ())
