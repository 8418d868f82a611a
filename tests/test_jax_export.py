"""`program.export()`, and what its artifact does where there is no jaxgraph."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgraph
from jaxgraph.runtime import gpu_models
from tests.provenance import networks
from tests.support import assert_same, floats, ints, oracle, parse

CONSUMER = """
import sys
sys.modules["jaxgraph"] = sys.modules["onnx"] = None
import jax, numpy as np

artifact = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
inputs = dict(np.load("inputs.npz"))
np.savez("outputs.npz", **artifact.call(inputs))
open("stablehlo.txt", "w").write(artifact.mlir_module())
open("hlo.txt", "w").write(jax.jit(artifact.call).lower(inputs).compile().as_text())
"""


def reloaded(model, *inputs, **options):
    program = jaxgraph.load(model).compile(*inputs, **options)
    return jax.export.deserialize(program.export().serialize())


def on_host(outputs):
    return jax.tree.map(np.asarray, outputs)


def test_it_runs_without_jaxgraph_and_keeps_the_names(tmp_path):
    model, feed = networks.residual()
    (tmp_path / "model.jax").write_bytes(networks.compiled(networks.residual).export().serialize())
    np.savez(tmp_path / "inputs.npz", **feed)
    subprocess.run([sys.executable, "-c", CONSUMER], cwd=tmp_path, check=True, timeout=600)
    assert_same(dict(np.load(tmp_path / "outputs.npz")), oracle(model, feed))
    for file in ("stablehlo.txt", "hlo.txt"):
        annotated = str(jaxgraph.annotate((tmp_path / file).read_text()))
        names = " ".join(line.partition("// onnx: ")[2] for line in annotated.splitlines())
        assert all(id in names for id in ("conv1", "relu1", "conv2", "side", "pool", "head"))


def test_it_holds_no_path():
    content = bytes(networks.compiled(networks.residual).export().serialize())
    for text in (Path(jaxgraph.__file__).parent, Path(jax.__file__).parent, "lowering.py"):
        assert str(text).encode() not in content


def test_64_bit_values_are_exact_or_refused():
    model = parse("g (int64[2] n) => (y) { y = Add(n, big) }", big=ints(2**40, 1))
    artifact, feed = reloaded(model), {"n": ints(1, 2**50)}
    with jax.enable_x64(False), pytest.raises(ValueError, match="expected int64"):
        artifact.call(feed)
    with jax.enable_x64(True):
        assert_same(on_host(artifact.call(feed)), oracle(model, feed))


def test_64_bit_values_inside_need_no_64_bit_mode():
    model = parse("g (int32[2] n) => (y) { a = Cast<to = 7>(n)  y = Mul(a, a) }")
    feed = {"n": np.int32([3, 2**30])}
    with jax.enable_x64(False):
        assert_same(on_host(reloaded(model).call(feed)), oracle(model, feed))


def test_its_signature_is_the_models():
    model = parse(
        """g (seq(float[2]) "größen", float[2] unused, float[2] gain) => (a, b, gain, w) {
          b = SequenceInsert("größen", gain)  a = ConcatFromSequence<axis = 0>(b)
        }""",
        gain=floats(2),
        w=floats(3),
    )
    feed = {"größen": [floats(2)], "unused": floats(2), "gain": floats(2, seed=1)}
    assert_same(on_host(reloaded(model, feed).call(feed)), oracle(model, feed))


def test_random_ops_draw_from_a_key():
    artifact = reloaded(parse("g () => (y) { y = RandomUniform<shape = [500], high = 2.0>() }"))
    one, same, other = (artifact.call({}, key=jax.random.key(seed))["y"] for seed in (0, 0, 1))
    assert (one == same).all() and (one != other).any() and abs(one.mean() - 1) < 0.1


def test_control_flow():
    model, feed = networks.looping()
    with jax.enable_x64(True):
        outputs = networks.compiled(networks.looping).export().call(feed)
    assert_same(on_host(outputs), oracle(model, feed), 1e-4)


@pytest.mark.gpu_compiler
def test_for_a_gpu_it_leaves_cudnns_attention_out(monkeypatch):
    def stand_in(q, k, v, bias, **_):
        with jax.named_scope("cudnn"):
            return q + k + v

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)  # cuDNN may not be installed
    monkeypatch.setattr(gpu_models, "attention_support", lambda *_: gpu_models.Support({}))
    model, feed = networks.transformer(layers=1)
    program = jaxgraph.load(model).compile(feed, target="h100", precision="bfloat16")
    assert "/cudnn/" in program.stablehlo()
    artifact = program.export()
    text = artifact.mlir_module()
    assert artifact.platforms == ("cuda",)
    assert "cudnn" not in text and "bf16" in text and "/layer.0/attention/Softmax" in text


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        ("g (float[3] x) => (y) { [find] y = NonZero(x) }", "'find': a shape depends on data"),
        ("g (string[3] x) => (y) { [tidy] y = StringNormalizer(x) }", "node 'tidy'"),
        ("g (string[3] x, float[3] z) => (z) {}", "input 'x' holds strings"),
        ('g () => (s) { s = Constant<value_string = "a">() }', "output 's' holds strings"),
    ],
)
def test_what_is_not_one_function_is_refused(graph, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(parse(graph)).compile().export()


def test_a_call_back_into_python_is_refused():
    model = parse("g (float[3] x) => (y) { y = Neg(x) }")
    ops = {("", "Neg"): lambda x: jax.pure_callback(np.negative, x, x)}
    with pytest.raises(jaxgraph.Error, match="JAX cannot export the model"):
        jaxgraph.load(model, custom_ops=ops).compile().export()
