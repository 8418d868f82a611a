"""Nothing recurses over a graph's depth, and symbols do not pile up."""

import numpy as np
from onnx import helper

from jaxgraph import ir
from jaxgraph.ops.folding import evaluate
from jaxgraph.rewrites import cleanup, pipeline
from jaxgraph.rewrites.driver import run_pass
from tests.graphs import departures, fired, imported, work
from tests.support import floats, parse

DEPTH = 20_000


def extended(model, op_type, depth):
    """With a chain from the tensor `t0` to `y`."""
    names = [*(f"t{i}" for i in range(depth)), "y"]
    model.graph.node.extend(
        helper.make_node(op_type, [names[i]], [names[i + 1]], f"op{i}") for i in range(depth)
    )
    return model


def test_a_deep_chain_imports_prints_copies_rewrites_and_dies():
    model = extended(parse("g (float[2] t0) => (float[2] y) {}"), "Tanh", DEPTH)
    graph = imported(model, {"t0": floats(2)}).copy()
    assert len(str(graph).splitlines()) == DEPTH + 2
    graph.outputs = graph.inputs
    run_pass(graph, [cleanup.dead_code])
    assert len(graph) == 0
    assert list(departures(graph).values()) == ["dead"] * DEPTH


def test_a_deep_chain_folds_into_a_deep_recipe():
    weight = floats(2)
    model = extended(parse("g () => (float[2] y) {}", t0=weight), "Neg", DEPTH + 1)
    graph = imported(model, {})
    pipeline.optimize(graph, pipeline.passes("cpu"))
    ir.verify(graph)
    assert len(graph) == 1 and "neg of 't0'" in str(graph)
    np.testing.assert_array_equal(evaluate(graph.outputs[0].constant), -weight)


def test_symbols_stay_linear_when_a_transpose_sinks_through_500_ops():
    model = parse("g (float[2,3,4,5] x) => (y) { [turn] t0 = Transpose<perm = [0, 3, 1, 2]>(x) }")
    graph = imported(extended(model, "Tanh", 500), {"x": floats(2, 3, 4, 5)})
    pipeline.optimize(graph, pipeline.passes("cpu"))
    assert work(graph) == [*(("tanh", [f"op{i}"]) for i in range(500)), ("transpose", ["turn"])]
    assert fired(graph) == ["sink_transpose"] * 500
    assert max(len(application.ids) for application in graph.ledger.applications) == 2
