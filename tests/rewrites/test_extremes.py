"""Values, types and shapes at which a rule would change the answer, or spoil the export."""

import numpy as np
import pytest

from tests.graphs import declined, fired
from tests.rewrites import cases
from tests.support import assert_same, floats, ints, oracle

INPUTS = {
    "x": floats(2, 3, 4),
    "given": floats(3),
    "pair": floats(1, 2, 2),
    "empty": floats(2, 3, 0),
    "faint": floats(1, 2, 3, dtype=np.float16) / 1000,
    "strong": floats(1, 2, 3, dtype=np.float16) * 10_000,
    "flat": np.float16([[[0, 0, 0, 0], [1, 2, 3, 4]]]),
}
CONSTANTS = {
    "large": floats(2, 2, 1, dtype=np.float16) * 300,
    "small": floats(2, 2, 1, dtype=np.float16) / 100,
    **{name: np.float16([n, n]) for name, n in [("zeros", 0), ("fours", 4), ("wide", 1e4)]},
    "weak": np.float16([1e-3, 1e-3]),
    "gains": np.float16([300, 1]),
    "column": np.float16([[300], [1]]),
    "epsilon": np.float32(0.01),
    "lowest": np.float32(-np.inf),
    "border": ints(0, 0, 1, 0, 0, 1),
    "deep": np.full((1, 1, 1, 1), 0.01, np.float32),
    "columns": floats(4),
    "rows": floats(3, 1),
    "regrouped": ints(2, 3, 2, 2),
    "same": ints(2, 3, 4),
    "outer": ints(0, 2),
}
OVER_ROOT = """s = Mul(c, c) v = ReduceMean<axes = [2]>(s) p = Add(v, epsilon) r = Sqrt(p)
    y = Div(c, r)"""


def rewritten(nodes):
    """The graph of a program that agrees with the oracle, as its export does."""
    tolerance = 2e-3 if "zeros" in nodes else 1e-5  # those are in float16
    program = cases.run(nodes, INPUTS, CONSTANTS, tolerance=tolerance)
    exported = program.to_onnx()
    feed = {each.name: INPUTS[each.name] for each in exported.graph.input}
    assert_same(oracle(exported, feed), program.run(feed), tolerance)
    return program.graph


@pytest.mark.parametrize(
    ("nodes", "rule", "reason"),
    [
        (
            "c = Conv(faint, large) y = BatchNormalization(c, fours, zeros, zeros, zeros)",
            "batch_norm_into_conv",
            "float16",
        ),
        (
            "c = Conv(strong, small) y = BatchNormalization(c, weak, zeros, zeros, wide)",
            "batch_norm_into_conv",
            "float16",
        ),
        (
            "p = Pad(pair, border, lowest) y = MaxPool<kernel_shape = [2], dilations = [3]>(p)",
            "pad_into_window",
            "gaps",
        ),
        (
            """m = ReduceMax<axes = [0, 2]>(x) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, outer)
            y = Div(e, s)""",
            "recognize_softmax",
            "inner axes",
        ),
        (
            f"m = ReduceMean<axes = [2]>(empty) c = Sub(empty, m) {OVER_ROOT}",
            "recognize_layer_norm",
            "empty",
        ),
        (f"c = Neg(empty) {OVER_ROOT}", "recognize_rms_norm", "empty"),
        (f"c = Neg(x) {OVER_ROOT}".replace("epsilon", "deep"), "recognize_rms_norm", "broadcasts"),
        (
            "n = InstanceNormalization(x, given, given) y = Mul(n, rows)",
            "group_norm_affine",
            "run time",
        ),
        (
            """r = Reshape(x, regrouped) n = InstanceNormalization(r, given, given)
            y = Reshape(n, same)""",
            "group_norm_from_instance_norm",
            "run time",
        ),
    ],
)
def test_declines(nodes, rule, reason):
    assert reason in declined(rewritten(nodes))[rule]


@pytest.mark.parametrize("op", ["Mul", "Add"])  # with a bias, it is ONNX's own op
def test_a_group_norm_with_its_channels_last_is_exported(op):
    graph = rewritten(
        f"""g = Reshape(x, regrouped) m = ReduceMean<axes = [1, 3]>(g) c = Sub(g, m) s = Mul(c, c)
        v = ReduceMean<axes = [1, 3]>(s) p = Add(v, epsilon) r = Sqrt(p) n = Div(c, r)
        back = Reshape(n, same) y = {op}(back, columns)"""
    )
    assert "group_norm_affine" in fired(graph)


def test_a_group_norm_multiplies_its_half_precision_scales_in_float32():
    graph = rewritten("n = InstanceNormalization(flat, gains, zeros) y = Mul(n, column)")
    assert "group_norm_affine" in fired(graph)
