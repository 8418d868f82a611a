"""Activations that stay whole, so that rules and library calls can recognize them."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op(elementwise=True)
def relu(xp: Namespace, x: Array) -> Array:
    return xp.maximum(x, x.dtype.type(0))


@op(elementwise=True)
def sigmoid(x: Array) -> Array:
    return lax.logistic(widen(x)).astype(x.dtype)


@op(elementwise=True)
def gelu(x: Array, *, approximate: bool) -> Array:
    wide = widen(x)
    if approximate:
        return jax.nn.gelu(wide, approximate=True).astype(x.dtype)
    # jax.nn.gelu goes through erfc, which costs more than erf.
    return (wide * 0.5 * (lax.erf(wide * math.sqrt(0.5)) + 1)).astype(x.dtype)


@op()
def softmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    exponentials = jnp.exp(_less_maximum(widen(x), axes))
    return (exponentials / exponentials.sum(axes, keepdims=True)).astype(x.dtype)


@op()
def log_softmax(x: Array, *, axes: tuple[int, ...]) -> Array:
    shifted = _less_maximum(widen(x), axes)
    return (shifted - jnp.log(jnp.exp(shifted).sum(axes, keepdims=True))).astype(x.dtype)


def _less_maximum(x: Array, axes: tuple[int, ...]) -> Array:
    return x - lax.stop_gradient(x.max(axes, keepdims=True, initial=-jnp.inf))
