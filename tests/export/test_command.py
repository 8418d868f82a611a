"""`jaxgraph optimize` checks its work, and says what it did."""

import dataclasses
import re
import sys

import numpy as np
import onnx
import pytest

from jaxgraph import cli
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.simplify import algebra
from tests.export.test_open import heads, norm
from tests.support import floats, parse


@pytest.fixture
def optimize(tmp_path, capsys):
    def run(model, *arguments):
        onnx.save(model, tmp_path / "in.onnx")
        with pytest.raises(SystemExit) as exit:
            cli.main(["optimize", f"{tmp_path}/in.onnx", "-o", str(run.output), *arguments])
        assert not [each for each in tmp_path.iterdir() if each.name.startswith(".")]
        return exit.value.code or 0, "".join(capsys.readouterr())

    run.output = tmp_path / "out.onnx"
    return run


def dims_of(path):
    dims = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    return [dim.dim_param or dim.dim_value for dim in dims]


def test_the_summary(optimize):
    status, text = optimize(heads())
    assert (status, dims_of(optimize.output)) == (0, ["b", "s", 8])
    assert re.search(r"Gather +2 +0\n", text) and "6 nodes became 2" in text
    assert f"became {optimize.output.stat().st_size:,}" in text
    assert "Checked in ONNX Runtime at 6 sizes" in text


def test_it_says_what_a_newer_opset_would_save(optimize):
    assert "would have 12 nodes fewer" in optimize(norm(), "--no-check")[1]
    assert "fewer" not in optimize(norm(), "--no-check", "--opset", "23")[1]


@pytest.mark.parametrize(
    ("arguments", "dims"), [(["--dim", "b=2"], [2, "s", 8]), (["--shape", "x=1,3,8"], [1, 3, 8])]
)
def test_fixed_sizes(optimize, arguments, dims):
    assert (optimize(heads(), *arguments)[0], dims_of(optimize.output)) == (0, dims)


def test_given_inputs_fix_no_size(optimize, tmp_path):
    np.savez(tmp_path / "feed.npz", x=floats(7, 7, 8))
    assert "at 7 sizes" in optimize(heads(), "-i", str(tmp_path / "feed.npz"))[1]
    assert dims_of(optimize.output) == ["b", "s", 8]


def test_a_mismatch_names_the_rule_and_writes_nothing(optimize, monkeypatch):
    wrong = dataclasses.replace(
        algebra.cancel_involution, function=lambda b, root, inner, x: b.abs(x)
    )
    passes = (*pipeline.PASSES, pipeline.Pass("wrong", [wrong], is_portable=True))
    monkeypatch.setattr(pipeline, "PASSES", (passes[0], passes[-1]))
    text = "g (float[n] x) => (float[n] y) { a = Mul(x, one)  [first] b = Neg(a)  y = Neg(b) }"
    optimize.output.write_bytes(b"old")
    status, text = optimize(parse(text, one=np.float32(1)))
    assert (status, optimize.output.read_bytes()) == (2, b"old")
    assert "the rule cancel_involution, at the nodes ['first'" in text


def test_a_cancellation_is_blamed_on_the_precision(optimize):
    text = (
        "g (float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  b = MatMul(x, v)  y = Sub(a, b) }"
    )
    model = parse(text, w=floats(8, 8), v=floats(8, 8) + floats(8, 8, seed=1) / 10_000)
    status, text = optimize(model, "--precision", "float16")
    assert status == 2 and "--keep-float32" in text and not optimize.output.exists()


def test_a_random_model_is_checked_with_a_seed(optimize):
    model = parse("g (float[n] x) => (float[n] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert "Checked in ONNX Runtime" in optimize(model)[1]


def test_it_says_where_it_cannot_check(optimize):
    header = '<ir_version: 8, opset_import: ["" : 13, "mine" : 1]>'
    status, text = optimize(parse(header + "g (float[n] x) => (float[n] y) { y = mine.Own(x) }"))
    assert status == 0 and "Not checked" in text and "cannot load the original" in text


def test_without_onnx_runtime_it_checks_in_jaxgraph(optimize, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "Checked in jaxgraph" in optimize(heads(), "--dim", "s=3")[1]


def test_a_training_dropout_draws_alike_in_both_models(optimize):
    text = "g (float[n,64] x) => (float[n,64] y) { y = Dropout(x, ratio, on) }"
    status, text = optimize(parse(text, ratio=np.float32(0.5), on=np.bool_(True)))
    assert status == 0 and "Checked in ONNX Runtime" in text
