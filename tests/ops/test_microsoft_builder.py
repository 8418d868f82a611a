"""The ops that ONNX Runtime's model builder writes for experts, hybrid layers and shared caches."""

import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.support import Fixed, agree, assert_same, floats, one_node, oracle

EXPERTS, HIDDEN, INNER = 4, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def node(op_type, *inputs, **attributes):
    return one_node(op_type, *inputs, domain="com.microsoft", **attributes)


def tokens(count):
    return floats(1, count, HIDDEN), floats(count, EXPERTS)


def shapes(attributes):
    halves = 2 if attributes.get("swiglu_fusion") else 1
    return (EXPERTS, halves * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)


def experts(x, router, **attributes):
    layers = [(floats(*each) / 6, floats(*each[:2])) for each in shapes(attributes)]
    return node("MoE", x, router, *(Fixed(x) for layer in layers for x in layer), **attributes)


@pytest.mark.parametrize(
    ("count", "attributes"),
    [
        (1, {"k": 2, "normalize_routing_weights": 1, **GPT_OSS}),
        (7, {"k": 2, **SWIGLU}),
        (7, {"activation_type": "gelu"}),
        (2, {"activation_type": "silu", "k": 2}),
        (5, {"k": 3}),
    ],
)
def test_experts(count, attributes):
    agree(*experts(*tokens(count), **attributes), strict=True)


def test_a_tie_between_experts():
    agree(*experts(floats(3, HIDDEN), np.zeros((3, EXPERTS), np.float32), k=2))


def test_a_separate_gate_is_an_interleaved_one():
    model, feed = experts(*tokens(3), k=2, **GPT_OSS)
    (first, second), x = shapes(SWIGLU), tokens(3)
    weights, bias = floats(*first) / 6, floats(*first[:2])
    layers = weights[:, ::2], bias[:, ::2], floats(*second) / 6, floats(*second[:2])
    layers += weights[:, 1::2], bias[:, 1::2]
    apart, _ = node("MoE", *x, *map(Fixed, layers), k=2, **GPT_OSS | {"swiglu_fusion": 0})
    assert_same(jaxgraph.load(apart).run(feed, precision="highest"), oracle(model, feed))


