"""Turns an ensemble of decision trees into the tables of `ops/trees.py`."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgraph.converters.ops.ml_parts import keys_around
from jaxgraph.errors import Error

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)  # TreeEnsemble's numbers, and one more
_MASK_BITS = 32
_TIERS = 4


@dataclass(frozen=True)
class Forest:
    """An ensemble as ONNX describes it. Nodes go by position, and may have several parents."""

    roots: np.ndarray
    modes: np.ndarray  # this and the next five have an entry for each node
    features: np.ndarray
    values: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    nan_is_true: np.ndarray
    sets: Mapping[int, np.ndarray]  # of the MEMBER nodes
    leaves: np.ndarray  # this and the next two have an entry for each weight
    targets: np.ndarray
    weights: np.ndarray


class Branches(NamedTuple):
    """Nodes that go high if `key > threshold`. A forest's nodes keep their positions."""

    features: np.ndarray  # -1 for a leaf
    thresholds: np.ndarray
    nan_is_high: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Layout:
    """The op that finds the leaves, with what it and `tree_keys` take."""

    op: str
    tables: dict[str, np.ndarray]
    attrs: dict[str, object]
    features: np.ndarray
    nan_keys: np.ndarray
    nodes: np.ndarray  # for each number that the op can give, the forest's node
    places: np.ndarray  # for each tree, its row in the op's result
    lowest: np.ndarray  # for each tree, the lowest target that it has a weight for
    is_one_target_a_tree: bool


