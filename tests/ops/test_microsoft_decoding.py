"""ONNX Runtime's GroupQueryAttention and RotaryEmbedding."""

import numpy as np
import pytest

import jaxgraph
from tests.support import Fixed, agree, assert_same, check_op, floats, ints, one_node, ops, oracle

HEADS, GROUPS, SIZE = 4, 2, 16
TABLES = {"cos": np.cos(floats(12, SIZE // 2)), "sin": np.sin(floats(12, SIZE // 2))}
OPTIONAL = [
    "cos",
    "sin",
    "positions",
    "bias",
    "sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "new",
]
TYPES = [(np.float32, 1e-5), (np.float16, 3e-3)]

# name -> (new tokens, each entry's tokens afterwards, rows of the past)
STEPS = {
    "prompt": (5, [5, 5], None),
    "padded prompt": (5, [5, 3], 0),
    "prompt into a buffer": (5, [5, 3], 9),
    "token into a buffer": (1, [6, 3], 9),
    "token onto a growing cache": (1, [6, 4], 5),
    "second prompt": (3, [7], 4),
}


def grouped(step, dtype=np.float32, packed=False, total=None, **given):
    count, lengths, rows = STEPS.get(step) if isinstance(step, str) else step
    batch = len(lengths)
    new = [floats(batch, count, n * SIZE, seed=i) for i, n in enumerate((HEADS, GROUPS, GROUPS))]
    inputs = [
        *([np.concatenate(new, 2), None, None] if packed else new),
        *(None if rows is None else floats(batch, GROUPS, rows, SIZE, seed=i) for i in range(2)),
        np.array(lengths, np.int32) - 1,
        np.array(total or max(lengths), np.int32),
        *(given.pop(name, None) for name in OPTIONAL),
    ]
    while inputs[-1] is None:
        inputs.pop()
    inputs = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    node = {"outputs": 3, "num_heads": HEADS, "kv_num_heads": GROUPS, **given}
    return one_node("GroupQueryAttention", *inputs, domain="com.microsoft", **node)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_steps(step, dtype, tolerance):
    agree(*grouped(step, dtype), tolerance, strict=True)


@pytest.mark.parametrize("step", ["prompt", "token into a buffer", "second prompt"])
@pytest.mark.parametrize(
    "features",
    [
        {"packed": True, "do_rotary": 1, **TABLES},
        {"local_window_size": 2, "softcap": 1.5, "scale": 0.4},
        {"sink": floats(HEADS), "softcap": 2.0},
        {"smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=lambda features: "-".join(features),
)
def test_features(step, features):
    agree(*grouped(step, **features), strict=True)


@pytest.mark.parametrize(
    ("step", "positions"),
    [("token into a buffer", ints([7], [1])), ("prompt", ints([2, 0, 5, 3, 1], [9, 8, 7, 6, 5]))],
)
def test_given_positions(step, positions):
    agree(*grouped(step, do_rotary=1, rotary_interleaved=1, positions=positions, **TABLES))


@pytest.mark.parametrize("step", ["prompt", "token into a buffer"])
def test_attention_bias(step):
    count, lengths, _ = STEPS[step]
    agree(*grouped(step, bias=floats(2, 1, count, max(lengths))))


def test_normalized_queries_and_keys():
    norms = {"q_norm": floats(SIZE), "k_norm": floats(SIZE, seed=1), "k_norm_epsilon": 0.5}
    model, feed = grouped("second prompt", do_rotary=1, **TABLES, **norms)
    # ONNX Runtime's CPU kernel refuses the weights, so it gets its inputs normalized.
    plain, normalized = grouped("second prompt", do_rotary=1, **TABLES)
    for name, weight, epsilon in [("in0", norms["q_norm"], 1e-6), ("in1", norms["k_norm"], 0.5)]:
        heads = feed[name].reshape(-1, SIZE)
        heads = heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * weight
        normalized[name] = heads.reshape(feed[name].shape)
    assert_same(jaxgraph.load(model).run(feed, precision="highest"), oracle(plain, normalized))


def test_padded_chunks():
    lengths, new = [6, 3], [3, 1]
    model, feed = grouped((3, lengths, 9), total=9, new=np.int32(new), do_rotary=1, **TABLES)
    actual, expected = jaxgraph.load(model).run(feed, precision="highest"), oracle(model, feed)
    for entry in range(2):  # the rows after these are unspecified
        assert_same(*(y["out0"][entry, : new[entry]] for y in (actual, expected)))
        assert_same(*(y["out1"][entry, :, : lengths[entry]] for y in (actual, expected)))


def test_a_buffer_is_compiled_once_for_all_lengths():
    model, feed = grouped((1, [3], 9))
    program = agree(model, feed)
    attention = [node for node in program.graph.walk() if node.op == "attention"]
    _, later = grouped((1, [8], 9))
    assert_same(program.run(later), oracle(model, later))
    assert [node for node in program.graph.walk() if node.op == "attention"] == attention


def test_a_known_total_length_needs_no_second_stage():
    _, feed = grouped("token onto a growing cache")
    *inputs, total = feed.values()
    node = {"outputs": 3, "num_heads": HEADS, "kv_num_heads": GROUPS, "domain": "com.microsoft"}
    assert "stage" not in ops(check_op("GroupQueryAttention", *inputs, Fixed(total), **node))


@pytest.mark.parametrize(
    ("features", "complaint"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "quantized cache"),
        ({"sliding_window_cache": 1}, "sliding_window_cache"),
        ({"qk_output": 1}, "qk_output"),
        ({"do_rotary": 1}, "cos_cache"),
        ({"causal": 0, "local_window_size": 2}, "causal=1"),
    ],
)
def test_refusals(features, complaint):
    model, feed = grouped("prompt", **features)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), ints(4), {}),
        ((2, 3, 32), ints([0, 1, 2], [7, 5, 3]), {"interleaved": 1}),
        ((2, 4, 3, 16), ints([0, 1, 2], [7, 5, 3]), {}),
        ((2, 3, 48), ints(1), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attributes, dtype, tolerance):
    tables = [table.astype(dtype) for table in TABLES.values()]
    node = {"domain": "com.microsoft", "tolerance": tolerance, **attributes}
    check_op("RotaryEmbedding", floats(*shape, dtype=dtype), positions, *tables, **node)


@pytest.mark.parametrize("marker", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("past", [None, np.zeros((2, 2, 0, 16), np.float32)])
def test_the_padding_of_a_prompt_is_not_read(marker, past):
    q, k, v = floats(2, 4, 64), floats(2, 4, 32, seed=1), floats(2, 4, 32, seed=2)
    k[0, 2:] = v[0, 2:] = marker
    inputs = q, k, v, past, past, np.int32([1, 3]), Fixed(np.int32(4))
    node = {"domain": "com.microsoft", "outputs": 3, "num_heads": 4, "kv_num_heads": 2}
    model, feed = one_node("GroupQueryAttention", *inputs, **node)
    expected = oracle(model, feed)["out0"]
    assert np.isfinite(expected).all()
    assert_same(jaxgraph.load(model).run(feed)["out0"], expected)
