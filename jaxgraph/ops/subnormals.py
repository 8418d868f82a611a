"""Functions of a number that may be subnormal, which XLA's CPU code would take for 0.

Such a number comes twice: as it is, and *lifted*, that is, computed times a large power of two.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from jaxgraph.ops.elementwise import div, pow_, widen
from jaxgraph.ops.registry import Array, op


def lift(dtype: np.dtype) -> float:
    """It takes the smallest subnormal so far into the normal range that rounding is as usual."""
    return 4.0 ** (jnp.finfo(dtype).nmant + 1)


@op(elementwise=True)
def lifted(x: Array, x_lifted: Array, *others: Array, function: str) -> Array:
    """`function` is log, sqrt, reciprocal, pow with an exponent, or div with x as the divisor.

    A dividend comes twice too.
    """
    limits, factor = jnp.finfo(x.dtype), lift(x.dtype)
    # Above this, a subnormal term is lost in the rounding anyway.
    is_small = (abs(x) < float(limits.tiny) * 2.0 ** (limits.nmant + 3)) & jnp.isfinite(x_lifted)
    z = widen(jnp.where(is_small, x_lifted, x))
    k = jnp.where(is_small, z.dtype.type(factor), z.dtype.type(1))
    if function == "log":
        y = jnp.log(z) - jnp.where(is_small, z.dtype.type(math.log(factor)), 0)
    elif function == "sqrt":
        y = div(jnp, jnp.sqrt(z), jnp.sqrt(k))
    elif function == "reciprocal":
        y = div(jnp, k, z)
    elif function == "pow":
        y = pow_(jnp, z, *others) * pow_(jnp, 1 / k, *others)
    else:
        y = div(jnp, widen(jnp.where(is_small, others[1], others[0])), z)
    return y.astype(x.dtype)