def lay_out(forest: Forest, dtype: np.dtype) -> Layout:
    """For features of this type."""
    is_branch = forest.modes != LEAF
    if (forest.features[is_branch] < 0).any():
        raise Error(f"the feature id {forest.features[is_branch].min()} is negative")
    _bottom_up(is_branch, forest.if_true, forest.if_false)  # nothing below ends on a cycle
    branches = _as_branches(forest, dtype)
    is_branch, roots = branches.features >= 0, forest.roots
    count, none = len(is_branch), np.iinfo(np.int64).max
    depths, paths = np.zeros(count, np.int64), np.ones(count, np.int64)
    lowest, highest = np.full(count, none), np.full(count, -1)
    np.minimum.at(lowest, forest.leaves, forest.targets)
    np.maximum.at(highest, forest.leaves, forest.targets)
    for depth, level in enumerate(_bottom_up(is_branch, branches.low, branches.high), 1):
        low, high = branches.low[level], branches.high[level]
        depths[level], paths[level] = depth, np.minimum(paths[low] + paths[high], _MASK_BITS + 1)
        lowest[level] = np.minimum(lowest[low], lowest[high])
        highest[level] = np.maximum(highest[low], highest[high])

    features, ranks = np.unique(branches.features[is_branch], return_inverse=True)
    kinds, used = np.unique(2 * ranks + branches.nan_is_high[is_branch], return_inverse=True)
    columns, limits = np.zeros(count, np.int64), np.iinfo(branches.thresholds.dtype)
    columns[is_branch] = used
    nan_keys = np.where(kinds % 2, limits.max, limits.min).astype(limits.dtype)
    attrs: dict[str, object] = {}
    if paths[roots].max() <= _MASK_BITS:
        op, order = "mask_trees", np.arange(len(roots))
        tables, nodes = _masks(branches, columns, roots, paths)
    else:
        op, order = "walk_trees", np.argsort(-depths[roots], kind="stable")
        bits = (len(kinds) - 1).bit_length()
        tables, nodes = _links(branches, columns, roots[order], bits)
        attrs = {"column_bits": bits, "tiers": _tiers(depths[roots[order]])}
    return Layout(
        op,
        tables,
        attrs,
        features[kinds // 2],
        nan_keys,
        nodes,
        np.argsort(order),
        np.where(highest[roots] < 0, 0, lowest[roots]),
        bool((highest[roots] <= lowest[roots]).all()),
    )


def _bottom_up(is_branch: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    """The branches by their height, from those above two leaves on."""
    parents = np.flatnonzero(is_branch)
    children = np.concatenate([low[parents], high[parents]])
    parents = np.tile(parents, 2)[np.argsort(children, kind="stable")]
    counts = np.bincount(children, minlength=len(is_branch))
    ends, waiting = np.cumsum(counts), 2 * is_branch
    level, levels = np.flatnonzero(~is_branch), []
    while len(level):
        sizes = counts[level]
        edges = np.repeat(ends[level] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        above, times = np.unique(parents[edges], return_counts=True)
        waiting[above] -= times
        levels.append(level := above[waiting[above] == 0])
    if waiting.any():
        raise Error(f"a tree has a cycle, at or below the node at position {waiting.argmax()}")
    return levels[:-1]


def _as_branches(forest: Forest, dtype: np.dtype) -> Branches:
    modes = forest.modes
    below, above = keys_around(forest.values, dtype)
    limits, is_true_high = np.iinfo(below.dtype), (modes == GT) | (modes == GTE)
    thresholds = np.where((modes == LT) | (modes == GTE), above - 1, below)
    # No number passes a comparison with NaN.
    never = np.where(is_true_high, limits.max - 1, limits.min).astype(below.dtype)
    thresholds = np.where(np.isnan(forest.values), never, thresholds)
    branches = Branches(
        np.where(modes == LEAF, -1, forest.features),
        np.where(modes == LEAF, limits.max, thresholds),
        forest.nan_is_true == is_true_high,
        np.where(is_true_high, forest.if_false, forest.if_true),
        np.where(is_true_high, forest.if_true, forest.if_false),
    )
    return _with_searches(forest, branches, dtype)


def _with_searches(forest: Forest, branches: Branches, dtype: np.dtype) -> Branches:
    """Each test for equality or membership becomes a binary search, with new nodes at the end."""
    modes, if_true, if_false = forest.modes, forest.if_true, forest.if_false
    tests = np.flatnonzero((modes == EQ) | (modes == NEQ) | (modes == MEMBER))
    if not len(tests):
        return branches
    # Exporters write a set as a chain of EQ nodes with one true child.
    is_branch, equal = modes != LEAF, np.flatnonzero(modes == EQ)
    entries = np.concatenate([forest.roots, if_true[is_branch], if_false[is_branch]])
    later, is_chained = if_false[equal], np.zeros(len(modes), bool)
    is_chained[later] = (
        (modes[later] == EQ)
        & (np.bincount(entries, minlength=len(modes))[later] == 1)
        & (forest.features[later] == forest.features[equal])
        & (if_true[later] == if_true[equal])
    )
    nan_key, added = int(np.iinfo(branches.thresholds.dtype).max), list[tuple[int, ...]]()

    def search(feature: int, bounds: list[int], ends: tuple[int, int]) -> int:
        """The node that leads to `ends[1]` if the key exceeds an odd number of the bounds."""
        if not bounds:
            return ends[0]
        half = len(bounds) // 2
        low = search(feature, bounds[:half], ends)
        high = search(feature, bounds[half + 1 :], ends if half % 2 else (ends[1], ends[0]))
        added.append((feature, bounds[half], True, low, high))
        return len(modes) + len(added) - 1

    for node in tests[~is_chained[tests]].tolist():
        chain = [node]
        while is_chained[if_false[chain[-1]]]:
            chain.append(if_false[chain[-1]])
        members = forest.sets.get(node, forest.values[chain])
        below, above = keys_around(members[~np.isnan(members)], dtype)
        keys = set(below[below == above].tolist())
        if modes[node] != NEQ and forest.nan_is_true[chain].any():
            keys.add(nan_key)
        bounds = sorted(keys ^ {key - 1 for key in keys})
        bounds = bounds[: bisect.bisect_left(bounds, nan_key)] or [nan_key]
        outside, inside = int(if_false[chain[-1]]), int(if_true[node])
        ends = (inside, outside) if modes[node] == NEQ else (outside, inside)
        search(int(forest.features[node]), bounds, ends)
        for field, value in zip(branches, added.pop(), strict=True):
            field[node] = value
    new = np.array(added, np.int64).reshape(-1, len(branches)).T
    pairs = zip(branches, new, strict=True)
    return Branches(*(np.concatenate([old, more.astype(old.dtype)]) for old, more in pairs))


def _masks(
    branches: Branches, columns: np.ndarray, roots: np.ndarray, paths: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A branch's place in its tree is that of the last leaf below its low child."""
    width = int(paths[roots].max())
    leaves = np.zeros((len(roots), width), np.int64)
    tests, masks = (np.zeros((width - 1, len(roots)), each) for each in (np.int64, np.uint32))
    nodes, trees, firsts = roots, np.arange(len(roots)), np.zeros(len(roots), np.int64)
    while len(nodes):
        is_leaf = branches.features[nodes] < 0
        leaves[trees[is_leaf], firsts[is_leaf]] = nodes[is_leaf]
        nodes, trees, firsts = nodes[~is_leaf], trees[~is_leaf], firsts[~is_leaf]
        middles = firsts + paths[branches.low[nodes]]
        tests[middles - 1, trees], masks[middles - 1, trees] = nodes, (1 << middles) - (1 << firsts)
        nodes = np.concatenate([branches.low[nodes], branches.high[nodes]])
        trees, firsts = np.tile(trees, 2), np.concatenate([firsts, middles])
    tables = {"columns": columns[tests].astype(np.int32), "thresholds": branches.thresholds[tests]}
    return tables | {"masks": masks}, leaves.ravel()


def _links(
    branches: Branches, columns: np.ndarray, roots: np.ndarray, bits: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The roots, and then each branch's two children. A shared child is there for each parent."""
    is_branch = branches.features >= 0
    children = np.stack([branches.low[is_branch], branches.high[is_branch]], 1)
    nodes = np.concatenate([roots, children.ravel()])
    low = len(roots) + 2 * (np.cumsum(is_branch) - 1)
    links = np.where(is_branch[nodes], low[nodes], np.arange(len(nodes))) << bits | columns[nodes]
    dtype = np.uint32 if len(nodes) << bits <= 2**32 else np.uint64
    return {"thresholds": branches.thresholds[nodes], "links": links.astype(dtype)}, nodes


def _tiers(depths: np.ndarray) -> list[tuple[int, int]]:
    """From descending depths. The shallowest quarter of the trees stops first, and so on."""
    even = depths + depths % 2  # the op takes two levels at a time
    stops = sorted({int(even[len(even) * i // _TIERS]) for i in range(_TIERS)})
    starts = [0, *stops[:-1]]
    counts = [len(even), *(int((even > start).sum()) for start in starts[1:])]
    return [(count, stop - start) for count, start, stop in zip(counts, starts, stops, strict=True)]
