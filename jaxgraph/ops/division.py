"""The correctly rounded quotient of floats, which XLA's own division is not.

XLA multiplies by the reciprocal of a constant, and in JAX 0.10 by that of any broadcast divisor. It
regroups `(a / b) / c`, and makes `a * rsqrt(b)` of `a / sqrt(b)`. On a GPU it divides float32 with
`div.full`, which may be two units off. Each can make 41 / 41 less than 1.

The cure differs by platform, and on a GPU needs float64, which JAX cannot transform outside its
64-bit mode. So this is a primitive: transformations see one division, and only lowering sees more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.registry import Array


def quotient(a: Array, b: Array, by_count: bool = False) -> Array:
    """`a / b` for two arrays of float32, or of float64. A count is known when compiling."""
    rank = max(a.ndim, b.ndim)
    operands = (lax.broadcast_to_rank(x, rank) if x.ndim else x for x in (a, b))
    return _primitive().bind(*operands, by_count=by_count)


def _disguised(a: Array, b: Array) -> Array:
    """Swapping equal operands changes nothing, but no rule of XLA's knows them any more.

    A barrier would hide them too, but nothing fuses across it.
    """
    a, b = jnp.broadcast_arrays(a, b)
    equal = a == b
    return lax.div(lax.select(equal, b, a), lax.select(equal, a, b))


def _through_float64(a: Array, b: Array) -> Array:
    """No quotient of float32s lies within 2**-49 of a tie, so this product rounds as it does.

    It also leaves a norm one kernel. LLVM would narrow a float64 division to `div.full` again.
    """
    if a.dtype == np.float64:
        return _disguised(a, b)
    return (a.astype(np.float64) * (1 / b.astype(np.float64))).astype(np.float32)


def _on_cpu(a: Array, b: Array, by_count: bool) -> Array:
    """XLA gives a mean's division a kernel of its own, but fuses a product into its users."""
    return _through_float64(a, b) if by_count else _disguised(a, b)


@functools.cache
def _primitive() -> Any:
    from jax.interpreters import ad, batching, mlir

    def lower(divide: Callable[..., Array], *arguments: Any, by_count: bool) -> Any:
        with jax.enable_x64(True):
            function = mlir.lower_fun(lambda a, b: divide(a, b, by_count), multiple_results=False)
            return function(*arguments)

    primitive = type(lax.div_p)("quotient")  # `jax.extend` has the class too, and imports Pallas
    primitive.def_impl(lambda a, b, **_: _disguised(a, b))
    primitive.def_abstract_eval(lambda a, b, **_: jax.make_jaxpr(lax.div)(a, b).out_avals[0])
    ad.defjvp2(primitive, lambda da, y, a, b, **_: da / b, lambda db, y, a, b, **_: -db * (y / b))
    batching.defbroadcasting(primitive)
    for platform, divide in (
        (None, lambda a, b, _: _disguised(a, b)),
        ("cuda", lambda a, b, _: _through_float64(a, b)),
        ("cpu", _on_cpu),
    ):
        mlir.register_lowering(primitive, functools.partial(lower, divide), platform)
    return primitive
