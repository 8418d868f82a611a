"""Linear models, support vector machines, and the ops that prepare their features."""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.ops.ml import EDGES, TRANSFORMS, check_ml, features, ml_node, together
from tests.support import Fixed, agree, assert_same, floats, ints, oracle

X = floats(20, 4)


def numbers(count, seed=0):
    return floats(count, seed=seed).tolist()


def linear(op_type, count, **attributes):
    return ml_node(
        op_type, X, coefficients=numbers(4 * count), intercepts=numbers(count), **attributes
    )


def machine(counts, kernel="RBF", *, platt=False, x=X, **attributes):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    if platt:
        attributes |= {"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)}
    attributes = {
        "classlabels_ints": [7, 3, 5, 1][:classes],
        "vectors_per_class": counts,
        "support_vectors": (floats(4 * vectors) + x.mean().round()).tolist(),
        "coefficients": numbers((classes - 1) * vectors),
        "rho": (floats(pairs) / 8).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.25, 0.5, 3.0],
    } | attributes
    return ml_node("SVMClassifier", x, **attributes)


@pytest.mark.parametrize("count", [1, 3])
def test_linear_models(count):
    labels = {"classlabels_ints": [7, 3, 5][: max(count, 2)]}
    nodes = [
        linear("LinearRegressor", count, targets=count, post_transform=x) for x in TRANSFORMS[:4]
    ]
    nodes += [linear("LinearClassifier", count, post_transform=x, **labels) for x in TRANSFORMS[:4]]
    agree(*together(nodes), strict=True)


def test_support_vector_classifiers():
    nodes = [machine([2, 3, 1, 2], kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")]
    nodes += [machine([2, 3], post_transform=each) for each in TRANSFORMS[:3]]
    nodes += [machine(counts, platt=True) for counts in ([2, 3], [2, 1, 3, 2])]
    nodes += [
        ml_node(
            "SVMClassifier",
            X,
            coefficients=numbers(4 * len(x)),
            rho=[0.5],
            classlabels_ints=x,
            kernel_params=[0.0] * 3,
        )
        for x in ([7, 3], [7, 3, 5])
    ]
    agree(*together(nodes), strict=True)


def test_distances_do_not_cancel_far_from_the_origin():
    agree(*machine([2, 3], x=X + 1000), strict=True)


def test_support_vector_regressors():
    shared = {"rho": [0.25], "kernel_params": [0.25, 0.5, 2.0], "coefficients": numbers(4)}
    vectors = {"n_supports": 4, "support_vectors": numbers(16)}
    cases = [{}, {"post_transform": "LOGISTIC"}, vectors | {"kernel_type": "POLY"}]
    cases += [vectors | {"kernel_type": "RBF", "one_class": each} for each in (0, 1)]
    agree(*together([ml_node("SVMRegressor", X, **shared, **each) for each in cases]), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scaling_keeps_every_bit_and_norms_spare_zeros(dtype):
    x = np.concatenate([X * 9, np.zeros((1, 4))]).astype(dtype)
    for count in (1, 4):
        agree(*ml_node("Scaler", x, offset=numbers(count), scale=numbers(count, 1)), 0, strict=True)
    agree(*together([ml_node("Normalizer", x, norm=x_) for x_ in ("MAX", "L1", "L2")]), strict=True)


def test_comparisons_are_exact():
    x = features(30)
    fills = {"imputed_value_floats": numbers(4)}
    nodes = [ml_node("Imputer", x, replaced_value_float=each, **fills) for each in (np.nan, 0.0)]
    keys = {"keys_floats": EDGES[4:].tolist(), "values_int64s": list(range(8))}
    agree(*together([*nodes, ml_node("LabelEncoder", x, version=4, **keys)][::-1]), 0, strict=True)
    agree(
        *together([ml_node("Binarizer", EDGES[:-1], threshold=t) for t in (0.0, 1.0)]), strict=True
    )
    check_ml("Imputer", ints(1, -1, 2)[None], imputed_value_int64s=[9], replaced_value_int64=-1)


@pytest.mark.parametrize("version", [2, 4])
def test_a_repeated_key(version):
    pairs = {"keys_int64s": [5, 2**40, -3, 5], "values_floats": numbers(4), "default_float": 7.0}
    check_ml("LabelEncoder", ints(5, 2**40, 2**40 + 1, -3, -4), version=version, **pairs)


def test_one_hot_and_the_moves():
    check_ml("OneHotEncoder", np.float32([[4, 1.5], [-2, np.nan]]), cats_int64s=[4, -2, 0, 1])
    check_ml("ArrayFeatureExtractor", X, Fixed(ints(3, 0)[None]))
    check_ml("ArrayFeatureExtractor", ints(7, 8, 9), ints(2, 2, 0, 1))
    check_ml("FeatureVectorizer", X, X[:, :2], X.reshape(20, 2, 2), inputdimensions=[3, 4, 4])


def test_buckets_and_the_ways_out():
    nodes = [machine([2, 1, 2], platt=True), linear("LinearClassifier", 2, classlabels_ints=[0, 1])]
    nodes += [
        ml_node("Scaler", X, offset=numbers(4, 1), scale=numbers(4)),
        ml_node("Normalizer", X),
    ]
    nodes += [ml_node("OneHotEncoder", X, cats_int64s=[*range(-4, 5)], zeros=0)]
    model, feed = together([*nodes, ml_node("FeatureVectorizer", X, inputdimensions=[5])])
    expected, loaded = oracle(model, feed), jaxgraph.load(model)
    assert_same(oracle(loaded.compile(feed).to_onnx(), feed), expected)
    fn, params = loaded.to_jax()
    first = jax.jit(jax.value_and_grad(lambda x: fn(params, {"in0": x})["out1"][:, 0].sum()))
    total, gradient = first(X)
    assert total == pytest.approx(expected["out1"][:, 0].sum(), rel=1e-5)
    assert np.isfinite(gradient).all() and gradient.any()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    agree_in_buckets(model, [{"in0": X[:rows]} for rows in (5, 8)], {"rows": [8]})


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (linear("LinearRegressor", 3, targets=2), "coefficients has 12 entries, but must have 8"),
        (linear("LinearClassifier", 3), "either classlabels_ints or classlabels_strings"),
        (machine([2, 3], rho=[1.0, 2.0]), "rho has 2"),
        (machine([2, 3], vectors_per_class=[6, -1]), "negative count"),
        (machine([2, 3], "CUBIC"), "kernel_type must be"),
        (ml_node("Scaler", X, offset=[1.0, 2.0], scale=[1.0]), "offset has 2"),
        (ml_node("Imputer", X, imputed_value_int64s=[1]), "imputed_value_floats has 0"),
        (
            ml_node("OneHotEncoder", ints(1, 2), cats_int64s=[1], zeros=0),
            "none of the 1 categories",
        ),
        (ml_node("ArrayFeatureExtractor", X, ints(-1)), "the index -1 is out of range"),
        (ml_node("LabelEncoder", X, keys_int64s=[1], values_int64s=[1]), "its keys are int64"),
    ],
)
def test_malformed_nodes_are_refused(node, complaint):
    model, feed = node
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
