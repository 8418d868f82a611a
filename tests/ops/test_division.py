"""Each division that ONNX specifies is correctly rounded. NumPy's is, so it is the oracle."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.ops import division
from jaxgraph.ops.elementwise import div
from jaxgraph.runtime import targets
from tests.support import assert_same, every_way, floats, ints, oracle, parse

WHOLE = np.arange(1, 4097).reshape(64, 64)
# Each is a form that one of XLA's rules looks for. `x` is 41 times `WHOLE`.
QUOTIENTS = {
    "by_literal": ("Div(x, literal)", lambda v: v["x"] / v["n"]),
    "by_weights": ("Div(x, weights)", lambda v: v["x"] / v["row"]),
    "by_scalar": ("Div(x, n)", lambda v: v["x"] / v["n"]),
    "by_row": ("Div(x, row)", lambda v: v["x"] / v["row"]),
    "by_expanded": ("Div(x, expanded)", lambda v: v["x"] / v["n"]),
    "of_constant": ("Div(table, n)", lambda v: v["x"] / v["n"]),
    "of_expanded": ("Div(expanded, row)", lambda v: np.ones_like(v["x"]) * v["n"] / v["row"]),
    "of_quotient": ("Div(by_row, x)", lambda v: v["x"] / v["row"] / v["x"]),
    "by_quotient": ("Div(x, by_scalar)", lambda v: v["x"] / (v["x"] / v["n"])),
    "by_root": ("Div(x, root)", lambda v: v["x"] / np.sqrt(v["x"] * v["x"])),
    "inverse": ("Reciprocal(of_constant)", lambda v: 1 / (v["x"] / v["n"])),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("float", np.float32), ("double", np.float64)]
)
def test_div_in_every_form(name, dtype):
    x = (WHOLE % 6 + 1 if dtype == np.float16 else WHOLE) * 41
    feed = {"x": x.astype(dtype), "n": np.array(41, dtype), "row": np.arange(1, 65, dtype=dtype)}
    nodes = " ".join(f"{output} = {node}" for output, (node, _) in QUOTIENTS.items())
    model = parse(
        f"""g ({name}[64,64] x, {name} n, {name}[64] row) => ({", ".join(QUOTIENTS)}) {{
        expanded = Expand(n, shape) square = Mul(x, x) root = Sqrt(square) {nodes} }}""",
        literal=feed["n"],
        weights=feed["row"],
        table=feed["x"],
        shape=ints(64, 64),
    )
    for outputs in every_way(model, feed):
        for output, (_, function) in QUOTIENTS.items():
            np.testing.assert_array_equal(outputs[output], function(feed), output, strict=True)


def test_means_pools_and_norms():
    """A flat row has its value as the mean, and one of ±x normalizes to ±1."""
    levels = np.arange(1, 65, dtype=np.float32).reshape(64, 1, 1)
    signs = np.resize(np.float32([1, -1]), 82)
    flat, wave = levels * np.ones(82, np.float32), levels * signs
    feed = {
        "flat": flat,
        "wave": wave,
        "spike": flat * (np.arange(82) == 0),
        "channels": wave[:, 0].T,
    }
    unit = np.broadcast_to(signs, wave.shape)
    nodes = {
        "ReduceMean(flat, last)": levels,
        "GlobalAveragePool(flat)": levels,
        "AveragePool<kernel_shape = [41], pads = [20, 20]>(flat)": flat,
        f"Mean({', '.join(['flat'] * 41)})": flat,
        "LayerNormalization<epsilon = 1e-12>(flat, ones)": 0 * flat,
        "LayerNormalization<epsilon = 1e-12>(wave, ones)": unit,
        "RMSNormalization<epsilon = 1e-12>(wave, ones)": unit,
        "InstanceNormalization<epsilon = 1e-12>(wave, one, zero)": unit,
        "GroupNormalization<epsilon = 1e-12, num_groups = 1>(wave, one, zero)": unit,
        "MeanVarianceNormalization<axes = [2]>(wave)": unit,
        "BatchNormalization<epsilon = 1e-12>(channels, gains, zeros, zeros, squares)": unit[:, 0].T,
        "LpNormalization(spike)": feed["spike"] / levels,
        "LpNormalization<p = 1>(flat)": flat / (82 * levels),
    }
    model = parse(
        f"""g (float[64,1,82] flat, float[64,1,82] wave, float[64,1,82] spike,
        float[82,64] channels) => ({", ".join(f"y{i}" for i in range(len(nodes)))})
        {{ {" ".join(f"y{i} = {node}" for i, node in enumerate(nodes))} }}""",
        opset=23,
        last=ints(2),
        ones=signs**2,
        one=np.float32([1]),
        zero=np.float32([0]),
        gains=np.ones(64, np.float32),
        zeros=np.zeros(64, np.float32),
        squares=levels.ravel() ** 2,
    )
    for outputs in every_way(model, feed):
        for actual, (node, expected) in zip(outputs.values(), nodes.items(), strict=True):
            np.testing.assert_array_equal(actual, expected, node)


def test_a_quotient_that_decides_a_shape():
    model = parse(
        """g (float[1] n) => (y) <float seven = {7}> {
        q = Div(n, seven) c = Ceil(q) size = Cast<to = 7>(c) y = ConstantOfShape(size) }"""
    )
    feed = {"n": np.float32([21])}
    assert_same(jaxgraph.load(model).run(feed), oracle(model, feed))


@pytest.mark.parametrize("form", [division._disguised, division._through_float64])
def test_each_platforms_form_rounds_as_numpy_does(form):
    """The GPU's form uses only operations that are exact there too, so the CPU can judge it."""
    special = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -41, 3e38, 1e-30])
    a, b = (
        np.concatenate([special, floats(1000, seed=i), WHOLE[:2].ravel()], dtype="f4")
        for i in (1, 2)
    )
    with np.errstate(all="ignore"), jax.enable_x64(True):
        expected, actual = a[:, None] / b, np.asarray(jax.jit(form)(a[:, None], b[None]))
    is_normal = (expected == 0) | (abs(expected) >= np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    np.testing.assert_array_equal(actual[is_normal].view("u4"), expected[is_normal].view("u4"))


def test_it_transforms_as_a_plain_division_does():
    def transformed(divide):
        def loss(a, b):
            return (divide(a, b) ** 2).sum() + divide(b[0], b[1])

        gradients = jax.vmap(jax.grad(jax.jit(loss), (0, 1)), (0, None))
        return jax.jit(lambda a, b: [*gradients(a, b), jax.hessian(loss, 1)(a[0], b)])

    a, b = floats(2, 3, 4), floats(4)
    a[0, 0] = b  # which the CPU's form swaps
    actual = transformed(lambda a, b: div(jnp, a, b))(a, b)
    assert_same(jax.device_get(actual), jax.device_get(transformed(jnp.divide)(a, b)))


def test_it_lowers_for_a_gpu_outside_64_bit_mode_and_runs_under_shard_map():
    mesh, a, b = (
        jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,)),
        floats(2, 4),
        floats(4),
    )
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    divide = jax.jit(jax.shard_map(jax.vmap(division.quotient, (0, None)), mesh=mesh, **specs))
    np.testing.assert_array_equal(divide(a, b), a / b)
    assert_same(np.asarray(jax.grad(lambda b: divide(a, b).sum())(b)), -a.sum(0) / b**2)
    assert "xf64>" in jax.export.export(divide, platforms=["cuda"])(a, b).mlir_module()


@pytest.mark.gpu_compiler
def test_an_h100_divides_in_float64_and_keeps_a_norm_one_kernel(tmp_path):
    model = parse(
        """g (float[128,384] x, float[128,384] z) => (constant, variable, norm) <float n = {41}> {
        constant = Div(z, n) variable = Div(z, x) norm = LayerNormalization(x, gain) }""",
        gain=floats(384),
    )
    program = jaxgraph.load(model).compile(target="h100")
    hlo = program.hlo()
    assert set(re.findall(r"= (\w+)\[\S* divide\(", hlo)) == {"f64"}
    inverses = re.findall(r"= (\w+)\[\] constant\((?:0.024390|0.002604)", hlo)  # of 41 and 384
    assert set(inverses) == {"f64"}
    assert hlo[hlo.index("ENTRY") :].count(" fusion(") <= 3
    with jax.enable_x64(True):
        options = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"}
        like = jax.ShapeDtypeStruct((64,), np.float32, sharding=targets.resolve("h100").sharding)
        jax.jit(division.quotient).lower(like, like).compile(options)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert set(re.findall(r"\b(?:div|rcp)\.\S+", ptx)) == {"rcp.rn.f64"}
