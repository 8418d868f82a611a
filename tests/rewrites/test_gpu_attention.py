"""When cuDNN's attention is chosen, and what it is given. A stand-in takes the kernel's place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.targets import gpu
from tests.gpu_hlo import cudnn_stand_in
from tests.graphs import execute, fired, work
from tests.support import assert_same, floats

LOWEST = np.finfo(np.float32).min
FIRST_EMPTY = np.array([[0] * 6, [1] * 4 + [0] * 2], bool).reshape(2, 1, 1, 6)
FIRST_ROWS_EMPTY = np.tril(np.ones((4, 6), bool), -2)


def why_no_fused_attention(self):
    return self.obstacle


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn_stand_in)


def attention(bias=None, dtype=np.float16, size=8, keys=6, value_size=None, visible=None, **attrs):
    shapes = {"q": (2, 4, 4, size), "k": (2, 2, keys, size), "v": (2, 2, keys, value_size or size)}
    feed = {name: floats(*shapes[name], dtype=dtype, seed=ord(name)) for name in shapes}
    graph = Graph()
    b = Builder(graph)
    operands = [graph.add_input(TensorType.of(x), name) for name, x in feed.items()]
    y = b.attention(*operands, bias, visible, **{"scale": 0.3, **attrs})
    graph.outputs = [b.cast(y, to=np.float32)]
    return graph, feed


def rewrite(graph, feed, rule, tolerance):
    expected = execute(graph, feed)
    driver.apply(graph, [[rule]], RuleContext("gpu", why_no_cudnn=lambda: None))
    ir.verify(graph)
    assert_same(execute(graph, feed), expected, tolerance)
    return fired(graph)


def masks(keep, dropped):
    return np.where(keep, 0, dropped).astype(np.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2**-9), (jnp.bfloat16, 2**-6)])
@pytest.mark.parametrize(
    ("bias", "zero_masked_rows"),
    [
        (None, False),
        (floats(4, 4, 6) + 300, False),  # in half precision 300 would swallow the differences
        (masks(FIRST_EMPTY, LOWEST), False),
        (masks(FIRST_ROWS_EMPTY, -1e9), True),
        (masks(FIRST_EMPTY, -1e4), False),
        (masks(FIRST_ROWS_EMPTY, -np.inf), False),
        (masks(FIRST_ROWS_EMPTY, -np.inf), True),
        (masks(FIRST_EMPTY, -np.inf), True),
    ],
)
def test_masks_keep_their_meaning_in_half_precision(bias, zero_masked_rows, dtype, tolerance):
    case = attention(bias, dtype, zero_masked_rows=zero_masked_rows)
    assert rewrite(*case, gpu.attention_to_cudnn, tolerance) == ["attention_to_cudnn"]


def passed(graph):
    """What the kernel is given besides queries, keys and values."""
    (call,) = [node for node in graph if node.op == "cudnn_attention"]
    operands = {"bias" if mask.rank == 4 else "lengths" for mask in call.inputs[3:]}
    return operands | ({"causal"} if call.attrs.get("is_causal") else set())


PAST = np.tri(4, dtype=bool)


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        (masks(PAST, -np.inf), {"causal"}),
        (masks(PAST, LOWEST), {"causal"}),
        (masks(PAST, -1e4), {"bias"}),  # a score can make up for it
        (masks(PAST.T, -np.inf), {"bias"}),
        (masks(np.tri(4, k=1, dtype=bool), -np.inf), {"bias"}),
        (masks(np.tri(4, k=-1, dtype=bool), LOWEST), {"bias"}),  # the first row sees all keys
        (masks(np.tri(4, 6, 2, dtype=bool), -np.inf), {"bias"}),  # after a cache
        (masks(np.triu(PAST, -1), -np.inf), {"causal", "bias"}),
        (masks(PAST, -np.inf) + floats(4, 4, 4), {"causal", "bias"}),
    ],
)
def test_a_constant_mask_is_causal_only_if_that_is_proved(bias, expected):
    graph, feed = attention(bias, keys=bias.shape[-1])
    rewrite(graph, feed, gpu.attention_to_cudnn, 2**-9)
    assert passed(graph) == expected


def self_attention(make_bias, lengths, is_guarded=False, **attrs):
    """`make_bias` gets the builder, the keys that are within `lengths`, and a user's mask."""
    feed = {"x": floats(2, 2, 4, 8, dtype=np.float16), "n": np.array(lengths)}
    feed["mask"] = np.array([[0, 0, 1, 1], [1, 0, 1, 1]], bool).reshape(2, 1, 1, 4)
    graph = Graph()
    b = Builder(graph)
    x, n, mask = (graph.add_input(TensorType.of(array), name) for name, array in feed.items())
    bias = make_bias(b, b.less(b.iota(size=4, dtype=np.int64), n), mask)
    if is_guarded:
        empty = b.equal(b.reduce_max(bias, axes=[bias.rank - 1], keepdims=True), -np.inf)
        bias = b.where(empty, 0, bias)
    y = b.attention(x, x, x, bias, scale=0.3, **attrs)
    graph.outputs = [b.where(empty, 0, y) if is_guarded else y]
    return graph, feed


