"""Node ids, the order of nodes, and what is refused."""

import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph.ir.ledger import Origin
from tests.graphs import departures, imported, work
from tests.support import agree, floats, parse

FEED = {"x": floats(3)}


def model(nodes, **keywords):
    return parse(f"g (float[3] x) => (y) {{ {nodes} }}", **keywords)


def refusal(proto):
    with pytest.raises(jaxgraph.Error) as caught:
        jaxgraph.load(proto).compile()
    return str(caught.value)


def test_unnamed_and_repeated_names():
    graph = imported(model("[n] a = Exp(x) b = Neg(a) [n] c = Abs(b) y = Neg(c)"), FEED)
    assert list(graph.ledger.origins) == ["n", "Neg#1", "n#2", "Neg#3"]
    assert [ids for _, ids in work(graph)] == [[id] for id in graph.ledger.origins]


def test_a_made_up_id_never_takes_a_real_name():
    proto = model("a = Neg(x) y = Abs(a)")
    proto.graph.node[1].name = "Neg#0"
    assert work(imported(proto, FEED)) == [("neg", ["Neg#0#0"]), ("abs", ["Neg#0"])]


def test_ids_in_subgraphs_are_unique_in_the_model():
    text = """g (float[3] x, bool c) => (y) {
        [n] a = Exp(x)
        y = If(c) <then_branch = t () => (r) { [n] r = Neg(a) },
                   else_branch = e () => (r) { r = Abs(a) }> }"""
    assert agree(parse(text), FEED | {"c": np.array(True)}).graph.ledger.origins == {
        "n": Origin("Exp"),
        "If#1": Origin("If"),
        "n#2": Origin("Neg", "If#1"),
        "Abs#3": Origin("Abs", "If#1"),
    }


def test_nodes_without_an_instruction_are_accounted_for():
    nodes = """[input] a = Identity(x) [exp] b = Exp(a) [cast] c = Cast<to = 1>(b)
        [shape] s = Shape(c) [twice] t = Concat<axis = 0>(s, s) [expand] y = Expand(c, t)"""
    graph = imported(model(nodes), FEED)
    assert work(graph) == [("exp", ["cast", "exp"]), ("broadcast", ["expand"])]
    removed, folded = ["input", "cast"], ["shape", "twice"]
    assert departures(graph) == dict.fromkeys(removed, "removed") | dict.fromkeys(folded, "folded")


def test_outputs_may_be_inputs_initializers_or_the_same_value():
    agree(parse("g (float[3] x) => (x, w, y, z) { y = Neg(x) z = Identity(y) }", w=floats(2)), FEED)


def test_nodes_out_of_order_keep_their_positions_as_ids():
    graph = agree(model("y = Sub(b, a) b = Exp(a) a = Neg(x)"), FEED, optimize=False).graph
    assert work(graph) == [("neg", ["Neg#2"]), ("exp", ["Exp#1"]), ("sub", ["Sub#0"])]


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("[p] a = Add(x, y) [q] y = Neg(a)", "a cycle at or before the nodes ['p', 'q']"),
        ("[p] y = Neg(y)", "a cycle"),
        ("[p] y = Neg(ghost)", "node 'p' (Neg) reads 'ghost', which nothing defines"),
        ("a = Neg(x)", "a graph output reads 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("[p] y = Add(x)", "at 'p': its input 'B' is missing"),
        ("[p] y = Add(, x)", "at 'p': its input 'A' is missing"),
        ("[p] y, z = Neg(x)", "node 'p' (Neg, ai.onnx opset 17): has 2 outputs"),
        ("[p] y = Relu<slope = 2.0>(x)", "at 'p': the attribute 'slope' is not supported"),
        ("[p] y = Softmax<axis = 0.0>(x)", "at 'p': the attribute 'axis' must be of type INT"),
        ("[p] y = Softmax<axis = 1>(x)", "node 'p' (Softmax, ai.onnx opset 17): the axis 1"),
        ("[p] y = Add(x, w)", "node 'p' (Add, ai.onnx opset 17): add(f32[3], f32[2])"),
        ("s = SequenceConstruct(x) [p] y = Neg(s)", "its input 'X' is a sequence"),
        ("[p] y = ai.onnx.ml.Binarizer<limit = 1.0>(x)", "the attribute 'limit' is not supported"),
    ],
)
def test_a_bad_graph_is_refused(nodes, complaint):
    assert complaint in refusal(model(nodes, w=floats(2)))


def test_all_unsupported_ops_are_listed_at_once():
    nodes = """[one] a = Frobnicate(x) [two] b = Frobnicate(a) [three] c = my.domain.Blend(b)
        y = If(c) <then_branch = t () => (r) { [four] r = Relu<slope = 1.0>(a) },
                   else_branch = e () => (r) { r = Neg(a) }>"""
    assert refusal(model(nodes)).splitlines()[1:] == [
        "  Frobnicate (ai.onnx opset 17) at 'one', 'two': the op is not supported",
        "  Blend (my.domain opset 1) at 'three': the op is not supported",
        "  Relu (ai.onnx opset 17) at 'four': the attribute 'slope' is not supported",
    ]


def test_too_new_an_opset_is_refused():
    opset = onnx.defs.onnx_opset_version() + 1
    message = refusal(model("[p] y = Relu(x)", opset=opset))
    assert f"Relu (ai.onnx opset {opset}) at 'p'" in message and f"up to {opset - 1}" in message
