"""Subnormal floors and probabilities, which XLA's CPU code would take for zeros."""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.graphs import fired
from tests.rewrites import cases
from tests.support import Fixed, assert_same, check_op, every_way, floats, ints, oracle, parse
from tests.test_cases import FOLDER, read

X = np.float32([[0, 0, 0, 0], [0, 1e-3, 2, 1e30], [1, 0, 3, 0]])
LOGITS = np.float32([[0, -80, -90, -200], [1, 2, -89, -1e9], [0, 1, 2, 3]])


def run(nodes, tiny=1e-40, dtype=np.float32):
    inputs = {"x": X.astype(dtype), "logits": LOGITS}
    constants = {"tiny": dtype(tiny), "floors": np.full(4, tiny, dtype), "small": dtype(1e-9)}
    constants |= {"zero": dtype(0), "power": dtype(-0.5), "last": ints(1), "all": ints(3, 4)}
    constants |= {"pads": ints(0, 1, 0, 1), "three": ints(3)}
    return cases.run(nodes, inputs, constants)


@pytest.mark.parametrize("tiny", [1e-38, 1e-45])
@pytest.mark.parametrize(
    "nodes",
    [
        "p = Add(x, tiny) y = Log(p)",
        "p = Add(floors, x) y = Log(p)",
        "p = Max(x, tiny) t = Transpose(p) y = Log(t)",
        "p = Clip(x, tiny, small) y = Log(p)",
        "c = Greater(x, zero) p = Where(c, x, tiny) y = Log(p)",
        "p = Add(x, tiny) s = ReduceSum(p, last) y = Log(s)",
        "p = Add(x, tiny) y = Div(x, p)",
        "p = Add(x, tiny) s = ReduceSum(x, last) t = Add(s, tiny) y = Div(p, t)",
        "s = ReduceSum(x, last) p = Clip(s, tiny) e = Expand(p, all) y = Div(x, e)",
        "p = Add(x, tiny) r = Sqrt(p) y = Reciprocal(r)",
        "p = Add(x, tiny) y = Pow(p, power)",
        "p = Add(x, tiny) y = Reciprocal(p)",
        "p = Add(x, tiny) y = ReduceLogSum<axes = [1]>(p)",
        "p = Add(x, tiny) q = Cast<to = 11>(p) r = Log(q) y = Cast<to = 1>(r)",
        "p = Add(x, tiny) a, b = Split<axis = 1>(p) y = Log(b)",
        "p = Add(x, tiny) q = CumSum(p, last) y = Log(q)",
        "p = Add(x, tiny) q = Tile(p, all) y = Log(q)",
        "p = Pad(x, pads, tiny) y = Log(p)",
    ],
)
def test_a_subnormal_floor_holds(nodes, tiny):
    assert "lift_subnormals" in fired(run(nodes, tiny).graph)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Less(x, tiny) p = Where(c, small, x) y = Log(p)",
        "c = GreaterOrEqual(x, tiny) p = Log(x) y = Where(c, p, zero)",
        "y = Greater(tiny, x)",
        "y = Equal(x, tiny)",
    ],
)
def test_zero_is_below_a_subnormal_threshold(nodes):
    run(nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "e = Exp(logits) s = ReduceSum(e, last) p = Div(e, s) y = Log(p)",
        "s = Softmax(logits) p, i = TopK(s, three) y = Log(p)",
    ],
)
def test_other_ways_to_a_subnormal_probability(nodes):
    run(nodes)


@pytest.mark.parametrize("optimize", [True, False])
def test_in_run_to_jax_and_export(optimize):
    model, feed = read(FOLDER / "runs/subnormal_floor_log.onnxtxt")
    for outputs in every_way(model, feed, optimize=optimize):
        # The oracle rounds a probability of 3e-43 to 8 bits, and its logarithm is near -100.
        assert_same(outputs, oracle(model, feed), 2**-8 / 100)


def test_a_floor_in_float64():
    assert "lift_subnormals" in fired(run("p = Add(x, tiny) y = Log(p)", 1e-320, np.float64).graph)


@pytest.mark.parametrize(
    "between", ["Identity(s)", "Transpose(s)", "Gather<axis = 1>(s, last)", "Add(s, tiny)"]
)
def test_the_logarithm_of_a_subnormal_probability(between):
    run(f"s = Softmax(logits) p = {between} y = Log(p)")


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Add(x, small) y = Log(p)",
        "s = Softmax(logits) p = Add(s, small) y = Log(p)",
        "s = Softmax(x) y = Div(small, s)",
    ],
)
def test_ordinary_guards_cost_nothing(nodes):
    assert "lift_subnormals" not in fired(run(nodes).graph)


def test_a_norms_subnormal_epsilon():
    x = floats(2, 4) * np.float32([[0], [1]])
    check_op("LayerNormalization", x, Fixed(floats(4)), Fixed(floats(4, seed=1)), epsilon=1e-40)


def test_gradients_in_32_bit_mode():
    model = parse("g (float[3, 4] x) => (y) { p = Softmax(x) y = Log(p) }")
    fn, params = jaxgraph.load(model).to_jax()
    x = np.maximum(LOGITS, -90)
    assert_same(np.asarray(fn(params, {"x": x})["y"]), oracle(model, {"x": x})["y"])
    actual = jax.grad(lambda x: fn(params, {"x": x})["y"].sum())(x)
    assert_same(np.asarray(actual), np.asarray(1 - 4 * jax.nn.softmax(x)))
