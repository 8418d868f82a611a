import numpy as np
import pytest

import jaxgraph
from tests.ops.running import check_reference, run
from tests.support import Fixed, agree, assert_same, check_op, floats, one_node, ops, parse

X = np.float32([-6, -3, -1, -0.2, 0, 0.2, 0.7, 1, 3, 6])
CASES = [
    ("LeakyRelu", 7, {"alpha": -1.5}),
    ("Elu", 7, {"alpha": 2.0}),
    ("Selu", 7, {}),
    ("Celu", 12, {"alpha": 0.3}),
    ("HardSigmoid", 7, {"alpha": 0.4, "beta": 0.1}),
    ("HardSwish", 14, {}),
    ("Softplus", 7, {}),
    ("Softsign", 7, {}),
    ("Mish", 18, {}),
    ("Shrink", 9, {"lambd": 0.7, "bias": 0.25}),
    ("ThresholdedRelu", 10, {"alpha": 0.7}),
    ("Swish", 24, {"alpha": 0.5}),
]


@pytest.mark.parametrize(("op_type", "opset", "attributes"), CASES)
def test_activation(op_type, opset, attributes):
    check_op(op_type, X, terms=0, opset=opset, **attributes)


@pytest.mark.parametrize(("op_type", "opset", "attributes"), CASES)
def test_a_half_scalar_keeps_its_type(op_type, opset, attributes):
    model, feed = one_node(op_type, np.float16(1), opset=28, **attributes)
    (output,) = jaxgraph.load(model).compile(feed).graph.outputs
    assert (output.dtype, output.shape) == (np.float16, ())


@pytest.mark.parametrize("op_type", ["Softplus", "Mish", "Elu"])
def test_large_inputs_do_not_overflow(op_type):
    check_op(op_type, np.float32([-200, 200]), opset=18)


def test_swish_is_silu():
    assert ops(check_op("Swish", X, opset=24)) == ["silu"]


def test_gated_activations():
    check_reference("SwiGLU", X, X[::-1], alpha=1.7, tolerance=1e-6)
    check_reference("GeGLU", X, X[::-1], approximate="tanh", tolerance=1e-6)


def test_integers():
    check_op("Shrink", np.int8([-100, -2, -1, 1, 2, 100]), lambd=1.5, bias=0.5)
    assert_same(run("PRelu", np.int64([-2, 3]), np.int64(4)), np.int64([-8, 3]))


@pytest.mark.parametrize("opset", [7, 9, 16])
def test_prelu(opset):
    check_op("PRelu", floats(2, 3, 4), Fixed(floats(3, 1)), opset=opset)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "axis"), [(7, None), (11, -2), (13, 1)])
def test_along_an_axis(op_type, opset, axis):
    with_ties = floats(2, 3, 4).round()
    check_op(op_type, with_ties, opset=opset, axis=axis)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_along_an_empty_axis(op_type):
    assert run(op_type, floats(2, 0)).shape == (2, 0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("PRelu", [floats(3), floats(2, 3)], {}, "cannot broadcast"),
        ("Celu", [X], {"alpha": 0.0}, "alpha is zero"),
        ("SwiGLU", [floats(2, 3), floats(3)], {}, "the gate"),
        ("GeGLU", [X, X], {"approximate": "sigmoid"}, "approximate"),
        ("Hardmax", [X], {"axis": 1}, "out of range"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, opset=29, **attributes)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("optimize", [True, False])
def test_huge_scores_from_a_product(op_type, optimize):
    model = parse(
        f"g (float[2,8] x, float s) => (float[2,8] y) {{ p = Mul(x, s) y = {op_type}(p) }}"
    )
    feed = {"x": np.full((2, 8), 1.60139e12, np.float32), "s": np.array(1 / 169, np.float32)}
    agree(model, feed, optimize=optimize)
