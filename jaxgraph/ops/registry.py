"""An op is defined once, as a function of arrays: its operands by position, attributes by keyword.

A *portable* op takes the array namespace as its first argument, so the same lines lower through
`jax.numpy` and fold constants through NumPy.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Node
from jaxgraph.ops.axes import AxesRule, aligned

Array = Any  # NumPy's or JAX's
Namespace = Any  # `numpy` or `jax.numpy`
_Function = TypeVar("_Function", bound=Callable[..., Any])

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them


@dataclass(frozen=True)
class OpDefinition:
    lower: Callable[..., Any]
    fold: Callable[..., Any] | None = None
    axes: AxesRule | None = None
    elementwise: bool = False  # operands broadcast, and no element depends on its position
    broadcasts: bool = False  # and any of them may be the one with the result's shape
    commutative: bool = False
    involution: bool = False  # f(f(x)) is x
    idempotent: bool = False  # f(f(x)) is f(x); with two operands, f(x, x) is x
    selects: bool = False  # it picks or moves elements, so a cast may stand on either side
    is_view: bool = False  # NumPy computes it without touching an element
    # It runs in any layout once `axis`, `axes`, `ranges`, `pads` or `channels_last` is adapted.
    any_layout: bool = False
    product: bool = False  # it may begin or end with a dot or a convolution
    factors: slice | None = None  # the operands that it multiplies, which may be of half precision
    random: bool = False  # takes `key=`, and has the attributes `stream` and `seeded`
    cpu_options: Mapping[str, Any] | None = None  # for XLA, which make it fast

    def __post_init__(self) -> None:
        if self.elementwise:
            object.__setattr__(self, "axes", aligned)


OPS: dict[str, OpDefinition] = {}


def define(name: str, definition: OpDefinition) -> None:
    if OPS.setdefault(name, definition) is not definition:
        raise ValueError(f"the op {name} is defined twice")


def ops_with(trait: str) -> list[str]:
    return [name for name, definition in OPS.items() if getattr(definition, trait)]


def op(**traits: Any) -> Callable[[_Function], _Function]:
    """Define an op named after the function, less a trailing underscore."""

    def register(function: _Function) -> _Function:
        define(function.__name__.rstrip("_"), OpDefinition(function, None, **traits))
        return function

    return register


def portable_op(**traits: Any) -> Callable[[_Function], _Function]:
    """Like `op`, for a function whose first argument is the array namespace."""

    def register(function: _Function) -> _Function:
        lower, fold = functools.partial(function, jnp), functools.partial(function, np)
        define(function.__name__.rstrip("_"), OpDefinition(lower, fold, **traits))
        return function

    return register


@contextlib.contextmanager
def onnx_semantics() -> Iterator[None]:
    """JAX as the ops need it, whatever the user has configured, and for this thread only."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def is_random(node: Node) -> bool:
    inner = (inner for body in node.bodies for inner in body.walk())
    return any(each.op in OPS and OPS[each.op].random for each in (node, *inner))
