"""What the H100's HLO must and must not hold, on small networks."""

import re

import jax
import numpy as np
import pytest

import jaxgraph
from tests.gpu_hlo import (
    HAS_CUDNN,
    attention_masks,
    between_convolutions,
    library_calls,
    moved_weights,
    needs_cudnn,
    without_triton,
)
from tests.graphs import declined
from tests.provenance.audit import faults
from tests.provenance.networks import compiled, looping, residual, transformer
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


@needs_cudnn
@pytest.mark.parametrize(("size", "mask"), [(33, "CAUSAL"), (range(25, 33), "PADDING_CAUSAL")])
def test_a_causal_mask_and_a_buckets_padding_need_no_bias(size, mask):
    text = "g (float[2,2,n,64] x) => (float[2,2,n,64] y) { y = Attention<is_causal = 1>(x, x, x) }"
    program = for_h100(parse(text, opset=23), None, dims={"n": size}, precision="bfloat16")
    assert attention_masks(program.hlo()) == [(mask, False)]
    assert faults(program) == []


def test_8_bit_weights_are_not_transposed():
    text = "g (int8[32,128] x) => (int32[32,131] y) { y = MatMulInteger(x, w) }"
    model = parse(text, w=np.ones((128, 131), np.int8))
    program = for_h100(model, None)
    assert moved_weights(program.hlo()) == moved_weights(without_triton(program)) == {}
    assert faults(program) == []
    plain = for_h100(model, None, disable=["integer_weight_outputs_first"])
    assert "transpose" in moved_weights(without_triton(plain))


def test_a_head_of_odd_size_is_not_padded():
    text = """g (int64[1,32] i) => (float[1,32,1001] y) {
        e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"""
    model = parse(text, w=floats(1001, 128))
    program = for_h100(model, None, precision="bfloat16")
    assert moved_weights(program.hlo()) == moved_weights(without_triton(program)) == {}
    assert faults(program) == []
    plain = for_h100(model, None, precision="bfloat16", disable=["align_weight"])
    assert "pad" in moved_weights(without_triton(plain))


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


@pytest.mark.parametrize("network", [residual, looping, transformer])
def test_a_whole_call_is_one_cuda_graph(network, tmp_path):
    model, feed = network()
    jaxgraph.load(model).compile(feed, target="h100", dump_to=tmp_path)
    (thunks,) = tmp_path.glob("*jit_onnx*.thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE) == ["kCommandBuffer"]
