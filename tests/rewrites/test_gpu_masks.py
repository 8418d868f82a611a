"""Padding masks as one row, and the zeros of a wholly masked example."""

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.simplify import cleanup
from jaxgraph.rewrites.targets import gpu
from tests.graphs import declined, execute, fired
from tests.support import assert_same, floats

RULES = (cleanup.common_subexpression, gpu.one_row_mask, gpu.zero_attention_operands)


def rewritten(repeat, is_shared=False, selects=False):
    """Guarded attention whose first example is masked whole, and holds NaNs."""
    feed = {name: floats(2, 3, 4, 8, dtype=np.float16, seed=ord(name)) for name in "qkv"}
    for array in feed.values():
        array[0, 0] = np.nan
    feed["keep"] = np.array([[0, 0, 0, 0], [1, 1, 1, 0]], bool).reshape(2, 1, 1, 4)
    graph = Graph()
    b = Builder(graph)
    q, k, v, keep = (graph.add_input(TensorType.of(x), name) for name, x in feed.items())
    bias = b.where(repeat(b, keep), np.float32(0), np.float32(-np.inf))
    empty = b.equal(b.reduce_max(bias, axes=[3], keepdims=True), -np.inf)
    y = b.attention(q, k, v, b.where(empty, 0, bias), keep if selects else None, scale=0.5)
    graph.outputs = [b.where(empty, 0, y), *[y] * is_shared]
    expected = execute(graph, feed)
    driver.apply(graph, [RULES], RuleContext())
    ir.verify(graph)
    assert_same(execute(graph, feed), expected, 1e-6)
    return graph


def each_query(*flags):
    return lambda b, keep: b.and_(keep, np.array(flags, bool)[:, None])


@pytest.mark.parametrize(
    "repeat", [each_query(1, 1, 1, 1), lambda b, keep: b.broadcast(keep, shape=(2, 1, 4, 4))]
)
@pytest.mark.parametrize("selects", [False, True])
def test_a_padding_mask_leaves_nothing_to_do_after_the_attention(repeat, selects):
    attention = rewritten(repeat, selects=selects).outputs[0].producer
    assert attention.op == "attention"
    assert attention.inputs[3].shape == (2, 1, 1, 4)


def test_a_mask_that_differs_between_queries_stays():
    graph = rewritten(each_query(1, 0, 1, 1))
    assert fired(graph) == []
    assert "differs" in declined(graph)["zero_attention_operands"]


def test_an_attention_with_another_user_keeps_its_operands():
    graph = rewritten(each_query(1, 1, 1, 1), is_shared=True)
    assert "another user" in declined(graph)["zero_attention_operands"]
