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


def quotient(a: Array, b: Array) -> Array:
    """`a / b` for two arrays of float32, or of float64."""
    rank = max(a.ndim, b.ndim)
    return _primitive().bind(*(lax.broadcast_to_rank(x, rank) if x.ndim else x for x in (a, b)))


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


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def lower(divide: Callable[[Array, Array], Array], *arguments: Any) -> Any:
        with jax.enable_x64(True):
            return mlir.lower_fun(divide, multiple_results=False)(*arguments)

    primitive = Primitive("quotient")
    primitive.def_impl(_disguised)
    primitive.def_abstract_eval(lambda a, b: jax.make_jaxpr(lax.div)(a, b).out_avals[0])
    ad.defjvp2(primitive, lambda da, y, a, b: da / b, lambda db, y, a, b: -db * (y / b))
    batching.defbroadcasting(primitive)
    mlir.register_lowering(primitive, functools.partial(lower, _disguised))
    mlir.register_lowering(primitive, functools.partial(lower, _through_float64), platform="cuda")
    return primitive
