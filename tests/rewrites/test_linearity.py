"""Long chains and wide fan-outs cost work in proportion to their size."""

import cProfile
import re

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, execute, imported
from tests.support import assert_same, floats, ints, oracle, parse

FEED = {"x": floats(1, 2, 2, 2)}
CONSTANTS = {
    **{"k": np.float32(1.001), "ones": np.ones(2, np.float32)},
    **{"w": floats(2, 2), "kernel": floats(2, 2, 1, 1), "channels": floats(2, 1, 1)},
    **{"row": ints(1, 2, 4), "column": ints(1, 8, 1)},
}
TO_FIRST = "Transpose<perm = [0, 3, 1, 2]>"
# The node that makes t0, and step number i, which is followed by j. Each o{i} is an output.
SHAPES = {
    "casts": ("Cast<to = 10>(x)", "a{i} = Cast<to = 11>(t{i}) t{j} = Cast<to = 1>(a{i})"),
    "scales": ("MatMul(x, w)", "t{j} = Mul(t{i}, k)"),
    "terms": ("Conv(x, kernel)", "t{j} = Add(t{i}, channels)"),
    "batch norms": ("Conv(x, kernel)", "t{j} = BatchNormalization(t{i}, ones, ones, ones, ones)"),
    "a norm's terms": ("InstanceNormalization(x, ones, ones)", "t{j} = Add(t{i}, channels)"),
    "moves": ("Tanh(x)", "a{i} = Reshape(t{i}, row) t{j} = Transpose<perm = [1, 0, 2]>(a{i})"),
    "shared reshapes": (
        "Tanh(x)",
        "a{i} = Reshape(t{i}, row) t{j} = Reshape(a{i}, column) "
        "o{i} = Tanh(a{i}) o0{i} = Tanh(t{j})",
    ),
    "equal negations": ("Tanh(x)", "a{i} = Neg(x) t{j} = Add(t{i}, a{i})"),
    "equal transposes": ("Tanh(x)", "a{i} = " + TO_FIRST + "(x) o{i} = Elu<alpha = {j}.0>(a{i})"),
    "wide concat": ("Concat<axis = 0>({inputs})", "o{i} = Slice(t0, at{i}, at{j})"),
    "growing concat": ("Tanh(x)", "t{j} = Concat<axis = 0>(t{i}, x) o{i} = Slice(t{j}, at0, at1)"),
}


def model(shape, count):
    first, step = SHAPES[shape]
    steps = (step.format(i=i, j=i + 1) for i in range(count))
    text = " ".join([f"t0 = {first.format(inputs=', '.join('x' * count))}", *steps])
    constants = CONSTANTS | {f"at{i}": ints(i) for i in range(count + 1)}
    words = set(re.findall(r"\w+", text))
    outputs = ", ".join(re.findall(rf"\b(?:o\d+|t{count})(?= =)", text))
    used = {name: array for name, array in constants.items() if name in words}
    return parse(f"g (float[1,2,2,2] x) => ({outputs}) {{ {text} }}", **used)


def optimized(model):
    graph = imported(model, FEED)
    pipeline.optimize(graph, RuleContext("cpu"))
    return graph


def cost(model):
    """The work of rewriting, as the number of function calls and of ids in the ledger."""
    optimized(model)  # JAX is asked once for each result type
    with cProfile.Profile() as profile:
        applications = optimized(model).ledger.applications
    calls = sum(entry.callcount for entry in profile.getstats())
    return np.array([calls, sum(len(each.ids) for each in applications)])


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "growing concat"])
def test_the_work_is_linear(shape):
    np.testing.assert_array_less(cost(model(shape, 390)), 3.5 * cost(model(shape, 130)) + 1)


@pytest.mark.parametrize("shape", ["scales", "moves", "shared reshapes", "equal transposes"])
def test_what_is_left_of_a_long_chain_still_runs(shape):
    source = model(shape, 70)
    graph = optimized(source)
    ir.verify(graph)
    assert_same(execute(graph, FEED), list(oracle(source, FEED).values()))


def test_slices_do_not_each_go_down_a_chain_of_concatenations():
    graph = optimized(model("growing concat", 40))
    assert len(graph.ledger.applications) < 40
    assert "nested" in declined(graph)["slice_of_concat"]
