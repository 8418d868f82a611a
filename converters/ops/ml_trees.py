"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.ml_forest import LEAF, MEMBER, Forest, Layout, lay_out
from jaxgraph.converters.ops.ml_parts import (
    ML,
    TRANSFORMS,
    Attributes,
    as_rows,
    both_classes,
    classifier,
    column,
    first_largest,
    numbers,
    table,
    transformed,
)
from jaxgraph.converters.ops.shape import require_choice
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in TreeEnsemble's order
_MODES = {f"BRANCH_{x}": i for i, x in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_MODES["LEAF"] = LEAF

# A model is imported for each signature, and a large forest takes seconds to lay out.
_laid_out: weakref.WeakKeyDictionary[SourceNode, dict[np.dtype, tuple[Forest, Layout]]]
_laid_out = weakref.WeakKeyDictionary()


def _require_below(name: str, ids: np.ndarray, count: Any) -> None:
    if (is_wrong := (ids < 0) | (ids >= count)).any():
        raise Error(f"{name} has {ids[is_wrong][0]}, which is out of range")


def _nan_is_true(attrs: Attributes, count: int) -> np.ndarray:
    flags = numbers(attrs, "nodes_missing_value_tracks_true", np.int64, 0, count)
    return flags != 0 if len(flags) else np.zeros(count, bool)


def _read_by_ids(attrs: Attributes, prefix: str) -> Forest:
    """The older ops name a node by its tree's id and its own. A tree's first node is its root."""
    trees = numbers(attrs, "nodes_treeids", np.int64)
    count, names = len(trees), attrs.get("nodes_modes", ())
    if not count:
        raise Error("it has no trees")
    if unknown := set(names) - _MODES.keys():
        raise Error(f"nodes_modes must be among {', '.join(_MODES)}, not {min(unknown)!r}")
    modes = numbers({"nodes_modes": [_MODES[x] for x in names]}, "nodes_modes", np.int64, count)
    ids, features, if_true, if_false = (
        numbers(attrs, f"nodes_{name}", np.int64, count)
        for name in ("nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    (tree_ids, roots), node_ids = np.unique(trees, return_index=True), np.unique(ids)

    def code(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(tree_ids, trees) * len(node_ids) + np.searchsorted(node_ids, ids)

    codes, positions = np.unique(code(trees, ids), return_index=True)
    if len(codes) < count:
        again = np.setdiff1d(np.arange(count), positions)[0]
        raise Error(f"the tree {trees[again]} has two nodes with the id {ids[again]}")

    def find(name: str, in_trees: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        found = positions[np.searchsorted(codes, code(in_trees, wanted)).clip(max=count - 1)]
        if (is_absent := (trees[found] != in_trees) | (ids[found] != wanted)).any():
            at = is_absent.argmax()
            raise Error(f"{name} has the node {wanted[at]}, which the tree {in_trees[at]} lacks")
        return found

    owners = numbers(attrs, f"{prefix}_treeids", np.int64)
    leaves, targets = (
        numbers(attrs, f"{prefix}_{name}", np.int64, len(owners)) for name in ("nodeids", "ids")
    )
    weights = numbers(attrs, f"{prefix}_weights", np.float64, len(owners))
    leaves = find(f"{prefix}_nodeids", owners, leaves)
    counts = modes[leaves] == LEAF  # old exporters also gave weights to branches
    return Forest(
        np.sort(roots),
        modes,
        features,
        numbers(attrs, "nodes_values", np.float64, count),
        find("nodes_truenodeids", trees, np.where(modes == LEAF, ids, if_true)),
        find("nodes_falsenodeids", trees, np.where(modes == LEAF, ids, if_false)),
        _nan_is_true(attrs, count),
        {},
        leaves[counts],
        targets[counts],
        weights[counts],
    )


def _read_by_position(attrs: Attributes) -> Forest:
    """TreeEnsemble lists its leaves apart. Here they follow the branches."""
    modes, targets = (numbers(attrs, x, np.int64) for x in ("nodes_modes", "leaf_targetids"))
    count, leaves = len(modes), len(targets)
    _require_below("nodes_modes", modes, LEAF)
    roots = numbers(attrs, "tree_roots", np.int64)
    _require_below("tree_roots", roots, count)
    if not len(roots):
        raise Error("it has no trees")

    def children(side: str) -> np.ndarray:
        ids = numbers(attrs, f"nodes_{side}nodeids", np.int64, count)
        is_leaf = numbers(attrs, f"nodes_{side}leafs", np.int64, count) != 0
        _require_below(f"nodes_{side}nodeids", ids, np.where(is_leaf, leaves, count))
        return np.pad(ids + count * is_leaf, (0, leaves))

    members, tests = (
        numbers(attrs, "membership_values", np.float64),
        np.flatnonzero(modes == MEMBER),
    )
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    sets = sets if len(sets[-1]) else sets[:-1]
    if len(sets) != len(tests):
        raise Error(f"membership_values has {len(sets)} sets for {len(tests)} BRANCH_MEMBER nodes")
    return Forest(
        roots,
        np.pad(modes, (0, leaves), constant_values=LEAF),
        np.pad(numbers(attrs, "nodes_featureids", np.int64, count), (0, leaves)),
        np.pad(numbers(attrs, "nodes_splits", np.float64, count), (0, leaves)),
        children("true"),
        children("false"),
        np.pad(_nan_is_true(attrs, count), (0, leaves)),
        dict(zip(tests.tolist(), sets, strict=True)),
        count + np.arange(leaves),
        targets,
        numbers(attrs, "leaf_weights", np.float64, leaves),
    )


class _Ensemble:
    """Finds the leaves that the rows reach, and totals what those hold for each target."""

    def __init__(self, c: Context, x: Value, targets: int, read: Callable[[], Forest]) -> None:
        c.require(targets > 0, f"it must have at least one target, not {targets}")
        c.require_room("its result", (x.shape[0], targets), np.float32)
        self.c, self.targets = c, targets
        self.dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
        # Integers are compared as float32, as in ONNX Runtime.
        x = x if x.type.is_float else c.cast(x, to=np.float32)
        known = _laid_out.setdefault(c.source, {})
        if x.dtype not in known:
            known[x.dtype] = (forest := read()), lay_out(forest, x.dtype)
        self.forest, self.layout = forest, layout = known[x.dtype]
        _require_below("the list of target or class ids", forest.targets, targets)
        last, width = int(layout.features.max(initial=-1)), int(x.shape[1])
        c.require(last < width, f"it reads the feature {last}, but its input has {width}")
        if last < 0:  # each tree is one leaf
            firsts = np.arange(len(forest.roots), dtype=np.int32)[:, None]
            self.leaves = c.broadcast(table(c, "leaves", firsts), shape=(len(firsts), x.shape[0]))
            return
        features = table(c, "features", layout.features)
        keys = c.tree_keys(x, features, table(c, "nan_keys", layout.nan_keys))
        tables = [table(c, role, content) for role, content in layout.tables.items()]
        self.leaves = c.emit(layout.op, keys, *tables, **layout.attrs)

    def total(self, weights: np.ndarray, reduction: str = "sum") -> Value:
        """[rows, targets], from a number for each of the forest's weights."""
        c, forest, layout = self.c, self.forest, self.layout
        # Boosting gives each class its own trees, and a random forest each leaf all classes.
        width = 1 if layout.is_one_target_a_tree else self.targets
        shape = max(len(forest.modes), int(layout.nodes.max()) + 1) + 1, width
        c.require_room("the table of its leaves", shape, self.dtype)
        held = np.full(shape, 0 if reduction == "sum" else np.nan, self.dtype)
        combine = {"sum": np.add, "min": np.fmin, "max": np.fmax}[reduction]
        with np.errstate(all="ignore"):
            combine.at(held, (forest.leaves, forest.targets % width), weights.astype(self.dtype))
        by_leaf = table(c, "weights", held[np.append(layout.nodes, -1)])
        total = c.combine_leaves(self.leaves, by_leaf, self._groups(width), reduction=reduction)
        return total if reduction == "sum" else c.where(c.is_nan(total), 0, total)

    def _groups(self, width: int) -> Value:
        group = self.layout.lowest // width
        order = np.argsort(group, kind="stable")
        group = group[order]
        rank = np.arange(len(group)) - np.searchsorted(group, group)
        shape = int(rank.max()) + 1, self.targets // width
        self.c.require_room("the table of its trees", shape, np.int32)
        groups = np.full(shape, -1, np.int32)
        groups[rank, group] = self.layout.places[order]
        return table(self.c, "groups", groups)

    def aggregate(self, function: str) -> Value:
        require_choice(self.c, "aggregate_function", function, _AGGREGATES)
        if function != "AVERAGE":
            return self.total(self.forest.weights, function.lower())
        return self.c.div(self.total(self.forest.weights), len(self.forest.roots))

    def has_weight(self) -> Value | bool:
        """[rows, targets]: whether a row's leaves have any weight for a target."""
        if self._is_always_weighted().all():
            return True
        return self.c.greater(self.total(np.ones(len(self.forest.weights))), 0)

    def has_weight_for(self, target: int) -> Value | bool:
        if self._is_always_weighted()[target] or target not in self.forest.targets:
            return target in self.forest.targets
        return column(
            self.c, self.c.greater(self.total(np.ones(len(self.forest.weights))), 0), target
        )

    def _is_always_weighted(self) -> np.ndarray:
        """For each target, whether that is plain without looking at a row."""
        forest, leaves = self.forest, np.count_nonzero(self.forest.modes == LEAF)
        pairs = np.sort(forest.leaves * self.targets + forest.targets)
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        counts = np.bincount(pairs % self.targets, minlength=self.targets)
        if self.layout.is_one_target_a_tree and len(pairs) == leaves:
            return np.isin(np.arange(self.targets), self.layout.lowest)
        return counts == leaves


@converts("TreeEnsemble", domain=ML)
def tree_ensemble(
    c: Context, x: Value, *, aggregate_function: int, post_transform: int, **attrs: Any
) -> Value:
    _require_below("aggregate_function", np.array([aggregate_function]), len(_AGGREGATES))
    _require_below("post_transform", np.array([post_transform]), len(TRANSFORMS))
    trees = _Ensemble(c, as_rows(c, x), attrs.get("n_targets", 0), lambda: _read_by_position(attrs))
    scores = trees.aggregate(_AGGREGATES[aggregate_function])
    return c.as_type(transformed(c, scores, TRANSFORMS[post_transform]), x.dtype)


@converts("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    c: Context, x: Value, *, aggregate_function: str, post_transform: str, **attrs: Any
) -> Value:
    targets = attrs.get("n_targets", 0)
    trees = _Ensemble(c, as_rows(c, x), targets, lambda: _read_by_ids(attrs, "target"))
    scores = trees.aggregate(aggregate_function)
    if len(base := numbers(attrs, "base_values", trees.dtype, 0, targets)):
        # ONNX Runtime gives 0 for one of several targets that has no weight.
        based = c.add(scores, table(c, "base_values", base))
        scores = _either(c, targets == 1 or trees.has_weight(), based, 0)
    return c.as_type(transformed(c, scores, post_transform), np.float32)


@classifier("TreeEnsembleClassifier", "classlabels_int64s")
def tree_ensemble_classifier(
    c: Context, x: Value, classes: int, attrs: Attributes
) -> tuple[Value, Value]:
    trees = _Ensemble(c, x, classes, lambda: _read_by_ids(attrs, "class"))
    scores, transform = trees.aggregate("SUM"), attrs["post_transform"]
    base = numbers(attrs, "base_values", trees.dtype, 0, classes, 1 if classes == 2 else 0)
    if classes == 2:
        return _of_two_classes(c, trees, scores, base, transform)
    if len(base):
        candidates = scores = c.add(scores, table(c, "base_values", base))
    else:  # a class without a weight does not win, even over negative scores
        candidates = _either(c, trees.has_weight(), scores, -np.inf)
    return first_largest(c, candidates), transformed(c, scores, transform)


def _of_two_classes(
    c: Context, trees: _Ensemble, scores: Value, base: np.ndarray, transform: str
) -> tuple[Value, Value]:
    """ONNX Runtime's cases. Exporters weight only class 0, with what is the score of class 1."""
    weighted = np.unique(trees.forest.targets).tolist()
    is_probability = len(weighted) == 1 and bool((trees.forest.weights >= 0).all())
    has_first, has_second = (trees.has_weight_for(each) for each in (0, 1))
    total, second = column(c, scores, 0), column(c, scores, 1)
    first = _either(c, has_first, c.add(total, base[0]), 0) if len(base) else total
    if len(base) == 2:
        second = c.add(total, base[1])
        alone = transformed(
            c, c.concat(first, c.full(first.shape, 0, first.dtype), axis=1), transform
        )
        paired = c.concat(_either(c, has_first, c.neg(second), 0), second, axis=1)
    else:
        alone = both_classes(c, first, transform, is_probability=is_probability)
        paired = c.concat(first, second, axis=1)
    deciding = _either(c, has_second, second, first)
    scores = _either(c, has_second, transformed(c, paired, transform), alone)
    return c.greater(deciding, 0.5 if is_probability else 0), scores


def _either(c: Context, condition: Value | bool, value: Value, other: Value | float) -> Value:
    if isinstance(condition, Value):
        return c.where(condition, value, other)
    if condition:
        return value
    return other if isinstance(other, Value) else c.full(value.shape, other, value.dtype)
