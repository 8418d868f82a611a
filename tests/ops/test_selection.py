import jax
import numpy as np
import pytest

from jaxgraph.ops.registry import OPS, onnx_semantics
from tests.ops.checks import check_both_ways, check_refused, check_spec, check_stages, fixed
from tests.support import Fixed, agree, assert_same, check_op, floats, one_node, oracle

TIES = np.float32([[1, 3, 3, 0, -0.0], [-0.0, 0, -2, -2, 0], [1, 3, 3, 0, 0]])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(
    "node",
    [
        {"opset": 7},
        {"opset": 11, "axis": -1, "keepdims": 0},
        {"opset": 12, "axis": 1, "select_last_index": 1},
    ],
)
def test_arg_extremes_break_ties(op, node):
    check_both_ways(op, TIES, **node)


def test_arg_max_lowers_inside_a_32_bit_jit():
    def function(x):
        with onnx_semantics():
            return OPS["arg_max"].lower(x, axis=1)

    np.testing.assert_array_equal(jax.jit(function)(TIES), TIES.argmax(1))


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ([TIES], {"opset": 7, "k": 4}),
        ([TIES, fixed(2)], {"opset": 10, "axis": 0}),
        ([TIES, fixed(5)], {"opset": 11, "largest": 0}),
        ([TIES, fixed(0)], {}),
        ([np.int64([5, -(2**63), 2**63 - 1, 5]), fixed(3)], {"largest": 0}),
        ([np.float64([1, 1 + 1e-12, -np.inf]), np.int64([2])], {}),
    ],
)
def test_top_k(inputs, node):
    check_op("TopK", *inputs, outputs=2, **node)


@pytest.mark.parametrize(
    "x", [TIES, TIES > 9, floats(2, 0), np.float32([np.nan, 0, 1]), floats(2, 3, 2) > 0]
)
def test_nonzero(x):
    check_both_ways("NonZero", x, opset=9)


@pytest.mark.parametrize("value", [0, 1])
def test_nonzero_of_a_scalar_has_no_rows(value):
    check_spec(np.zeros((0, value), np.int64), "NonZero", np.float32(value))


@pytest.mark.parametrize(
    ("condition", "node"),
    [([0, 1, 1], {"opset": 9}), ([1, 0, 1, 1], {"axis": 0}), ([0, 0], {"axis": -1})],
)
def test_compress(condition, node):
    check_both_ways("Compress", TIES, np.array(condition, bool), **node)


@pytest.mark.parametrize(("axis", "by_value"), [(None, 0), (0, 1), (-1, 0)])
def test_unique(axis, by_value):
    check_op("Unique", TIES, opset=11, outputs=4, axis=axis, sorted=by_value)


@pytest.mark.parametrize("x", [floats(0), floats(), np.int64([2**62 + 1, 2**62, -1, 2**62])])
def test_unique_of_odd_inputs(x):
    check_op("Unique", x, outputs=4, sorted=0)


def test_unique_keeps_one_nan():
    x = np.float32([np.nan, 1, -np.nan])
    check_spec(np.unique(x), "Unique", x)


@pytest.mark.parametrize("op", ["NonZero", "Unique"])
def test_one_cut_is_enough(op):
    check_stages(2, op, TIES)


def test_one_program_serves_any_count():
    model, feed = one_node("NonZero", TIES)
    program, other = agree(model, feed), {"in0": floats(*TIES.shape)}
    assert_same(program.run(other), oracle(model, other))


def test_a_constant_condition_needs_no_cut():
    check_stages(1, "Compress", TIES, Fixed([True, False, True]), axis=0)


def test_refusals():
    check_refused("is empty", "ArgMax", floats(0, 2))
    check_refused("cannot take 6 of 5", "TopK", TIES, fixed(6), outputs=2)
    check_refused("vector of booleans", "Compress", TIES, TIES > 0)
