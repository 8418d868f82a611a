import itertools
import re

import jax
import numpy as np
import pytest
from onnx import helper, numpy_helper

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.ops.ml import (
    EDGES,
    ML,
    MODES,
    TRANSFORMS,
    check_ml,
    features,
    forest,
    ml_node,
    together,
)
from tests.support import agree, assert_same, ops, oracle

X = features()
SMALL, DEEP = [3, 0, 6, 2], [5, 150, 0, 40, 9, 70]
REGRESSOR, CLASSIFIER = "TreeEnsembleRegressor", "TreeEnsembleClassifier"


def one(rng, tree):
    return {0: rng.normal()}


def every(rng, tree):
    return dict(enumerate(rng.uniform(0.01, 0.08, 3)))


def some(rng, tree):
    return {int(each): -rng.random() for each in rng.choice(3, 2)}


def boosted(rng, tree):
    return {tree % 3: rng.normal()}


@pytest.mark.parametrize(
    ("sizes", "modes", "dtype", "op"),
    [
        ([31, 0, 20, 7], MODES[:4], np.float32, "mask_trees"),
        ([4] * 20, MODES, np.float64, "mask_trees"),
        (DEEP, MODES, np.float32, "walk_trees"),
    ],
)
def test_every_mode_is_exact_on_subnormals_infinities_and_nans(sizes, modes, dtype, op):
    trees = forest("target", sizes, one, modes)
    assert op in ops(check_ml(REGRESSOR, X.astype(dtype), n_targets=1, **trees))


def test_integers_a_vector_no_rows_and_no_branches():
    trees = forest("target", [40], one)
    check_ml(
        CLASSIFIER,
        np.int64([[0, 1, 2, -2]]),
        classlabels_int64s=[4, 2, 9],
        **forest("class", SMALL, every),
    )
    vector, row = (ml_node(REGRESSOR, x, n_targets=1, **trees) for x in (X[0], X[:1]))
    assert_same(jaxgraph.load(vector[0]).run(vector[1]), oracle(*row))
    check_ml(REGRESSOR, X, n_targets=1, **forest("target", [0, 0], one))
    model, feed = ml_node(REGRESSOR, X[:0], n_targets=1, **trees)
    assert jaxgraph.load(model).run(feed)["out0"].shape == (0, 1)


def test_double_thresholds_are_not_rounded_to_the_features():
    """ONNX Runtime, given the same numbers as doubles, is the oracle."""
    trees = forest("target", DEEP, one)
    values = np.float64(trees.pop("nodes_values"))
    values *= np.random.default_rng(0).choice([1 - 1e-12, 1, 1 + 1e-12, 1e300], len(values))
    trees |= {"n_targets": 1, "nodes_values_as_tensor": numpy_helper.from_array(values)}
    model, feed = ml_node(REGRESSOR, X, **trees)
    expected = oracle(*ml_node(REGRESSOR, X.astype(np.float64), **trees))
    assert_same(jaxgraph.load(model).run(feed), expected)


def test_a_chain_of_equalities_with_one_true_child():
    """LightGBM's categories. The chain is deeper than a tree of masks may be."""
    count = 40
    nodes = {
        "treeids": [0] * (count + 2),
        "nodeids": list(range(count + 2)),
        "modes": ["BRANCH_EQ"] * count + ["LEAF"] * 2,
        "featureids": [0] * (count + 2),
        "values": [float(i * i % 97) for i in range(count + 2)],
        "truenodeids": [count + 1] * count + [0, 0],
        "falsenodeids": [*range(1, count + 1), 0, 0],
    }
    leaves = {
        "treeids": [0, 0],
        "nodeids": [count, count + 1],
        "ids": [0, 0],
        "weights": [1.0, 2.0],
    }
    trees = {f"nodes_{k}": v for k, v in nodes.items()} | {
        f"target_{k}": v for k, v in leaves.items()
    }
    x = np.float32([*np.arange(-1, 99, 0.5), np.nan])[:, None]
    program = check_ml(REGRESSOR, x, n_targets=1, **trees)
    (walk,) = (node for node in program.graph if node.op == "walk_trees")
    assert sum(levels for _, levels in walk.attrs["tiers"]) <= 8


def test_aggregates_and_transforms():
    cases = [(some, 3, each, "NONE") for each in ("AVERAGE", "MIN", "MAX")]
    cases += [(boosted, 4, "MAX", "SOFTMAX_ZERO"), (boosted, 3, "SUM", "SOFTMAX")]
    cases += [(every, 3, "SUM", each) for each in ("LOGISTIC", "PROBIT")]
    cases += [(one, 1, "MIN", each) for each in ("LOGISTIC", "SOFTMAX")]
    nodes = [
        ml_node(
            REGRESSOR,
            X,
            n_targets=targets,
            aggregate_function=function,
            post_transform=transform,
            base_values=[0.01, 0.02, 0.03, 0.0][:targets],
            **forest("target", SMALL, weigh),
        )
        for weigh, targets, function, transform in cases
    ]
    agree(*together(nodes), strict=True)


def test_a_class_without_a_weight_does_not_win():
    labels = {"classlabels_int64s": [7, 3, 5]}
    trees = forest("class", [5], some)
    nodes = [
        ml_node(CLASSIFIER, X, **labels, **trees, **base)
        for base in ({}, {"base_values": [0.0, 0.1, 0.0]})
    ]
    agree(*together(nodes), strict=True)


def test_a_tied_vote_falls_as_in_onnx_runtime():
    trees = forest("class", [1] * 100, lambda rng, _: {0: 0.01 * rng.integers(2)}, MODES[:1])
    scores = check_ml(CLASSIFIER, X, classlabels_int64s=[0, 1], **trees).run({"in0": X})["out1"]
    assert np.isclose(scores, 0.5).any()


