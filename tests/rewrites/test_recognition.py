"""BatchNorm into Conv, LayerNorm and Gelu: where they fire, and the near misses."""

import math

import numpy as np
import pytest

from tests.graphs import declined, fired, work
from tests.support import agree, floats, ops, parse


def captured_by_a_loop(name):
    return f"""
        trips = Constant<value = int64 {{2}}>()
        z = Loop(trips, , y) <body = step (int64 i, bool go, s) => (bool more, next) {{
            more = Identity(go)
            next = Add(s, {name})
        }}>"""


def conv_norm(conv="Conv(x, w, bias)", more="", outputs="y", fed=()):
    constants = {
        "w": floats(4, 4, 2, 2),
        "grouped": floats(4, 2, 2, 2),
        "variance": np.float32([1, 2, 3, 1e-4]),
        **{name: floats(4, seed=i) for i, name in enumerate(["bias", "scale", "shift", "mean"])},
    }
    feed = {"x": floats(1, 4, 3, 3), **{name: constants.pop(name) for name in fed}}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    text = f"""g ({inputs}) => ({outputs}) {{
        [conv] c = {conv}
        [norm] y = BatchNormalization<epsilon = 0.01>(c, scale, shift, mean, variance)
        {more} }}"""
    return agree(parse(text, **constants), feed)


@pytest.mark.parametrize("conv", ["Conv(x, w, bias)", "Conv(x, w)", "Conv<group = 2>(x, grouped)"])
def test_batch_norm_goes_into_the_convolution(conv):
    nodes = [each for each in work(conv_norm(conv).graph) if each[0] != "transpose"]
    assert nodes == [("conv", ["conv", "norm"])]


def test_another_user_of_the_kernel_sees_it_unchanged():
    program = conv_norm(more="z = Conv<strides = [2, 2]>(x, w, bias)", outputs="y, z")
    assert "batch_norm" not in ops(program)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"more": "z = Relu(c)", "outputs": "y, z"}, "another user"),
        ({"outputs": "y, c"}, "another user"),
        ({"more": captured_by_a_loop("c"), "outputs": "z"}, "another user"),
        ({"fed": ["w"]}, "run time"),
        ({"fed": ["mean"]}, "run time"),
    ],
)
def test_batch_norm_stays(changes, reason):
    program = conv_norm(**changes)
    assert ops(program).count("batch_norm") == ops(program).count("conv") == 1
    assert reason in declined(program.graph)["batch_norm_into_conv"]


LAYER_NORM = {
    "mean": "ReduceMean<axes = [-1]>(x)",
    "centred": "Sub(x, mean)",
    "squared": "Pow(centred, two)",
    "variance": "ReduceMean<axes = [-1]>(squared)",
    "padded": "Add(variance, epsilon)",
    "deviation": "Sqrt(padded)",
    "normal": "Div(centred, deviation)",
    "scaled": "Mul(normal, scale)",
    "y": "Add(bias, scaled)",
}


def spelled_out(nodes, more="", outputs="y", **constants):
    lines = " ".join(f"[{name}] {name} = {node}" for name, node in nodes.items())
    model = parse(f"g (float[4,4] x) => ({outputs}) {{ {lines} {more} }}", **constants)
    # A LayerNorm with the wrong mean can still be an RMSNorm, which would hide why it declined.
    return agree(model, {"x": floats(4, 4)}, disable=["recognize_rms_norm"])


def layer_norm(more="", outputs="y", **nodes):
    return spelled_out(
        LAYER_NORM | nodes,
        more,
        outputs,
        two=np.float32(2),
        four=np.float32(4),
        epsilon=np.float32(0.01),
        epsilons=np.float32([1, 2, 3, 4]),
        deep=np.full((1, 1, 1), 2, np.float32),
        scale=floats(4),
        bias=floats(4, seed=1),
        wide=floats(2, 1, 4),
    )


