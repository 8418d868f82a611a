import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import jaxgraph
from tests.ops.running import assert_same_values, run
from tests.support import Fixed, agree, assert_same, check_op, floats, ints, oracle, parse


@pytest.mark.parametrize(
    "attributes", [{"value_float": 1.5}, {"value_ints": [1, 2]}, {"value_floats": [0.5]}]
)
def test_constant(attributes):
    check_op("Constant", **attributes)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_constant_of_shape(shape):
    check_op("ConstantOfShape", Fixed(ints(*shape)), opset=9)


@pytest.mark.parametrize(
    "name", ["bool", "uint64", "bfloat16", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"]
)
@pytest.mark.parametrize("size", [3, 5001])  # folded, and not
def test_constant_of_shape_in_each_type(name, size):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    value = numpy_helper.from_array(np.ones(1, dtype))
    y = run("ConstantOfShape", Fixed(ints(size)), value=value, opset=25)
    assert_same_values(y, np.ones(size, dtype))


@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
@pytest.mark.parametrize(
    "bounds",
    [
        np.int64([2**60, 2**60 + 7, 3]),
        np.int32([10, 3, -2]),
        np.int32([3, 10, -2]),
        np.int16([-30000, 30000, 7000]),
        np.float32([0, 1, 0.1]),
        np.float64([1, -1, -0.3]),
    ],
)
def test_range(bounds, wrap):
    check_op("Range", *map(wrap, bounds), opset=11)


def test_ranges_of_one_length_share_a_stage():
    text = "g (int64 a) => (int64[N] y) { b = Add(a, n) y = Range(a, b, one) }"
    model = parse(text, n=np.int64(4), one=np.int64(1))
    program = agree(model, {"a": np.array(3)})
    (_, stage) = program.graph
    feed = {"a": np.array(8)}
    assert_same(program.run(feed), oracle(model, feed))
    assert list(program.graph)[1].bodies == stage.bodies


@pytest.mark.parametrize(
    "attributes", [{}, {"k": -1, "dtype": TensorProto.INT64}, {"k": 2}, {"k": 9}]
)
def test_eye_like(attributes):
    check_op("EyeLike", floats(3, 4), opset=9, **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "complaint"),
    [
        ("Range", ints(0, 5, 0), "delta is zero"),
        ("Range", [*map(Fixed, np.float32([0, 5, 0]))], "delta is zero"),
        ("Range", np.float32([0, np.inf, 1]), "infinity"),
        ("Range", [*map(Fixed, np.float32([0, np.inf, 1]))], "infinity"),
        ("Range", [*map(Fixed, np.float32([0, np.nan, 1]))], "NaN"),
        ("Range", [ints(0, 1), *ints(5, 1)], "scalars"),
        ("ConstantOfShape", [ints(2, -1)], "negative"),
        ("EyeLike", [floats(3)], "needs a matrix"),
    ],
)
def test_refusals(op_type, inputs, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs)
