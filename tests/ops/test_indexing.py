import numpy as np
import pytest

from tests.ops.checks import check_both_ways, check_refused, check_spec, check_stages, fixed
from tests.support import Fixed, check_op, floats, ints

X = floats(3, 4)
PAIRS = np.array([[0, -1], [2, 1]])
NONE = np.zeros((0, 1), np.int64)


@pytest.mark.parametrize(
    ("op", "inputs", "node"),
    [
        ("Gather", [X, PAIRS.astype(np.int32)], {"opset": 7, "axis": 1}),
        ("Gather", [X > 0, np.int64(-1)], {}),
        ("Gather", [floats(0, 2), ints()], {}),
        ("Gather", [floats(0, 2), ints(1)], {"axis": 1}),
        ("GatherND", [X, PAIRS], {"opset": 11}),
        ("GatherND", [floats(2, 3, 4), PAIRS[..., None]], {"opset": 12, "batch_dims": 1}),
        ("GatherND", [floats(2, 2, 3), PAIRS[..., None]], {"batch_dims": 2}),
        ("GatherND", [X, NONE], {}),
        ("GatherElements", [X, PAIRS], {"opset": 11, "axis": -1}),
        ("GatherElements", [X, ints(0, 2, -1, 1, 1)[:, None]], {}),
        ("GatherElements", [X, NONE], {}),
        ("Scatter", [X, PAIRS, floats(2, 2)], {"opset": 9, "axis": 1}),
        ("ScatterElements", [X, PAIRS.astype(np.int32), floats(2, 2)], {"opset": 11}),
        ("ScatterElements", [X, NONE, floats(0, 1)], {}),
        ("ScatterND", [X, PAIRS, floats(2)], {"opset": 11}),
        ("ScatterND", [X, ints(-1), floats(4)], {}),
        ("ScatterND", [X, NONE, floats(0, 4)], {}),
        ("ReverseSequence", [floats(3, 4, 2), ints(3, 2, 1, 2)], {"opset": 10}),
        ("ReverseSequence", [X, ints(4, 1, 3)], {"batch_axis": 0, "time_axis": 1}),
        ("Trilu", [floats(2, 3, 4) > 0], {}),
        ("Trilu", [X, ints(-1)], {"upper": 0}),
        ("OneHot", [abs(PAIRS), fixed(3), floats(2)], {"opset": 9, "axis": 0}),
        ("OneHot", [np.float32([1.9, 5, -4]), Fixed(np.float32(3.5)), floats(2)], {}),
    ],
)
def test_agrees(op, inputs, node):
    check_both_ways(op, *inputs, **node)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_combine_repeated_indices(reduction):
    rows, node = ints(1, -2, 0)[:, None], {"opset": 18, "reduction": reduction}
    check_both_ways("ScatterND", X, rows, floats(3, 4, seed=1), **node)
    check_both_ways("ScatterElements", X.astype(np.int32), rows, np.int32([[2], [-3], [4]]), **node)


@pytest.mark.parametrize("reduction", ["add", "mul"])
def test_scatters_combine_booleans(reduction):
    check_both_ways("ScatterND", X > 0, ints(1, 1)[:, None], floats(2, 4) > 0, reduction=reduction)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_an_integer_mean_rounds_down_and_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([high, low, 5], dtype), np.array([high, high - 1, low + 1], dtype)
    expected = np.array([(3 * high - 1) // 3, (2 * low + 1) // 2, 5], dtype)
    check_spec(expected, "ScatterElements", x, ints(0, 0, 1), updates, opset=29, reduction="mean")


def test_an_empty_index_addresses_the_whole_tensor():
    updates, indices = floats(2, 3, 4), np.zeros((2, 0), np.int32)
    check_spec(X + updates.sum(0), "ScatterND", X, indices, updates, opset=29, reduction="add")


def test_gather_nd_takes_int32():
    check_spec(X[[0, 2], [-1, 1]], "GatherND", X, PAIRS.astype(np.int32), opset=29)


@pytest.mark.parametrize(("mode", "starts"), [("linear", ints(2, 0)), ("circular", ints(3, 9))])
def test_tensor_scatter(mode, starts):
    check_op("TensorScatter", floats(2, 3, 4), floats(2, 3, 2), starts, opset=24, axis=2, mode=mode)


def test_a_diagonal_stays_an_operand():
    check_stages(1, "Trilu", X, np.int64(1))


@pytest.mark.parametrize(
    ("complaint", "op", "inputs", "node"),
    [
        ("outside 3", "Gather", [X, fixed(-4)], {}),
        ("must be one of int32, int64", "Gather", [X, floats(1)], {}),
        ("cannot index", "GatherND", [X, ints(0, 0, 0)], {}),
        ("cannot index", "GatherND", [X, ints(0)], {"batch_dims": -1}),
        ("cannot index", "GatherElements", [X, np.zeros((1, 5), np.int64)], {}),
        ("outside", "ScatterND", [X, fixed(0, 4), floats()], {}),
        ("must have shape", "ScatterND", [X, ints(0), floats(1)], {}),
        ("reduction must be", "ScatterND", [X, ints(0), X[0]], {"reduction": "sub"}),
        ("mean of bool", "ScatterND", [X > 0, ints(0), X[0] > 0], {"reduction": "mean"}),
        ("batch axis", "TensorScatter", [X, X], {"opset": 24}),
        ("outside 4", "TensorScatter", [X, X, fixed(0, 0, 1)], {"opset": 24, "axis": 1}),
        ("outside 0..3", "ReverseSequence", [X, fixed(1, 1, 1, 4)], {}),
        ("matrices", "Trilu", [floats(3)], {}),
        ("off and an on", "OneHot", [PAIRS, fixed(3), floats(3)], {}),
    ],
)
def test_refuses(complaint, op, inputs, node):
    check_refused(complaint, op, *inputs, **node)
