"""JAX 0.10's CPU backend miscompiles some products that it fuses into a reduction.

The user's own `jit` lacks the option that turns those fusions off.
"""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.support import assert_same, floats, ints, oracle, parse

FILLED = "w = ConstantOfShape<value = float[1] {0.5}>(shape)"
CASES = {
    "a dot with a filled weight": (
        f"{FILLED} p = MatMul(x, w) y = ReduceSum(p, axes)",
        {"shape": ints(64, 32), "axes": ints(0)},
        (512, 64),
    ),
    "a convolution with a filled kernel": (
        f"{FILLED} p = Conv<strides=[2,2]>(x, w) y = GlobalAveragePool(p)",
        {"shape": ints(32, 32, 3, 3)},
        (1, 32, 57, 57),
    ),
    "a long and thin dot": (
        'p = Einsum<equation="ik,nk->in">(w, x) q = Mul(p, p) y = ReduceSum(q, axes)',
        {"w": floats(3, 3), "axes": ints(0)},
        (32_769, 3),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_function_and_the_artifact_are_right(case):
    nodes, constants, shape = CASES[case]
    proto = parse(f"g (float{list(shape)} x) => (y) {{ {nodes} }}", **constants)
    model, feed = jaxgraph.load(proto), {"x": floats(*shape)}
    fn, params = model.to_jax(precision="highest")
    artifact = model.compile(precision="highest").export()
    for outputs in (jax.jit(fn)(params, feed), artifact.call(feed)):
        assert_same(jax.device_get(outputs), oracle(proto, feed))


def test_the_backward_pass_is_right():
    """A bias's gradient is the sum of a product."""
    proto = parse(
        f"g (float[512,64] x) => (y) {{ {FILLED} a = Add(x, b) y = MatMul(a, w) }}",
        shape=ints(64, 64),
        b=floats(64),
    )
    fn, params = jaxgraph.load(proto).to_jax(precision="highest")
    x, mix = floats(512, 64), abs(floats(512, 64, seed=1))
    gradient = jax.jit(jax.grad(lambda p, x, mix: (fn(p, {"x": x})["y"] * mix).sum()))
    expected = np.full(64, mix.sum(dtype="f8") / 2, "f4")
    assert_same(np.asarray(gradient(params, x, mix)["b"]), expected)


@pytest.mark.parametrize(
    "bound", ["Relu({})", "Min({}, one)", "Max({}, one)", "Clip({}, zero, one)"]
)
def test_bfloat16_bounds_around_a_product_that_is_summed(bound):
    def network(kind, dtype):
        nodes = f"a = {bound.format('x')} b = MatMul(a, w) c = {bound.format('b')}"
        text = f"g ({kind}[256,64] x) => (y) {{ {nodes} y = ReduceSum(c, axes) }}"
        weights = {"w": floats(64, 64) / 8, "zero": np.array(0), "one": np.array(1)}
        model = parse(text, axes=ints(1), **{name: x.astype(dtype) for name, x in weights.items()})
        return model, {"x": floats(256, 64).astype(dtype)}

    model, feed = network("bfloat16", jax.numpy.bfloat16)
    y = jaxgraph.load(model).run(feed, target="cpu")["y"].astype(np.float32)
    assert_same(y, oracle(*network("float", np.float32))["y"], 3e-2)