def hiding(b, kept, hidden=-np.inf):
    return b.where(kept, np.float32(0), np.float32(hidden))


@pytest.mark.parametrize("options", [{}, {"zero_masked_rows": True}, {"is_guarded": True}])
@pytest.mark.parametrize(
    ("make_bias", "lengths", "expected"),
    [
        (lambda b, within, _: hiding(b, within), [[[[0]]], [[[9]]]], {"lengths"}),
        (lambda b, within, _: hiding(b, within, LOWEST), 0, {"bias"}),
        (lambda b, within, _: hiding(b, within), [[1], [3], [2], [4]], {"bias"}),
        (lambda b, within, _: hiding(b, b.not_(within)), 2, {"bias"}),
        (lambda b, within, _: hiding(b, b.and_(within, PAST)), 3, {"causal", "lengths"}),
        (lambda b, within, mask: hiding(b, b.and_(within, mask)), 2, {"bias", "lengths"}),
        (lambda b, _, mask: hiding(b, b.and_(mask, PAST)), 4, {"bias", "causal"}),
        (lambda b, _, mask: hiding(b, b.and_(mask, PAST), LOWEST), 4, {"bias"}),
    ],
)
def test_a_computed_mask_gives_lengths_only_if_that_is_proved(
    make_bias, lengths, expected, options
):
    graph, feed = self_attention(make_bias, lengths, **options)
    rewrite(graph, feed, gpu.attention_to_cudnn, 2**-9)
    assert passed(graph) == expected


@pytest.mark.parametrize(
    ("mask", "shape", "fires"),
    [
        ((2, 1, 1, 1), (2, 4, 32), True),
        ((4, 1), (8, 32), True),
        ((4, 1, 1), (2, 4, 32), False),
        ((4, 1), (2, 16, 8), False),
    ],
)
def test_whole_rows_are_zeroed_after_the_projection(mask, shape, fires):
    feed = {"x": floats(2, 4, 4, 8), "empty": np.resize([True, False], mask)}
    graph = Graph()
    b = Builder(graph)
    x, empty = (graph.add_input(TensorType.of(array), name) for name, array in feed.items())
    y = b.transpose(b.where(empty, 0, b.cudnn_attention(x, x, x, scale=0.3)), perm=(0, 2, 1, 3))
    graph.outputs = [b.matmul(b.reshape(y, shape=shape), floats(shape[-1], 5))]
    assert bool(rewrite(graph, feed, gpu.zero_after_projection, 1e-5)) == fires


