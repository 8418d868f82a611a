import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxgraph
from jaxgraph.converters.export import saving
from tests.support import assert_same, floats, ints, oracle, parse

X = {"x": floats(2, 32)}
OLD, NEW = floats(32, 32), floats(32, 32, seed=1)


def layers(w=OLD):
    model = parse(
        """g (float[2,32] x) => (float[64] y) {
          a = MatMul(x, w) b = MatMul(a, v) y = Reshape(b, flat) }""",
        w=w,
        v=floats(32, 32, seed=2),
        flat=ints(64),
    )
    model.doc_string = model.graph.initializer[0].doc_string = "kept"
    helper.set_model_props(model, {"author": "someone"})
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("kind", ["message", "bytes", "path", "external"])
def test_only_the_weights_change(kind, path):
    source = layers()
    if kind == "bytes":
        source = source.SerializeToString()
    elif kind != "message":
        onnx.save(source, path, save_as_external_data=kind == "external")
        source = path
    target = path.parent / "elsewhere" / "tuned.onnx"
    target.parent.mkdir()
    jaxgraph.write_weights(source, {"w": jax.numpy.asarray(NEW)}, target)
    assert onnx.load(target) == layers(NEW)
    assert kind != "message" or source == layers()


def test_a_model_in_the_text_syntax(path):
    text = path.with_suffix(".onnxtxt")
    text.write_text(onnx.printer.to_text(layers()))
    jaxgraph.write_weights(text, {"w": NEW}, path)
    assert_same(oracle(path, X), oracle(layers(NEW), X))


def test_a_large_model_is_written_over_itself_while_it_is_mapped(path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 2000)
    onnx.save(layers(), path, save_as_external_data=True, location="model.data")
    loaded = []
    for w in (NEW, -NEW):
        loaded.append(jaxgraph.load(path))
        jaxgraph.write_weights(path, {"w": w}, path)
        assert path.stat().st_size < 2000
        assert_same(oracle(path, X), oracle(layers(w), X))
    assert len(list(path.parent.glob("model.onnx.*.data"))) == 1
    for model, w in zip(loaded, (OLD, NEW), strict=True):
        assert_same(model.run(X, precision="highest"), oracle(layers(w), X))


def test_the_weights_of_two_branches_may_share_a_name(path):
    model = parse(
        """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
          then_branch = a () => (float[2] p) <float[2] w = {2, 3}> { p = Mul(x, w) },
          else_branch = b () => (float[2] q) <float[2] w = {5, 7}> { q = Add(x, w) }> }"""
    )
    fn, params = jaxgraph.load(model).to_jax()
    assert len(params) == 2
    params = {name: w * w for name, w in params.items()}
    jaxgraph.write_weights(model, params, path)
    for taken, expected in ((True, [4, 9]), (False, [26, 50])):
        feed = {"c": np.array(taken), "x": np.ones(2, "f4")}
        assert oracle(path, feed)["y"].tolist() == fn(params, feed)["y"].tolist() == expected


def test_a_sparse_initializer_becomes_dense_only_if_it_is_replaced(path):
    model = parse("g (float[2,32] x) => (y) { a = MatMul(x, w) y = MatMul(a, v) }")
    for name in "wv":
        parts = (
            numpy_helper.from_array(floats(32), name),
            numpy_helper.from_array(np.arange(32) * 33),
        )
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (32, 32)))
    jaxgraph.write_weights(model, {"w": NEW}, path)
    assert list(onnx.load(path).graph.sparse_initializer) == [model.graph.sparse_initializer[1]]
    assert_same(oracle(path, X)["y"], X["x"] @ NEW * floats(32))


def test_parameters_that_the_exporter_stored_once_go_their_own_ways(path):
    model = parse(
        """g (float[2,32] x) => (y) {
          [Identity_0] "bn.running_var" = Identity("bn.weight")
          [Identity_1] "bn.running_mean" = Identity("fc.bias")
          [Identity_2] "bn.bias" = Identity("fc.bias")
          a = Add(x, "fc.bias")
          y = BatchNormalization(a, "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
        }""",
        **{"bn.weight": np.ones(32, "f4"), "fc.bias": np.zeros(32, "f4")},
    )
    fn, params = jaxgraph.load(model).to_jax()
    assert set(params) == {"fc.bias", "bn.weight", "bn.bias"}
    params = {name: floats(32, seed=i) for i, name in enumerate(params)}
    jaxgraph.write_weights(model, params, path)
    expected = (X["x"] + params["fc.bias"]) * params["bn.weight"] / (1 + 1e-5) ** 0.5
    assert_same(oracle(path, X)["y"], expected + params["bn.bias"])
    assert_same(jax.device_get(fn(params, X)), oracle(path, X))


def half():
    return parse("g (float16[2] x) => (y) <float16[2] gain = {1, 2}> { y = Mul(x, gain) }")


def test_a_weight_keeps_its_element_type(path):
    jaxgraph.write_weights(half(), {"gain": np.array([0.1, 3], "f4")}, path)
    assert_same(oracle(path, {"x": np.ones(2, "f2")})["y"], np.array([0.1, 3], "f2"), 0)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"Gain": floats(2)}, "no initializer 'Gain'. Did you mean 'gain'"),
        ({"gain": floats(1, 2)}, r"must be f16\[2\], not f32\[1,2\]"),
        ({"gain": ints(1, 2)}, "not i64"),
        ({"gain": None}, "must be f16"),
        ({"gain": [[1], [1, 2]]}, "not an array"),
        ({"gain": np.array([1e6, 0])}, "beyond the range of float16"),
        ([floats(2)], "must be a mapping"),
    ],
)
def test_a_refusal_leaves_the_file_alone(weights, message, path):
    onnx.save(half(), path)
    with pytest.raises(jaxgraph.Error, match=message):
        jaxgraph.write_weights(path, weights, path)
    assert (onnx.load(path), list(path.parent.iterdir())) == (half(), [path])


def test_bad_sources_and_paths(path):
    for source, target, message in [
        (path, path, "cannot read"),
        (b"not a model", path, "not an ONNX model"),
        (half(), path.parent / "missing" / "model.onnx", "cannot write"),
        (half(), None, "expected a path"),
    ]:
        with pytest.raises(jaxgraph.Error, match=message):
            jaxgraph.write_weights(source, {}, target)
