"""Pads, scales and terms that move into a convolution or a pool."""

import numpy as np
import pytest

from tests.graphs import declined, fired
from tests.rewrites import cases
from tests.support import floats, ints, ops

INPUTS = {"x": floats(1, 4, 4, 4) - 1, "given": floats(4), "fill": np.float32(0)}
CONSTANTS = {
    "w": floats(4, 4, 3, 3),
    "grouped": floats(4, 2, 1, 1),
    "bias": floats(4, seed=1),
    "channels": floats(4, 1, 1),
    "columns": floats(4, seed=2),
    "k": np.float32(0.3),
    "lowest": np.float32(-np.inf),
    "border": ints(0, 0, 1, 0, 0, 0, 2, 1),
    "batch": ints(1, 0, 1, 1, 0, 0, 1, 1),
}
SAME = "pads = [1, 1, 1, 1]"
WINDOW = "kernel_shape = [4, 4]"


def run(nodes, outputs="y"):
    return cases.run(nodes, INPUTS, CONSTANTS, outputs)


@pytest.mark.parametrize(
    "nodes",
    [
        f"p = Pad(x, border) y = Conv<{SAME}, strides = [2, 1]>(p, w, bias)",
        f"p = Pad(x, border, lowest) y = MaxPool<{WINDOW}>(p)",
        f"r = Relu(x) p = Pad(r, border) y = MaxPool<{WINDOW}>(p)",
        f"p = Pad(x, border) y = AveragePool<{WINDOW}>(p)",
        f"p = Pad(x, border) y = AveragePool<{WINDOW}, {SAME}, count_include_pad = 1>(p)",
    ],
)
def test_a_pad_moves_into_the_window(nodes):
    assert "pad" not in ops(run(nodes))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("p = Pad(x, border, k) y = Conv(p, w)", "another value"),
        ("p = Pad(x, border, fill) y = Conv(p, w)", "another value"),
        ('p = Pad<mode = "reflect">(x, border) y = Conv(p, w)', "another value"),
        ("p = Pad(x, batch) y = Conv(p, w)", "batch"),
        (f"p = Pad(x, border) y = MaxPool<{WINDOW}>(p)", "another value"),
        ("r = Relu(x) p = Pad(r, border) y = MaxPool<kernel_shape = [2, 2]>(p)", "nothing but"),
        (f"p = Pad(x, border) y = AveragePool<{WINDOW}, {SAME}>(p)", "does not count"),
    ],
)
def test_pads_that_stay(nodes, reason):
    program = run(nodes)
    assert "pad" in ops(program)
    assert reason in declined(program.graph)["pad_into_window"]


@pytest.mark.parametrize(
    "nodes",
    [
        f"c = Conv<{SAME}>(x, w, bias) m = Mul(c, channels) y = Sub(m, k)",
        f"m = Mul(x, k) c = Conv<{SAME}>(m, w, bias) y = Add(channels, c)",
        "c = Conv<group = 2>(x, grouped) s = Sub(c, channels) y = Div(s, k)",
    ],
)
def test_scales_and_terms_move_into_a_convolution(nodes):
    assert ops(run(nodes)) == ["transpose", "conv", "transpose"]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (f"c = Conv<{SAME}>(x, w) y = Mul(c, columns)", "y"),
        (f"c = Conv<{SAME}>(x, w) y = Add(c, columns)", "y"),
        (f"c = Conv<{SAME}>(x, w) y = Sub(channels, c)", "y"),
        (f"c = Conv<{SAME}>(x, w) y = Add(c, channels)", "y, c"),
        (f"c = Conv<{SAME}>(x, w, given) m = Mul(c, k) y = Add(m, k)", "y"),
        (f"c = Conv<{SAME}>(x, w, given) y = Add(c, k)", "y"),
        (f"a = Add(x, k) y = Conv<{SAME}>(a, w)", "y"),
    ],
)
def test_scales_and_terms_that_stay(nodes, outputs):
    rules = {"scale_after_product", "scale_before_product", "add_into_conv_bias"}
    assert rules.isdisjoint(fired(run(nodes, outputs).graph))
