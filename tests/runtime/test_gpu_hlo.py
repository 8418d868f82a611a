"""What the H100's HLO must and must not hold, on small networks."""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.gpu_hlo import HAS_CUDNN, between_convolutions, library_calls, moved_weights, needs_cudnn
from tests.graphs import declined
from tests.provenance.audit import faults
from tests.provenance.networks import compiled, residual
from tests.support import floats, one_node, ops, parse

pytestmark = pytest.mark.gpu_compiler


def for_h100(model, feed, **options):
    return jaxgraph.load(model).compile(feed, **{"target": "h100", **options})


def attention():
    q, k, v = floats(2, 4, 32, 64), floats(2, 2, 32, 64), floats(2, 2, 32, 64, seed=1)
    return one_node("Attention", q, k, v, floats(2, 1, 32, 32) > 0, opset=23)


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_convolutions_absorb_their_neighbours_and_nothing_is_moved(precision):
    program = for_h100(*residual(), precision=precision)
    hlo = program.hlo()
    assert len(library_calls(hlo, "convBiasActivation")) == 3
    assert hlo.count('"activation_mode":"kRelu"') == 2
    assert between_convolutions(hlo) == {"custom-call"}
    assert moved_weights(hlo) == {}
    assert faults(program) == []


def test_without_the_rules_kernels_are_transposed():
    assert "transpose" in moved_weights(compiled(residual, "h100", optimize=False).hlo())


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_cast_that_the_model_asks_for_is_kept(precision):
    model = parse(
        """g (float[64,64] x) => (float[64,64] y) {
          a = MatMul(x, w)  h = Cast<to = 10>(a)  f = Cast<to = 1>(h)  y = Tanh(f)
        }""",
        w=floats(64, 64),
    )
    assert " f16[64,64]" in for_h100(model, {"x": floats(64, 64)}, precision=precision).hlo()


@needs_cudnn
@pytest.mark.parametrize(("target", "precision"), [("h100", "bfloat16"), ("a100", "float16")])
def test_attention_is_one_attributed_call(target, precision):
    program = for_h100(*attention(), target=target, precision=precision)
    (call,) = library_calls(program.hlo(), "fmha")
    assert call in program.explain("node").kernels
    assert faults(program) == []


@pytest.mark.skipif(HAS_CUDNN, reason="needs the cuda-compile extra alone")
def test_without_cudnn_attention_is_xlas():
    program = for_h100(*attention(), precision="bfloat16")
    assert "attention" in ops(program)
    assert "cuDNN is not installed" in declined(program.graph)["attention_to_cudnn"]


def test_to_jax_differentiates_with_a_gpus_rules():
    model, feed = attention()

    def gradient(**options):
        fn, params = jaxgraph.load(model).to_jax(**options)
        loss = jax.jit(jax.grad(lambda q: fn(params, {**feed, "in0": q})["out0"].sum()))
        return loss(feed["in0"])

    actual, expected = gradient(target="h100", precision="bfloat16"), gradient(precision="highest")
    assert np.linalg.norm(actual - expected) < 2**-6 * np.linalg.norm(expected)
