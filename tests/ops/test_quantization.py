import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import jaxgraph
from tests.ops.quantized import codes, scales
from tests.ops.running import assert_same_values, check_reference, run
from tests.support import Fixed, check_op, floats, one_node, ops

both_ways = pytest.mark.parametrize("wrap", [np.asarray, Fixed])
GRANULARITIES = [
    (np.uint8, (), {"opset": 10}),
    (np.int8, (1,), {"opset": 13}),
    (np.int8, (6,), {"opset": 13}),
    (np.uint8, (2,), {"opset": 19, "axis": -3}),
    (np.int16, (2, 2, 5), {"opset": 21, "block_size": 3}),
    (np.uint16, (2, 6, 2), {"opset": 21, "block_size": 3, "axis": 2}),
    (np.int8, (5,), {"domain": "com.microsoft", "axis": 2}),
    (np.uint16, (6,), {"domain": "com.microsoft"}),
]


@both_ways
@pytest.mark.parametrize(("dtype", "shape", "node"), GRANULARITIES)
def test_granularities(dtype, shape, node, wrap):
    parameters = wrap(scales(*shape, around=0.02)), wrap(codes(dtype, *shape))
    check_op("QuantizeLinear", wrap(floats(2, 6, 5)), *parameters, **node)
    check_op("DequantizeLinear", wrap(codes(dtype, 2, 6, 5)), *parameters, **node)


def test_both_stay_whole():
    parameters = Fixed(scales(3)), Fixed(codes(np.int8, 3))
    assert ops(check_op("QuantizeLinear", floats(2, 3, 4), *parameters)) == ["quantize"]
    assert ops(check_op("DequantizeLinear", codes(np.int8, 2, 3, 4), *parameters)) == ["dequantize"]


@both_ways
def test_ties_round_as_after_a_true_division(wrap):
    scale = np.float32(0.37)
    x = (np.arange(-130, 130, dtype=np.float32) + 0.5) * scale
    check_op("QuantizeLinear", x, wrap(scale), wrap(np.int8(1)))


def test_extremes_saturate():
    check_op("QuantizeLinear", np.float32([np.inf, -np.inf, 1e20, -1e20]), np.float32(0.1))


def test_scalars_and_empty_tensors():
    check_op("QuantizeLinear", np.float32(3), np.float32(0.1))
    check_op("DequantizeLinear", codes(np.int8, 0, 3), scales(3))


def test_an_int32_bias():
    check_op("DequantizeLinear", Fixed(codes(np.int32, 4)), Fixed(scales(4)), axis=0)


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"])
def test_small_types_fold_as_they_run(name):
    dtype = getattr(ml_dtypes, name)
    parameters = Fixed(scales(3, around=0.2)), Fixed(np.zeros(3, dtype))
    check_reference("QuantizeLinear", Fixed(floats(5, 3)), *parameters)
    check_reference("DequantizeLinear", Fixed(abs(floats(5, 3)).astype(dtype)), *parameters)


def test_the_precision_of_the_division():
    x, scale = floats(200) * 100, np.float32(0.03)
    check_reference("QuantizeLinear", x, scale, np.int16(0), precision=TensorProto.FLOAT16)


def test_scales_that_are_powers_of_two():
    scale = np.array([[0.25, 4]], ml_dtypes.float8_e8m0fnu)
    x = np.array([[1, -6, 0.5, 3]], ml_dtypes.float4_e2m1fn)
    node = {"opset": 24, "block_size": 2}
    y = run("DequantizeLinear", x, scale, output_dtype=TensorProto.FLOAT16, **node)
    assert_same_values(y, np.float16([[0.25, -1.5, 2, 12]]))
    again = run("QuantizeLinear", y, scale, output_dtype=TensorProto.FLOAT4E2M1, **node)
    assert_same_values(again, x)


def test_float6():
    x = np.array([0.25, -7.5], ml_dtypes.float6_e2m3fn)
    check_reference("DequantizeLinear", Fixed(x), scales(), Fixed(np.zeros((), x.dtype)))
    inputs = np.float32([0.5, -99]), np.float32(2)
    model, feed = one_node("QuantizeLinear", *inputs, output_dtype=TensorProto.FLOAT6E2M3, opset=28)
    with pytest.warns(jaxgraph.PerformanceWarning, match="float6"):
        assert_same_values(jaxgraph.load(model).run(feed)["out0"], x)


@pytest.mark.parametrize(
    "x", [floats(9, 50), abs(floats(7)), -abs(floats(7)), floats(4) * 0, Fixed(floats(9))]
)
def test_dynamic(x):
    check_op("DynamicQuantizeLinear", x, outputs=3, tolerance=0, opset=11)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("QuantizeLinear", [floats(2, 3), scales(2)], {}, r"shape \[3\]"),
        ("QuantizeLinear", [floats(2, 6), scales(2, 2)], {"block_size": 2}, r"shape \[2, 3\]"),
        ("QuantizeLinear", [floats(2, 6), scales()], {"block_size": -1}, "negative"),
        ("QuantizeLinear", [floats(2), scales(), np.int8(0)], {"output_dtype": 2}, "differs"),
        ("QuantizeLinear", [floats(2), scales()], {"output_dtype": 1}, "cannot quantize"),
        ("DequantizeLinear", [np.int8(1), scales(), np.uint8(0)], {}, "types differ"),
        ("DequantizeLinear", [np.int8(1), scales()], {"output_dtype": 6}, "cannot dequantize"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, opset=23, **attributes)
