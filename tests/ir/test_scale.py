"""Nothing recurses over a graph's depth, and symbols do not pile up."""

import numpy as np
import pytest
from onnx import helper

from jaxgraph import ir
from jaxgraph.ops.folding import evaluate
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.simplify import cleanup
from tests.graphs import departures, execute, fired, imported, work
from tests.support import assert_same, floats, oracle, parse

DEPTH = 20_000


def extended(model, op_type, depth):
    """The model, extended by a chain from the tensor `t0` to `y`."""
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
    driver.apply(graph, [[cleanup.dead_code]], RuleContext())
    assert len(graph) == 0
    assert list(departures(graph).values()) == ["dead"] * DEPTH


def test_a_deep_chain_folds_into_a_deep_recipe():
    weight = floats(2)
    model = extended(parse("g () => (float[2] y) {}", t0=weight), "Neg", DEPTH + 1)
    graph = imported(model, {})
    pipeline.optimize(graph, RuleContext("cpu"))
    ir.verify(graph)
    assert len(graph) == 1 and "neg of 't0'" in str(graph)
    np.testing.assert_array_equal(evaluate(graph.outputs[0].constant), -weight)


def test_symbols_stay_linear_when_a_transpose_sinks_through_500_ops():
    model = parse("g (float[2,3,4,5] x) => (y) { [turn] t0 = Transpose<perm = [0, 3, 1, 2]>(x) }")
    graph = imported(extended(model, "Tanh", 500), {"x": floats(2, 3, 4, 5)})
    pipeline.optimize(graph, RuleContext("cpu"))
    assert work(graph) == [*(("tanh", [f"op{i}"]) for i in range(500)), ("transpose", ["turn"])]
    assert fired(graph) == ["sink_transpose"] * 500
    assert max(len(application.ids) for application in graph.ledger.applications) == 2


@pytest.mark.parametrize(
    ("op", "step"),
    [
        ("reshape", "Reshape(t{0}, shape{1})"),
        ("transpose", "Transpose<perm = [1, 2, 0]>(t{0})"),
        ("slice", "Slice(t{0}, one, far)"),
    ],
)
def test_a_run_of_one_op_is_merged_in_one_application(op, step):
    steps = [f"[op{i}] t{i + 1} = {step.format(i, i % 2)}" for i in range(100)]
    constants = {"shape0": [6, -1], "shape1": [-1, 2], "one": [1], "far": [999]}
    model = parse(
        f"g (float[120,2,3] t0) => (t100) {{ {' '.join(steps)} }}",
        **{name: np.int64(value) for name, value in constants.items()},
    )
    feed = {"t0": floats(120, 2, 3)}
    graph = imported(model, feed)
    pipeline.optimize(graph, RuleContext("cpu"))
    assert fired(graph) == [f"merge_{op}s"]
    assert work(graph) == [(op, sorted(f"op{i}" for i in range(100)))]
    assert_same(execute(graph, feed), list(oracle(model, feed).values()))


def test_a_shared_head_of_a_run_stays_and_gives_its_name():
    model = parse(
        """g (float[2,3,4] x) => (a, c) {
            [head] a = Transpose<perm = [1, 0, 2]>(x)
            [middle] b = Transpose<perm = [0, 2, 1]>(a)
            [tail] c = Transpose<perm = [1, 0, 2]>(b)
        }"""
    )
    graph = imported(model, {"x": floats(2, 3, 4)})
    pipeline.optimize(graph, RuleContext("cpu"))
    assert work(graph) == [("transpose", ["head"]), ("transpose", ["head", "middle", "tail"])]
