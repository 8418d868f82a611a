"""The driver, the pipeline, and the options that steer them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxgraph
from jaxgraph import ir
from jaxgraph.rewrites import Const, Declined, Op, pipeline, rule
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, execute, fired, imported, work
from tests.support import agree, assert_same, floats, ops, oracle, parse

NETWORK = parse(
    """g (float[1,2,3,3] x) => (y) {
        [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w)
        [norm] b = BatchNormalization(a, v, v, v, v)
        [relu] c = Relu(b)
        [twin] d = Relu(b)
        [dead] e = Exp(b)
        [sum] f = Add(c, d)
        [point] y = Conv(f, p)
    }""",
    w=floats(2, 2, 3, 3),
    p=floats(4, 2, 1, 1),
    v=np.float32([1, 2]),
)
FEED = {"x": floats(1, 2, 3, 3)}
DIVISION = parse(
    "g (float[3] x) => (y) { [zero] a = Add(x, nought) [div] y = Div(a, c) }",
    nought=np.float32(0),
    c=np.float32(5),
)


def optimized(stop_after=None):
    graph = imported(NETWORK, FEED)
    pipeline.optimize(graph, RuleContext("cpu"), stop_after=stop_after)
    ir.verify(graph)
    return graph


@rule(Op("div", "x", Const("c")), exact=False)
def divide_by_constant(b, x, c):
    return b.mul(x, b.reciprocal(c))


def test_the_graph_runs_after_each_numbered_application():
    applications = optimized().ledger.applications
    assert [each.number for each in applications] == list(range(1, len(applications) + 1))
    expected = list(oracle(NETWORK, FEED).values())
    for count in range(len(applications) + 1):
        graph = optimized(stop_after=count)
        assert graph.ledger.applications == applications[:count]
        assert_same(execute(graph, FEED), expected)


def test_a_stop_that_has_passed_still_stops():
    graph = optimized(stop_after=3)
    pipeline.optimize(graph, RuleContext("cpu"), stop_after=2)
    assert len(graph.ledger.applications) == 3


def test_every_process_makes_the_same_applications():
    script = (
        "from tests.rewrites.test_driver import optimized\n"
        "graph = optimized()\n"
        "print(graph, graph.ledger, graph.outputs[0].tensors)"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": seed},
            text=True,
        )
        for seed in ("1", "2")
    }
    graph = optimized()
    assert outputs == {f"{graph} {graph.ledger} {graph.outputs[0].tensors}\n"}


def test_rules_that_undo_each_other_are_reported():
    @rule(Op("mul", "x", Const("c")))
    def multiply_by_dividing(b, x, c):
        return b.div(x, b.reciprocal(c))

    with pytest.raises(jaxgraph.Error, match="do not converge") as caught:
        jaxgraph.load(DIVISION).compile(rules=[divide_by_constant, multiply_by_dividing])
    assert "divide_by_constant" in str(caught.value) and "multiply_by_dividing" in str(caught.value)


def test_a_rule_that_declines_leaves_only_its_reason():
    @rule(Op("div", "x", "y"))
    def hesitant(b, x):
        b.neg(b.add(x, 1))
        return Declined("not today")

    graph = imported(DIVISION, {"x": floats(3)})
    before = str(graph)
    driver.apply(graph, [[hesitant]], RuleContext())
    assert (str(graph), fired(graph), declined(graph)) == (before, [], {"hesitant": "not today"})


@pytest.mark.parametrize(
    ("outcome", "complaint"),
    [
        (lambda b, x: b.cast(x, to=np.int32), "cannot replace"),
        (lambda b, x: [x, x], "2 values for 1 results"),
        (lambda b, x: 1.0, "not a value"),
        (lambda b, x: b.matmul(x), "matmul"),
    ],
)
def test_a_faulty_rule_is_named_with_its_node(outcome, complaint):
    @rule(Op("div", "x", "y"))
    def faulty(b, x):
        return outcome(b, x)

    with pytest.raises(jaxgraph.Error, match=rf"the rule faulty at <div \['div'\]>.*{complaint}"):
        jaxgraph.load(DIVISION).compile(rules=[faulty])


def test_a_pattern_deeper_than_an_edits_neighbours_is_found():
    @rule(Op("exp", Op("neg", Op("neg", Op("abs", "x")))))
    def outer(b, x):
        return b.exp(b.abs(x))

    @rule(Op("relu", "x"))
    def once_alone(b, root, x):
        return b.abs(x) if len(root.output.uses) == 1 else None

    @rule(Op("sin", Op("relu", "x")))
    def release(b, x):
        return b.cos(x)

    text = "g (float[3] x) => (y, z) { r = Relu(x) a = Neg(r) b = Neg(a) y = Exp(b) z = Sin(r) }"
    graph = imported(parse(text), {"x": floats(3)})
    driver.apply(graph, [[outer, once_alone, release]], RuleContext())
    assert fired(graph) == ["release", "once_alone", "outer"]


def test_optimize_false_runs_no_rule():
    program = agree(NETWORK, FEED, optimize=False)
    assert ops(program) == ["conv", "batch_norm", "relu", "relu", "exp", "add", "conv"]
    assert not fired(program.graph)


def test_disable_skips_just_that_rule():
    rules = fired(agree(NETWORK, FEED, disable=["batch_norm_into_conv"]).graph)
    assert "batch_norm_into_conv" not in rules and "channels_last" in rules


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("mul", ["div"])]),
        ({"optimize": False}, [("add", ["zero"]), ("reciprocal", ["div"]), ("mul", ["div"])]),
        ({"disable": "divide_by_constant"}, [("div", ["div"])]),
    ],
)
def test_a_rule_of_ones_own(options, expected):
    program = agree(DIVISION, {"x": floats(3)}, rules=[divide_by_constant], **options)
    assert work(program.graph) == expected


def test_wrong_options_are_refused():
    with pytest.raises(jaxgraph.Error, match="Did you mean 'dead_code'"):
        jaxgraph.load(DIVISION).compile(disable=["deadcode"])
    with pytest.raises(jaxgraph.Error, match="disable takes the names of rules, not 3"):
        jaxgraph.load(DIVISION).compile(disable=3)
    with pytest.raises(jaxgraph.Error, match="is not a rule"):
        jaxgraph.load(DIVISION).compile(rules=[print])


def test_only_the_cpu_gets_dots_for_convolutions():
    for platform, expected in (("cpu", True), ("cuda", False)):
        graph = imported(NETWORK, FEED)
        pipeline.optimize(graph, RuleContext(platform))
        assert ("pointwise_conv_as_dot" in fired(graph)) == expected


def test_a_rule_gets_the_context_unless_it_means_something_else_by_that_name():
    seen = {}

    @rule(Op("relu"))
    def asking(b, context):
        seen["asked"] = context.platform, context.precision, context.purpose

    @rule(Op("relu", "context"))
    def binding(b, context):
        seen["bound"] = context.shape

    @rule(Op("relu"))
    def defaulting(b, context="its own"):
        seen["default"] = context

    model = jaxgraph.load(parse("g (float[3] x) => (y) { y = Relu(x) }"))
    model.compile(rules=[asking, binding, defaulting], precision="highest", target="cpu")
    assert seen == {"asked": ("cpu", "highest", "run"), "bound": (3,), "default": "its own"}
