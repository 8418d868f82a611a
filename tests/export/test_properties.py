"""A random model with open dimensions and its export agree wherever the original runs.

For a long search with new examples, set JAXGRAPH_EXAMPLES to their number.
"""

import contextlib
import random

import onnx.printer
from hypothesis import given, note

import jaxgraph
from tests.export.random_shapes import EXAMPLE, feed_at, random_model
from tests.rewrites import random_graphs
from tests.rewrites.test_properties import examples, seeds
from tests.support import assert_same, reference_session

SIZES = [(1, 1), (3, 2), (1, 4), (4, 1), (5, 9), (0, 2), (2, 0), (3, 4, 1), (3, 2, 2, 1), (1, 1, 5)]
SIZES += [(2, 6, 6, 2, 1), (2, 4, 3, 5, 2), (2, 2, 2, 2, 0), (1, 2, 2, 3)]


def check(model, feeds, tolerance=1e-5, **options):
    note(onnx.printer.to_text(model))
    exported = jaxgraph.load(model).to_onnx(**options)
    note(onnx.printer.to_text(exported))
    original, optimized = (reference_session(x, trusts_names=False) for x in (model, exported))
    for feed in feeds:
        expected = None
        with contextlib.suppress(Exception):  # the original refuses these sizes
            expected = original(feed)
        if expected is not None:
            note({name: x.shape for name, x in feed.items()})
            assert_same(optimized(feed), expected, tolerance, terms=1)


@examples(80)
@given(seeds)
def test_shape_arithmetic(seed):
    feeds = [EXAMPLE, *(feed_at(*sizes) for sizes in SIZES)]
    check(random_model(random.Random(seed)), feeds, opset=[None, None, 21][seed % 3])


@examples(30)
@given(seeds)
def test_what_the_rules_look_for(seed):
    model, _ = random_graphs.random_model(random.Random(seed))
    graphs = [model.graph]
    for graph in graphs:
        graphs += [x.g for node in graph.node for x in node.attribute if x.HasField("g")]
        for each in (*graph.input, *graph.output):
            if len(dims := each.type.tensor_type.shape.dim) == 4:
                dims[0].Clear()
    options = [{}, {"opset": 23}, {"runtime": "onnxruntime"}][seed % 3]
    check(model, map(random_graphs.feed_of, (2, 1, 3, 0)), 1e-4, **options)
