"""Which initializers are trainable."""

import jax
import numpy as np
import pytest
from onnx.numpy_helper import to_array

import jaxgraph
from tests.provenance.networks import demo
from tests.support import assert_same, floats, ints, oracle, parse

X = {"x": floats(1, 4, 4)}
TRIANGLE = np.tril(np.ones((4, 4), np.float32))


def vector(*values):
    return np.array(values, np.float32)


def test_params_are_the_trainable_weights_as_onnx_has_them():
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax(precision="highest")
    stored = {each.name: to_array(each) for each in model.graph.initializer}
    assert set(params) == {"filters", "gamma", "beta", "wq", "wk", "wv", "w1", "w2"}
    assert all(np.array_equal(params[name], stored[name]) for name in params)
    assert_same(jax.device_get(jax.jit(fn)(params, feed)), oracle(model, feed))


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Mul(x, c)", {"c": np.float32(3)}),
        ("y = Mul(x, c)", {"c": vector(3)}),
        ("y = Mul(x, c)", {"c": TRIANGLE}),
        ("y = Mul(x, c)", {"c": vector(1, 0, 1, 1)}),
        ("y = Add(x, c)", {"c": (1 - TRIANGLE) * -1e4}),
        ("y = Add(x, c)", {"c": np.where(TRIANGLE, floats(4, 4), -np.inf)}),
        ("y = Relu(x)", {"unused": floats(4)}),
        ("s = Shape(c) y = Expand(x, s)", {"c": floats(4, 4)}),
        ("k = Greater(x, c) y = Cast<to=1>(k)", {"c": floats(4)}),
        ('y = Resize(x, "", c)', {"c": vector(1, 1, 2)}),
        ('s = Mul(c, d) y = Resize(x, "", s)', {"c": vector(1, 1, 2), "d": vector(1, 1, 1.5)}),
        ("s = Cast<to=7>(c) y = Reshape(x, s)", {"c": vector(2, 8)}),
        (
            "w = DequantizeLinear(q, c) y = MatMul(x, w)",
            {"q": np.eye(4, dtype="i1"), "c": floats(4)},
        ),
        ("y = Gather(x, i)", {"i": ints(*[0] * 2000)}),
    ],
)
def test_these_are_no_weights(nodes, constants):
    model = parse(f"g (float[1,4,4] x) => (y) {{ {nodes} }}", **constants)
    fn, params = jaxgraph.load(model).to_jax()
    assert params == {}
    assert_same(jax.device_get(fn(params, X)), oracle(model, X))


@pytest.mark.parametrize(
    ("nodes", "weights", "others"),
    [
        ("y = MatMul(x, w)", {"w": np.eye(4, dtype="f4")}, {}),
        ("t = Transpose(w) y = MatMul(x, t)", {"w": TRIANGLE}, {}),
        ("t = Mul(w, m) y = MatMul(x, t)", {"w": floats(4, 4)}, {"m": TRIANGLE}),
        ("p = MatMul(x, w) y = Add(b, p)", {"w": floats(4, 1), "b": vector(0)}, {}),
        ("p = MatMul(x, w) y = Add(p, b)", {"w": floats(4, 4), "b": vector(0, 1, 0, 0)}, {}),
        ("p = MatMul(x, w) y = Add(p, c)", {"w": floats(4, 4)}, {"c": vector(2)}),
        ("y = Conv(x, w, b)", {"w": floats(1, 4, 1), "b": vector(0)}, {}),
        ("y = PRelu(x, w)", {"w": vector(0.25)}, {}),
        ("y = Add(x, w)", {"w": np.zeros((1, 4, 4), "f4")}, {}),
        (
            "v = Identity(s) m = Cast<to=1>(h) y = BatchNormalization(x, w, b, m, v)",
            {"w": floats(4), "b": floats(4)},
            {"s": vector(1, 2, 3, 4), "h": floats(4, dtype="f2")},
        ),
    ],
)
def test_these_are_weights(nodes, weights, others):
    model = parse(f"g (float[1,4,4] x) => (y) {{ {nodes} }}", **weights, **others)
    assert set(jaxgraph.load(model).to_jax()[1]) == set(weights)


def test_a_statistic_is_not_trained_for_being_a_scale_too():
    model = parse(
        "g (float[1,4,4] x) => (y) { y = BatchNormalization(x, ones, b, m, ones) }",
        ones=np.ones(4, "f4"),
        b=floats(4),
        m=floats(4, seed=1),
    )
    assert list(jaxgraph.load(model).to_jax()[1]) == ["b"]


def test_donating_params_leaves_the_model_its_own():
    model, feed = demo()
    loaded = jaxgraph.load(model.SerializeToString())
    _, params = loaded.to_jax()
    jax.block_until_ready(jax.jit(lambda p: jax.tree.map(abs, p), donate_argnums=0)(params))
    assert_same(loaded.run(feed, precision="highest"), oracle(model, feed))
