"""Losses."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.ir.graph import Value


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    c: Context,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Value:
    c.require(reduction in ("none", "sum", "mean"), f"reduction={reduction!r} is not supported")
    fits = x.rank > 1 and labels.shape == (x.shape[0], *x.shape[2:])
    c.require(fits, f"the labels {labels.type} do not fit {x.type}")
    c.require(weights is None or weights.shape == x.shape[1:2], "needs one weight for each class")
    if c.importer.checks_indices:
        counted = c.as_type(labels, np.int64)
        if ignore_index is not None:
            counted = c.where(c.equal(counted, ignore_index), 0, counted)
        require_in_range(c, counted, x.shape[1])
    return c.nll_loss(x, labels, weights, ignore_index=ignore_index, reduction=reduction)


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    c: Context,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Value, Value]:
    log_probabilities = c.log_softmax(scores, axes=[c.axis(1, scores.rank)])
    loss = negative_log_likelihood_loss(
        c, log_probabilities, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, log_probabilities