def test_layers_share_the_work_on_their_mask_and_not_their_names():
    feed = {"x": floats(2, 4, 6, 8, dtype=np.float16), "mask": floats(6)}
    graph = Graph()
    x, mask = (graph.add_input(TensorType.of(array), name) for name, array in feed.items())
    bias = Builder(graph, ["mask"]).neg(mask)
    for layer in "ab":
        x = Builder(graph, [layer]).attention(x, x, x, bias, scale=0.3)
    graph.outputs = [x]
    rewrite(graph, feed, gpu.attention_to_cudnn, 2**-8)
    found = work(graph)
    assert [names for op, names in found if op == "reduce_max"] == [["mask"]]
    assert [names for op, names in found if op == "cudnn_attention"] == [["a"], ["b"]]


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("visible", "expected"),
    [(FIRST_EMPTY, {"bias"}), (np.arange(6) < 5, {"bias"}), (PAST, {"causal"})],
)
def test_a_score_that_is_overwritten_need_not_be_finite(visible, expected, spoilt):
    graph, feed = attention(masks(visible, LOWEST), keys=visible.shape[-1], visible=visible)
    feed["k"][:, :, -1] = spoilt
    rewrite(graph, feed, gpu.attention_to_cudnn, 2**-9)
    assert passed(graph) == expected


def test_keys_that_a_length_hides_are_not_touched():
    feed = {"x": floats(2, 2, 4, 8, dtype=np.float16), "n": np.array(3)}
    graph = Graph()
    b = Builder(graph)
    x, n = (graph.add_input(TensorType.of(array), name) for name, array in feed.items())
    within = b.less(b.iota(size=4, dtype=np.int64), n)
    graph.outputs = [b.attention(x, x, x, hiding(b, within), within, scale=0.3)]
    rewrite(graph, feed, gpu.attention_to_cudnn, 2**-9)
    assert passed(graph) == {"lengths"}
    assert graph.outputs[0].producer.inputs[1] is x


def test_a_guard_zeroes_the_rows_of_a_nan_score():
    graph, feed = attention(zero_nan_rows=True)
    feed["q"][0, 1, 2, 0] = feed["k"][1, 0, 3, 0] = np.nan
    assert rewrite(graph, feed, gpu.attention_to_cudnn, 2**-9) == ["attention_to_cudnn"]
    assert np.isfinite(execute(graph, feed)).all()


def test_the_factor_that_keeps_the_product_in_range_stays_before_it():
    graph, feed = attention(dtype=jnp.bfloat16, scale=2.0**-20, query_scale=2.0**-20)
    feed |= {name: feed[name] * jnp.bfloat16(1e20) for name in "qk"}
    assert rewrite(graph, feed, gpu.attention_to_cudnn, 2**-6) == ["attention_to_cudnn"]
    assert np.isfinite(execute(graph, feed)).all()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": np.float32}, "not float32"),
        ({"softcap": 30.0}, "cap"),
        ({"scale": -1.0}, "not positive"),
        ({"keys": 0}, "empty"),
        ({"size": 12}, "multiple of 8"),
        ({"size": 256}, "up to 128"),
        ({"value_size": 16}, "one size"),
        ({"keys": 1}, "one key"),
        ({"keys": 5, "bias": floats(5)}, "odd number"),
        ({"bias": masks(FIRST_ROWS_EMPTY, LOWEST), "visible": FIRST_ROWS_EMPTY}, "only adds"),
        ({}, "no cuDNN"),
    ],
)
def test_declines(changes, reason):
    graph, _ = attention(**changes)
    driver.apply(graph, [[gpu.attention_to_cudnn]], RuleContext(why_no_cudnn=lambda: "no cuDNN"))
    (decline,) = graph.ledger.declines
    assert reason in decline.reason
    assert not fired(graph)


@pytest.mark.parametrize("mask", [(2, 1, 1, 1), (64, 1), (2, 1, 64, 1), (4, 1, 1)])
def test_a_large_projection_is_masked_as_a_matrix(mask):
    feed = {"y": floats(2, 64, 8192, dtype=np.float16), "kept": floats(*mask) > 0}
    graph = Graph()
    b = Builder(graph)
    y, kept = (graph.add_input(TensorType.of(array), name) for name, array in feed.items())
    heads = b.transpose(b.reshape(y, shape=(2, 64, 4, 2048)), perm=(0, 2, 1, 3))
    graph.outputs = [b.where(kept, heads, 0)]
    assert bool(rewrite(graph, feed, gpu.select_in_projection, 0)) == (mask != (4, 1, 1))
