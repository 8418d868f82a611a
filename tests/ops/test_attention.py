"""Attention, RotaryEmbedding, LinearAttention and FlexAttention, beyond ONNX's own tests."""

import jax
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import jaxgraph
from jaxgraph.ops.attention import attention
from tests.support import Fixed, assert_same, check_op, floats, ints, one_node, ops, oracle, parse

Q, K, V = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
PAST = floats(2, 2, 4, 8), floats(2, 2, 4, 6)


def run(model, feed):
    return jaxgraph.load(model).run(feed, strict=True)


def check_with_reference(model, feed):
    """Checks against `onnx.reference`, for what ONNX Runtime does not implement."""
    program = jaxgraph.load(model).compile(feed, strict=True)
    assert_same(list(program.run(feed).values()), ReferenceEvaluator(model).run(None, feed))
    return program


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_attention_with_a_cache_stays_whole(opset, dtype, tolerance):
    inputs = [x.astype(dtype) for x in (Q, K, V, floats(3, 9), *PAST)]
    program = check_op(
        "Attention", *inputs, opset=opset, outputs=3, tolerance=tolerance, softcap=2.0, scale=0.3
    )
    assert ops(program).count("attention") == 1


@pytest.mark.parametrize("mode", range(4))
def test_the_scores_as_an_output(mode):
    mask = floats(2, 1, 3, 9)
    check_op("Attention", Q, K, V, mask, *PAST, opset=24, outputs=4, qk_matmul_output_mode=mode)


def test_padding_lengths_are_data():
    program = check_op("Attention", Q, K, V, None, None, None, ints(5, 3), opset=24, is_causal=1)
    assert "stage" not in ops(program)


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_window_can_leave_a_query_without_keys(outputs):
    keys, values = K[:, :, :1], V[:, :, :1]
    node = {"left_window_size": 1, "right_window_size": 2**40, "qk_matmul_output_mode": 3}
    check_with_reference(*one_node("Attention", Q, keys, values, opset=25, outputs=outputs, **node))


def test_attention_in_float64():
    model, feed = one_node("Attention", *(x.astype(np.float64) for x in (Q, K, V)), opset=23)
    assert_same(run(model, feed)["out0"], ReferenceEvaluator(model).run(None, feed)[0], 1e-13)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 0)])
def test_empty_sequences(queries, keys):
    inputs = Q[:, :, :queries], K[:, :, :keys], V[:, :, :keys]
    y = run(*one_node("Attention", *inputs, opset=23, is_causal=1))["out0"]
    assert_same(y, np.zeros((2, 4, queries, 6), np.float32))


def test_a_masked_row_has_a_finite_gradient():
    bias = np.zeros((3, 5), np.float32)
    bias[1] = -np.inf
    gradient = jax.grad(lambda k: attention(Q, k, V, bias, scale=1.0, zero_masked_rows=True).sum())
    assert np.isfinite(gradient(K)).all()


@pytest.mark.parametrize(
    ("inputs", "attributes", "complaint"),
    [
        ((floats(2, 3, 3, 8), K, V), {}, "do not fit together"),
        ((floats(2, 3, 8),) * 3, {}, "cannot split"),
        ((Q, K, V), {"q_num_heads": 2}, "head counts"),
        ((Q, K, V, floats(4, 5)), {}, "broadcast"),
        ((Q, K, V, None, PAST[0]), {}, "both past keys and past values"),
        ((Q, K, V, None, *PAST, ints(1, 1)), {}, "not both"),
        ((Q, K, V), {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ((Q, K, V), {"left_window_size": -2}, "window"),
    ],
)
def test_attention_refuses(inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(*one_node("Attention", *inputs, opset=25, **attributes))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
def test_partial_rotation(interleaved, wrap):
    inputs = Q, floats(7, 2), floats(7, 2, seed=1), ints([0, 1, 2], [6, 4, 5])
    node = {"interleaved": interleaved, "rotary_embedding_dim": 4}
    check_op("RotaryEmbedding", *map(wrap, inputs), opset=23, **node)


def test_rotation_refuses_tables_of_another_width():
    with pytest.raises(jaxgraph.Error, match="does not rotate 8"):
        run(*one_node("RotaryEmbedding", Q, floats(2, 3, 2), floats(2, 3, 2), opset=23))


@pytest.mark.parametrize("opset", [27, 29])
def test_linear_attention_is_one_scan(opset):
    q, k, v = floats(2, 9, 16), floats(2, 9, 8) / 2, floats(2, 9, 6)
    gates = -np.abs(floats(2, 9, 2)), np.abs(floats(2, 9, 1)) / 4
    node = {"opset": opset, "outputs": 2, "q_num_heads": 4, "kv_num_heads": 2}
    program = check_with_reference(*one_node("LinearAttention", q, k, v, None, *gates, **node))
    assert ops(program).count("scan") == 1


def test_a_score_modifier_reads_outer_values():
    model = parse("""
        <ir_version: 10, opset_import: ["" : 23, "ai.onnx.preview" : 1]>
        flex (float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,6] v, float[3,5] b) => (float[] y) {
            y = ai.onnx.preview.FlexAttention <score_mod = add (float[] s) => (float[] t) {
                t = Add(s, b)
            }> (q, k, v)
        }
    """)
    plain, feed = one_node("Attention", Q, K, V, floats(3, 5), opset=23)
    y = run(model, dict(zip(["q", "k", "v", "b"], feed.values(), strict=True)))["y"]
    assert_same(y, oracle(plain, feed)["out0"])
