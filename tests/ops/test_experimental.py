"""The ops that ONNX has dropped, and MeanVarianceNormalization before its opset 9."""

import numpy as np
import onnx
import onnx.compose
import pytest

from tests.ops.checks import check_refused, fixed
from tests.support import agree, assert_same, floats, ints, one_node, oracle, parse

X = floats(2, 3, 4, 5)
MVN = "MeanVarianceNormalization"
NODES = [
    ("Affine", [X], {"alpha": 0.3, "beta": -2.0}),
    ("Affine", [X], {}),
    ("Scale", [X], {"scale": -1.5}),
    ("ImageScaler", [X], {"bias": [1.0, -2.0, 0.1]}),
    ("ScaledTanh", [X], {"alpha": 1.7, "beta": 0.6}),
    ("ParametricSoftplus", [X], {"alpha": 0.2, "beta": -5.0}),
    ("ParametricSoftplus", [np.float32([-100, 100])], {"alpha": 2.0, "beta": 3.0}),
    ("Crop", [X], {"border": [1, 0, 2, 1]}),
    ("Crop", [X], {"border": [1, 2, 9, 9], "scale": [2, 3]}),
    ("Crop", [X], {"border": [3, 0, 2, 0]}),
    ("DynamicSlice", [X, fixed(1, -2), fixed(9, 99), fixed(2, -1)], {}),
    ("DynamicSlice", [X > 0, fixed(0, 1, dtype=np.int32), fixed(1, -1, dtype=np.int32)], {}),
    (MVN, [X * 1e-9], {}),  # it has no epsilon
    (MVN, [X], {"across_channels": 1}),
    (MVN, [X[0]], {"normalize_variance": 0}),
    (MVN, [X[..., None] * floats(2)], {"across_channels": 1, "normalize_variance": 0}),
]


def test_they_agree_and_are_exported_as_standard_ops():
    whole, feed = parse("g () => () {}", opset=8), {}
    for number, (op_type, inputs, attributes) in enumerate(NODES):
        model, given = one_node(op_type, *inputs, **attributes)
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"n{number}_"))
        feed |= {f"n{number}_{name}": x for name, x in given.items()}
    exported = agree(whole, feed, strict=True).to_onnx()
    assert all(onnx.defs.has(node.op_type) for node in exported.graph.node)
    assert_same(oracle(exported, feed), oracle(whole, feed))


def test_a_dynamic_slice_takes_its_bounds_from_data():
    agree(*one_node("DynamicSlice", X, ints(1), ints(3), ints(2), opset=9), strict=True)


@pytest.mark.parametrize(
    ("complaint", "op_type", "x", "attributes"),
    [
        ("a bias for each channel", "ImageScaler", X, {"bias": [1.0]}),
        ("rank 4", "ImageScaler", X[0], {"bias": [1.0] * 4}),
        ("alpha", "ScaledTanh", X, {"beta": 1.0}),
        ("must be of type FLOAT", "Affine", X, {"alpha": 2}),
        ("is int64", "Affine", ints(1), {}),
        ("four sizes", "Crop", X, {"border": [-1, 0, 0, 0]}),
        ("cannot crop", "Crop", X, {"border": [3, 0, 3, 0]}),
        ("cannot crop", "Crop", X, {"border": [1, 1, 0, 0], "scale": [4, 1]}),
        ("'axes' is not supported", MVN, X, {"axes": [0]}),
    ],
)
def test_refusals(complaint, op_type, x, attributes):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(*one_node(op_type, x, opset=8, **attributes))
    check_refused(complaint, op_type, x, opset=8, **attributes)
