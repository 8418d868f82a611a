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
from tests.graphs import execute, fired, work
from tests.support import assert_same, floats

LOWEST = np.finfo(np.float32).min
FIRST_EMPTY = np.array([[0] * 6, [1] * 4 + [0] * 2], bool).reshape(2, 1, 1, 6)
FIRST_ROWS_EMPTY = np.tril(np.ones((4, 6), bool), -2)


def why_no_fused_attention(self):
    return self.obstacle


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    def stand_in(q, k, v, bias, *, scale, implementation):
        if bias is not None:
            assert (bias.dtype, bias.shape[2:]) == (q.dtype, (q.shape[1], k.shape[1]))
        k, v = (x.repeat(q.shape[2] // x.shape[2], 2).astype(np.float32) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype(np.float32), k) * scale
        weights = jax.nn.softmax(scores if bias is None else scores + bias)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(q.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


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


def test_a_mask_that_overwrites_scores_is_added():
    case = attention(masks(FIRST_ROWS_EMPTY, LOWEST), visible=FIRST_ROWS_EMPTY)
    assert rewrite(*case, gpu.attention_to_cudnn, 2**-9) == ["attention_to_cudnn"]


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
        ({}, "no cuDNN"),
    ],
)
def test_declines(changes, reason):
    graph, _ = attention(**changes)
    driver.apply(graph, [[gpu.attention_to_cudnn]], RuleContext(why_no_cudnn=lambda: "no cuDNN"))
    (decline,) = graph.ledger.declines
    assert reason in decline.reason
    assert not fired(graph)
