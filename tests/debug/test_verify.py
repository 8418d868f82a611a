import json
import math
import sys

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph import cli
from jaxgraph.rewrites import Op, rule
from tests.debug.test_dump import CANCELS, LOOP, SQUARES, X
from tests.graphs import compilations
from tests.support import floats, oracle, parse

ERF = "g (float[3] x) => (float[3] y) { a = Sin(x) [erf] b = Erf(a) y = Exp(b) }"
WRONG_ERF = {("", "Erf"): jnp.tanh}


@rule(Op("sin", "x"))
def small_angle(b, root, x):
    return b.tanh(x) if "bad" in root.symbols else None


def reproduced(result, folder, custom_ops=None, **options):
    """The names in the reproduction, which fails for the same reason."""
    path = result.reproduce(folder)
    onnx.checker.check_model(path)
    model = jaxgraph.load(path, custom_ops=custom_ops)
    assert model.verify(reference=folder / "test_data_set_0", **options).culprit == result.culprit
    return [node.name for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("reference", [None, "unoptimized"])
def test_a_wrong_rule_is_bisected_to_its_application(reference, tmp_path):
    layers = "".join(
        f"[{'bad' if i == 20 else f'sin{i}'}] s{i} = Sin(x{i}) x{i + 1} = Mul(s{i}, one) "
        for i in range(32)
    )
    model = jaxgraph.load(
        parse(f"g (float[3] x0) => (float[3] x32) <float one = {{1}}> {{ {layers} }}")
    )
    feed, steps = {"x0": X["x"]}, []
    with compilations() as compiled:
        result = model.verify(feed, reference=reference, rules=[small_angle], progress=steps.append)
    assert (result.ok, result.culprit, result.first_divergence) == (False, "small_angle", "bad")
    assert "sin(" in result.rewrite.before and "tanh(" in result.rewrite.after
    assert result.rewrite.total > 32 and len(compiled) <= 6
    assert 5 <= len(steps) <= math.log2(result.rewrite.total) + 5
    assert reproduced(result, tmp_path, rules=[small_angle]) == ["bad"]
    assert model.verify(feed, reference=reference).ok


def test_a_wrong_rule_in_a_later_stage():
    model = parse("""g (float[3] x) => (float[1,?] y) <float one = {1}> {
        a = Mul(x, one) i = NonZero(a) f = Cast<to = 1>(i) r = Abs(f) [bad] y = Sin(r) }""")
    result = jaxgraph.load(model).verify(X, rules=[small_angle])
    assert (result.culprit, result.first_divergence) == ("small_angle", "bad")


def test_a_wrong_lowering(tmp_path):
    result = jaxgraph.load(parse(ERF), custom_ops=WRONG_ERF).verify(X)
    assert (result.culprit, result.first_divergence) == ("import", "erf")
    assert reproduced(result, tmp_path, WRONG_ERF) == ["erf"]


def test_a_wrong_lowering_inside_a_loop(tmp_path):
    ops = {("", "Sqrt"): lambda x: jnp.sqrt(abs(x))}
    result = jaxgraph.load(parse(LOOP % "d = Identity(c)"), custom_ops=ops).verify(X)
    assert (result.culprit, result.first_divergence, result.iteration) == ("import", "root", (2,))
    assert reproduced(result, tmp_path, ops) == ["root"]


def test_a_float16_overflow_in_one_matmul(tmp_path):
    text = """g (float[4,8] x) => (float[4,8] y) {
        [first] a = MatMul(x, large) [second] b = MatMul(a, small) [third] y = MatMul(b, w) }"""
    w = floats(8, 8)
    model, feed = (
        jaxgraph.load(parse(text, large=w * 1e4, small=w / 1e4, w=w)),
        {"x": floats(4, 8) * 9},
    )
    result = model.verify(feed, precision="float16")
    assert (result.culprit, result.first_divergence) == ("precision", "second")
    assert result.keep_float32 == ("second",)
    assert model.verify(feed, precision="float16", keep_float32=result.keep_float32).ok
    assert model.verify(feed, precision="bfloat16").ok
    assert model.compile(feed, precision="float16").dump(feed).first_nan == "second"
    assert reproduced(result, tmp_path, precision="float16") == ["second"]


def test_an_overflow_in_a_model_that_is_float16_itself():
    text = """g (float16[2,2] x) => (float16[2,2] y) { [dot] a = MatMul(x, x) y = Sqrt(a) }"""
    result = jaxgraph.load(parse(text)).verify({"x": np.full((2, 2), 300, np.float16)})
    assert (result.culprit, result.first_divergence) == ("precision", "dot")


def test_what_only_the_compiled_program_gets_wrong(tmp_path):
    result = jaxgraph.load(parse(CANCELS)).verify(SQUARES)
    assert (result.culprit, result.first_divergence) == ("xla", "sub")
    assert {"mul", "sub"} <= set(reproduced(result, tmp_path))


def test_random_ops_are_no_alarm_and_hide_no_fault():
    model = parse(ERF.replace("Sin", "RandomNormalLike"))
    assert jaxgraph.load(model).verify(X).ok
    assert jaxgraph.load(model).verify(X, precision="bfloat16").ok
    assert jaxgraph.load(model, custom_ops=WRONG_ERF).verify(X).first_divergence == "erf"


def test_a_quantization_step_that_flips_is_no_alarm_and_hides_no_fault():
    model = parse("""g (float[3] x) => (float[3] y) <float s = {1}, uint8 z = {0}> {
        [abs] a = Abs(x) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z) }""")
    close, far = ({("", "Abs"): lambda x, k=k: abs(x) * k} for k in (1 + 2e-7, 1.01))
    result = jaxgraph.load(model, custom_ops=close).verify(X)
    assert result.ok and result.outputs[0].largest_difference == 1
    assert jaxgraph.load(model, custom_ops=far).verify(X).first_divergence == "abs"


def test_a_reference_that_cannot_load_the_model_is_not_held_against_us(monkeypatch):
    model = jaxgraph.load(parse(ERF.replace("Erf", "Mine")), custom_ops={("", "Mine"): jnp.tanh})
    result = model.verify(X)
    assert (result.ok, result.reference) == (True, "the unoptimized graph")
    assert "ONNX Runtime cannot load the model" in str(result)
    with pytest.raises(jaxgraph.Error, match="ONNX Runtime cannot load"):
        model.verify(X, reference="onnxruntime")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "not installed" in str(model.verify(X))


def test_saved_outputs(tmp_path):
    model, expected = jaxgraph.load(parse(ERF)), oracle(parse(ERF), X)
    np.savez(tmp_path / "y.npz", **expected)
    (tmp_path / "cut.npz").write_bytes(b"PK")
    assert model.verify(X, reference=tmp_path / "y.npz").ok
    result = model.verify(X, reference={"y": expected["y"] * 1.01})
    assert (result.ok, result.culprit) == (False, None) and "as well" in str(result)
    assert model.verify(X, reference={"y": expected["y"] * 1.01}, tolerance=0.1).ok
    for reference, complaint in [
        ({"z": expected["y"]}, "no output 'z'"),
        ({"y": floats(4)}, r"'y' is f32\[4\], but .* f32\[3\]"),
        ({}, "empty"),
        (tmp_path / "cut.npz", "is damaged"),
        (tmp_path, "0 output_N.pb files"),
        (tmp_path / "none.npz", "does not exist"),
    ]:
        with pytest.raises(jaxgraph.Error, match=complaint):
            model.verify(X, reference=reference)


def test_the_commands(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        return exit.value.code or 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    onnx.save(parse(CANCELS), "m.onnx")
    np.savez("x.npz", **SQUARES)
    status, out, _ = run("verify m.onnx")
    assert status == 0 and "agree with ONNX Runtime" in out
    status, out, err = run("verify m.onnx -i x.npz --json --reproduce small")
    assert (status, json.loads(out)["culprit"]) == (1, "xla") and "Compiling the first" in err
    assert run("verify small/model.onnx --reference small/test_data_set_0")[0] == 1
    assert run("verify m.onnx --reference x.npz")[0] == 2
    assert "mul (Mul)" in run("dump m.onnx mul")[1]
    assert json.loads(run("dump m.onnx -i x.npz --json")[1])["probing_changed_outputs"]
    assert run("dump m.onnx nothing")[0] == 2
