"""Sequences and optionals, inside a model and at its edges."""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.graphs import agree_on_all, stages
from tests.support import agree, assert_same, floats, ints, ops, parse

X = floats(2, 5)
CONSTANTS = {
    "zero": np.int64(0),
    "two": np.int64(2),
    "minus_one": np.int32(-1),
    "sizes": ints(1, 0, 4),
}


def model(nodes, inputs="float[2,5] x", outputs="y"):
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", 18, **CONSTANTS)


@pytest.mark.parametrize(
    "node",
    [
        "SequenceAt(s, minus_one)",
        "SequenceLength(s)",
        "SequenceInsert(s, b)",
        "SequenceInsert(s, b, minus_one)",
        "SequenceInsert(s, x, two)",
        "SequenceErase(s)",
        "SequenceErase(s, zero)",
        "ConcatFromSequence<axis = -1>(s)",
        "ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "SplitToSequence<keepdims = 0>(x)",
        "SplitToSequence<axis = -1>(x, two)",
        "SplitToSequence<axis = 1, keepdims = 0>(x, sizes)",
        "SequenceEmpty()",
    ],
)
def test_sequence_ops(node):
    nodes = f"a = Neg(x) b = Abs(x) s = SequenceConstruct(x, a) y = {node}"
    assert len(stages(agree(model(nodes, outputs="y, s"), {"x": X}, strict=True))) == 1


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("SequenceAt(s, two)", "the position 2 is outside a sequence of 1"),
        ("SequenceInsert(s, x, two)", "the position 2 is outside"),
        ("SequenceInsert(s, s)", "'tensor' is a sequence"),
        ("SequenceInsert(s, two)", "one element type"),
        ("SequenceConstruct(x, two)", "same element type"),
        ("SequenceErase(empty)", "the sequence is empty"),
        ("ConcatFromSequence<axis = 0>(empty)", "the sequence is empty"),
        ("SequenceLength(x)", "must be a sequence"),
        ("SplitToSequence(x, sizes)", "do not make 2"),
        ("SplitToSequence(x, zero)", "must be positive"),
    ],
)
def test_misuse_is_refused(node, complaint):
    proto = model(f"empty = SequenceEmpty() s = SequenceConstruct(x) [it] y = {node}")
    with pytest.raises(jaxgraph.Error, match=f"node 'it' .*{complaint}"):
        jaxgraph.load(proto).compile()


def test_a_sequence_as_input_and_output():
    proto = model(
        "a = SequenceAt(s, i) b = Neg(a) y = SequenceInsert(s, b)", "seq(float) s, int64 i"
    )
    items = [floats(2), floats(3, 1)]
    program = agree_on_all(proto, *({"s": items, "i": np.array(i)} for i in (0, -1)))
    assert all(isinstance(item, jax.Array) for item in program({"s": items, "i": 0})["y"])
    with pytest.raises(jaxgraph.Error, match="input 's' must be a sequence"):
        program.run({"s": floats(2), "i": 0})


def test_a_body_captures_a_sequence():
    nodes = """a = Neg(x) s = SequenceConstruct(x, a) y = If(c) <
        then_branch = t () => (p) { p = SequenceAt(s, zero) },
        else_branch = e () => (p) { p = SequenceAt(s, minus_one) }>"""
    feeds = [{"x": X, "c": np.array(c)} for c in (True, False)]
    assert "if" in ops(agree_on_all(model(nodes, "float[2,5] x, bool c"), *feeds))


def test_an_optional_as_input_and_output():
    nodes = """has = OptionalHasElement(o) same = Identity(o) y = If(has) <
        then_branch = t () => (p) { v = OptionalGetElement(o) p = Neg(v) },
        else_branch = e () => (p) { p = Identity(x) }>"""
    loaded = jaxgraph.load(model(nodes, "float[2,5] x, optional(float[3]) o", "y, same"))
    assert_same(loaded.run({"x": X, "o": floats(3)}), {"y": -floats(3), "same": floats(3)})
    for feed in ({"x": X}, {"x": X, "o": None}):
        assert_same(loaded.run(feed), {"y": X, "same": None})


def test_an_empty_optional_has_no_element_to_get():
    loaded = jaxgraph.load(model("[it] y = OptionalGetElement(o)", "optional(seq(float)) o"))
    assert_same(loaded.run({"o": [X]}), {"y": [X]})
    with pytest.raises(jaxgraph.Error, match=r"node 'it' .* the optional is empty"):
        loaded.run({})
