import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxgraph
from tests.provenance.networks import compiled, demo, staged
from tests.support import assert_same, floats, ints, oracle, parse


def test_params_are_the_trainable_weights_as_onnx_has_them():
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax(precision="highest")
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    assert set(params) == {"filters", "gamma", "beta", "wq", "wk", "wv", "w1", "w2"}
    assert all(np.array_equal(params[name], stored[name]) for name in params)
    assert_same(jax.device_get(jax.jit(fn)(params, feed)), oracle(model, feed))


@pytest.mark.parametrize("name", ["filters", "gamma", "w2"])
def test_gradients_reach_folded_weights(name):
    """Against the oracle's central difference along the gradient."""
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax(precision="highest")
    gradient = np.asarray(jax.jit(jax.grad(lambda p: fn(p, feed)["logits"].sum()))(params)[name])
    length = np.linalg.norm(gradient)
    (tensor,) = [each for each in model.graph.initializer if each.name == name]

    def loss(step):
        moved = np.asarray(params[name]) + np.float32(step) * gradient / length
        tensor.CopyFrom(onnx.numpy_helper.from_array(moved, name))
        return oracle(model, feed)["logits"].sum(dtype=np.float64)

    assert (loss(5e-3) - loss(-5e-3)) / 1e-2 == pytest.approx(length, rel=1e-2)


def test_indices_work_with_64_bit_mode_off():
    mask = np.tril(np.ones((3, 3), np.float32))
    model = parse(
        "g (int64[3] i) => (float[3,3] y, int64[3] j)"
        "{ e = Gather(w, i) y = Mul(e, mask) j = Neg(i) }",
        w=floats(5, 3),
        mask=mask,
    )
    fn, params = jaxgraph.load(model).to_jax()
    assert list(params) == ["w"]
    batch = jnp.array([[0, -1, 0], [1, 2, 3]])
    gradient = jax.jit(jax.vmap(jax.grad(lambda p, i: fn(p, {"i": i})["y"].sum()), (None, 0)))
    expected = np.zeros((5, 3))
    np.add.at(expected, [0, -1, 0], mask)
    np.testing.assert_array_equal(gradient(params, batch)["w"][0], expected)
    assert jax.jit(fn)(params, {"i": ints(1, 2, 3)})["j"].tolist() == [-1, -2, -3]


def test_refusals():
    with pytest.raises(jaxgraph.Error, match="'reshape': a shape depends on data"):
        jaxgraph.load(staged()[0]).to_jax()
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax()
    with pytest.raises(jaxgraph.Error, match="'wq', as f32"):
        fn({**params, "wq": params["w1"]}, feed)
    with pytest.raises(jaxgraph.Error, match="to_jax"):
        jax.jit(compiled(demo))(feed)
