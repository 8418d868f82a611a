"""MiniLM on four devices. tests/models/test_sharding.py runs this file."""

import jax
import pytest
from jax import P

import jaxgraph
from benchmarks import zoo
from tests.provenance.audit import faults
from tests.sharding.facts import collectives, shares
from tests.support import assert_same, oracle

FEED = zoo.inputs("minilm", batch=4, tokens=32)
DATA = {name: P("data") for name in FEED}
MEGATRON = {
    "*/output/dense/MatMul": P("model", None),
    "*/MatMul": P(None, "model"),
    "*.self.*.bias": P("model"),
    "*.intermediate.dense.bias": P("model"),
}
SUMS = {
    ("all-reduce", f"/encoder/layer.{layer}/{block}output/dense/MatMul")
    for layer in range(6)
    for block in ("attention/", "")
}


@pytest.fixture(scope="module")
def model():
    return jaxgraph.load(zoo.path("minilm"))


@pytest.mark.parametrize(("data", "parts"), [(4, 1), (1, 4), (2, 2)])
def test_data_and_tensor_parallel(model, data, parts):
    mesh = jax.make_mesh((data, parts), ("data", "model"))
    program = model.compile(FEED, mesh=mesh, shardings=DATA | MEGATRON)
    assert_same(program.run(FEED), oracle(zoo.path("minilm"), FEED), 1e-4)
    (result,) = program(FEED).values()
    assert result.addressable_shards[0].data.shape == (4 // data, 32, 384)
    matrices = [count for name, count in shares(program).items() if "MatMul" in name]
    assert matrices == [parts] * (36 if parts > 1 else 24)  # whole ones are merged
    assert collectives(program) == (SUMS if parts > 1 else set())
    assert faults(program) == []
    assert program.profile(FEED, runs=1).named_fraction >= 0.99


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_tensor_parallel_on_four_h100s(model, precision):
    mesh = jax.sharding.AbstractMesh((4,), ("model",))
    program = model.compile(FEED, target="h100", precision=precision, mesh=mesh, shardings=MEGATRON)
    assert collectives(program) == SUMS
    assert faults(program) == []
