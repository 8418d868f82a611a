"""How much Python a warm call runs. The counts do not depend on the machine."""

import collections
import sys

import numpy as np
import pytest

import jaxgraph
from tests.graphs import compilations
from tests.state import decoders
from tests.support import assert_same, floats, oracle, parse

MODEL = parse(
    """g (float[n, 8] x, int64[n] ids) => (y, z) {
        a = MatMul(x, w)  rows = Gather(w, ids)  y = Add(a, rows)  z = Relu(y) }""",
    w=floats(8, 8),
)


def feed(n):
    return {"x": floats(n, 8), "ids": np.arange(n) % 8}


def entered(function, *arguments, **options):
    """The call's result, and the Python functions that it entered."""
    names = collections.Counter()
    sys.setprofile(lambda frame, event, _: event == "call" and names.update([frame.f_code.co_name]))
    try:
        return function(*arguments, **options), names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "options", [{}, {"target": "cpu", "disable": ["merge_dots"], "dump_to": None}]
)
@pytest.mark.parametrize("is_restored", [False, True])
def test_a_warm_run(is_restored, options, tmp_path):
    for _ in range(1 + is_restored):
        model = jaxgraph.load(MODEL, cache_dir=tmp_path if is_restored else None)
        with compilations() as seen:
            model.run(feed(3), **options), model.run(feed(9), **options)
    assert len(seen) == (0 if is_restored else 2)
    for n in (3, 9, 12):  # exact, in a bucket, and new in that bucket
        outputs, names = entered(model.run, feed(n), **options)
        assert names.total() <= 50, names
        assert_same(outputs, oracle(MODEL, feed(n)))


def test_a_warm_program_and_session():
    model, session = jaxgraph.load(MODEL), jaxgraph.InferenceSession(MODEL)
    exact, ranged = model.compile(feed(3)), model.compile(dims={"n": range(2, 9)})
    for call in (exact, exact.run, ranged.run, lambda inputs: session.run(None, inputs)):
        call(feed(3))
        assert entered(call, feed(3))[1].total() <= 50


@pytest.mark.parametrize("kind", ["spelled_out", "built"])
def test_a_step_of_30_layers(kind):
    """Each step has lengths that no call had before."""
    proto = getattr(decoders, kind)(layers=30)
    decoder = jaxgraph.load(proto).with_state(decoders.STATE)
    prompt, first, *others = decoders.steps(proto, np.ones((1, 5)), [1] * 4)
    decoder.run(prompt), decoder.run(first)
    for inputs in others:
        names = entered(decoder.run, inputs)[1]
        assert names.total() <= 150, names


def test_a_step_of_30_layers_into_a_larger_capacity():
    model = jaxgraph.load(proto := decoders.built(layers=30))
    prompt, *steps = decoders.steps(proto, np.ones((1, 63)), [1] * 3)
    first, second = model.with_state(decoders.STATE), model.with_state(decoders.STATE)
    for inputs in (prompt, *steps):
        first.run(inputs)
    second.run(prompt)
    tokens = [entered(second.run, inputs)[1] for inputs in steps]
    assert any(names["mover"] for names in tokens)
    assert max(names.total() for names in tokens) <= 250


def test_a_list_costs_no_function_for_each_element():
    model, counts = jaxgraph.load(MODEL), set()
    model.run(feed(3)), model.run(feed(9))
    for n in (10, 15):
        lists = {name: x.tolist() for name, x in feed(n).items()}
        model.run(lists)
        outputs, names = entered(model.run, lists)
        assert_same(outputs, oracle(MODEL, feed(n)))
        counts.add(names.total())
    assert len(counts) == 1
