"""Where symbols and tensor names go in an edit. No test here runs a pass."""

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.ir.ledger import Application, Departure, Origin
from jaxgraph.rewrites import Builder
from tests.graphs import departures, work

MATRIX = ir.TensorType(np.float32, (4, 4))


@pytest.fixture
def graph():
    return ir.Graph()


@pytest.fixture
def x(graph):
    return graph.add_input(MATRIX, "x")


def named(graph, id):
    """A builder for the nodes of one ONNX node."""
    graph.ledger.origins[id] = Origin("Op")
    return Builder(graph, [id])


def replace(builder, replacements, **keywords):
    touched = ir.replace(builder, replacements, **keywords)
    ir.verify(builder.graph)
    return touched


def symbols(value):
    return set(value.producer.symbols)


def test_a_chain_becomes_one_op_and_its_operand_keeps_to_itself(graph, x):
    y, z = graph.add_input(MATRIX), graph.add_input(MATRIX)
    dot = named(graph, "g").matmul(x, x)
    graph.outputs = [old := named(graph, "b").add(named(graph, "a").add(dot, y), z)]
    b = Builder(graph)
    replace(b, {old: b.layer_norm(dot, y, z, axes=[1], epsilon=0.0)})
    assert work(graph) == [("matmul", ["g"]), ("layer_norm", ["a", "b"])]
    assert not departures(graph)


def test_a_diamond_becomes_one_op(graph, x):
    top = named(graph, "top").add(x, x)
    left, right = named(graph, "left").add(top, x), named(graph, "right").add(top, top)
    graph.outputs = [old := named(graph, "bottom").add(left, right)]
    b = Builder(graph)
    replace(b, {old: b.mul(x, 7)})
    assert work(graph) == [("mul", ["bottom", "left", "right", "top"])]


def test_two_dots_merge_in_one_replace(graph, x):
    first, second = graph.add_input(MATRIX), graph.add_input(MATRIX)
    one, two = named(graph, "g1").matmul(x, first), named(graph, "g2").matmul(x, second)
    graph.outputs = [named(graph, "user").add(one, two)]
    b = Builder(graph)
    both = b.matmul(x, b.concat(first, second, axis=1))
    halves = [b.slice(both, ranges=[(0, 4, 1), (start, start + 4, 1)]) for start in (0, 4)]
    replace(b, {one: halves[0], two: halves[1]})
    merged = [(op, ["g1", "g2"]) for op in ("concat", "matmul", "slice", "slice")]
    assert work(graph) == [*merged, ("add", ["user"])]
    assert len(graph.ledger.applications) == 1


def test_distributing_gives_each_new_op_both(graph, x):
    graph.outputs = [old := named(graph, "m").mul(named(graph, "a").add(x, 3), 2)]
    b = Builder(graph)
    replace(b, {old: b.add(b.mul(x, 2), b.mul(b.literal(3, x.dtype), 2))})
    assert work(graph) == [(op, ["a", "m"]) for op in ("mul", "mul", "add")]


def test_a_constant_operand_is_unchanged(graph, x):
    c = named(graph, "c").literal(3, x.dtype)
    graph.outputs = [old := named(graph, "d").div(x, c)]
    b = Builder(graph)
    replace(b, {old: b.mul(x, b.reciprocal(c))})
    assert work(graph) == [("reciprocal", ["d"]), ("mul", ["d"])]
    assert symbols(c) == {"c"}


def test_a_new_constant_gets_no_symbols(graph, x):
    resized = ir.TensorType(x.dtype, (2, 2))
    graph.outputs = [old := named(graph, "r").node("resize", [x], {}, [resized]).output]
    b = Builder(graph)
    indices = b.literal([[0, 2], [8, 10]])
    replace(b, {old: b.gather(b.reshape(x, shape=[16]), indices, axis=0)})
    assert work(graph) == [("reshape", ["r"]), ("gather", ["r"])]
    assert symbols(indices) == set()


def test_a_no_op_rides_on_its_operand_and_is_removed(graph, x):
    relu = named(graph, "r").relu(x)
    graph.outputs = [old := named(graph, "a").add(relu, 0)]
    replace(Builder(graph), {old: relu}, rule="zero")
    assert work(graph) == [("relu", ["a", "r"])]
    assert relu.producer.symbols.working == ["r"]
    assert graph.ledger.departures["a"] == Departure("removed", "zero")


