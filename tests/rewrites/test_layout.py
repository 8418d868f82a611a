"""Channels-last layout, and 1x1 convolutions as dots."""

import numpy as np
import pytest

from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, execute, fired, imported, work
from tests.support import Fixed, agree, assert_same, floats, ints, one_node, ops, oracle, parse

CONSTANTS = {
    "w": floats(4, 4, 3, 3) / 4,
    "point": floats(4, 4, 1, 1),
    "halves": floats(4, 2, 1, 1),
    "vector": np.float32([1, 2, 3, 4]),
    "per_channel": floats(4, 1, 1),
    "per_column": floats(6),
    "image": floats(2, 4, 5, 6, seed=2),
    "deep": floats(3, 1, 1, 1, 1),
    "two": np.float32(2),
    "starts": ints(1, 4),
    "ends": ints(4, 0),
    "axes": ints(2, 3),
    "steps": ints(2, -1),
}
CONV = "Conv<pads = [1, 1, 1, 1]>"
FEED = {"x": floats(2, 4, 5, 6), "other": floats(2, 4, 5, 6, seed=1)}


def model(nodes, outputs="y"):
    inputs = "float[2,4,5,6] x, float[2,4,5,6] other"
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **CONSTANTS)


def run(nodes, outputs="y"):
    return agree(model(nodes, outputs), FEED, target="cpu")


@pytest.mark.parametrize(
    "between",
    [
        "r = Relu(a) b = MaxPool<kernel_shape = [2, 2]>(r)",
        "r = Relu(a) b = BatchNormalization(r, vector, vector, vector, vector)",
        "r = Mul(per_channel, a) s = Add(r, per_column) t = Sub(s, image) b = Div(t, two)",
        f"r = {CONV}(a, w) b = Add(r, a)",
        f"r = Add(a, x) s = {CONV}(r, w) b = Add(s, r)",
        "m = GlobalAveragePool(a) r = Conv(m, point) s = Sigmoid(r) b = Mul(a, s)",
        "m = GlobalMaxPool(other) b = Mul(a, m)",
        "r, s = Split<axis = 1>(a) b = Concat<axis = 1>(s, r)",
        "b = Concat<axis = 2>(image, a)",
        "b = Slice(a, starts, ends, axes, steps)",
        "r = Softmax<axis = 1>(a) b = LogSoftmax<axis = 2>(r)",
        "m = Less(a, two) b = Where(m, a, per_channel)",
    ],
)
def test_no_transposes_are_left_between_convolutions(between):
    program = run(f"a = {CONV}(x, w) {between} y = {CONV}(b, w)")
    transposes = [node for node in program.graph if node.op == "transpose"]
    assert len(transposes) == 2
    assert transposes[0].inputs[0].producer is None
    assert transposes[1].output in program.graph.outputs
    assert all(node.attrs["channels_last"] for node in program.graph if node.op == "conv")


@pytest.mark.parametrize("axes", ["[0]", "[1]", "[3]", "[2, 3]", "[0, 2]", "[0, 1, 2, 3]"])
def test_a_reduction_that_drops_its_axes(axes):
    program = run(f"a = {CONV}(x, w) y = ReduceMax<axes = {axes}, keepdims = 0>(a)")
    assert "sink_transpose_along_axes" in fired(program.graph)


@pytest.mark.parametrize(
    ("node", "rule"),
    [
        ("Add(a, other)", "sink_transpose"),
        ("Concat<axis = 1>(a, other)", "sink_transpose_along_axes"),
    ],
)
def test_a_transpose_does_not_sink_where_that_needs_another(node, rule):
    program = run(f"a = {CONV}(x, w) y = {node}")
    assert ops(program).count("transpose") == 2
    assert "a transpose of its own" in declined(program.graph)[rule]


@pytest.mark.parametrize("node", ["Add(a, deep)", "Flatten(a)", "MatMul(a, per_column)"])
def test_an_op_that_cannot_turn_sees_onnx_layout(node):
    assert ops(run(f"a = {CONV}(x, w) y = {node}"))[:3] == ["transpose", "conv", "transpose"]


