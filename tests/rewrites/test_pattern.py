import math

import numpy as np
import pytest

import jaxgraph
from jaxgraph import ir
from jaxgraph.ir.constants import Initializer
from jaxgraph.rewrites import AnyOf, Builder, Const, Op, Scalar, rule
from jaxgraph.rewrites.engine.pattern import Match


@pytest.fixture
def b():
    return Builder(ir.Graph())


@pytest.fixture
def x(b):
    return b.graph.add_input(ir.TensorType(np.float32, [2]))


def matches(pattern, value):
    return [match.bindings for match in pattern.match(value, Match({}, ()))]


def test_names_bind_values_and_nodes(b, x):
    inner = b.neg(x)
    pattern = Op("exp", Op("neg", "x", name="inner"))
    assert matches(pattern, b.exp(inner)) == [{"inner": inner.producer, "x": x}]
    assert not matches(pattern, b.exp(b.abs(x)))
    assert not matches(pattern, b.exp(x))


def test_a_repeated_name_must_agree(b, x):
    assert matches(Op("sub", "x", "x"), b.sub(x, x))
    assert not matches(Op("sub", "x", "x"), b.sub(x, b.neg(x)))


def test_only_a_commutative_op_matches_either_way_round(b, x):
    pattern = Op(("add", "sub"), "x", Const())
    assert matches(pattern, b.add(1, x)) == [{"x": x}]
    assert not matches(pattern, b.sub(1, x))


def test_a_later_operand_can_overturn_an_earlier_choice(b, x):
    y = b.neg(x)
    assert matches(Op("sub", Op("add", "a", "b"), "a"), b.sub(b.add(x, y), y)) == [{"a": y, "b": x}]


def test_operands_are_counted_only_when_given(b, x):
    joined = b.concat(x, x, x, axis=0)
    assert matches(Op("concat"), joined) and matches(Op(None), joined)
    assert not matches(Op("concat", "a", "b"), joined)


def test_any_of_yields_each_option_that_fits(b, x):
    y = b.neg(x)
    assert matches(AnyOf(Op("abs", "x"), Op("neg", "x"), "x"), y) == [{"x": x}, {"x": y}]


def test_a_weight_is_constant_but_its_value_is_hidden(b, x):
    weight = b.constant(Initializer("w", np.ones(2, np.float32)))
    assert matches(Const("c"), weight) == [{"c": weight}]
    assert not matches(Scalar(1), weight)
    assert not matches(Const(), x) and not matches(Scalar(1), x)


@pytest.mark.parametrize(
    ("number", "content", "fits"),
    [
        (1, np.ones(3, np.int64), True),
        (1, np.float32([1, 2]), False),
        (1, np.nextafter(np.float32(1), np.float32(2)), False),
        (0, np.float32(1e-30), False),
        (0, np.float32("nan"), False),
        (0, np.complex64(1j), False),
        (math.sqrt(2), np.float16(math.sqrt(2)), True),
        (math.sqrt(2), np.float32(1.414), False),
        (math.sqrt(2), np.int32(1), False),
    ],
)
def test_scalar(b, number, content, fits):
    assert bool(matches(Scalar(number), b.literal(content))) == fits


def test_mistakes_in_a_pattern_are_reported():
    with pytest.raises(jaxgraph.Error, match="Did you mean 'relu'"):
        Op("Relu")
    with pytest.raises(jaxgraph.Error, match="an Op at its root"):
        rule(Const())
