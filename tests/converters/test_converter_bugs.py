"""A stray exception in a converter is reported as jaxgraph's possible bug, with its cause."""

import numpy as np
import pytest

import jaxgraph
from jaxgraph.converters.dialect import CONVERTERS
from jaxgraph.converters.importing.importer import ConverterError
from jaxgraph.converters.importing.registry import Converter
from tests.support import floats, one_node, parse

PLAIN = "g (float[3] x) => (y) { [broken] y = Tanh(x) }"
BRANCH = """g (float[3] x, bool go) => (y) {
    y = If <then_branch = t () => (a) { [broken] a = Tanh(x) },
            else_branch = e () => (b) { b = Neg(x) }> (go)
}"""
LOOP = """g (float[3] x, bool go) => (y) {
    y = Loop <body = b (int64 i, bool c, float[3] a) => (d, e) {
        d = Not(c)
        [broken] e = Tanh(a)
    }> ("", go, x)
}"""


def with_bug(monkeypatch, text, bug):
    def convert(c, x):
        raise bug

    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), Converter(convert))
    return jaxgraph.load(parse(text))


@pytest.mark.converter_bug
@pytest.mark.parametrize("kind", [IndexError, ValueError, TypeError, KeyError, RuntimeError])
def test_the_error_has_the_node_and_the_cause(monkeypatch, kind):
    model = with_bug(monkeypatch, PLAIN, bug := kind("oops"))
    with pytest.raises(ConverterError, match=r"'broken'.*f32\[3\].*bug in jaxgraph") as caught:
        model.run({"x": floats(3)})
    assert isinstance(caught.value, jaxgraph.Error) and caught.value.__cause__ is bug


@pytest.mark.converter_bug
@pytest.mark.parametrize(("text", "sign"), [(BRANCH, -1), (LOOP, 1)], ids=["If", "Loop"])
def test_a_subgraph_warns_and_fails_only_when_it_runs(monkeypatch, text, sign):
    model, x = with_bug(monkeypatch, text, bug := IndexError("oops")), floats(3)
    with pytest.warns(jaxgraph.PerformanceWarning, match="'broken'.*bug in jaxgraph"):
        np.testing.assert_array_equal(model.run({"x": x, "go": np.array(False)})["y"], sign * x)
    with pytest.raises(ConverterError, match="'broken'") as caught:
        model.run({"x": x, "go": np.array(True)})
    assert caught.value.__cause__ is bug


def test_a_bug_does_not_pass_for_a_refusal_in_the_tests(monkeypatch):
    model = with_bug(monkeypatch, PLAIN, IndexError("oops"))
    with pytest.raises(pytest.fail.Exception, match="oops"), pytest.raises(jaxgraph.Error):
        model.compile()


def test_bad_input_is_not_called_a_bug():
    proto, feed = one_node("Add", floats(2), floats(3))
    with pytest.raises(jaxgraph.Error, match="Add") as caught:
        jaxgraph.load(proto).run(feed)
    assert "bug" not in str(caught.value)
