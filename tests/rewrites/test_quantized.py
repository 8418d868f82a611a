"""Quantize-dequantize pairs become integer kernels for a target, and stay in the portable graph."""

import numpy as np
import pytest

from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.simplify import quantized
from jaxgraph.util import processor
from tests.graphs import declined, fired, imported, work
from tests.rewrites import cases
from tests.support import floats, ints, ops, parse


def steps(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


INPUTS = {
    "x": steps(2, 4, 4, 4, dtype=np.uint8),
    "rows": steps(3, 4, dtype=np.uint8),
    "long": steps(1, 40_000, dtype=np.uint8),
    "real": floats(3, 4),
}
CONSTANTS = {
    "scale": np.float32(0.02),
    "other": np.float32(0.03),
    "zero": np.uint8(100),
    "scales": np.float32([0.01, 0.02, 0.03, 0.04]),
    "zeros": np.int8([0, -3, 5, 100]),
    "matrix": steps(4, 4),
    # On some CPUs ONNX Runtime's MatMulInteger saturates with signed weights.
    **{f"u{columns}": steps(4, columns, dtype=np.uint8) for columns in (2, 3, 4)},
    "huge": np.float32(1e37),
    "wide": steps(4, 4).astype(np.int32) * 300,
    "tall": steps(40_000, 1),
    "kernel": steps(4, 2, 3, 3),
    "square": steps(4, 4, 1, 1),
    "thin": steps(4, 1, 3, 3),
    "bias": floats(4),
    "flat": ints(-1),
}


def dequantized(x, w, axis):
    parameters = "other" if axis is None else "scales, zeros"
    return (
        f"a = DequantizeLinear({x}, scale, zero) "
        f"w = DequantizeLinear<axis = {axis or 0}>({w}, {parameters}) "
    )


def run(nodes, outputs="y", **options):
    # The GPU's rule for convolutions joins in, so that any machine checks its results.
    return cases.run(nodes, INPUTS, CONSTANTS, outputs, rules=[quantized.integer_conv], **options)


@pytest.mark.parametrize(
    "nodes",
    [
        dequantized("x", "matrix", None) + "y = MatMul(a, w)",
        dequantized("x", "matrix", 1) + "y = MatMul(a, w)",
        dequantized("rows", "matrix", 0) + "y = Gemm<transB = 1>(a, w, bias)",
        dequantized("x", "square", None) + "y = Conv(a, w)",
        dequantized("x", "kernel", 0) + "y = Conv<group = 2, pads = [1, 0, 2, 1]>(a, w, bias)",
    ],
)
def test_a_product_runs_on_integers(nodes):
    found = ops(run(nodes))
    assert "integer_matmul" in found and {"matmul", "conv", "dequantize"}.isdisjoint(found)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (dequantized("x", "matrix", 0) + "y = MatMul(a, w)", "summed axis"),
        (dequantized("rows", "matrix", 1) + "y = Gemm<transB = 1>(a, w)", "summed axis"),
        (dequantized("x", "square", 1) + "y = Conv(a, w)", "summed axis"),
        (dequantized("x", "wide", None) + "y = MatMul(a, w)", "8-bit"),
        (dequantized("long", "tall", None) + "y = MatMul(a, w)", "overflow"),
        (dequantized("x", "thin", 0) + "y = Conv<group = 4>(a, w)", "depthwise"),
    ],
)
def test_products_that_stay_in_floats_get_a_folded_weight(nodes, reason):
    program = run(nodes, disable=["pack_weight"])  # which takes one row times a large weight
    assert "integer_matmul" not in ops(program) and ops(program).count("dequantize") == 1
    assert reason in " ".join(declined(program.graph).values())


@pytest.mark.parametrize(
    "product",
    [
        "w{w} = DequantizeLinear({w}, other) y{w} = MatMul(a, w{w})",
        "y{w} = MatMulInteger(x, {w}, zero)",
    ],
)
def test_integer_dots_of_one_input_merge(product):
    weights = "u2", "u3", "u4"
    nodes = "a = DequantizeLinear(x, scale, zero) " + " ".join(product.format(w=w) for w in weights)
    found = ops(run(nodes, ", ".join(f"y{w}" for w in weights)))
    assert found.count("integer_matmul") == 1 and "concat" not in found


