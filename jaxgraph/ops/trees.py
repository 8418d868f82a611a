"""Ensembles of decision trees: which leaf each row reaches in each tree, and the leaves' total.

Every branch asks one question, `key > threshold`, of integers (`ops/lookup.py`). The rows are the
last axis, so that the inner loop reads one tree. `converters/ops/ml_forest.py` makes the tables.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops import loops
from jaxgraph.ops.axes import Axes, Shape
from jaxgraph.ops.lookup import order_key
from jaxgraph.ops.registry import Array, op

_TREES_A_STEP = 16
# XLA takes a loop of gathers for a small one, and would compile it for one thread.
_PARALLEL_LOOPS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_COMBINERS: dict[str, Any] = {
    "sum": (jnp.add, 0),
    "min": (jnp.fmin, np.nan),
    "max": (jnp.fmax, np.nan),
}


def _take(table: Array, indices: Array) -> Array:
    """Rows of the table, without `jnp.take`'s care for indices that cannot occur here."""
    offsets = tuple(range(indices.ndim, indices.ndim + table.ndim - 1))
    numbers = lax.GatherDimensionNumbers(offsets, (0,), (0,))
    return lax.gather(
        table, indices[..., None], numbers, (1, *table.shape[1:]), mode="promise_in_bounds"
    )


def _rows_last(*shapes: Shape, **_: object) -> Axes:
    return Axes([[None, "rows"]], [[None, "rows"]])


@op(axes=lambda *shapes: Axes([["rows", None]], [[None, "rows"]]))
def tree_keys(x: Array, features: Array, nan_keys: Array) -> Array:
    """[columns, rows]. A column is a feature's keys, with the highest or the lowest for a NaN."""
    columns = _take(x.T, features)
    return jnp.where(jnp.isnan(columns), nan_keys[:, None], order_key(jnp, columns))


@op(axes=_rows_last, cpu_options=_PARALLEL_LOOPS)
def walk_trees(
    keys: Array,
    thresholds: Array,
    links: Array,
    *,
    column_bits: int,
    tiers: tuple[tuple[int, int], ...],
) -> Array:
    """[trees, rows]: the node at which each row ends. All trees go down a level together.

    Node i is the root of tree i. A link is a node's low child, above the bits of its column. The
    high child is the next node, and a leaf is its own child. The deepest trees come first, and
    each tier, `(trees, levels)`, takes so many of them so much further.
    """
    rows = keys.shape[1]
    index = np.int32 if max(keys.size, len(links)) < 2**31 else np.int64
    flat, row = keys.ravel(), jnp.arange(rows, dtype=index)

    def descend(nodes: Array) -> Array:
        link = _take(links, nodes)
        column = (link & ((1 << column_bits) - 1)).astype(index)
        is_high = _take(flat, column * rows + row) > _take(thresholds, nodes)
        return (link >> column_bits).astype(index) + is_high

    def descend_twice(_: Array, nodes: Array) -> Array:
        # One level would need a copy of the state. Fused, two would repeat each other's gathers.
        return descend(lax.optimization_barrier(descend(nodes)))

    nodes, finished = lax.broadcasted_iota(index, (tiers[0][0], rows), 0), []
    for trees, levels in tiers if rows else ():
        finished.append(nodes[trees:])
        nodes = loops.fori_loop(0, (levels + 1) // 2, descend_twice, nodes[:trees])
    return jnp.concatenate([nodes, *reversed(finished)])


@op(axes=_rows_last)
def mask_trees(keys: Array, columns: Array, thresholds: Array, masks: Array) -> Array:
    """[trees, rows]: the leaf that each row reaches, in trees of up to 32 leaves.

    This is QuickScorer's method, whose reads are all contiguous. The tables are [branches, trees].
    A branch that goes high rules out the leaves in its mask, and the first leaf left is the one.
    Leaves are counted from low to high, with `branches + 1` for each tree.
    """
    branches, trees = columns.shape
    ruled_out = jnp.zeros((trees, keys.shape[1]), np.uint32)
    for i in range(branches):
        is_high = _take(keys, columns[i]) > thresholds[i][:, None]
        ruled_out |= jnp.where(is_high, masks[i][:, None], 0)
    leaf = lax.population_count(ruled_out & ~(ruled_out + 1)).astype(np.int32)
    return leaf + (branches + 1) * lax.broadcasted_iota(np.int32, leaf.shape, 0)


@op(axes=lambda *shapes, **_: Axes([[None, "rows"]], [["rows", None]]))
def combine_leaves(leaves: Array, weights: Array, groups: Array, *, reduction: str) -> Array:
    """[rows, groups * width], from weights of [leaves, width].

    Each column of `groups` lists the trees of one total, and -1 after them. The last leaf is
    empty. A minimum or maximum skips NaNs, which stand for no weight. Trees are added one by one,
    as in ONNX Runtime, because the rounding decides a tied vote.
    """
    combine, empty = _COMBINERS[reduction]
    steps = -(-len(groups) // _TREES_A_STEP)
    size = -(-len(groups) // steps)
    groups = jnp.pad(groups, ((0, steps * size - len(groups)), (0, 0)), constant_values=-1)
    groups = groups.reshape(steps, size, -1)
    rows, count, width = leaves.shape[1], groups.shape[-1], weights.shape[1]
    leaves = lax.optimization_barrier(leaves)  # or the search is fused into the gather
    reached = jnp.where(groups[..., None] < 0, len(weights) - 1, _take(leaves, groups.clip(0)))

    def add(total: Array, some: Array) -> tuple[Array, None]:
        for i in range(size):
            total = combine(total, _take(weights, some[i]))
        return total, None

    total, _ = loops.scan(add, jnp.full((count, rows, width), empty, weights.dtype), reached)
    return total.transpose(1, 0, 2).reshape(rows, count * width)
