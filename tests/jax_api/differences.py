"""Gradients from outside JAX: central differences of ONNX Runtime's outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxgraph
from tests.support import assert_same, oracle


def mixed(outputs, xp=jnp, dtype=np.float32):
    """One number that depends on each element in its own way."""
    arrays = [xp.ravel(y).astype(dtype) for y in outputs.values() if y.dtype.kind == "f"]
    return sum((y * np.cos(np.arange(y.size), dtype=dtype)).sum() for y in arrays)


def initializers(graph):
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from initializers(attribute.g)


def slope(model, feed, name, direction, step):
    def loss(amount):
        moved = onnx.ModelProto.FromString(model.SerializeToString())
        (tensor,) = [each for each in initializers(moved.graph) if each.name == name]
        array = onnx.numpy_helper.to_array(tensor)
        array = (array + amount * direction).astype(array.dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
        return mixed(oracle(moved, feed), np, np.float64)

    return (loss(step) - loss(-step)) / (2 * step)


def check_gradients(model, feed, names, step=4e-3, **options):
    """`names` are the params, and the gradients are right, through a `vmap` and an inner `jit`."""
    fn, params = jaxgraph.load(model).to_jax(precision="highest", **options)
    assert set(params) == set(names.split())
    inner = jax.jit(fn)

    def loss(params, feed):
        outputs = inner(params, feed)
        return mixed(outputs), outputs

    batch = {name: np.stack([x, x]) for name, x in feed.items()}
    both = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0), axis_size=2))(params, batch)
    gradients, outputs = jax.tree.map(lambda x: np.asarray(x)[1], both)
    for name, expected in oracle(model, feed).items():
        assert_same(outputs[name].astype(expected.dtype), expected)
    for name, gradient in gradients.items():
        assert (gradient.dtype, gradient.shape) == (params[name].dtype, params[name].shape)
        # Halfway between the gradient and chance, so that a missing part shows as well.
        chance = np.random.default_rng(0).standard_normal(gradient.shape)
        length = np.linalg.norm(gradient)
        direction = gradient / length + chance / np.linalg.norm(chance) / 2
        expected = slope(model, feed, name, direction, step)
        assert (gradient * direction).sum() == pytest.approx(expected, rel=5e-3), name
