import functools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.ops import running
from tests.ops.quantized import codes, scales
from tests.support import Fixed, agree, assert_same, check_op, floats, ints, one_node, oracle

DOMAIN = "com.microsoft"
check = functools.partial(check_op, domain=DOMAIN, opset=21)
run = functools.partial(running.run, domain=DOMAIN, opset=21)
both_types = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
U8 = np.uint8


def parameters(dtype, around=0.05, seed=0):
    middle = 128 if dtype == U8 else 0
    return Fixed(scales(around=around, seed=seed)), Fixed(dtype(middle + 7 * seed - 10))


def tensor(dtype, *shape, seed=1):
    return codes(dtype, *shape, seed=seed), *parameters(dtype, seed=seed)


@both_types
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary(op_type, dtype):
    check(op_type, *tensor(dtype, 4, 5), *tensor(dtype, 5, seed=2), *parameters(dtype, 0.15))


def test_zero_points_may_be_left_out():
    x, scale, zero = codes(np.int8, 9), scales(), np.int8(0)
    for op_type, operands in (("QLinearAdd", 2), ("QLinearSigmoid", 1)):
        explicit = one_node(op_type, *(x, scale, zero) * operands, scale, zero, domain=DOMAIN)
        assert_same(run(op_type, *(x, scale, None) * operands, scale), oracle(*explicit)["out0"])


