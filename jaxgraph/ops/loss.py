"""Losses."""

from __future__ import annotations

import jax.numpy as jnp

from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.indexing import saturated
from jaxgraph.ops.registry import Array, op


@op()
def nll_loss(
    log_probabilities: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> Array:
    """The classes lie along axis 1. The mean is over the weights of the labels not ignored."""
    counts = jnp.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    labels = saturated(jnp.where(counts, labels, 0), log_probabilities.shape[1])
    picked = widen(jnp.take_along_axis(log_probabilities, labels[:, None], 1)[:, 0])
    weights = jnp.ones_like(picked) if class_weights is None else jnp.take(class_weights, labels)
    loss = jnp.where(counts, -picked * weights, 0)
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss = div(jnp, loss, jnp.where(counts, widen(weights), 0).sum())
    return loss.astype(log_probabilities.dtype)
