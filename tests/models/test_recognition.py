"""What the rules find in real transformers."""

import collections

import pytest

from benchmarks import zoo
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import imported

pytestmark = pytest.mark.models

WHOLE = ("attention", "embed_layer_norm", "skip_layer_norm", "layer_norm")
SPELLED_OUT = {"softmax", "is_nan", "erf", "tanh", "sqrt", "reduce_mean"}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("minilm", (6, 1, 12, 0)),
        ("bert", (12, 1, 24, 0)),
        ("bert-dynamo", (12, 1, 24, 0)),
        # Its residual stream goes on past every norm but the last.
        ("distilgpt2", (6, 0, 1, 12)),
        ("distilgpt2-dynamo", (6, 0, 1, 12)),
        ("distilgpt2-cache", (6, 0, 1, 12)),
    ],
)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 16)])
def test_whole_ops(name, counts, batch, tokens):
    graph = imported(zoo.path(name), zoo.inputs(name, batch, tokens))
    pipeline.optimize(graph, RuleContext("cpu"))
    found = collections.Counter(node.op for node in graph)
    assert tuple(found[op] for op in WHOLE) == counts
    assert found["gelu"] + found["bias_activation"] == found["attention"]
    assert not SPELLED_OUT & found.keys()
