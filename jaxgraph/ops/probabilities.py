"""How classical classifiers turn scores into probabilities, with a row for each sample."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops import loops
from jaxgraph.ops.axes import Axes, aligned
from jaxgraph.ops.elementwise import div
from jaxgraph.ops.registry import Array, op

_WINITZKI = 0.147
_MOST_SWEEPS = 100


@op(axes=aligned)
def probit(p: Array) -> Array:
    """The normal quantile by Winitzki's formula, which ONNX Runtime uses. It is 0.2% off."""
    x = 2 * p - 1
    log = jnp.log((1 - x) * (1 + x))
    middle, rest = 2 / (3.14159 * _WINITZKI) + log / 2, -log * (1 / _WINITZKI)
    square = div(jnp, rest, jnp.sqrt(middle * middle + rest) + middle)
    square = jnp.where(middle > 0, square, jnp.sqrt(middle * middle + rest) - middle)
    return jnp.sign(x) * jnp.sqrt(2 * square)


@op(axes=lambda *shapes, **_: Axes([["rows", None]], [["rows", None]]))
def couple_pairs(pairs: Array, *, classes: int) -> Array:
    """Each class's probability, from that of i over j for each pair i < j.

    This is Wu, Lin and Weng's second method. It stops where LIBSVM does, long before convergence.
    """
    first, second = np.triu_indices(classes, 1)
    wins = jnp.zeros((classes, classes, len(pairs)), pairs.dtype)
    wins = wins.at[first, second].set(pairs.T).at[second, first].set(1 - pairs.T)
    diagonal = (wins * wins).sum(0)
    q = jnp.where(np.eye(classes, dtype=bool)[..., None], diagonal, -wins * wins.swapaxes(0, 1))

    def update(i: Array, p: Array) -> Array:
        qp = (q * p).sum(1)
        step = div(jnp, (p * qp).sum(0) - qp[i], diagonal[i])
        return div(jnp, p.at[i].add(step), 1 + step)

    def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        p, _ = state
        qp = (q * p).sum(1)
        goes_on = (abs(qp - (p * qp).sum(0)) >= 0.005 / classes).any(0)
        return jnp.where(goes_on, loops.fori_loop(0, classes, update, p), p), goes_on.any()

    # Not a while loop, which has no gradient.
    start = jnp.full(diagonal.shape, 1 / classes, pairs.dtype), jnp.array(True)
    p, _ = loops.fori_loop(
        0, _MOST_SWEEPS, lambda _, state: lax.cond(state[1], sweep, lambda same: same, state), start
    )
    return p.T