def test_outputs_and_captures_keep_onnx_layout():
    run(
        f"""a = {CONV}(x, w) r = Relu(a) trips = Constant<value = int64 {{2}}>()
        y = Loop(trips, , r) <body = step (int64 i, bool go, s) => (bool more, next) {{
            more = Identity(go) c = {CONV}(s, w) next = Add(c, a) }}>""",
        "y, r, a",
    )


@pytest.mark.parametrize("spatial", [(4,), (3, 2, 4)])
def test_other_ranks(spatial):
    x = floats(2, 4, *spatial)
    text = f"""g (float{list(x.shape)} x) => (y) {{
        a = Conv<auto_pad = "SAME_UPPER">(x, w) b = Add(a, c) r = Relu(b) y = Conv(r, w) }}"""
    weights = {"w": floats(4, 4, *[2] * len(spatial)), "c": floats(4, *spatial)}
    assert ops(agree(parse(text, **weights), {"x": x})).count("transpose") == 2


def test_a_transpose_that_is_its_own_inverse_does_not_sink_for_ever():
    text = """g (float[2,3,3] x, float[2,3,3] u) => (y, z, s, t) {
        t = Transpose<perm = [0, 2, 1]>(x) s = Transpose<perm = [0, 2, 1]>(u)
        y = Add(t, x) z = Add(t, u) }"""
    agree(parse(text), {"x": floats(2, 3, 3), "u": floats(2, 3, 3, seed=1)})


def test_moved_ops_keep_their_own_symbols():
    nodes = f"[one] a = {CONV}(x, w) [pool] m = GlobalMaxPool(other) [mul] b = Mul(a, m)"
    graph = run(f"{nodes} [two] y = {CONV}(b, w)").graph
    assert sorted(each for each in work(graph) if each[0] != "transpose") == [
        ("conv", ["one"]),
        ("conv", ["two"]),
        ("mul", ["mul"]),
        ("reduce_max", ["pool"]),
        ("reshape", ["mul"]),
    ]


def test_each_value_is_the_tensor_that_it_claims_to_be():
    nodes = f"a = {CONV}(x, w) r = Relu(a) b = {CONV}(r, w) s = Add(b, r) y = Softmax<axis = 1>(s)"
    expected = oracle(model(nodes, "a, r, b, s, y"), FEED) | FEED
    graph = run(nodes).graph.copy()
    graph.outputs = [v for node in graph if not node.is_constant for v in node.outputs if v.tensors]
    seen = set()
    for value, array in zip(graph.outputs, execute(graph, FEED), strict=True):
        for name, perm in value.tensors.items():
            assert_same(array if perm is None else array.transpose(perm), expected[name])
            seen.add(name)
    assert seen >= {"a", "r", "b", "s", "y"}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Conv(x, point)", ["matmul"]),
        (
            "Conv<strides = [2, 3], dilations = [2, 2]>(x, point, vector)",
            ["slice", "matmul", "add"],
        ),
        ("Conv<pads = [0, 1, 0, 0]>(x, point)", ["conv"]),
        ("Conv<group = 2>(x, halves)", ["conv"]),
        ("Conv(x, w)", ["conv"]),
    ],
)
def test_a_pointwise_convolution_is_a_dot(node, expected):
    inner = work(run(f"[node] y = {node}").graph)[1:-1]
    assert inner == [(op, ["node"]) for op in expected]


@pytest.mark.parametrize("window", [(3,), (3, 2), (1, 3, 2)])
def test_a_gpu_gets_its_kernels_with_the_outputs_first(window):
    x, kernel = floats(2, 4, *(5,) * len(window)), floats(6, 2, *window)
    network, feed = one_node("Conv", x, Fixed(kernel), Fixed(floats(6)), group=2)
    for platform, shape in ("gpu", (6, *window, 2)), ("cpu", (*window, 2, 6)):
        graph = imported(network, feed)
        pipeline.optimize(graph, RuleContext(platform))
        (conv,) = (node for node in graph if node.op == "conv")
        assert conv.inputs[1].constant.type.shape == shape
        assert_same(execute(graph, feed), list(oracle(network, feed).values()))