BINARY = {
    "probability": lambda rng, _: {0: rng.random() / 2},
    "margin": one,
    "second": lambda rng, _: {1: rng.normal()},
    "both": lambda rng, _: {0: rng.normal(), 1: rng.normal()},
    "either": lambda rng, _: {int(rng.integers(2)): rng.normal()},
}


@pytest.mark.parametrize("weights", BINARY)
def test_two_classes(weights):
    trees = forest("class", [3, 2], BINARY[weights], MODES[:1]) | {"classlabels_int64s": [0, 1]}
    bases = [{}, {"base_values": [0.1]}, {"base_values": [0.1, -0.2]}]
    if weights == "either":  # with one base value, ONNX Runtime leaves some scores unwritten
        del bases[1]
    nodes = [
        ml_node(CLASSIFIER, X, post_transform=transform, **trees, **base)
        for base, transform in itertools.product(bases, TRANSFORMS[:3])
    ]
    agree(*together(nodes), strict=True)


def with_sets(dtype=np.float64, **changes):
    """Two trees, which share a branch."""
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 6, 1, 2])),
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_splits": numpy_helper.from_array(np.array([0, 0, 1, 1e-45], dtype)),
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 2],
        "nodes_falseleafs": [0, 1, 1, 0],
        "nodes_missing_value_tracks_true": [1, 0, 1, 0],
        "membership_values": numpy_helper.from_array(
            np.array([1, 2, 40, np.nan, 0, 2, np.nan], dtype)
        ),
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": numpy_helper.from_array(np.array([1, 2, 4, 8, 16], dtype)),
    }
    return ml_node("TreeEnsemble", np.round(X).astype(dtype), version=5, **attributes | changes)


def test_membership():
    """ONNX Runtime swaps the specification's numbers for SOFTMAX and LOGISTIC."""
    (model, feed), theirs = (
        together([with_sets(aggregate_function=i, post_transform=x) for i, x in enumerate(order)])
        for order in ([0, 1, 2, 3], [0, 2, 1, 3])
    )
    assert_same(jaxgraph.load(model).run(feed, strict=True), oracle(*theirs))


def deep_classifier(**labels):
    return ml_node(CLASSIFIER, X, **labels, **forest("class", [400, 5], every, MODES[:4]))


def test_the_batch_keeps_its_bucket_and_large_tables_are_weights():
    model, _ = together(
        [
            deep_classifier(classlabels_int64s=[4, 2, 9]),
            ml_node(REGRESSOR, X, n_targets=3, **forest("target", SMALL, boosted)),
        ]
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    agree_in_buckets(model, [{"in0": X[:rows]} for rows in (5, 2, 16)], {"rows": [16]})
    graph = jaxgraph.load(model).compile({"in0": X}).graph
    assert max(node.output.type.size for node in graph if node.op == "literal") <= 1024


def test_only_text_labels_and_maps_are_left_to_the_host():
    model, feed = deep_classifier(classlabels_strings=["x", "y", "é"])
    zipped = helper.make_node(
        "ZipMap", ["out1"], ["maps"], "zip", domain=ML, classlabels_strings=["x", "y", "é"]
    )
    model.graph.node.append(zipped)
    model.graph.output[1].name = "maps"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    loaded = jaxgraph.load(model)
    with pytest.warns(jaxgraph.PerformanceWarning) as caught:
        for rows in (7, 5):
            feed = {"in0": X[:rows]}
            assert_same(loaded.run(feed), oracle(model, feed))
    assert set(re.findall(r"node '(.*?)'", " ".join(str(each.message) for each in caught))) == {
        "node/labels",
        "zip",
    }
    assert any("node/scores" in each.nodes for each in loaded.compile(feed).kernels())


def test_the_ways_out():
    model, feed = deep_classifier(classlabels_int64s=[4, 2, 9])
    expected, loaded = oracle(model, feed), jaxgraph.load(model)
    assert_same(oracle(loaded.compile(feed).to_onnx(), feed), expected)
    fn, params = loaded.to_jax()
    total, gradient = jax.jit(jax.value_and_grad(lambda x: fn(params, {"in0": x})["out1"].sum()))(X)
    assert not gradient.any() and total == pytest.approx(expected["out1"].sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [9, 0, 0]}, "has the node 9, which the tree 0 lacks"),
        ({"target_treeids": [0, 5]}, "which the tree 5 lacks"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes with the id 1"),
        ({"nodes_values": [1.0]}, "nodes_values has 1 entries, but must have 3"),
        ({"nodes_featureids": [4, 0, 0]}, "reads the feature 4"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "not 'BRANCH'"),
        ({"target_ids": [0, 1]}, "has 1, which is out of range"),
        ({"base_values": [1.0, 2.0]}, "base_values has 2"),
        ({"n_targets": 0}, "at least one target"),
        ({"aggregate_function": "MEDIAN"}, "aggregate_function must be"),
        ({"post_transform": "TANH"}, "post_transform must be"),
    ],
)
def test_a_malformed_forest_is_refused(change, complaint):
    model, feed = ml_node(REGRESSOR, X, **forest("target", [1], one) | {"n_targets": 1} | change)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tree_roots": [4]}, "tree_roots has 4"),
        ({"nodes_truenodeids": [1, 0, 5, 4]}, "nodes_truenodeids has 5"),
        ({"nodes_falsenodeids": [2, 1, 3, 3]}, "cycle"),
        ({"membership_values": numpy_helper.from_array(EDGES)}, "1 sets for 2"),
        ({"post_transform": 5}, "post_transform has 5"),
    ],
)
def test_a_malformed_tree_ensemble_is_refused(change, complaint):
    model, feed = with_sets(**change)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
