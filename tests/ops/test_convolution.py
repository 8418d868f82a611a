import numpy as np
import pytest

import jaxgraph
from tests.support import Fixed, agree, assert_same, check_op, floats, ints, one_node, oracle


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("spatial", "window", "attributes"),
    [
        ((9,), (3,), {"strides": [2], "dilations": [2], "pads": [3, 0]}),
        ((6, 7), (1, 1), {"strides": [2, 3]}),
        ((6, 7), (1, 1), {"pads": [1, 0, 0, 2]}),
        ((6, 7), (3, 2), {"strides": [2, 1], "auto_pad": "SAME_UPPER", "group": 2}),
        ((6, 7), (3, 2), {"strides": [2, 1], "auto_pad": "SAME_LOWER", "group": 4}),
        ((4, 5, 3), (2, 3, 1), {"auto_pad": "VALID", "kernel_shape": [2, 3, 1]}),
    ],
)
def test_conv(spatial, window, attributes, optimize):
    kernel = Fixed(floats(8, 4 // attributes.get("group", 1), *window))
    node = one_node("Conv", floats(2, 4, *spatial), kernel, floats(8), opset=7, **attributes)
    agree(*node, optimize=optimize)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-5)])
def test_other_types_agree_with_float32(op_type, dtype, tolerance, optimize):
    operands = [floats(*s, dtype=np.float16) for s in [(1, 128, 6, 6), (128, 128, 3, 3), (128,)]]
    expected = oracle(*one_node(op_type, *(x.astype(np.float32) for x in operands)))["out0"]
    model, feed = one_node(op_type, *(x.astype(dtype) for x in operands))
    actual = jaxgraph.load(model).run(feed, optimize=optimize)["out0"]
    assert_same(actual, expected.astype(dtype), tolerance)


def test_empty_batch():
    check_op("Conv", floats(0, 2, 5), floats(3, 2, 2))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    operands = floats(1, 2, 5, 5), floats(3, 2, 2, 2), floats(3), floats(1, 3, 4, 4)
    fused = {"activation": activation, "activation_params": parameters}
    check_op("FusedConv", *operands, domain="com.microsoft", **fused)


@pytest.mark.parametrize("masked", [True, False])
def test_deform_conv(masked):
    x, kernel, offsets = floats(2, 6, 5, 6), floats(4, 3, 2, 3), 2 * floats(2, 36, 3, 3)
    rest = [floats(4), floats(2, 18, 3, 3)] if masked else []
    steps = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check_op("DeformConv", x, kernel, offsets, *rest, opset=19, group=2, offset_group=3, **steps)


def test_deform_conv_without_offsets_is_conv_in_three_dimensions():
    x, kernel, still = floats(1, 2, 3, 4, 3), floats(3, 2, 2, 2, 1), np.zeros((1, 12, 2, 3, 3), "f")
    model, feed = one_node("DeformConv", x, kernel, still, opset=22)
    assert_same(jaxgraph.load(model).run(feed), oracle(*one_node("Conv", x, kernel)))


def test_col2im():
    steps = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check_op("Col2Im", floats(2, 12, 9), Fixed(ints(5, 6)), Fixed(ints(2, 3)), opset=18, **steps)


X = floats(1, 2, 5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("Conv", [X, floats(3, 2, 2), floats(2)], {}, "one bias"),
        ("Conv", [X, floats(3, 2, 2, dtype=np.float16)], {}, "same element type"),
        ("Conv", [X, floats(3, 2, 2)], {"kernel_shape": [3]}, "kernel_shape"),
        ("Conv", [X, floats(3, 2, 2)], {"group": 2}, "'node'"),
        ("Conv", [X, floats(3, 2, 2)], {"group": 0}, "'node'"),
        ("FusedConv", [X, X], {"domain": "com.microsoft", "activation": "Clip"}, "'Clip'"),
        ("DeformConv", [X, floats(3, 2, 2), X], {"opset": 19}, "offsets must be"),
        ("Col2Im", [X, ints(5), ints(2)], {"opset": 18}, "4 blocks"),
        ("CausalConvWithState", [X, floats(2, 1, 3), None, X], {"opset": 27}, "past state"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    model, feed = one_node(op_type, *inputs, **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
