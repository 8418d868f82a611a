"""Dead code, common subexpressions, folding, no-ops, and chains of reshapes and transposes."""

import jax
import numpy as np
import pytest

import jaxgraph
from jaxgraph.converters.importing import schemas
from jaxgraph.converters.importing.registry import CONVERTERS, Converter
from jaxgraph.ops.registry import OPS, OpDefinition
from tests.graphs import declined, departures, work
from tests.support import agree, floats, ints, ops, parse

CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "w": floats(3, 3),
    "flat": ints(9),
    "row": ints(1, 9),
    "square": ints(3, 3),
    "stacked": ints(2, 3, 3),
    "first": ints(0),
    "last": ints(-1),
    "before": ints(-9),
}


def run(nodes, outputs="y", **constants):
    model = parse(f"g (float[3,3] x) => ({outputs}) {{ {nodes} }}", **CONSTANTS, **constants)
    return agree(model, {"x": floats(3, 3, seed=1)})


def test_dead_code_goes_to_the_ledger():
    graph = run("[a] a = Exp(x) [b] b = Neg(a) [c] c = Abs(b) [y] y = Sin(a)").graph
    assert work(graph) == [("exp", ["a"]), ("sin", ["y"])]
    assert departures(graph) == {"b": "dead", "c": "dead"}


def test_what_only_a_shape_needs_is_dead():
    graph = run("[a] a = Exp(x) [s] s = Shape(a) [y] y = Expand(two, s)").graph
    assert not work(graph)
    assert departures(graph) == {"a": "dead", "s": "folded", "y": "folded"}


def test_common_subexpressions_merge_through_equal_constants():
    nodes = "[a] a = Mul(x, two) [b] b = Mul(x, again) [y] y = Exp(a) [z] z = Exp(b)"
    graph = run(nodes, "y, z", again=np.float32(2)).graph
    assert work(graph) == [("mul", ["a", "b"]), ("exp", ["y", "z"])]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_node_finds_the_twin_that_was_its_operands_only_user(order):
    chains = ["[a] a = Exp(x) [b] b = Neg(a) [y] y = Mul(b, two)"]
    chains += ["[c] c = Exp(x) [d] d = Neg(c) [z] z = Mul(d, two)"]
    graph = run(" ".join(chains[i] for i in order), "y, z").graph
    assert [sorted(ids) for _, ids in work(graph)] == [["a", "c"], ["b", "d"], ["y", "z"]]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax<axis = 0>(x) z = Softmax<axis = 1>(x)",
        "y = Sub(x, two) z = Sub(two, x)",
        "y = Add(x, w) z = Add(x, v)",
        "y = Div(x, zero) z = Div(x, negative_zero)",
    ],
)
def test_near_twins_stay_apart(nodes):
    assert len(ops(run(nodes, "y, z", v=floats(3, 3), negative_zero=np.float32(-0.0)))) == 2


def test_random_ops_are_neither_merged_nor_folded(monkeypatch):
    def noise(x, *, key):
        return jax.random.uniform(key, x.shape, x.dtype)

    def convert(c, x):
        return c.emit("test_noise", x, stream=0, seeded=False)

    monkeypatch.setitem(OPS, "test_noise", OpDefinition(noise, fold=noise, random=True))
    monkeypatch.setitem(CONVERTERS, ("test", "Noise"), Converter(convert))
    monkeypatch.setitem(schemas._INPUTS, "Noise", "f")
    text = """g (float[3] x) => (a, b, c, d) {
        a = test.Noise(x) b = test.Noise(x) c = test.Noise(w) d = test.Noise(w) }"""
    program = jaxgraph.load(parse(text, w=floats(3))).compile()
    assert ops(program) == ["test_noise"] * 4
    first, second = (program.run({"x": floats(3)})["c"] for _ in range(2))
    assert not np.array_equal(first, second)


def test_literals_fold_to_a_literal_and_weights_to_a_recipe():
    graph = run("[a] a = Add(one, two) [b] b = Neg(w) [c] c = Mul(x, a) [y] y = Add(c, b)").graph
    assert work(graph) == [("mul", ["c"]), ("add", ["y"])]
    assert "literal[3.0] -> f32[] # a" in str(graph)
    assert "weight[neg of 'w'] -> f32[3,3] # b" in str(graph)


def test_an_op_with_several_results_folds():
    assert ops(run("a, b, c = Split(w) y = Add(x, b)", "y, c")) == ["add"]


def test_a_constant_does_not_grow_past_the_cap():
    program = run("y = Expand(w, big)", big=ints(1000, 3, 3))
    assert ops(program) == ["broadcast"]
    assert "9,000 elements" in declined(program.graph)["fold_constants"]


def test_a_large_weight_folds_if_it_does_not_grow():
    assert not ops(run("y = Transpose(big)", big=floats(100, 100)))


@pytest.mark.parametrize(
    "node",
    [
        "Reshape(a, square)",
        "Expand(a, square)",
        "Slice(a, first, flat)",
        "Concat<axis = 0>(a)",
        "Split(a)",
        "Transpose<perm = [0, 1]>(a)",
        "Add(zero, a)",
        "Sub(a, zero)",
        "Mul(one, a)",
        "Div(a, one)",
        "Pow(a, one)",
    ],
)
def test_a_no_op_is_removed(node):
    graph = run(f"[exp] a = Exp(x) [no_op] y = {node}").graph
    assert work(graph) == [("exp", ["exp", "no_op"])]
    assert departures(graph) == {"no_op": "removed"}


@pytest.mark.parametrize(
    ("node", "op"),
    [
        ("Transpose(x)", "transpose"),
        ("Slice(x, last, before, first, last)", "flip"),
        ("Expand(x, stacked)", "broadcast"),
        ("Sub(zero, x)", "sub"),
        ("Div(one, x)", "div"),
        ("Pow(one, x)", "pow"),
        ("Mul(x, zero)", "mul"),
        ("Mul(x, ones)", "mul"),
    ],
)
def test_what_only_resembles_a_no_op_stays(node, op):
    assert ops(run(f"y = {node}", ones=np.ones(3, np.float32))) == [op]


def test_a_neutral_operand_that_broadcasts_stays():
    program = run("y = Add(x, zeros)", zeros=np.zeros((1, 1, 1), np.float32))
    assert "broadcasts" in declined(program.graph)["neutral_operand"]


@pytest.mark.parametrize(
    ("nodes", "outputs", "expected"),
    [
        ("a = Reshape(x, flat) y = Reshape(a, row)", "y", ["reshape"]),
        ("a = Reshape(x, flat) y = Reshape(a, square)", "y", []),
        ("a = Reshape(x, flat) y = Reshape(a, square)", "y, a", ["reshape"]),
        ("a = Transpose(x) y = Transpose(a)", "y", []),
        ("a = Transpose(x) y = Transpose(a)", "y, a", ["transpose"]),
        ("a = Reshape(x, row) y = Transpose(a)", "y", ["reshape"]),
        ("a = Transpose(x) b = Reshape(a, flat) y = Reshape(b, square)", "y", ["transpose"]),
        (
            "e = Expand(x, stacked) a = Transpose<perm = [1, 0, 2]>(e)"
            " y = Transpose<perm = [0, 2, 1]>(a)",
            "y",
            ["broadcast", "transpose"],
        ),
    ],
)
def test_chains_of_reshapes_and_transposes(nodes, outputs, expected):
    assert ops(run(nodes, outputs)) == expected