def test_a_graph_input_is_no_recipient(graph, x):
    graph.outputs = [named(graph, "user").exp(old := named(graph, "a").add(x, 0))]
    replace(Builder(graph), {old: x})
    assert work(graph) == [("exp", ["user"])]
    assert departures(graph) == {"a": "removed"}


def test_the_survivor_of_a_common_subexpression_has_both(graph, x):
    one, two = named(graph, "one").exp(x), named(graph, "two").exp(x)
    graph.outputs = [named(graph, "user").sub(one, two)]
    replace(Builder(graph), {two: one})
    assert work(graph) == [("exp", ["one", "two"]), ("sub", ["user"])]
    assert one.producer.symbols.working == ["one", "two"]
    assert not departures(graph)


def test_a_folded_constant_has_the_symbols_and_its_users_gain_none(graph, x):
    old = named(graph, "square").mul(named(graph, "three").literal(3, x.dtype), 3)
    graph.outputs = [named(graph, "user").add(x, old)]
    b = Builder(graph)
    replace(b, {old: (nine := b.literal(9, x.dtype))})
    assert symbols(nine) == {"square"}
    assert work(graph) == [("add", ["user"])]
    assert departures(graph) == {"square": "folded", "three": "folded"}


def test_what_is_discarded_is_dead_and_no_donor(graph, x):
    kept = named(graph, "kept").exp(x)
    measured = named(graph, "measured").relu(named(graph, "behind").neg(kept))
    old = named(graph, "shape").node("shape", [measured], {}, [ir.TensorType(np.int64, [2])]).output
    graph.outputs = [old, kept]
    b = Builder(graph)
    replace(b, {old: (shape := b.literal([4, 4], np.int64))}, discard=[measured.producer])
    assert symbols(shape) == {"shape"}
    assert work(graph) == [("exp", ["kept"])]
    assert departures(graph) == {"shape": "folded", "measured": "dead", "behind": "dead"}


def test_ops_rebuilt_like_themselves_keep_their_own_symbols(graph, x):
    y = named(graph, "t").transpose(x, perm=(1, 0))
    for i in range(500):
        y = named(graph, f"op{i}").tanh(y)
    graph.outputs = [y]
    for node in [node for node in graph if node.op == "tanh"]:
        b, transpose = Builder(graph), node.producers[0]
        moved = b.tanh(transpose.inputs[0], like=node)
        ir.replace(b, {node.output: b.transpose(moved, perm=(1, 0), like=transpose)})
    ir.verify(graph)
    assert work(graph) == [*(("tanh", [f"op{i}"]) for i in range(500)), ("transpose", ["t"])]


def test_a_bypassed_node_gives_its_symbols_and_lives_on(graph, x):
    inner = named(graph, "inner").neg(x)
    graph.outputs = [old := named(graph, "outer").abs(inner), inner]
    b = Builder(graph)
    replace(b, {old: b.abs(x)}, matched=[old.producer, inner.producer])
    assert work(graph) == [("neg", ["inner"]), ("abs", ["inner", "outer"])]


def test_a_matched_node_that_still_feeds_the_result_is_no_donor(graph, x):
    inner = named(graph, "inner").neg(x)
    graph.outputs = [old := named(graph, "outer").add(inner, inner)]
    b = Builder(graph)
    replace(b, {old: b.mul(inner, 2)}, matched=[old.producer, inner.producer])
    assert work(graph) == [("neg", ["inner"]), ("mul", ["outer"])]


def test_a_replacement_may_read_what_it_replaces(graph, x):
    graph.outputs = [old := named(graph, "e").exp(x)]
    b = Builder(graph)
    replace(b, {old: b.abs(old)})
    assert work(graph) == [("exp", ["e"]), ("abs", ["e"])]


def test_fresh_nodes_that_nothing_uses_are_deleted(graph, x):
    graph.outputs = [old := named(graph, "e").exp(x)]
    b = Builder(graph)
    b.add(b.neg(x), 1)
    replace(b, {old: b.abs(x)})
    assert len(graph) == 1


def branching(graph, captured):
    condition, bodies = graph.add_input(ir.TensorType(bool, ())), []
    for id in ("then", "else"):
        bodies.append(body := ir.Graph(graph.ledger))
        body.outputs = [named(body, id).neg(body.add_input(captured.type))]
    operands, attrs = [condition, captured], {"captures": 1}
    return named(graph, "if").node("if", operands, attrs, [captured.type], bodies=bodies)


