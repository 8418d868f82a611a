"""Passes over memory that XLA's CPU backend would make slowly, or more than once."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule

_CHEAP = [*(name for name, definition in OPS.items() if definition.elementwise), "bias_activation"]
_PRODUCTS = ("matmul", "streamed_matmul", "conv", "winograd_conv", "streamed_conv")
_FEWEST_ELEMENTS = 1 << 14  # fewer stay in the cache
_MOST_TAPS = 9


@rule(Op(_CHEAP))
def store_residual(b: Builder, root: Node) -> Outcome:
    """Let an add read a result that is stored anyway for a product, rather than recompute it.

    XLA fuses a cheap op into each of its users. Along a chain of residual blocks, each block's
    kernel would then read the results of all blocks before it.
    """
    y = root.output
    if len(y.uses) < 2 or y.type.size < _FEWEST_ELEMENTS:
        return None
    users = {user.op for user in y.users}
    return b.stored(y, like=root) if "add" in users and not users.isdisjoint(_PRODUCTS) else None


@rule(Op("max_pool", "x"))
def max_pool_by_taps(b: Builder, root: Node) -> Outcome:
    """A channels-last max pool with a small window is a maximum of slices, which XLA vectorizes."""
    (x,), attrs = root.inputs, root.attrs
    if not attrs["channels_last"] or root.output.type.size < _FEWEST_ELEMENTS:
        return None
    if x.dtype != np.float32 or math.prod(attrs["window"]) > _MOST_TAPS:
        return Declined("it is not of float32, or has a large window")
    return b.max_of_taps(x, like=root, **attrs)
