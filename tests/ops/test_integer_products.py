import ml_dtypes
import numpy as np
import pytest

import jaxgraph
from tests.ops.quantized import codes, scales
from tests.ops.running import assert_same_values, run
from tests.support import Fixed, assert_same, check_op, floats, one_node, ops, oracle

U8, I8 = np.uint8, np.int8
MICROSOFT = {"domain": "com.microsoft"}


def weights(dtype, *shape):
    """Integers, of 7 bits if signed: without VNNI, ONNX Runtime's sums saturate in 16 bits."""
    return codes(dtype, *shape) // (2 if dtype == I8 else 1)


@pytest.mark.parametrize(
    ("left", "a", "right", "b", "b_zero"),
    [
        (U8, (2, 3, 7), I8, (7, 4), (4,)),
        (U8, (7,), U8, (2, 7, 4), ()),
        (I8, (3, 7), I8, (7,), (1,)),
    ],
)
def test_matmul_integer(left, right, a, b, b_zero):
    zeros = codes(left, seed=1), Fixed(codes(right, *b_zero, seed=2))
    check_op("MatMulInteger", codes(left, *a), Fixed(weights(right, *b)), *zeros)


def test_matmul_integer_without_zero_points():
    check_op("MatMulInteger", codes(U8, 3, 7), codes(U8, 7, 2))
    # ONNX Runtime leaves an empty sum uninitialized.
    assert_same(run("MatMulInteger", codes(U8, 3, 0), codes(U8, 0, 2)), np.zeros((3, 2), np.int32))


@pytest.mark.parametrize("a_zero", [(3,), (2, 3, 1)])
def test_a_zero_point_for_each_row(a_zero):
    a, b = codes(I8, 2, 3, 3), codes(U8, 2, 3, 4)
    a_zero, b_zero = codes(I8, *a_zero), codes(U8, 2, 1, 4)
    rows = a.astype(np.int32) - a_zero.reshape(-1, 3, 1)
    assert_same(run("MatMulInteger", a, b, a_zero, b_zero), rows @ (b.astype(np.int32) - b_zero))


def test_the_dot_is_in_int8_and_the_weights_are_summed_before_the_run():
    inputs = codes(U8, 3, 7), Fixed(weights(I8, 7, 4)), U8(3), Fixed(I8(0))
    program = check_op("MatMulInteger", *inputs)
    assert "(tensor<3x7xi8>, tensor<7x4xi8>) -> tensor<3x4xi32>" in program.stablehlo()
    assert "reduce_sum" not in ops(program)


@pytest.mark.parametrize(("left", "right"), [(U8, U8), (U8, I8), (I8, I8)])
def test_qlinear_matmul(left, right):
    a = codes(left, 2, 5, 9), scales(), codes(left, seed=1)
    b = map(Fixed, (weights(right, 9, 4), scales(4), codes(right, 4)))
    check_op("QLinearMatMul", *a, *b, scales(around=2), left(100), opset=10)


def test_qlinear_matmul_of_float8():
    x, zero = (np.array(each, ml_dtypes.float8_e4m3fn) for each in ([[1, 2], [0, 448]], 0))
    half, one = np.float32([0.5, 1])
    y = run("QLinearMatMul", x, half, zero, x, half, zero, one, zero, opset=21)
    assert_same_values(y, np.array([[0.25, 224], [0, 448]], x.dtype))


CONVOLUTIONS = [
    ((2, 3, 7, 6), (4, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((1, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [2, 1]}),
    ((1, 3, 6, 6), (3, 1, 3, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((1, 3, 5, 5), (2, 3, 1, 1), {"strides": [2, 2]}),
    ((1, 2, 3, 4, 5), (2, 2, 2, 1, 3), {}),
]


@pytest.mark.parametrize(("x", "kernel", "attributes"), CONVOLUTIONS)
def test_conv_integer(x, kernel, attributes):
    check_op("ConvInteger", codes(U8, *x), codes(U8, *kernel), U8(77), U8(140), **attributes)


def test_conv_integer_with_a_zero_point_for_each_filter():
    x, kernel, zeros = codes(U8, 1, 4, 5), codes(I8, 6, 2, 2), codes(I8, 6)
    centered = kernel.astype(np.float32) - zeros[:, None, None]
    (expected,) = oracle(*one_node("Conv", x.astype(np.float32), centered, group=2)).values()
    assert_same(run("ConvInteger", x, kernel, None, zeros, group=2), expected.astype(np.int32))


def qlinear_conv_inputs(dtype, x, kernel):
    filters = kernel[0]
    constants = weights(I8, *kernel), scales(filters), np.zeros(filters, I8), scales(around=0.7)
    bias = codes(np.int16, filters).astype(np.int32) // 8
    return codes(dtype, *x), scales(), dtype(9), *map(Fixed, (*constants, dtype(60), bias))


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(("x", "kernel", "attributes"), CONVOLUTIONS[:3])
def test_qlinear_conv(dtype, x, kernel, attributes):
    check_op("QLinearConv", *qlinear_conv_inputs(dtype, x, kernel), **attributes)


def test_qlinear_conv_with_channels_last():
    inputs = qlinear_conv_inputs(U8, (1, 5, 6, 3), (4, 3, 2, 2))
    check_op("QLinearConv", *inputs, channels_last=1, **MICROSOFT)


@pytest.mark.gpu_compiler
def test_qlinear_conv_compiles_for_a_gpu():
    x, kernel, attributes = CONVOLUTIONS[0]
    model, feed = one_node("QLinearConv", *qlinear_conv_inputs(U8, x, kernel), **attributes)
    assert "s32" in jaxgraph.load(model).compile(feed, target="h100").hlo()


@pytest.mark.parametrize("output", [(), (scales(around=1), U8(120))])
def test_qgemm(output):
    a, b = (codes(U8, 7, 3), scales(), U8(99)), (weights(I8, 4, 7), scales(4), np.zeros(4, I8))
    addend = codes(np.int16, 4).astype(np.int32)
    check_op("QGemm", *a, *b, addend, *output, alpha=0.5, transA=1, transB=1, **MICROSOFT)


@pytest.mark.parametrize("optional", [(), (codes(I8, 4), floats(4))])
def test_products_to_float(optional):
    b = Fixed(weights(I8, 7, 4))
    check_op("DynamicQuantizeMatMul", floats(2, 3, 7), b, scales(4), *optional, **MICROSOFT)
    inputs = codes(U8, 2, 3, 7), b, scales(), scales(4), U8(31), *optional
    check_op("MatMulIntegerToFloat", *inputs, **MICROSOFT)


@pytest.mark.parametrize(
    ("op_type", "inputs", "complaint"),
    [
        ("MatMulInteger", [floats(2, 2), floats(2, 2)], "one of int8, uint8"),
        ("MatMulInteger", [codes(U8, 2, 3), codes(U8, 3, 2), codes(U8, 3)], "cannot broadcast"),
        ("MatMulInteger", [codes(U8, 2, 3), codes(U8, 3, 2), codes(U8, 1, 3)], "summed axis"),
        ("MatMulInteger", [codes(U8, 2, 3), codes(U8, 3, 2), I8(0)], "types differ"),
        ("ConvInteger", [codes(U8, 1, 3, 4), codes(U8, 2, 2, 1)], "does not fit"),
        ("ConvInteger", [codes(U8, 1, 2, 4), codes(U8, 2, 2, 1), codes(U8, 2)], "expected one"),
    ],
)
def test_refusals(op_type, inputs, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs)
