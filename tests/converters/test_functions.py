"""Local functions, schema function bodies, and ops of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.converters.importing.registry import CONVERTERS
from tests.graphs import departures, work
from tests.support import agree, assert_same, floats, ops, oracle, parse

OPSETS = 'opset_import: ["" : 17, "local" : 1]'
FEED = {"x": floats(2, 3), "c": np.array(True)}


def model(nodes, *functions, outputs="y"):
    graph = f"g (float[2,3] x, bool c) => ({outputs}) {{ {nodes} }}"
    definitions = [f'<domain: "local", {OPSETS}> {function}' for function in functions]
    return parse("\n".join([f"<ir_version: 10, {OPSETS}>", graph, *definitions]))


def test_ids_name_the_call():
    inner = "Inner (a) => (b) { [exp] t = Exp(a) b = Neg(t) }"
    outer = "Outer (a) => (b) { [in] t = local.Inner(a) [add] b = Add(t, a) }"
    proto = model("[call] t = local.Outer(x) y = local.Inner(t)", inner, outer)
    graph = agree(proto, FEED, optimize=False).graph
    ids = ["call/in/exp", "call/in/Neg#1", "call/add", "Inner#1/exp", "Inner#1/Neg#1"]
    assert [symbols for _, symbols in work(graph)] == [[id] for id in ids]
    assert graph.ledger.origins["call/in/exp"].parent == "call/in"


def test_attribute_references_and_defaults():
    soft = "Soft <along> (a) => (b) { b = Softmax<axis: int = @along>(a) }"
    first = "First <which: int = 0> (a) => (b) { b = local.Soft<along: int = @which>(a) }"
    nodes = "p = local.Soft(x) q = local.Soft<along = 0>(x) r = local.First(x)"
    proto = model(f"{nodes} s = local.First<which = 1>(x)", soft, first, outputs="p, q, r, s")
    plain = "p = Softmax(x) q = Softmax<axis = 0>(x) r = Identity(q) s = Identity(p)"
    assert_same(jaxgraph.load(proto).run(FEED), oracle(model(plain, outputs="p, q, r, s"), FEED))


def test_a_function_may_go_without_inputs_and_outputs():
    pair = "Pair (a, axes) => (sum, same) { sum = ReduceSum(a, axes) same = Identity(a) }"
    proto = model("y = local.Pair(x)", pair)
    assert_same(jaxgraph.load(proto).run(FEED), oracle(model("y = ReduceSum(x)"), FEED))


def test_a_function_may_return_its_input():
    proto = model("y, z = local.Both(x)", "Both (a) => (a, b) { b = Neg(a) }", outputs="y, z")
    assert_same(jaxgraph.load(proto).run(FEED), {"y": FEED["x"], "z": -FEED["x"]})


def test_a_function_with_subgraphs_called_from_a_subgraph():
    choose = """Choose <along> (a, flag) => (b) { [if] b = If(flag) <
        then_branch = t () => (r) { [soft] r = Softmax<axis: int = @along>(a) },
        else_branch = e () => (r) { r = Neg(a) }> }"""
    nodes = """[one] a = local.Choose<along = 0>(x, c)
        y = If(c) <then_branch = t () => (r) { [two] r = local.Choose<along = 1>(a, c) },
                   else_branch = e () => (r) { r = Abs(a) }>"""
    nodes = work(agree(model(nodes, choose), FEED).graph)
    assert [ids for op, ids in nodes if op == "softmax"] == [["one/soft"], ["two/soft"]]


UNLESS = """Unless <branch> (a, flag) => (b) { t = Exp(a)
    b = If(flag) <then_branch: graph = @branch, else_branch = e () => (r) { r = Identity(t) }> }"""


@pytest.mark.parametrize("name", ["outside", "t"])
def test_a_graph_passed_as_an_attribute_reads_the_callers_tensors(name):
    nodes = f"{name} = Neg(x) y = local.Unless<branch = b () => (r) {{ r = Abs({name}) }}>(x, c)"
    assert_same(jaxgraph.load(model(nodes, UNLESS)).run(FEED), {"y": np.abs(FEED["x"])})


def test_a_graph_passed_on_through_two_calls_may_call_the_same_function():
    relay = "Relay <g> (a, flag) => (b) { b = local.Unless<branch: graph = @g>(a, flag) }"
    inner = "s = local.Unless<branch = i () => (r) { r = Neg(x) }>(x, c)"
    proto = model(f"y = local.Relay<g = o () => (s) {{ {inner} }}>(x, c)", UNLESS, relay)
    assert_same(jaxgraph.load(proto).run(FEED), {"y": -FEED["x"]})


@pytest.mark.parametrize(
    "functions",
    [
        ["F (a) => (b) { [again] b = local.F(a) }"],
        ["F (a) => (b) { b = local.G(a) }", "G (a) => (b) { [again] b = local.F(a) }"],
    ],
)
def test_a_recursive_function_is_refused(functions):
    with pytest.raises(jaxgraph.Error, match=r"'call/.*again': the function 'F' is recursive"):
        jaxgraph.load(model("[call] y = local.F(x)", *functions))


def test_a_call_with_too_many_inputs_is_refused():
    with pytest.raises(jaxgraph.Error, match=r"'call' .* more inputs"):
        jaxgraph.load(model("[call] y = local.F(x, x)", "F (a) => (b) { b = Neg(a) }"))


@pytest.mark.parametrize(
    ("op_type", "rest"),
    [
        ("GreaterOrEqual", "(x, n)"),
        ("Softmax", "<axis = 0>(x)"),  # its body depends on the node
        ("LogSoftmax", "(x)"),
    ],
)
def test_an_op_without_a_converter_expands_to_its_schemas_body(monkeypatch, op_type, rest):
    agree(model("y = Neg(x)"), FEED)  # registers the converters
    monkeypatch.delitem(CONVERTERS, ("", op_type))
    graph = agree(model(f"[neg] n = Neg(x) [op] y = {op_type}{rest}"), FEED, strict=True).graph
    assert departures(graph)["op"] == "inlined"
    ids = [id for _, symbols in work(graph) for id in symbols if id != "neg"]
    assert len(ids) > 1 and all(id.startswith("op/") for id in ids)
    with pytest.raises(jaxgraph.Error, match="at 'op': the attribute 'mode' is not supported"):
        jaxgraph.load(model(f"n = Neg(x) [op] y = {op_type}<mode = 1>(x)")).compile()


def test_a_custom_op_gets_inputs_and_attributes_and_keeps_its_id():
    def blend(a, absent, b, *, weights, mode, table):
        assert absent is None and mode == "mix"
        return a * weights[0] + b * weights[1], jnp.sum(a) + table

    attributes = 'weights = [2.0, 3.0], mode = "mix", table = float[2] {1, 2}'
    proto = model(f"[mine] y, z = local.Blend<{attributes}>(x, , x)", outputs="y, z")
    program = jaxgraph.load(proto, custom_ops={("local", "Blend"): blend}).compile(strict=True)
    x = FEED["x"]
    assert_same(program.run(FEED), {"y": 5 * x, "z": x.sum() + np.float32([1, 2])})
    assert work(program.graph) == [("custom", ["mine"])] and "onnx[mine]" in program.stablehlo()


def test_a_custom_ops_loop_stays_a_loop():
    def halve_often(x):
        return jax.lax.fori_loop(0, 20, lambda _, x: x / 2, x)  # noqa: TID251

    custom_ops = {("local", "F"): halve_often}
    program = jaxgraph.load(model("y = local.F(x)"), custom_ops=custom_ops).compile()
    assert_same(program.run(FEED), {"y": FEED["x"] / 2**20})
    assert program.stablehlo().count("stablehlo.divide") == 1


def test_a_custom_op_takes_the_place_of_a_function_or_of_our_own():
    proto = model("a = local.F(x) y = Relu(a)", "F (a) => (b) { b = Exp(a) }")
    custom_ops = {("local", "F"): jnp.negative, ("ai.onnx", "Relu"): jnp.abs}
    program = jaxgraph.load(proto, custom_ops=custom_ops).compile()
    assert_same(program.run(FEED), {"y": np.abs(FEED["x"])})
    assert ops(program) == ["custom", "custom"]
    agree(proto, FEED)


def test_a_custom_op_that_does_not_fit_is_refused():
    proto = model("[mine] y = local.F<gain = 2.0>(x)")
    with pytest.raises(jaxgraph.Error, match=r"node 'mine' .*gain"):
        jaxgraph.load(proto, custom_ops={("local", "F"): lambda x: x}).compile()
    with pytest.raises(jaxgraph.Error, match="custom_ops maps"):
        jaxgraph.load(proto, custom_ops={"F": jnp.abs})
