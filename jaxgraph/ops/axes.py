"""What an op does with each axis of its operands, in the manner of an einsum's equation.

    matmul:   Axes(["mk", "kn"], ["mn"], coupled={"k": zero})
    softmax:  Axes(["bn"], ["bn"], coupled={"n": lowest})

Axes with one label have one size, or broadcast. Along a *coupled* axis, elements meet or move. Any
other passes through: each position on it is computed alone. The label None promises nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.types import is_integer

Shape = tuple[int, ...]
Labels = Sequence[Hashable]
# For an element type, the value that can be appended to a coupled axis without changing the result.
Identity = Callable[[np.dtype], np.ndarray]


class Axes(NamedTuple):
    operands: Sequence[Labels]  # labels that are left out, or whole tensors, count as None
    results: Sequence[Labels]
    coupled: Mapping[Any, Identity | None] = {}
    sizes: Mapping[Any, int] = {}  # of the labels that only results have


AxesRule = Callable[..., Axes]  # of the operands' shapes, and the attributes by keyword


def labelled(shapes: Sequence[Shape], labels: Sequence[Labels]) -> Iterator[list[Hashable]]:
    """For each shape, a label for each axis."""
    for shape, own in zip(shapes, itertools.chain(labels, itertools.repeat(())), strict=False):
        yield [*own, *[None] * (len(shape) - len(own))]


def zero(dtype: np.dtype) -> np.ndarray:
    return np.zeros((), dtype)


def one(dtype: np.dtype) -> np.ndarray:
    return np.ones((), dtype)


def lowest(dtype: np.dtype) -> np.ndarray:
    """The identity of `max`."""
    if dtype == np.bool_:
        return np.array(False)
    return np.array(jnp.iinfo(dtype).min if is_integer(dtype) else -np.inf, dtype)


def highest(dtype: np.dtype) -> np.ndarray:
    """The identity of `min`."""
    if dtype == np.bool_:
        return np.array(True)
    return np.array(jnp.iinfo(dtype).max if is_integer(dtype) else np.inf, dtype)


def aligned(*shapes: Shape, **_: Any) -> Axes:
    """The operands broadcast as in NumPy, and every axis passes through."""
    rank = max(map(len, shapes))
    return Axes([range(rank - len(shape), rank) for shape in shapes], [range(rank)])


def along(identity: Identity | None = None) -> AxesRule:
    """The shape stays, and elements meet along the attribute `axis` or `axes`."""

    def rule(*shapes: Shape, axis: int = 0, axes: Shape | None = None, **_: Any) -> Axes:
        coupled = dict.fromkeys([axis] if axes is None else axes, identity)
        return aligned(*shapes)._replace(coupled=coupled)

    return rule


def reduces(identity: Identity | None = None) -> AxesRule:
    """The attribute `axis` or `axes` is dropped, or with `keepdims` is left with the size 1."""

    def rule(x: Shape, *, keepdims: bool = False, **attrs: Any) -> Axes:
        (labels,), _, coupled, _ = along(identity)(x, **attrs)
        result = [None if i in coupled else i for i in labels if keepdims or i not in coupled]
        return Axes([labels], [result], coupled)

    return rule


def resizes(x: Shape, sizes: Mapping[int, int], identity: Identity | None = None) -> Axes:
    """The first operand's axes in `sizes` are coupled, and have those sizes in the result."""
    result = [("new", i) if i in sizes else i for i in range(len(x))]
    new = {("new", i): size for i, size in sizes.items()}
    return Axes([range(len(x))], [result], dict.fromkeys(sizes, identity), new)


def makes(*operands: Shape, shape: Shape, **_: Any) -> Axes:
    """The result has the attribute `shape`, and the operands' axes are coupled in any way."""
    labels = [[(n, i) for i in range(len(each))] for n, each in enumerate(operands)]
    coupled = dict.fromkeys(label for each in labels for label in each)
    return Axes(labels, [range(len(shape))], coupled, dict(enumerate(shape)))
