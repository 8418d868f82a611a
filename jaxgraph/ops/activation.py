"""Activations that stay whole, so that rules and library calls can recognize them."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import along, lowest
from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import OPS, Array, Namespace, op, portable_op


@portable_op(elementwise=True, idempotent=True, selects=True)
def relu(xp: Namespace, x: Array) -> Array:
    return np.maximum(x, x.dtype.type(0)) if xp is np else _relu(x)


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, x.dtype.type(0))


# A maximum's slope at a tie is one half. Exact zeros are common here, and every framework gives 0.
_relu.defjvps(lambda tangent, _, x: lax.select(x > 0, tangent, jnp.zeros_like(tangent)))


@op(elementwise=True)
def sigmoid(x: Array) -> Array:
    return lax.logistic(widen(x)).astype(x.dtype)


@op(elementwise=True)
def gelu(x: Array, *, approximate: bool) -> Array:
    wide = widen(x)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision for negative inputs.
        doubled = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
        return (wide * lax.logistic(doubled)).astype(x.dtype)
    # jax.nn.gelu goes through erfc, which costs more than erf.
    return (wide * 0.5 * (lax.erf(wide * math.sqrt(0.5)) + 1)).astype(x.dtype)


@op(elementwise=True)
def silu(x: Array) -> Array:
    wide = widen(x)
    return (wide * lax.logistic(wide)).astype(x.dtype)


@op(elementwise=True)
def quick_gelu(x: Array, *, alpha: float) -> Array:
    wide = widen(x)
    return (wide * lax.logistic(wide * alpha)).astype(x.dtype)


@op(elementwise=True)
def bias_activation(x: Array, bias: Array, *, activation: str, **attrs: Any) -> Array:
    """`activation` names an elementwise op, and `attrs` are that op's."""
    return OPS[activation].lower(OPS["add"].lower(x, bias), **attrs)


@op(elementwise=True)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x < 0, (widen(x) * alpha).astype(x.dtype), x)


@op(elementwise=True)
def elu(x: Array, *, alpha: float, input_scale: float, output_scale: float) -> Array:
    """Elu, Selu and Celu. `input_scale` applies only below zero."""
    wide = widen(x)
    # An overflow in the branch that is not taken would still make the gradient NaN.
    below = alpha * jnp.expm1(jnp.where(wide > 0, 0, wide) * input_scale)
    return (jnp.where(wide > 0, wide, below) * output_scale).astype(x.dtype)


@op(elementwise=True)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return jnp.clip(widen(x) * alpha + beta, 0, 1).astype(x.dtype)


@op(elementwise=True)
def hard_swish(x: Array) -> Array:
    wide = widen(x)
    return (wide * hard_sigmoid(wide, alpha=1 / 6, beta=0.5)).astype(x.dtype)


@op(elementwise=True)
def softplus(x: Array) -> Array:
    return jnp.logaddexp(widen(x), 0).astype(x.dtype)


@op(elementwise=True)
def mish(x: Array) -> Array:
    wide = widen(x)
    return (wide * jnp.tanh(softplus(wide))).astype(x.dtype)


@op(axes=along(lowest))
def hardmax(x: Array, *, axis: int) -> Array:
    """One at the first maximum along the axis, zero elsewhere."""
    if not x.size:
        return x
    first = jnp.expand_dims(lax.argmax(x, axis, np.int32), axis)
    return (lax.broadcasted_iota(np.int32, x.shape, axis) == first).astype(x.dtype)


@op(axes=along(lowest), any_layout=True)
def softmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    exponentials = jnp.exp(_less_maximum(widen(x), axes))
    return (exponentials / exponentials.sum(axes, keepdims=True)).astype(x.dtype)


@op(axes=along(lowest), any_layout=True)
def log_softmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    shifted = _less_maximum(widen(x), axes)
    # The sum is taken less the maximum's own 1, which would swallow the terms of unlikely classes.
    is_maximum = (shifted == 0).astype(shifted.dtype)
    ties = is_maximum.sum(axes, keepdims=True) - 1
    others = (jnp.exp(shifted) - is_maximum).sum(axes, keepdims=True) + ties
    return (shifted - jnp.log1p(others)).astype(x.dtype)


def _less_maximum(x: Array, axes: tuple[int, ...]) -> Array:
    return _less(x, lax.stop_gradient(x.max(axes, keepdims=True, initial=-jnp.inf)))


@jax.custom_jvp
def _less(x: Array, maximum: Array) -> Array:
    # The minimum changes no value. Without it, XLA fuses a product before it into the subtraction
    # unrounded, the largest difference misses 0, and large scores overflow to NaN.
    return jnp.minimum(x, maximum) - maximum


_less.defjvps(lambda tangent, *_: tangent, None)
