"""Unusual weights, data and graphs. ONNX Runtime judges with its optimizations on and off."""

import numpy as np
import onnx
import onnxruntime
import pytest

import jaxgraph
from tests.support import floats, oracle, parse

IMAGE, KERNEL = floats(1, 8, 6, 6), floats(8, 8, 1, 1)


def worst_error(small, model, feed):
    results = [small.run(feed)["y"]]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for runtime in None, "onnxruntime":
        exported = small.to_onnx(runtime=runtime)
        onnx.checker.check_model(exported, full_check=True)
        optimized = onnxruntime.InferenceSession(exported.SerializeToString(), options)
        results += [oracle(exported, feed)["y"], optimized.run(["y"], feed)[0]]
    expected = oracle(model, feed)["y"].astype("f8")
    return np.max([np.linalg.norm(x - expected) for x in results]) / np.linalg.norm(expected)


def model_of(body, x, opset=17, **weights):
    type = "float16" if x.dtype == np.float16 else "float"
    model = parse(f"g ({type}{list(x.shape)} x) => (y) {{ {body} }}", opset, **weights)
    return onnx.shape_inference.infer_shapes(model)


def error_of(body, x, *types, **weights):
    model = model_of(body, x, **weights)
    small = jaxgraph.load(model).quantize(*types, calibration=[{"x": x}])
    return worst_error(small, model, {"x": x})


@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.02), ("int4", 0.1), ("float8", 0.04)])
def test_float16_scales_that_are_subnormal(weights, bound):
    x, w = (floats(5, 64) * 1000).astype("f2"), (floats(64, 16) * 3e-6).astype("f2")
    assert error_of("y = MatMul(x, w)", x, weights, w=w) < bound


def test_a_weight_that_could_overflow_stays_float():
    x, w = (floats(5, 64) / 1000).astype("f2"), (floats(64, 64) * 4e4).clip(-65504, 65504)
    body, v = "a = MatMul(x, w)  y = MatMul(a, v)", (floats(64, 16) / 8).astype("f2")
    assert error_of(body, x, "int8", w=w.astype("f2"), v=v) < 0.02


@pytest.mark.parametrize("size", [0, 1e20])
def test_calibration_that_gives_no_hessian(size):
    model = model_of("y = MatMul(x, w)", x := floats(5, 64), w=floats(64, 16))
    small = jaxgraph.load(model).quantize("int4", calibration=[{"x": x * size}])
    (row,) = small.quantization
    assert row.method == "nearest" and 0.05 < row.error < 0.1
    assert worst_error(small, model, {"x": x}) < 0.1


def test_a_gemm_that_transposes_its_input():
    body = "y = Gemm<transA=1>(x, w)"
    assert error_of(body, floats(64, 5), "int8", "int8", w=floats(64, 16)) < 0.02


@pytest.mark.parametrize("activation", ["Relu(a)", "Clip(a, low, high)"])
def test_an_activation_before_float8_is_not_lost(activation):
    body = f"a = Conv(x, w)  r = {activation}  y = Conv(r, v)"
    weights = {"w": KERNEL, "v": KERNEL[::-1], "low": np.float32(0), "high": np.float32(6)}
    assert error_of(body, IMAGE, "float8", "float8", **weights) < 0.08


@pytest.mark.parametrize(
    "middle",
    [
        "p = MaxPool<kernel_shape=[2,2]>(a)  r = Clip(p, low)",
        "p = MaxPool<kernel_shape=[2,2]>(a)"
        "  r = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(p)",
        "r = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(a)",
    ],
)
def test_pools_between_convolutions(middle):
    body = f"a = Conv(x, w)  {middle}  y = Conv(r, v)"
    weights = {"w": KERNEL / 30, "v": KERNEL, "low": np.float32(1)}
    assert error_of(body, IMAGE, "int8", "int8", opset=19, **weights) < 0.03


def test_a_shared_kernel_leaves_room_for_each_bias():
    kernel = KERNEL * np.float32([1e-12, *[1] * 7]).reshape(8, 1, 1, 1)
    body, bias = "a = Conv(x, w, b)  y = Conv(a, w)", np.float32([20, *[0] * 7])
    assert error_of(body, IMAGE, "int8", "int8", w=kernel, b=bias) < 0.03


@pytest.mark.parametrize(("weights", "depth", "bound"), [("int8", 37, 0.02), ("int4", 64, 0.1)])
def test_products_in_bodies_load_with_optimizations(weights, bound, depth):
    text = f"""g (float[1,{depth}] x, bool c) => (float[1,256] y) {{
      y = If(c) <then_branch = t () => (float[1,256] p) {{ p = MatMul(x, w) }},
                 else_branch = e () => (float[1,256] q) {{ q = Gemm(x, w, b) }}> }}"""
    model = parse(text, w=floats(depth, 256), b=floats(256))
    feed, small = (
        {"x": floats(1, depth), "c": np.array(True)},
        jaxgraph.load(model).quantize(weights),
    )
    assert worst_error(small, model, feed) < bound
    read_back = jaxgraph.load(small.to_onnx()).compile(feed)
    assert [x.op for x in read_back.graph.walk()] == [
        x.op for x in small.compile(feed).graph.walk()
    ]


def test_a_local_function_may_have_any_name():
    text = """<ir_version: 10, opset_import: ["": 17, "own": 1]>
      g (float[5,64] x) => (float[5,16] y) { [call] y = own.QuantizeMe(x, w) }
      <domain: "own", opset_import: ["": 17]> QuantizeMe(p, q) => (r) { [dot] r = MatMul(p, q) }"""
    (row,) = jaxgraph.load(parse(text, w=floats(64, 16))).quantize().quantization
    assert (row.id, row.weights) == ("call/dot", "int8")


def test_a_scalar_is_no_calibration_data():
    model = jaxgraph.load(model_of("y = Conv(x, w)", IMAGE, w=KERNEL))
    with pytest.raises(jaxgraph.Error, match="must be an iterable"):
        model.quantize(calibration=np.array(1))