@pytest.mark.parametrize(
    ("count", "bits", "block", "more"),
    [
        (1, 4, 0, {}),
        (6, 4, 0, {"normalize_routing_weights": 1}),
        (6, 8, 0, {}),
        (1, 4, 16, {"zeros": True, "normalize_routing_weights": 1}),
        (6, 4, 32, {}),
        (6, 4, 16, {"router_weights": True}),
        (2, 4, 16, {"router_weights": True, "normalize_routing_weights": 1}),
    ],
)
def test_quantized_experts(count, bits, block, more):
    rng, attributes, inputs, zeros = np.random.default_rng(0), dict(more), [], []
    for shape in shapes(SWIGLU):
        per_block = (*shape[:2], shape[2] // block) if block else shape[:2]
        inputs += [
            rng.integers(256, size=(*shape[:2], shape[2] * bits // 8), dtype=np.uint8),
            rng.random(per_block, np.float32) / 2**bits,
            floats(*shape[:2]),
        ]
        zeros.append(rng.integers(256, size=(*shape[:2], per_block[-1] // 2), dtype=np.uint8))
    zeros = map(Fixed, zeros) if attributes.pop("zeros", False) else [None] * 2
    given = np.abs(floats(count, EXPERTS, seed=1)) if attributes.pop("router_weights", 0) else None
    attributes |= {"block_size": block} if block else {}
    inputs = [*tokens(count), *map(Fixed, inputs), *[None] * 3, *zeros, None, given]
    agree(
        *node("QMoE", *inputs, k=2, expert_weight_bits=bits, **GPT_OSS, **attributes), strict=True
    )


@pytest.mark.parametrize("channels_last", [0, 1])
def test_causal_convolution(channels_last):
    x, past = (floats(2, n, 6) if channels_last else floats(2, 6, n) for n in (5, 4))
    attributes = {"activation": "silu", "dilation": 2, "channels_last": channels_last}
    weights = Fixed(floats(6, 1, 3)), Fixed(floats(6))
    agree(*node("CausalConvWithState", x, *weights, past, outputs=2, **attributes), strict=True)


def linear_attention(rule, steps=5, q_heads=4, k_heads=2, heads=2, decays=1, betas=2):
    q, k, v = (floats(2, steps, n) / 2 for n in (q_heads * 4, k_heads * 4, heads * 3))
    decay = -np.abs(floats(2, steps, heads * decays)) if "gated" in rule else None
    beta = np.abs(floats(2, steps, betas)) / 4 if "delta" in rule else None
    attributes = {"q_num_heads": q_heads, "kv_num_heads": heads, "update_rule": rule}
    return node(
        "LinearAttention", q, k, v, floats(2, heads, 4, 3), decay, beta, outputs=2, **attributes
    )


@pytest.mark.parametrize(
    ("rule", "sizes"),
    [
        ("linear", {}),
        ("gated", {"decays": 4}),
        ("delta", {"betas": 1}),
        ("gated_delta", {"steps": 1}),
        ("gated_delta", {"q_heads": 2, "heads": 4, "betas": 4}),
    ],
)
def test_linear_attention(rule, sizes):
    agree(*linear_attention(rule, **sizes), strict=True)


def opened(model, axes):
    for each in model.graph.input:
        if each.name in axes:
            each.type.tensor_type.shape.dim[axes[each.name]].dim_param = "n"
    return model


def test_sequences_share_a_bucket():
    cases = [linear_attention("gated_delta", steps) for steps in (3, 6)]
    model = opened(cases[0][0], dict.fromkeys(["in0", "in1", "in2", "in4", "in5"], 1))
    agree_in_buckets(model, [feed for _, feed in cases], {"n": [7]})
    cases = [experts(*tokens(count), k=2, **SWIGLU) for count in (3, 6)]
    model = opened(cases[0][0], {"in0": 1, "in1": 0})
    agree_in_buckets(model, [feed for _, feed in cases], {"n": [7]})


@pytest.mark.parametrize(("count", "total", "rotary"), [(1, 6, 1), (6, 6, 1), (2, 6, 0)])
def test_grouped_attention_reads_another_layers_cache(count, total, rotary):
    nothing, cache = (
        np.zeros((1, 0, 32), np.float32),
        [floats(1, 2, total, 16, seed=i) for i in (0, 1)],
    )
    lengths = np.array([total - 1], np.int32), np.array(total, np.int32)
    tables = [Fixed(f(floats(9, 8))) for f in (np.cos, np.sin)] * rotary
    inputs = floats(1, count, 64), nothing, nothing, *cache, *lengths, *tables
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": rotary, "local_window_size": 4}
    agree(*node("GroupQueryAttention", *inputs, outputs=3, **attributes), strict=True)


def attention_over(past, new, mask, *buffer, **attributes):
    q, k, v = (floats(4, new, 16, seed=i) for i in range(3))
    inputs = q, k, v, None, mask, None, *past, *buffer
    return node("MultiHeadAttention", *inputs, outputs=3, num_heads=2, **attributes)


@pytest.mark.parametrize(("new", "beams"), [(1, 1), (3, 1), (1, 2)])
def test_a_shared_buffer_acts_as_its_filled_part(new, beams):
    """ONNX Runtime takes such a buffer only where the output is bound to the input's memory."""
    buffers, filled = [floats(4, 2, 9, 8, seed=i) for i in (3, 4)], 5
    named = np.random.default_rng(0).integers(beams, size=(4 // beams, beams, 9), dtype=np.int32)
    sources = (np.arange(4) // beams * beams)[:, None] + named.reshape(4, 9)
    past = [np.take_along_axis(x, sources[:, None, :, None], 0)[:, :, :filled] for x in buffers]
    mask = (np.arange(filled + new) >= np.arange(4)[:, None]).astype(np.int32)
    expected = oracle(*attention_over(past, new, mask, unidirectional=1))
    model, feed = attention_over(
        buffers, new, mask, np.array([filled], np.int32), named, unidirectional=1
    )
    model = jaxgraph.load(model)
    outputs = model.run(feed, precision="highest", strict=True)
    assert_same(outputs["out0"], expected["out0"])
    for name, buffer in zip(("out1", "out2"), buffers, strict=True):
        assert_same(outputs[name][:, :, :filled], buffer[:, :, :filled])
        assert_same(outputs[name][:, :, filled : filled + new], expected[name][:, :, filled:])
    with pytest.raises(jaxgraph.Error, match="index 9 is out of range"):
        model.run(feed | {"in8": np.array([9], np.int32)}, precision="highest", strict=True)


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        (experts(*tokens(2), k=5), "k=5 of 4"),
        (experts(*tokens(2), use_sparse_mixer=1), "use_sparse_mixer"),
        (experts(*tokens(2), activation_type="tanh"), "'tanh'"),
        (experts(floats(3, HIDDEN), floats(2, EXPERTS)), "one for each token"),
        (experts(floats(2, 8), floats(2, EXPERTS)), "takes 32 inputs"),
        (linear_attention("other"), "update rule"),
        (linear_attention("gated", decays=3), "decay"),
    ],
)
def test_refusals(case, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(case[0]).run(case[1])
