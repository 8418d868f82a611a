import numpy as np
import pytest

from tests.ops.checks import check_both_ways, check_refused, fixed
from tests.support import Fixed, check_op, floats, ints

X = floats(2, 3, 4)
END = 2**63 - 1


@pytest.mark.parametrize(
    ("op", "inputs", "node"),
    [
        ("Reshape", [X, fixed(0, -1)], {"opset": 7}),
        ("Reshape", [floats(1, 1), fixed()], {}),
        ("Reshape", [floats(0, 3), fixed(-1, 1, 3)], {}),
        ("Reshape", [floats(0, 3), fixed(3, 0)], {"allowzero": 1}),
        ("Flatten", [X], {"opset": 7, "axis": 3}),
        ("Flatten", [X], {"opset": 11, "axis": -3}),
        ("Flatten", [floats()], {"axis": 0}),
        ("Squeeze", [floats(1, 3, 1)], {"opset": 7}),
        ("Squeeze", [floats(1, 3, 1)], {"opset": 11, "axes": [-1]}),
        ("Squeeze", [floats(1, 0, 1), fixed(2, 0)], {}),
        ("Squeeze", [floats(1, 3, 1), fixed()], {}),
        ("Unsqueeze", [X], {"opset": 7, "axes": [4, 0]}),
        ("Unsqueeze", [floats(), fixed(-1, 0)], {}),
        ("Unsqueeze", [X, Fixed(np.int64(-1))], {}),
        ("Transpose", [X], {"opset": 7}),
        ("Transpose", [floats()], {}),
        ("Expand", [floats(3, 1), fixed(2, 1, 4)], {"opset": 8}),
        ("Expand", [X, fixed(1)], {}),
        ("Expand", [floats(3, 1), fixed(0)], {}),
        ("Concat", [X, floats(2, 0, 4), X], {"opset": 7, "axis": 1}),
        ("Concat", [X > 0], {"axis": -1}),
        ("Split", [X], {"opset": 7, "axis": 2, "outputs": 2}),
        ("Split", [X], {"opset": 11, "axis": -1, "outputs": 3, "split": [1, 0, 3]}),
        ("Split", [floats(7)], {"opset": 18, "outputs": 3, "num_outputs": 3}),
        ("Slice", [X], {"opset": 7, "starts": [1, -2], "ends": [END, 99]}),
        ("Slice", [X], {"opset": 9, "starts": [3], "ends": [1], "axes": [2]}),
        ("Slice", [X, fixed(-1), fixed(-END), fixed(2), fixed(-3)], {"opset": 10}),
        ("Slice", [X, fixed(-9, 9), fixed(-9, 0), fixed(-1, 1), fixed(-1, -1)], {}),
        ("Slice", [X, fixed(1), fixed(END), None, fixed(END)], {}),
        ("Slice", [floats(0, 2), fixed(-1), fixed(-END), fixed(0), fixed(-1)], {}),
        ("Tile", [X, fixed(2, 1, 3)], {"opset": 7}),
        ("Tile", [X > 0, fixed(1, 0, 2)], {}),
        ("Tile", [floats(), fixed()], {}),
        ("DepthToSpace", [floats(2, 8, 2, 3)], {"opset": 7, "blocksize": 2}),
        ("DepthToSpace", [floats(1, 18, 2, 1)], {"opset": 11, "blocksize": 3, "mode": "CRD"}),
        ("SpaceToDepth", [floats(2, 2, 6, 3)], {"opset": 7, "blocksize": 3}),
    ],
)
def test_agrees(op, inputs, node):
    check_both_ways(op, *inputs, **node)


def test_a_shape_may_be_an_input():
    check_op("Tile", X, ints(1, 2, 2))


@pytest.mark.parametrize(
    ("complaint", "op", "inputs", "node"),
    [
        ("cannot reshape", "Reshape", [X, fixed(-1, -1)], {}),
        ("cannot reshape", "Reshape", [X, fixed(5, -1)], {}),
        ("out of range", "Flatten", [X], {"axis": 4}),
        ("cannot squeeze", "Squeeze", [X, fixed(0)], {}),
        ("repeat", "Unsqueeze", [X, fixed(0, -5)], {}),
        ("Transpose", "Transpose", [X], {"perm": [1, 0]}),
        ("cannot broadcast", "Expand", [X, fixed(5)], {}),
        ("cannot broadcast", "Expand", [X, fixed(-1, 1, 1, 1)], {}),
        ("same element type", "Concat", [X, X > 0], {"axis": 0}),
        ("cannot split", "Split", [X], {"axis": 1, "outputs": 2}),
        ("step is zero", "Slice", [X, fixed(0), fixed(1), fixed(0), fixed(0)], {}),
        ("cannot repeat", "Tile", [X, fixed(2, 2)], {}),
        ("blocks of 2", "DepthToSpace", [floats(1, 6, 2, 2)], {"blocksize": 2}),
        ("mode must be", "DepthToSpace", [floats(1, 4, 2, 2)], {"blocksize": 2, "mode": "RCD"}),
        ("blocks of 2", "SpaceToDepth", [floats(1, 1, 2, 3)], {"blocksize": 2}),
    ],
)
def test_refuses(complaint, op, inputs, node):
    check_refused(complaint, op, *inputs, **node)
