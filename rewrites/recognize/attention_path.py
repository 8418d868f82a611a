"""Reads what exporters put between attention's two products, backwards from the second."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.rewrites.engine.helpers import made_by, number, scaling, widened_from
from jaxgraph.rewrites.engine.rules import Declined

# A score that is added to this is lost in the rounding, just as if it had been overwritten.
_ABSORBING = -1e30
# Exporters put a handful of ops between the first product and the softmax.
_LONGEST_PATH = 10


@dataclass
class Scores:
    """The way from the first product to the softmax."""

    product: Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[tuple[Node, int]] = field(default_factory=list)  # and where each takes the scores


def read_probabilities(value: Value) -> tuple[Node | None, Node | None, bool]:
    """The softmax, the `where` that makes its NaNs zeros, and whether anything else reads it."""
    guard, is_shared = None, len(value.uses) > 1
    # A cast through any other type is a rounding that the model asked for.
    types = (value.dtype, np.float32) if value.dtype.itemsize == 2 else (value.dtype,)
    for _ in range(_LONGEST_PATH):
        if (node := made_by(value, "cast", "reshape", "where")) is None:
            break
        source = node.inputs[-1]
        if node.op == "where" and _is_nan_guard(node):
            guard = node
            is_shared |= len(source.uses) > 2 or len(node.inputs[0].uses) > 1
        elif regroups(node) or (node.op == "cast" and source.dtype in types):
            is_shared |= len(source.uses) > 1
        else:
            break
        value = source
    return made_by(value, "softmax"), guard, is_shared


def _is_nan_guard(where: Node) -> bool:
    condition, zero, x = where.inputs
    test = made_by(condition, "is_nan")
    fits = number(zero) == 0 and where.output.type == x.type
    return fits and test is not None and test.inputs[0] is x


def regroups(node: Node) -> bool:
    """Whether this is a reshape of the batch and head axes alone."""
    return node.op == "reshape" and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def read_scores(value: Value, steps: int = _LONGEST_PATH) -> Scores | Declined | None:
    node = value.producer
    if node is None or not steps:
        return None
    scores = Scores(node) if node.op == "matmul" else _read_step(node, steps - 1)
    if isinstance(scores, Scores) and len(value.uses) > 1:
        return Declined("the scores have another user")
    return scores


def _read_step(node: Node, steps: int) -> Scores | Declined | None:
    if regroups(node) or widened_from(node.outputs[0]) is not None:
        return read_scores(node.inputs[0], steps)
    if node.op in ("add", "where"):
        return _read_mask(node, steps)
    x, factor = scaling(node.outputs[0]) or (node.inputs[0] if node.op == "tanh" else None, None)
    scores = None if x is None else read_scores(x, steps)
    if not isinstance(scores, Scores):
        return scores
    if scores.masks or (scores.softcap and factor is None):
        return Declined("the scores are scaled or capped after a mask, or capped twice")
    # c * tanh(s / c) times a factor is the same with c and s both times that factor.
    scores.scale *= factor or 1
    scores.softcap = 1.0 if factor is None else scores.softcap * factor
    return scores


def _read_mask(node: Node, steps: int) -> Scores | Declined | None:
    first, second = len(node.inputs) - 2, len(node.inputs) - 1
    declined = None
    for position, other in (first, second), (second, first):
        scores = read_scores(node.inputs[position], steps)
        if not isinstance(scores, Scores):
            declined = declined or scores
        elif node.inputs[position].type != node.output.type:
            declined = Declined("the mask broadcasts the scores")
        elif node.op == "where" and not (number(node.inputs[other]) or 0) <= _ABSORBING:
            declined = Declined("masked scores get a value that a bias cannot stand for")
        else:
            scores.masks.append((node, position))
            return scores
    return declined
