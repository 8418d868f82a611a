import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper
from onnx.reference import ReferenceEvaluator

import jaxgraph
from tests.ops.running import assert_same_values, check_reference, run
from tests.support import Fixed, agree, assert_same, check_op, one_node, ops, parse

SPECIAL = np.float32([0, -0.0, 0.3, -2.5, 450, 470, 6e4, 7e4, -1e9, np.inf, -np.inf, np.nan])
FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
both_ways = pytest.mark.parametrize("wrap", [np.asarray, Fixed])


@both_ways
@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.float32([-2.7, 2.7, 0.5]), T.INT64),
        (np.int16([200, -200]), T.INT8),
        (SPECIAL, T.BOOL),
        (SPECIAL, T.FLOAT16),
        (np.array(True), T.DOUBLE),
    ],
)
def test_cast(x, to, wrap):
    with np.errstate(over="ignore"):
        check_op("Cast", wrap(x), to=to, opset=7)


@pytest.mark.parametrize("to", FLOAT8)
@pytest.mark.parametrize("saturate", [0, 1])
def test_float8_folds_as_it_runs(to, saturate):
    check_reference("Cast", Fixed(SPECIAL), to=to, saturate=saturate)


@pytest.mark.parametrize("to", [T.FLOAT8E4M3FN, T.FLOAT8E5M2FNUZ])
def test_float8_at_opset_19(to):
    text = f"g (float[4] x) => (float[4] y) {{ q = Cast<to={to}>(x) y = Cast<to=1>(q) }}"
    agree(parse(text, opset=19), {"x": np.float32([0.3, 1e9, np.inf, -np.inf])})


@both_ways
@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.array([-8, 7], ml_dtypes.int4), T.FLOAT8E4M3FN),
        (np.array([-8, 7], ml_dtypes.int4), T.UINT2),
        (np.array([-6, 1.5], ml_dtypes.float4_e2m1fn), T.INT4),
        (np.array([0, 3], ml_dtypes.uint2), T.BOOL),
        (np.array([-57344, 3], ml_dtypes.float8_e5m2), T.FLOAT8E4M3FN),
        (np.int64([1000, -3]), T.FLOAT4E2M1),
        (np.float32([-3.7, 6.9, 100, np.nan]), T.INT4),
    ],
)
def test_between_small_types(x, to, wrap):
    model, _ = one_node("Cast", x, to=to, opset=25)
    from_real = np.int64 if "int" in x.dtype.name else np.float32
    with np.errstate(invalid="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"in0": x.astype(from_real)})
    assert_same_values(run("Cast", wrap(x), to=to, opset=25), expected)


@both_ways
@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_e8m0_rounding(round_mode, wrap):
    x = np.float32([1, 1.01, 1.49, 1.5, 3, 0.3, 2.0**127, 2.0**-126])
    check_reference("Cast", wrap(x), to=T.FLOAT8E8M0, round_mode=round_mode)


@pytest.mark.parametrize(("saturate", "codes"), [(1, [0, 0, 254, 254, 255]), (0, [255] * 5)])
def test_e8m0_out_of_range(saturate, codes):
    x = np.float64([0, 1e-60, 1e60, np.inf, np.nan])
    y = run("Cast", x, to=T.FLOAT8E8M0, saturate=saturate, opset=24)
    assert list(y.view(np.uint8)) == codes


@pytest.mark.parametrize(
    ("to", "dtype"),
    [(T.FLOAT6E2M3, ml_dtypes.float6_e2m3fn), (T.FLOAT6E3M2, ml_dtypes.float6_e3m2fn)],
)
def test_float6_is_cast_on_the_host(to, dtype):
    x = SPECIAL[:-1]
    model, feed = one_node("Cast", x, to=to, opset=28)
    with pytest.warns(jaxgraph.PerformanceWarning, match="float6"):
        assert_same_values(jaxgraph.load(model).run(feed)["out0"], x.astype(dtype))
    model, feed = one_node("Cast", x.astype(dtype), to=T.FLOAT, opset=28)
    with pytest.warns(jaxgraph.PerformanceWarning, match="float6"):
        assert_same(jaxgraph.load(model).run(feed)["out0"], x.astype(dtype).astype(np.float32))


def test_float6_between_other_ops():
    body = f"a = Neg(x) q = Cast<to={T.FLOAT6E2M3}>(a) b = Cast<to=1>(q) y = Add(b, x)"
    model = jaxgraph.load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset=28))
    with pytest.warns(jaxgraph.PerformanceWarning, match="float6"):
        assert_same(model.run({"x": np.float32([1, 10])})["y"], np.float32([0, 2.5]))


def test_float6_weights_need_no_host():
    check_reference("Cast", Fixed(np.array([0.125, -7.5], ml_dtypes.float6_e2m3fn)), to=T.FLOAT)


def test_cast_like_stays_one_node():
    assert ops(check_op("CastLike", SPECIAL[:4], np.int32([]), opset=15)) == ["cast"]


def test_strings_are_cast_on_the_host():
    model, feed = one_node("Cast", np.array(["1.5", "-INF"], object), to=T.FLOAT)
    with pytest.warns(jaxgraph.PerformanceWarning):
        agree(model, feed)
    model, feed = one_node("CastLike", np.int64([12]), np.array(["a"], object))
    with pytest.warns(jaxgraph.PerformanceWarning):
        assert list(jaxgraph.load(model).run(feed)["out0"]) == ["12"]


@both_ways
@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.array([-8, -1, 3], ml_dtypes.int4), T.FLOAT4E2M1),
        (np.array([-2, 1], ml_dtypes.int2), T.UINT2),
        (np.uint8([0, 1]), T.BOOL),
        (np.uint8(0x38), T.FLOAT8E4M3FN),
        (np.complex64([1 + 2j]), T.INT64),
        (np.float64(1.1), T.COMPLEX64),
    ],
)
def test_bitcast(x, to, wrap):
    expected = np.asarray(x).view(helper.tensor_dtype_to_np_dtype(to))
    assert_same(run("BitCast", wrap(x), to=to, opset=26), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes", "complaint"),
    [
        ("Cast", {"to": 99}, "not an ONNX element type"),
        ("Cast", {"to": T.COMPLEX64}, "complex"),
        ("Cast", {"to": T.FLOAT8E8M0, "round_mode": "even"}, "round_mode"),
        ("BitCast", {"to": T.INT16}, "16 bits, not 32"),
        ("BitCast", {"to": T.STRING}, "strings"),
    ],
)
def test_refusals(op_type, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, SPECIAL, opset=26, **attributes)
