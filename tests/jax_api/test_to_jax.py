"""The pure function: transformations, names, randomness and refusals."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.provenance.annotation import MARK
from tests.provenance.networks import compiled, demo, staged
from tests.support import assert_same, floats, ints, oracle, parse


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


def test_what_import_evaluates_stays_out_of_the_callers_trace():
    """Erf has no NumPy form, so JAX computes this shape."""
    model = parse(
        """g (float[n] x) => (y) { s = Shape(x) f = Cast<to=1>(s) e = Erf(f) c = Ceil(e)
          i = Cast<to=7>(c) y = Tile(x, i) }"""
    )
    fn, params = jaxgraph.load(model).to_jax()
    feed = {"x": floats(3)}
    assert_same(jax.device_get(jax.jit(fn)(params, feed)), oracle(model, feed))


def test_the_backward_pass_has_the_names():
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax()
    lowered = jax.jit(jax.grad(lambda p, feed: fn(p, feed)["logits"].sum())).lower(params, feed)
    lines = jaxgraph.annotate(lowered.compile().as_text()).splitlines()
    backward = {
        name
        for line in lines
        if "transpose(jvp(" in line
        for name in re.findall(r"[\w/]+", line.partition(MARK)[2])
    }
    heavy = ("Conv", "BatchNormalization", "Relu", "MatMul", "Softmax", "Erf")
    assert backward >= {node.name for node in model.graph.node if node.op_type in heavy}


def test_without_symbols_there_are_no_names():
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax(symbols=False)
    assert "onnx[" not in jax.jit(fn).lower(params, feed).as_text(debug_info=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [1, 11])
def test_the_key_decides_the_draws(dtype):
    model = parse(f"g () => (y) {{ [noise] y = RandomUniform<shape=[64], dtype={dtype}>() }}")
    fn, params = jaxgraph.load(model).to_jax()
    keys = jax.random.split(jax.random.key(0))
    first, second = jax.vmap(jax.jit(lambda key: fn(params, {}, key)["y"]))(keys)
    assert (first != second).all()
    np.testing.assert_array_equal(fn(params, {}, key=jax.random.key_data(keys[0]))["y"], first)
    for key in (None, 0, keys):
        with pytest.raises(jaxgraph.Error, match="'noise': pass key="):
            fn(params, {}, key)


TWO_ON_HOST = """<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
g (int64[%s] x) => (y) {
  [first] a = ai.onnx.ml.CategoryMapper<cats_int64s = [0], cats_strings = ["a"]>(x)
  [second] y = ai.onnx.ml.CategoryMapper<cats_int64s = [1], cats_strings = ["a"]>(a) }"""


@pytest.mark.parametrize("method", ["to_jax", "to_flax"])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (staged()[0], "'reshape': a shape depends on data"),
        (parse("g (float[4] x) => (y) { [find] y = NonZero(x) }"), "'find': a shape depends"),
        (parse(TWO_ON_HOST % 3), "'first'.*no lowering.*'second'"),
        (parse(TWO_ON_HOST % ""), "'first'.*no lowering.*'second'"),
        (parse("g (float[4] x) => (y) { [text] y = Cast<to=8>(x) }"), "'text'.*strings"),
        (parse("g (string[4] x) => (string[4] x) {}"), "'x' holds strings"),
    ],
)
def test_what_is_not_one_function_is_refused(model, message, method):
    with pytest.raises(jaxgraph.Error, match=message):
        getattr(jaxgraph.load(model), method)()


@pytest.mark.parametrize("option", ["seed", "dump_to"])
def test_an_option_that_would_do_nothing_is_refused(option, tmp_path):
    with pytest.raises(jaxgraph.Error, match=f"takes no {option}"):
        jaxgraph.load(demo()[0]).to_jax(**{option: {"seed": 0, "dump_to": tmp_path}[option]})


def test_a_symbolic_batch_needs_vmap():
    model = parse("g (float[n,4] x) => (y) { y = MatMul(x, w) }", w=floats(4, 2))
    fn, params = jaxgraph.load(model).to_jax()
    inputs = {"x": jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 1, 4"), np.float32)}
    with pytest.raises(jaxgraph.Error, match=r"'x' has the symbolic shape \[b, 1, 4\].*vmap"):
        jax.export.export(jax.jit(fn))(params, inputs)
    artifact = jax.export.export(jax.jit(jax.vmap(fn, (None, 0))))(params, inputs)
    x = floats(3, 4)
    y = artifact.call(params, {"x": x[:, None]})["y"]
    assert_same(np.asarray(y)[:, 0], oracle(model, {"x": x})["y"])


def test_bad_params_are_refused():
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax()
    for bad, message in [
        ({**params, "wq": params["w1"]}, r"'wq', as f32\[64,64\], not f32\[64,128\]"),
        ({**params, "wq": np.zeros((64, 64), int)}, "not i64"),
        ({**params, "wq": None}, "not NoneType"),
        ({**params, "Gamma": params["gamma"]}, "Did you mean 'gamma'"),
        ({**params, 3: params["gamma"]}, "no trainable weight 3"),
        ({}, "must have the weight 'filters'"),
        ([], "not list"),
    ]:
        with pytest.raises(jaxgraph.Error, match=message):
            fn(bad, feed)


def test_a_compiled_program_points_to_to_jax():
    with pytest.raises(jaxgraph.Error, match="to_jax"):
        jax.jit(compiled(demo))(demo()[1])


@pytest.mark.parametrize(
    ("type", "x"),
    [
        ("int64", ints(2**32 + 5, -1)),
        ("int64", ints(2**30, 2**30)),  # only the result needs 64 bits
        ("uint64", np.uint64([2**62 + 5, 1])),
        ("double", np.float64([2**32 + 5, 1e300])),
    ],
)
def test_64_bit_values_are_not_cut_with_64_bit_mode_off(type, x):
    model = jaxgraph.load(parse(f"g ({type}[2] x) => ({type}[2] y) {{ y = Add(x, x) }}"))
    fn, params = model.to_jax()
    for given in (x, x.tolist()):
        assert_same(np.asarray(fn(params, {"x": given})["y"]), x + x)
    assert_same(np.asarray(model.to_flax()({"x": x})["y"]), x + x)
    assert fn(params, {"x": np.ones_like(x)})["y"].dtype.itemsize == 4


def test_64_bit_values_in_a_trace():
    text = "g (int64[1] n, double[1] x) => (m, y) { m = Neg(n) y = Mul(x, w) }"
    fn, params = jaxgraph.load(parse(text, w=np.float64([2, 3]))).to_jax()
    feed = {"n": ints(2**32 + 5), "x": np.float64([0.1])}
    assert jax.jit(lambda p: fn(p, feed)["m"])(params).tolist() == [-(2**32) - 5]
    feed["n"] = ints(5)
    gradient = jax.grad(lambda p: fn(p, feed)["y"].sum())
    assert_same(np.asarray(gradient(params)["w"]), np.float32([0.1, 0.1]))
    feed["x"] = np.float64([1e300])
    with pytest.raises(jaxgraph.Error, match="'x' overflows 32 bits"):
        gradient(params)