@pytest.mark.parametrize(
    "nodes",
    [
        {},
        {"squared": "Mul(centred, centred)"},
        {"inverse": "Reciprocal(deviation)", "normal": "Mul(inverse, centred)"},
        {"again": "Sub(x, mean)", "normal": "Div(again, deviation)"},
        {"mean": "ReduceMean<axes = [0]>(x)", "variance": "ReduceMean<axes = [0]>(squared)"},
    ],
)
def test_layer_norm_is_recognized(nodes):
    assert work(layer_norm(**nodes).graph) == [("layer_norm", sorted(LAYER_NORM | nodes))]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ({"variance": "ReduceMean<axes = [0]>(squared)"}, "the same axes"),
        (
            {
                "mean": "ReduceMean<axes = [-1], keepdims = 0>(x)",
                "variance": "ReduceMean<axes = [-1], keepdims = 0>(squared)",
            },
            "the same axes",
        ),
        ({"padded": "Add(variance, epsilons)"}, "not a scalar"),
        ({"padded": "Add(variance, deep)"}, "broadcasts"),
        ({"squared": "Pow(centred, four)"}, ""),
        ({"centred": "Sub(mean, x)"}, ""),
        ({"normal": "Div(x, deviation)"}, ""),
        ({"normal": "Div(deviation, centred)"}, ""),
    ],
)
def test_what_only_resembles_layer_norm_stays(nodes, reason):
    program = layer_norm(**nodes)
    assert "layer_norm" not in ops(program)
    assert reason in declined(program.graph).get("recognize_layer_norm", "")


def test_a_part_of_layer_norm_that_is_an_output_is_still_computed():
    assert ops(layer_norm(outputs="y, centred")) == ["reduce_mean", "sub", "layer_norm"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"outputs": "y, normal"}, "another user"),
        ({"outputs": "y, scaled"}, "another user"),
        ({"more": captured_by_a_loop("normal"), "outputs": "z"}, "another user"),
        ({"scaled": "Mul(normal, wide)"}, "broadcasts"),
    ],
)
def test_the_affine_part_stays_outside(changes, reason):
    program = layer_norm(**changes)
    assert ops(program).count("layer_norm") == 1 and "add" in ops(program)
    assert reason in declined(program.graph)["layer_norm_affine"]


def test_a_bias_before_the_scale_is_not_swapped_with_it():
    program = layer_norm(scaled="Add(normal, bias)", y="Mul(scaled, scale)")
    assert ops(program) == ["layer_norm", "add", "mul"]


GELU = {
    "inner": "Div(x, root_two)",
    "curve": "Erf(inner)",
    "gate": "Add(curve, one)",
    "product": "Mul(x, gate)",
    "y": "Mul(product, half)",
}
TANH = {
    "cube": "Pow(x, three)",
    "small": "Mul(cube, cubic)",
    "sum": "Add(x, small)",
    "inner": "Mul(sum, slope)",
    "curve": "Tanh(inner)",
}


def gelu(outputs="y", **nodes):
    numbers = {"one": 1, "half": 0.5, "three": 3, "cubic": 0.044715, "near": 1.41}
    numbers |= {"root_two": 2**0.5, "root_half": 0.5**0.5, "slope": math.sqrt(2 / math.pi)}
    numbers |= {"deep_half": [[[0.5]]]}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    return spelled_out(GELU | nodes, outputs=outputs, **constants)


@pytest.mark.parametrize(
    "nodes",
    [
        {},
        {"inner": "Mul(root_half, x)"},
        {"product": "Mul(x, half)", "y": "Mul(gate, product)"},
        {"product": "Mul(half, gate)", "y": "Mul(x, product)"},
        TANH,
        TANH | {"square": "Mul(x, x)", "cube": "Mul(square, x)"},
    ],
)
def test_gelu_is_recognized(nodes):
    assert work(gelu(**nodes).graph) == [("gelu", sorted(GELU | nodes))]


@pytest.mark.parametrize(
    "nodes",
    [
        {"inner": "Div(x, near)"},
        {"inner": "Div(root_two, x)"},
        {"curve": "Tanh(inner)"},
        {"other": "Neg(x)", "product": "Mul(other, gate)"},
        {"y": "Mul(product, deep_half)"},
        TANH | {"curve": "Erf(inner)"},
    ],
)
def test_what_only_resembles_gelu_stays(nodes):
    assert "recognize_gelu" not in fired(gelu(**nodes).graph)


def test_a_part_of_gelu_that_is_an_output_is_still_computed():
    assert ops(gelu(outputs="y, curve")) == ["div", "erf", "gelu"]