def test_a_captured_use_is_redirected(graph, x):
    owner = branching(graph, old := named(graph, "e").exp(x))
    graph.outputs = owner.outputs
    b = Builder(graph)
    touched = replace(b, {old: (new := b.abs(x))})
    assert owner.inputs[1] is new and owner in touched
    assert not old.producer.is_live


def test_a_captured_value_stays_when_its_other_user_goes(graph, x):
    captured = named(graph, "e").exp(x)
    graph.outputs = [old := named(graph, "n").neg(captured), branching(graph, captured).output]
    b = Builder(graph)
    replace(b, {old: b.abs(x)})
    assert captured.producer.is_live
    assert symbols(graph.outputs[0]) == {"n"}


def test_a_discarded_node_takes_its_bodies_to_the_ledger(graph, x):
    replace(Builder(graph), {}, discard=[branching(graph, x)])
    assert departures(graph) == dict.fromkeys(["if", "then", "else"], "dead")


def test_a_replaced_node_gives_the_symbols_in_its_bodies(graph, x):
    graph.outputs = [old := branching(graph, x).output]
    b = Builder(graph)
    replace(b, {old: b.neg(x)})
    assert work(graph) == [("neg", ["else", "if", "then"])]


def test_the_ledger_numbers_each_application(graph, x):
    graph.outputs = [named(graph, "b").exp(named(graph, "a").neg(x))]
    for name in ("first", "second"):
        b = Builder(graph)
        replace(b, {graph.outputs[0]: b.abs(x)}, rule=name)
    expected = [Application(1, "first", ("a", "b")), Application(2, "second", ("a", "b"))]
    assert graph.ledger.applications == expected


@pytest.mark.parametrize("reasons", [("dead", "folded"), ("folded", "dead")])
def test_the_stronger_reason_for_leaving_stands(graph, reasons):
    for reason in reasons:
        graph.ledger.depart(["a"], reason, reason)
    assert graph.ledger.departures == {"a": Departure("folded", "folded")}


def test_tensor_names_are_handed_on(graph, x):
    inner = named(graph, "a").neg(x)
    graph.outputs = [old := named(graph, "b").exp(inner)]
    inner.tensors["t"] = old.tensors["y"] = None
    b = Builder(graph)
    replace(b, {old: (new := b.abs(step := b.sin(x)))})
    assert (new.tensors, step.tensors, old.tensors) == ({"y": None}, {}, {})


def test_permutations_are_handed_on_and_compose(graph):
    x = graph.add_input(ir.TensorType(np.float32, (2, 3, 4)))
    graph.outputs = [value := named(graph, "e").exp(x)]
    value.tensors["y"] = None
    for perm, back in [((1, 2, 0), (2, 0, 1)), ((0, 2, 1), (0, 2, 1))]:
        b = Builder(graph)
        turned = b.exp(b.transpose(value.producer.inputs[0], perm=perm))
        replace(b, {value: b.transpose(turned, perm=back)})
        value = turned
        assert np.empty(value.shape).transpose(value.tensors["y"]).shape == (2, 3, 4)


def test_a_bad_replacement_is_refused_before_anything_changes(graph, x):
    gone, one, two = (named(graph, id).exp(x) for id in ("gone", "one", "two"))
    graph.outputs = [one, two]
    replace(Builder(graph), {}, discard=[gone.producer])
    foreign, before = ir.Graph().add_input(MATRIX), str(graph)
    for replacements, complaint in [
        ({one: one}, "cannot replace itself"),
        ({one: two, two: x}, "itself being replaced"),
        ({one: foreign}, "not a value of this graph"),
        ({foreign: one}, "not a value of this graph"),
        ({one: 3}, "not a value of this graph"),
        ({one: gone}, "deleted earlier"),
        ({gone: one}, "deleted earlier"),
    ]:
        with pytest.raises(ir.InvalidGraphError, match=complaint):
            ir.replace(Builder(graph), replacements)
        assert str(graph) == before
    b = Builder(graph)
    with pytest.raises(ir.InvalidGraphError, match=r"f32\[16\] cannot replace one of f32\[4,4\]"):
        ir.replace(b, {one: b.reshape(x, shape=[16])})


def test_the_builder_of_the_old_nodes_cannot_serve_the_edit(graph, x):
    b = Builder(graph)
    graph.outputs = [b.neg(old := b.exp(x))]
    with pytest.raises(ir.InvalidGraphError, match="a builder of its own"):
        ir.replace(b, {old: b.abs(x)})