@both_types
@pytest.mark.parametrize(
    ("op_type", "around", "attributes"),
    [
        ("QLinearSigmoid", 0.01, {}),
        ("QLinearLeakyRelu", 0.05, {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", 0.01, {}),
        ("QLinearGlobalAveragePool", 0.01, {"channels_last": 1}),
    ],
)
def test_unary(op_type, around, attributes, dtype):
    check(op_type, *tensor(dtype, 2, 3, 4, 5), *parameters(dtype, around), **attributes)


@both_types
@pytest.mark.parametrize("opset", [12, 13])
def test_softmax(opset, dtype):
    output = Fixed(np.float32(1 / 256)), Fixed(dtype(np.iinfo(dtype).min))
    model, feed = one_node(
        "QLinearSoftmax", *tensor(dtype, 2, 3, 4), *output, domain=DOMAIN, axis=1
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    agree(model, feed, strict=True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 1, 1, 0]},
        {"pads": [1, 1, 1, 0], "count_include_pad": 1, "channels_last": 1},
        {"strides": [2, 2], "ceil_mode": 1},
        {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
def test_average_pool(attributes):
    inputs = *tensor(U8, 1, 4, 6, 5), *parameters(U8)
    check("QLinearAveragePool", *inputs, kernel_shape=[3, 2], **attributes)


@both_types
def test_concat_and_where(dtype):
    operands = *tensor(dtype, 2, 3), *tensor(dtype, 2, 1, seed=2)
    check("QLinearConcat", *parameters(dtype), *operands, axis=-1)
    check("QLinearWhere", floats(3) > 0, *operands, *parameters(dtype))


def n_bits(bits, zero_points=None, depth=40, block_of=None):
    blocks = -(-depth // 16)
    weights = codes(U8, 5, blocks, 2 * bits), scales(5, blocks), zero_points, block_of, floats(5)
    inputs = floats(2, 3, depth), *(None if each is None else Fixed(each) for each in weights)
    return inputs, {"K": depth, "N": 5, "bits": bits, "block_size": 16}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        n_bits(4, depth=32),
        n_bits(2),
        n_bits(8),
        n_bits(4, codes(U8, 5, 2)),
        n_bits(4, codes(U8, 10)),
        n_bits(2, codes(U8, 5, 1)),
        n_bits(8, codes(U8, 5, 3)),
        n_bits(4, scales(5, 3, around=8)),
        # No zero points: with them, even a g_idx that reorders nothing upsets ONNX Runtime.
        n_bits(4, depth=48, block_of=np.arange(48, dtype=np.int32) % 3),
    ],
)
def test_matmul_n_bits(inputs, attributes):
    check("MatMulNBits", *inputs, **attributes)


def test_matmul_n_bits_with_an_omitted_projection():
    (a, _, *rest), attributes = n_bits(4)
    check("MatMulNBits", a, Fixed(codes(U8, 0, 3, 8)), *rest, **attributes)


@pytest.mark.parametrize("with_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "data", "scale", "zero_points", "attributes"),
    [
        (ml_dtypes.int4, (6, 40), (6, 3), (6, 3), {}),
        (ml_dtypes.uint4, (40, 6), (3, 6), (3, 6), {"quantize_axis": 0}),
        (ml_dtypes.uint4, (32, 6), (2, 6), (2, 6), {"quantize_axis": 0, "gather_axis": 1}),
        (U8, (6, 24), (6, 3), (6, 2), {}),
        (U8, (6, 8), (6, 2), (6, 1), {"bits": 2}),
        (U8, (6, 32), (6, 2), (6, 2), {"bits": 8}),
    ],
)
def test_gather_block_quantized(dtype, data, scale, zero_points, attributes, with_zero_points):
    zeros = [Fixed(codes(dtype, *zero_points))] if with_zero_points else []
    inputs = Fixed(codes(dtype, *data)), ints(5, -1, 0, 2).reshape(2, 2), Fixed(scales(*scale))
    check("GatherBlockQuantized", *inputs, *zeros, block_size=16, **attributes)


@pytest.mark.parametrize(
    ("quant_type", "columns", "depth", "block_size"), [(0, 6, 32, 16), (1, 7, 45, 64)]
)
def test_matmul_bnb4(quant_type, columns, depth, block_size):
    """Blocks may straddle rows, the last may be cut short, and half a byte may be left over."""
    count = columns * depth
    weights = Fixed(codes(U8, -(-count // 2))), Fixed(scales(-(-count // block_size)))
    node = {"K": depth, "N": columns, "block_size": block_size, "quant_type": quant_type}
    check("MatMulBnb4", floats(2, 3, depth), *weights, **node)
    # ONNX Runtime's CPU kernel transposes even with transB=0, against its own schema.
    identity, x = np.eye(depth, dtype=np.float32), floats(3, columns)
    turned = oracle(*one_node("MatMulBnb4", identity, *weights, domain="com.microsoft", **node))
    assert_same(run("MatMulBnb4", x, *weights, transB=0, **node), x @ turned["out0"].T)
    with pytest.raises(jaxgraph.Error, match=r"bytes and .* scales"):
        run("MatMulBnb4", identity, codes(U8, 7), weights[1], **node)


def test_gather_block_quantized_of_float8():
    data = Fixed(floats(3, 8).astype(ml_dtypes.float8_e4m3fn))
    check("GatherBlockQuantized", data, ints(2, 0, -3), Fixed(scales(1, 1)), block_size=0)


def test_one_bucket_of_gather_block_quantized_serves_every_length():
    inputs = Fixed(codes(U8, 9, 16)), ints(1), Fixed(scales(9, 2))
    model, _ = one_node("GatherBlockQuantized", *inputs, domain="com.microsoft", block_size=16)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    agree_in_buckets(model, [{"in1": np.arange(-2, n)} for n in (1, 3, 5)], {"n": [8]})


@pytest.mark.parametrize("token", [3, -4, 2**32 + 1])
def test_gather_block_quantized_treats_a_token_out_of_range_as_gather_does(token):
    inputs = Fixed(codes(U8, 3, 16)), ints(1, 1), Fixed(scales(3, 2))
    model, feed = one_node("GatherBlockQuantized", *inputs, domain="com.microsoft", block_size=16)
    program, bad = jaxgraph.load(model).compile(feed), {"in1": ints(1, token)}
    with pytest.raises(jaxgraph.Error, match=f"'node'.*the index {token} is out of range"):
        program.run(bad)
    right, wrong = np.asarray(program(bad)["out0"])
    assert_same(right, oracle(model, feed)["out0"][0])
    assert np.isnan(wrong).all()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"weight_prepacked": 1}, "prepacked"),
        ({"bits": 3}, "bits=3"),
        ({"bits": 8}, "codes of 8 bits"),
        ({"K": 41}, "K=41"),
    ],
)
def test_matmul_n_bits_refusals(changes, complaint):
    inputs, attributes = n_bits(4)
    with pytest.raises(jaxgraph.Error, match=complaint):
        run("MatMulNBits", *inputs, **attributes | changes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "complaint"),
    [
        ("QLinearAdd", tensor(U8, 2), "operand is missing"),
        ("QLinearSigmoid", tensor(U8, 2), "needs a scale"),
        ("QLinearSigmoid", [codes(U8, 2), scales(2), None, scales()], "expected one"),
        ("GatherBlockQuantized", [codes(U8, 2, 64), ints(0), scales(2, 2)], "needs scales"),
    ],
)
def test_refusals(op_type, inputs, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs)
