"""Invariants leave a loop's body, with their own symbols and tensor names."""

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import departures, fired, imported, work
from tests.rewrites import cases
from tests.support import floats, parse

INPUTS = {"x": floats(3, 3), "z": floats(3, 3, seed=1), "index": np.array([0, 1, 9])}
CONSTANTS = {"w": floats(3, 3, seed=2), "go": np.array(True), "thrice": np.array(3)}
INVARIANT = "[e] e = MatMul(z, w) [t] t = Tanh(e) [step] next = Mul(s, t)"


def loop(body, count="count"):
    return f"""[loop] y = Loop({count}, go, x) <body = b (int64 i, bool on, float[3,3] s)
        => (bool again, float[3,3] next) {{ [keep] again = Identity(on) {body} }}>"""


def run(nodes, count=2):
    return cases.run(nodes, {**INPUTS, "count": np.array(count)}, CONSTANTS).graph


def rewritten(nodes, outputs="y"):
    model = parse(f"g (float[3,3] x, float[3,3] z) => ({outputs}) {{ {nodes} }}", **CONSTANTS)
    graph = imported(model, INPUTS)
    pipeline.optimize(graph, RuleContext("cpu"))
    ir.verify(graph)
    return graph


@pytest.mark.parametrize(
    ("op", "count", "given"), [("while", "count", 2), ("while", "count", 0), ("scan", "thrice", 0)]
)
def test_invariants_move_out_as_they_are(op, count, given):
    graph = run(loop(INVARIANT, count), given)
    assert work(graph) == [("matmul", ["e"]), ("tanh", ["t"]), (op, ["loop"]), ("mul", ["step"])]
    nodes = {node.op: node for node in graph.walk()}
    assert [list(nodes[op].output.tensors) for op in ("matmul", "tanh", "mul")] == [
        ["e"],
        ["t"],
        ["next"],
    ]
    assert nodes[op].attrs["captures"] == 1
    assert departures(graph).keys() <= {"keep", "loop"}


def test_an_invariant_may_be_the_next_state():
    graph = run(loop("[e] next = Exp(z)"), count=0)
    assert work(graph) == [("exp", ["e"]), ("while", ["loop"])]


def test_an_invariant_leaves_two_loops():
    inner = """next = Loop(count, go, s) <body = c (int64 j, bool up, float[3,3] u)
        => (bool more, float[3,3] v) { more = Identity(up) e = Exp(z) v = Add(u, e) }>"""
    assert [op for op, _ in work(run(loop(inner)))] == ["exp", "while", "while", "add"]


def test_what_reads_the_state_or_the_iteration_stays():
    body = "f = Cast<to = 1>(i) a = Add(z, f) next = Mul(a, s)"
    assert "hoist_invariants" not in fired(run(loop(body)))


def test_what_a_loop_of_no_iterations_may_guard_stays():
    body = "g = Gather(z, index) next = Add(s, g)"
    assert "gather" not in [node.op for node in run(loop(body), count=0)]


def test_a_random_op_stays():
    body = "r = RandomUniformLike(z) e = Exp(r) next = Add(s, e)"
    graph = rewritten(loop(body, "thrice"))
    assert [node.op for node in graph if not node.is_constant] == ["scan"]


def test_no_rule_fires_in_the_body_that_was_replaced():
    body = "[e] e = Exp(z) [a] a = Neg(s) [b] b = Neg(a) next = Add(b, e)"
    assert fired(rewritten(loop(body, "thrice"))).count("cancel_involution") == 1
