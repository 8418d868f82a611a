import copy

import jax
import numpy as np
import onnx
import optax
import pytest
from flax import nnx

import jaxgraph
from tests.provenance.networks import demo
from tests.support import assert_same, floats, oracle, parse

NAMES = ["12", "onnx::MatMul_7", "layer.0/weight", "params", "__class__", "gewicht ü"]
X = {"x": floats(2, 4)}


def awkward():
    nodes = " ".join(f'h{i + 1} = MatMul(h{i}, "{name}")' for i, name in enumerate(NAMES))
    weights = {name: floats(4, 4, seed=i) / 2 for i, name in enumerate(NAMES)}
    return parse(f"g (float[n,4] x) => (h{len(NAMES)}) {{ h0 = Identity(x) {nodes} }}", **weights)


def test_fine_tune_and_write_back(tmp_path):
    path = tmp_path / "demo.onnx"
    onnx.save(demo()[0], path)
    module = jaxgraph.load(path).to_flax(precision="highest")
    images, labels = floats(4, 1, 3, 32, 32), np.arange(4)
    optimizer = nnx.Optimizer(module, optax.adam(1e-2), wrt=nnx.Param)
    traces = []

    def loss(module):
        logits = jax.vmap(lambda image: module({"image": image})["logits"][0])(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @nnx.jit
    def step(module, optimizer):
        traces.append(1)
        value, gradients = nnx.value_and_grad(loss)(module)
        optimizer.update(module, gradients)
        return value

    losses = [float(step(module, optimizer)) for _ in range(40)]
    assert losses[-1] < losses[0] / 4
    assert len(traces) == 1

    feed = {"image": images[0]}
    before = oracle(path, feed)
    jaxgraph.write_weights(path, module.weights(), path)
    after = oracle(path, feed)
    assert_same(jax.device_get(module(feed)), after)
    assert abs(after["logits"] - before["logits"]).max() > 1


def test_any_name_survives_splitting_and_copying():
    model = awkward()
    module = jaxgraph.load(model).to_flax()
    assert all(type(module.params[name]) is nnx.Param for name in NAMES)
    definition, state = nnx.split(module, nnx.Param)
    assert len(jax.tree.leaves(state)) == len(NAMES)
    restored = nnx.clone(module)
    nnx.update(restored, nnx.to_pure_dict(state))
    for twin in (nnx.merge(definition, state), copy.deepcopy(module), restored):
        assert set(twin.weights()) == set(NAMES)
        assert_same(jax.device_get(twin(X)), oracle(model, X))
    assert_same(jax.device_get(jax.jit(lambda module: module(X))(module)), oracle(model, X))
    assert "onnx::MatMul_7" in repr(module)


def test_as_a_submodule_with_some_weights_frozen():
    class Classifier(nnx.Module):
        def __init__(self):
            self.backbone = jaxgraph.load(awkward()).to_flax()
            self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(self.backbone({"x": x})["h6"])

    classifier = Classifier()
    before = classifier.backbone.weights()
    trained = nnx.All(nnx.Param, nnx.Any(nnx.PathContains("head"), nnx.PathContains("12")))
    optimizer = nnx.Optimizer(classifier, optax.sgd(0.1), wrt=trained)
    gradient = nnx.grad(lambda model: model(X["x"]).sum(), argnums=nnx.DiffState(0, trained))
    optimizer.update(classifier, nnx.jit(gradient)(classifier))
    after = classifier.backbone.weights()
    assert [name for name in NAMES if (before[name] != after[name]).any()] == ["12"]


def test_a_second_call_compiles_nothing(caplog):
    model = parse(
        """g (float[2,4] x) => (y) { y = Scan<num_scan_inputs=1,
          body = b (float[4] row) => (out) { out = Mul(row, w) }>(x) }""",
        w=floats(4),
    )
    module = jaxgraph.load(model).to_flax()
    counts = []
    for _ in range(2):
        caplog.clear()
        with jax.log_compiles():
            module(X)
        counts.append(caplog.text.count("Compiling"))
    assert counts[0] > 0 == counts[1]


def test_random_ops_draw_from_a_key_or_from_rngs():
    model = parse("g (float[2,4] x) => (y) { n = RandomNormalLike(x) y = Mul(n, w) }", w=floats(4))
    module, rngs = jaxgraph.load(model).to_flax(), nnx.Rngs(0)
    draw = nnx.jit(lambda module, rngs: module(X, rngs=rngs)["y"])
    first, second = draw(module, rngs), draw(module, rngs)
    assert (first != second).all()
    np.testing.assert_allclose(module(X, nnx.Rngs(0).dropout())["y"], first, rtol=1e-6)
    for keywords in ({}, {"rngs": 0}, {"rngs": nnx.Rngs(params=0)}):
        with pytest.raises(jaxgraph.Error, match=r"key=|default stream"):
            module(X, **keywords)
