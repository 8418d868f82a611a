"""Building, copying, printing and verifying a graph."""

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.ir.constants import Initializer, Literal, Recipe
from jaxgraph.ir.ledger import Origin
from jaxgraph.ops.folding import evaluate
from jaxgraph.rewrites import Builder
from tests.graphs import imported, work
from tests.support import floats, parse

VECTOR = ir.TensorType(np.float32, [3])


@pytest.fixture
def graph():
    model = parse(
        """g (float[2,3] x, bool c) => (float[3,2] y) {
            [turn] t = Transpose(x)
            [scale] s = Mul(t, w)
            [choose] y = If(c) <
                then_branch = a () => (float[3,2] p) { [minus] p = Neg(s) },
                else_branch = b () => (float[3,2] q) { [plus] q = Add(s, one) }>
        }""",
        w=floats(2),
        one=np.float32(1),
    )
    return imported(model, {"x": floats(2, 3), "c": np.array(True)})


def find(graph, op):
    return next(node for node in graph.walk() if node.op == op)


def test_the_listing(graph):
    assert str(graph).splitlines() == [
        "graph(%0: f32[2,3] 'x', %1: bool[] 'c'):",
        "  %2 = transpose[perm=(1,0)](%0) -> f32[3,2] # turn",
        "  %3 = weight['w'] -> f32[2]",
        "  %4 = mul(%2, %3) -> f32[3,2] # scale",
        "  %5 = if[captures=1](%1, %4) -> f32[3,2] # choose",
        "    body(%6: f32[3,2] 's'):",
        "      %7 = neg(%6) -> f32[3,2] # minus",
        "      return %7",
        "    body(%8: f32[3,2] 's'):",
        "      %9 = literal[1.0] -> f32[]",
        "      %10 = add(%8, %9) -> f32[3,2] # plus",
        "      return %10",
        "  return %5",
    ]


def test_a_name_cannot_break_the_listing(graph):
    lines = len(str(graph).splitlines())
    find(graph, "mul").symbols.add("two\nlines\x1b[0m")
    assert len(str(graph).splitlines()) == lines
    assert r"# scale, 'two\nlines\x1b[0m'" in str(graph)


def test_symbols_are_added_and_removed_by_hand_and_survive_a_copy(graph):
    for op in ("mul", "neg"):
        find(graph, op).symbols.add("mine")
        find(graph, op).symbols.add("mistake")
        find(graph, op).symbols.remove("mistake")
    copy = graph.copy()
    ir.verify(copy)
    assert str(copy) == str(graph)
    assert find(copy, "neg").symbols == {"minus", "mine"}
    assert find(copy, "mul").output.tensors == {"s": None}


def test_a_copy_is_independent(graph):
    before, copy = str(graph), graph.copy()
    find(copy, "mul").symbols.add("mine")
    neg = find(copy, "neg")
    ir.replace(Builder(neg.graph), {neg.output: neg.inputs[0]})
    assert str(graph) == before
    assert (len(graph.ledger.applications), len(copy.ledger.applications)) == (0, 1)
    assert "minus" in copy.ledger.departures and "minus" not in graph.ledger.departures


def test_a_copy_knows_which_symbols_only_ride():
    model = parse("g (float[3] x) => (float[3] y) { [e] t = Exp(x) [same] y = Identity(t) }")
    (node,) = imported(model, {"x": floats(3)}).copy()
    assert (list(node.symbols), node.symbols.working) == (["e", "same"], ["e"])


def rewire(node, value):
    del node.inputs[0].uses[node, 0]
    node.inputs[0] = value
    value.uses[node, 0] = None


BREAKAGES = {
    "neither on a node nor in the ledger: .'new'": lambda g: g.ledger.origins.update(
        new=Origin("Relu")
    ),
    "neither on a node nor in the ledger: .'plus'": lambda g: find(g, "add").symbols.clear(),
    "does not list its use": lambda g: find(g, "mul").output.uses.clear(),
    "stale use by <mul": lambda g: g.inputs[1].uses.update({(find(g, "mul"), 0): None}),
    "stale use by <neg": lambda g: g.inputs[1].uses.update({(find(g, "neg"), 5): None}),
    "<transpose .* not a node of this graph": lambda g: g._detach(find(g, "transpose")),
    "in a cycle": lambda g: rewire(find(g, "transpose"), find(g, "mul").output),
    "without capturing it": lambda g: rewire(find(g, "neg"), g.inputs[0]),
    "disagrees with it on what it captures": lambda g: find(g, "if").bodies[0].add_input(VECTOR),
}


@pytest.mark.parametrize("complaint", BREAKAGES)
def test_the_verifier_catches(graph, complaint):
    BREAKAGES[complaint](graph)
    with pytest.raises(ir.InvalidGraphError, match=complaint):
        ir.verify(graph)


def test_the_verifier_holds_each_stage_to_its_own_ledger(graph):
    whole = Builder(ir.Graph())
    whole.node("stage", (), {}, (), bodies=[graph])
    ir.verify(whole.graph)
    find(graph, "mul").symbols.clear()
    with pytest.raises(ir.InvalidGraphError, match="nor in the ledger"):
        ir.verify(whole.graph)


def test_the_builder_types_numbers_after_the_other_operands():
    graph = ir.Graph()
    b, x = Builder(graph, ["id"]), graph.add_input(ir.TensorType(np.float16, [3]))
    assert b.where(b.less(x, 0), x, 2).type == x.type
    assert [part.shape for part in b.split(x, axis=0, sizes=[1, 2])] == [(1,), (2,)]
    assert work(graph) == [("less", ["id"]), ("where", ["id"]), ("split", ["id"])]
    b.abandon()
    assert len(graph) == 0 and not x.uses


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda b, x: b.rleu(x), "Did you mean 'relu'"),
        (lambda b, x: b.add(x, np.zeros(2, x.dtype)), r"add\(i8\[3\], i8\[2\]\)"),
        (lambda b, x: b.add(x, np.float32(1)), "same element type"),
        (lambda b, x: b.add(None, x), "only trailing operands"),
        (lambda b, x: b.mul(x, 0.5), "int8 cannot hold 0.5"),
        (lambda b, x: b.mul(x, 300), "int8 cannot hold 300"),
        (lambda b, x: b.reshape(x), "shape"),
    ],
)
def test_the_builder_refuses(build, complaint):
    graph = ir.Graph()
    with pytest.raises(ir.InvalidGraphError, match=complaint):
        build(Builder(graph), graph.add_input(ir.TensorType(np.int8, [3])))


def test_constants_are_equal_by_content_or_by_recipe():
    def recipe(name, op="neg"):
        return Recipe(op, {}, [Initializer(name, floats(3))], VECTOR)

    assert Literal(np.zeros(2)) == Literal(np.zeros(2))
    assert len({Literal(x) for x in (np.zeros(2), -np.zeros(2), np.zeros(2, int))}) == 3
    assert recipe("w") == recipe("w")
    assert len({recipe("w"), recipe("v"), recipe("w", "abs")}) == 3


def test_a_recipe_evaluates_shared_operands_once_and_ops_that_numpy_lacks():
    doubled = Initializer("w", np.float32([0, 1, -1]))
    for _ in range(100):
        doubled = Recipe("add", {}, [doubled, doubled], VECTOR)
    np.testing.assert_array_equal(evaluate(Recipe("sigmoid", {}, [doubled], VECTOR)), [0.5, 1, 0])
