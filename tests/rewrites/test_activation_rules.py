"""Further forms of Gelu, SiLU, softmax, and an activation with its bias."""

import math

import numpy as np
import pytest

from tests.graphs import work
from tests.rewrites.spelled import assert_stays, run
from tests.support import floats, ops

FEED = {"x": floats(4, 4) * 2, "z": floats(4, 4, seed=1)}
CONSTANTS = {
    **{"one": 1.0, "half": 0.5, "alpha": 1.702, "bend": 0.044715, "last": [1], "first": [0]},
    **{"root_half": 0.5**0.5, "minus_root_half": -(0.5**0.5), "slope": math.sqrt(2 / math.pi)},
    **{"bias": floats(4), "w": floats(4, 4), "deep": np.float32([[[1.702]]])},
}


def activation(nodes, outputs="y"):
    return run(nodes, FEED, CONSTANTS, outputs)


ERFC = {
    "minus": "Neg(x)",
    "inner": "Mul(minus, root_half)",
    "curve": "Erf(inner)",
    "gate": "Sub(one, curve)",
    "halved": "Mul(half, x)",
    "y": "Mul(halved, gate)",
}
FACTORED = ERFC | {
    "sloped": "Mul(x, slope)",
    "bent": "Mul(x, bend)",
    "square": "Mul(bent, x)",
    "factor": "Add(square, one)",
    "inner": "Mul(sloped, factor)",
    "curve": "Tanh(inner)",
    "gate": "Add(one, curve)",
}
SILU = {"gate": "Sigmoid(x)", "y": "Mul(gate, x)"}
QUICK = SILU | {"inner": "Mul(alpha, x)", "gate": "Sigmoid(inner)"}
SOFTMAX = {
    "peak": "ReduceMax<axes = [1]>(x)",
    "shifted": "Sub(x, peak)",
    "powers": "Exp(shifted)",
    "total": "ReduceSum(powers, last)",
    "y": "Div(powers, total)",
}
LOG_SOFTMAX = SOFTMAX | {"logarithm": "Log(total)", "y": "Sub(shifted, logarithm)"}
DROPPED_AXES = {
    "peak": "ReduceMax<axes = [1], keepdims = 0>(x)",
    "total": "ReduceSum<keepdims = 0>(powers, last)",
}
BIASED = {"dot": "MatMul(x, w)", "sum": "Add(bias, dot)", "y": "Relu(sum)"}


@pytest.mark.parametrize(
    ("nodes", "op"),
    [
        (ERFC, "gelu"),
        (ERFC | {"inner": "Mul(x, minus_root_half)"}, "gelu"),
        (FACTORED, "gelu"),
        (QUICK, "quick_gelu"),
        (SILU, "silu"),
        (SOFTMAX, "softmax"),
        (SOFTMAX | {"inverse": "Reciprocal(total)", "y": "Mul(inverse, powers)"}, "softmax"),
        (LOG_SOFTMAX, "log_softmax"),
    ],
)
def test_is_recognized(nodes, op):
    assert ops(activation(nodes)) == [op]


@pytest.mark.parametrize(
    ("nodes", "op", "reason"),
    [
        (ERFC | {"inner": "Mul(x, root_half)"}, "gelu", ""),
        (ERFC | {"gate": "Sub(curve, one)"}, "gelu", ""),
        (FACTORED | {"square": "Mul(bent, z)"}, "gelu", ""),
        (QUICK | {"inner": "Mul(x, bias)"}, "quick_gelu", "not a scalar"),
        (QUICK | {"inner": "Mul(x, deep)"}, "quick_gelu", "broadcasts"),
        (SILU | {"y": "Mul(gate, z)"}, "silu", ""),
        (SOFTMAX | {"total": "ReduceSum(powers, first)"}, "softmax", "the same axes"),
        (SOFTMAX | DROPPED_AXES, "softmax", "the same axes"),
        (SOFTMAX | {"peak": "ReduceMax<axes = [1]>(z)"}, "softmax", ""),
        (LOG_SOFTMAX | DROPPED_AXES, "log_softmax", "the same axes"),
        (LOG_SOFTMAX | {"y": "Sub(x, logarithm)"}, "log_softmax", ""),
        (BIASED | {"sum": "Add(dot, deep)"}, "bias_activation", "broadcasts"),
        (BIASED | {"again": "Relu(sum)", "y": "Mul(again, sum)"}, "bias_activation", "another"),
        (BIASED | {"sum": "Add(dot, z)"}, "bias_activation", ""),
    ],
)
def test_what_only_resembles_it_stays(nodes, op, reason):
    assert_stays(activation(nodes), op, f"recognize_{op}", reason)


@pytest.mark.parametrize(
    "nodes",
    [
        {},
        {"gate": "Sigmoid(sum)", "y": "Mul(sum, gate)"},
        {"inner": "Mul(sum, alpha)", "gate": "Sigmoid(inner)", "y": "Mul(sum, gate)"},
    ],
)
def test_bias_activation_leaves_the_product_its_own_name(nodes):
    joined = sorted({"sum", "y", *nodes})
    assert work(activation(BIASED | nodes).graph) == [
        ("matmul", ["dot"]),
        ("bias_activation", joined),
    ]
