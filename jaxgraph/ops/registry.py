"""An op is defined once, as a function of arrays: its operands by position, attributes by keyword.

Its result types come from tracing that function. A *portable* op takes the array namespace as its
first argument, so the same lines lower through `jax.numpy` and fold constants through NumPy.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.dims import broadcast_shapes
from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import TensorType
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


# No result's type depends on these, and they may differ from one layer to the next.
_TYPELESS = {"epsilon": 1.0, "scale": 1.0, "stream": 0}


def result_types(
    name: str, attrs: Mapping[str, Any], operands: Sequence[TensorType]
) -> tuple[TensorType, ...]:
    if not _TYPELESS.keys().isdisjoint(attrs):
        attrs = {key: _TYPELESS.get(key, value) for key, value in attrs.items()}
    # Plain tuples are hashed and compared without a call into Python.
    plain = [(operand.shape, operand.dtype) for operand in operands]
    return _result_types(name, tuple(attrs.items()), *plain)


@functools.lru_cache(maxsize=1 << 14)
def _result_types(
    name: str, attrs: tuple[tuple[str, Any], ...], *operands: tuple[tuple[int, ...], np.dtype]
) -> tuple[TensorType, ...]:
    definition, keywords = OPS[name], dict(attrs)
    if definition.elementwise and any(size > 2 for shape, _ in operands for size in shape):
        # A trace takes a millisecond. With 2 for each larger size, one serves all buckets.
        with contextlib.suppress(ValueError, TypeError):  # the true sizes give the better message
            sizes = functools.reduce(broadcast_shapes, [shape for shape, _ in operands])
            small = [(tuple(min(n, 2) for n in shape), dtype) for shape, dtype in operands]
            types = _result_types(name, attrs, *small)
            if all(each.shape == tuple(min(n, 2) for n in sizes) for each in types):
                return tuple(TensorType(each.dtype, sizes) for each in types)

    def call(*arrays: Array) -> Any:
        if definition.random:
            del keywords["stream"], keywords["seeded"]
            keywords["key"] = jax.random.key(0)
        with jax.disable_jit():  # as in lowering
            return definition.lower(*arrays, **keywords)

    with onnx_semantics():
        results = jax.eval_shape(call, *(jax.ShapeDtypeStruct(*each) for each in operands))
    return tuple(map(TensorType.of, as_tuple(results)))