@pytest.mark.parametrize("other", ["rows, u3", "x, x"])
def test_integer_dots_that_do_not_merge(other):
    program = run(f"y = MatMulInteger(x, u4) v = MatMulInteger({other})", "y, v")
    assert ops(program).count("integer_matmul") == 2


def test_the_portable_graph_keeps_a_weight_quantized():
    text = "g (float[3,4] real) => (y) { w = DequantizeLinear(matrix, scale) y = MatMul(real, w) }"
    model = parse(text, matrix=CONSTANTS["matrix"], scale=CONSTANTS["scale"])
    graph = imported(model, {"real": INPUTS["real"]})
    pipeline.optimize(graph, RuleContext(purpose="to_onnx"))
    assert [op for op, _ in work(graph)] == ["dequantize", "matmul"]
    pipeline.optimize(graph, RuleContext())
    assert [op for op, _ in work(graph)] == ["matmul"]


def test_a_round_trip_through_floats_cancels():
    nodes = "a = DequantizeLinear(x, scale, zero) r = Reshape(a, flat) "
    assert ops(run(nodes + "y = QuantizeLinear(r, scale, zero)")) == ["reshape"]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = DequantizeLinear(x, scale, zero) y = QuantizeLinear(a, other, zero)",
        "a = DequantizeLinear(x, scale, zero) y = QuantizeLinear(a, scale)",
        "a = DequantizeLinear(x, huge, zero) y = QuantizeLinear(a, huge, zero)",
        "a = QuantizeLinear(real, scale, zero) y = DequantizeLinear(a, scale, zero)",
    ],
)
def test_round_trips_that_lose_something_stay(nodes):
    assert "cancel_quantization" not in fired(run(nodes).graph)


def pointwise(channels, window=1, **attributes):
    written = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    nodes = dequantized("x", "kernel", 0) + f"y = Conv{written and f'<{written}>'}(a, w, bias)"
    constants = {
        **CONSTANTS,
        "kernel": steps(32, channels, window, window),
        "scales": np.linspace(0.001, 0.002, 32, dtype=np.float32),
        "zeros": np.zeros(32, np.int8),
        "bias": floats(32),
    }
    inputs = {"x": steps(2, channels, 5, 4, dtype=np.uint8)}
    return cases.run(nodes, inputs, constants, target="cpu", tolerance=1e-4)


@pytest.mark.parametrize("attributes", [{}, {"strides": [2, 2]}, {"pads": [1, 0, 0, 2]}])
def test_with_vnni_a_pointwise_convolution_runs_on_integers(attributes, monkeypatch):
    assert "integer_matmul" not in ops(pointwise(24, **attributes))
    with_vnni = processor.Processor.having({"AVX512F": True, "AVX512VNNI": True})
    monkeypatch.setattr(processor, "host", lambda: with_vnni)
    found = ops(pointwise(24, **attributes))
    assert "integer_matmul" in found and "reduce_sum" not in found  # its zero points are all 0
    assert "integer_matmul" not in ops(pointwise(16)) + ops(pointwise(24, window=3))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(100), np.int8(0), np.int8(-128)])
def test_a_round_trip_stays_in_floats(zero):
    x = np.float32([*np.arange(-300, 300) * 0.03 / 2, 1e30, -1e30, np.inf, -np.inf])
    nodes = "q = QuantizeLinear(x, other, zero)  y = DequantizeLinear(q, other, zero)"
    program = cases.run(nodes, {"x": x}, {**CONSTANTS, "zero": zero}, target="cpu", tolerance=0)
    assert ops(program) == ["fake_quantize"]
    # ONNX leaves a NaN's code open. It is the same with the rule as without.
    feed = {"x": np.full_like(x, np.nan)}
    assert (program.run(feed)["y"] == np.float32(-int(zero)) * CONSTANTS["other"]).all()


@pytest.mark.parametrize(
    ("last", "outputs"), [("other, zero", "y"), ("scale", "y"), ("scale, zero", "y, q")]
)
def test_other_round_trips_keep_their_codes(last, outputs):
    nodes = f"q = QuantizeLinear(real, scale, zero)  y = DequantizeLinear(q, {last})"
    assert "fake_quantize" not in ops(run(nodes, outputs, target="cpu"))
