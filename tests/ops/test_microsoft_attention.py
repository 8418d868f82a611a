"""ONNX Runtime's Attention, QAttention and MultiHeadAttention."""

import numpy as np
import onnx
import pytest

import jaxgraph
from tests.support import agree, assert_same, check_op, floats, one_node, oracle

DOMAIN = "com.microsoft"
X, WEIGHTS, BIAS = floats(2, 3, 6), floats(6, 24) / 2, floats(24)
Q, K, V = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 8, seed=1)


def int32(*values):
    return np.array(values, np.int32)


def masks(keys):
    return {
        "none": None,
        "ends": int32(keys, 2),
        "ends and starts": int32(keys, keys - 1, 1, 0),
        "ends and offsets": int32(keys, 2, 0, 3, 6, 0, keys, 2 * keys),
        "by key": (floats(2, keys) > -0.5).astype(np.int32),
        "by query and key": (floats(2, 3, keys) > -0.5).astype(np.int32),
    }


def check(op_type, *inputs, dtype=np.float32, **node):
    inputs = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    tolerance = 1e-5 if dtype == np.float32 else 3e-3
    check_op(op_type, *inputs, domain=DOMAIN, num_heads=2, tolerance=tolerance, **node)


def node_of(op_type, *inputs, **node):
    return one_node(op_type, *inputs, domain=DOMAIN, num_heads=2, **node)


def run(model, feed):
    return jaxgraph.load(model).run(feed, strict=True)


@pytest.mark.parametrize("mask", masks(3))
def test_attention_masks(mask):
    # A mild filter value shows that it is added, and keeps fully masked rows well conditioned.
    check("Attention", X, WEIGHTS, BIAS, masks(3)[mask], mask_filter_value=-3.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mask", ["none", "ends", "by key"])
def test_attention_with_a_past(mask, dtype):
    past = floats(2, 2, 2, 4, 4)
    node = {"outputs": 2, "unidirectional": 1, "dtype": dtype}
    check("Attention", X, WEIGHTS, BIAS, masks(7)[mask], past, **node)


def test_attention_with_a_bias_and_wider_values():
    node = {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.7}
    check("Attention", X, WEIGHTS, BIAS, int32(3, 2), None, floats(1, 2, 3, 3), **node)


def test_a_mask_of_one_column_hides_nothing():
    check("Attention", X, WEIGHTS, BIAS, int32([1], [0]))


def test_a_filter_value_beyond_float16():
    node = {"mask_filter_value": float(np.finfo(np.float32).min), "dtype": np.float16}
    check("Attention", X, WEIGHTS, BIAS, int32(3, 0), **node)


def test_a_square_mask_is_cut_to_the_queries_and_keys():
    square, past = (floats(2, 1, 9, 9) > -0.5).astype(np.int32), floats(2, 2, 2, 4, 4)
    cut = node_of("Attention", X, WEIGHTS, BIAS, square[:, 0, 4:7, :7], past, outputs=2)
    assert_same(run(*node_of("Attention", X, WEIGHTS, BIAS, square, past, outputs=2)), oracle(*cut))


@pytest.mark.parametrize(("dtype", "columns"), [(np.uint8, ()), (np.int8, (24,))])
def test_quantized_attention(dtype, columns):
    x, weights = (np.abs(X) * 40).astype(np.uint8), (np.abs(WEIGHTS) * 40).astype(dtype)
    scales = np.array(0.02, np.float32), np.asarray(np.abs(floats(*columns)) / 40)
    zeros = np.array(30, np.uint8), np.full(columns, 9, dtype)
    rest = int32(7, 5), *zeros, floats(2, 2, 2, 4, 4)
    check("QAttention", x, weights, BIAS, *scales, *rest, outputs=2, unidirectional=1)


@pytest.mark.parametrize("mask", ["ends", "ends and offsets", "by key", "by query and key"])
def test_multi_head_masks(mask):
    bias = floats(2, 1, 3, 5)
    check("MultiHeadAttention", Q, K, V, BIAS, masks(5)[mask], bias, mask_filter_value=-3.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("count", [1, 3])
def test_multi_head_with_a_past(count, dtype):
    new = [x[:, :count] for x in (Q, K, V)]
    past = floats(2, 2, 4, 4), floats(2, 2, 4, 4, seed=1)
    node = {"outputs": 3, "unidirectional": 1, "dtype": dtype}
    check("MultiHeadAttention", *new, BIAS, None, None, *past, **node)


def test_a_single_causal_query_sees_all_keys():
    check("MultiHeadAttention", Q[:, :1], K, floats(2, 5, 12), unidirectional=1, scale=0.2)


def test_multi_head_over_cached_keys():
    check("MultiHeadAttention", Q, floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), BIAS)


def test_multi_head_scores():
    inputs = Q, K, V, BIAS, int32(5, 3), floats(1, 2, 3, 5)
    model, feed = node_of("MultiHeadAttention", *inputs, outputs=4, mask_filter_value=-3.0)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # not inferred
    agree(model, feed, strict=True)


def test_multi_head_packed_inputs():
    q = floats(2, 5, 8, seed=2)
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in (q, K, V)], 3)
    expected = oracle(*node_of("MultiHeadAttention", q, K, V))
    assert_same(run(*node_of("MultiHeadAttention", packed)), expected)
    assert_same(run(*node_of("MultiHeadAttention", q, packed[:, :, :, 1:])), expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("Attention", (X, WEIGHTS), {"do_rotary": 1}, "do_rotary"),
        ("Attention", (X, WEIGHTS), {"past_present_share_buffer": 1}, "share_buffer"),
        ("Attention", (X, WEIGHTS), {"qkv_hidden_sizes": [8, 8, 4]}, "cannot split"),
        ("Attention", (X, WEIGHTS, BIAS, int32(1, 2, 3)), {}, "the mask"),
        ("MultiHeadAttention", (Q, K, V), {"unidirectional": 1}, "as many new keys"),
        ("MultiHeadAttention", (Q,), {}, "an input is missing"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(*node_of(op_type, *inputs, **attributes))


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize("filter_value", [-np.inf, LOWEST, -3.0])
@pytest.mark.parametrize("hidden", [None, -np.inf, LOWEST])
@pytest.mark.parametrize("mask", [None, int32([0, 0, 1], [0, 0, 0])])
def test_left_padding_under_a_causal_mask(mask, hidden, filter_value):
    bias = hidden and np.tile(np.float32([hidden, 0, 0]), (2, 1, 3, 1))
    node = {"unidirectional": 1, "mask_filter_value": filter_value}
    check("MultiHeadAttention", Q, K[:, :3], V[:, :3], None, mask, bias, **node)
    check("Attention", X, WEIGHTS, BIAS, mask, None, bias, **node)


def test_left_padding_in_a_shared_buffer():
    mask, past = int32([0, 0, 1, 1], [0, 1, 1, 1]), floats(2, 2, 6, 4)
    inputs = Q, K[:, :3], V[:, :3], None, mask, None, past, past, int32(1), np.zeros((2, 1, 6), "i")
    node = {"outputs": 3, "unidirectional": 1, "mask_filter_value": -np.inf}
    model, feed = node_of("MultiHeadAttention", *inputs, **node)
    assert_same(run(model, feed)["out0"], oracle(model, feed)["out0"])
