import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from jaxgraph import cli
from jaxgraph.cli import demo_network
from tests.graphs import compilations
from tests.provenance.networks import demo
from tests.support import assert_same, floats, oracle, parse

SUM = "g (float[batch,3] a, float[batch,3] b) => (float[batch,3] file) { [sum] file = Add(a, b) }"


@pytest.fixture
def jaxgraph(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder with two models, and returns its output."""
    monkeypatch.chdir(tmp_path)
    onnx.save(demo()[0], "demo.onnx")
    onnx.save(parse(SUM), "sum.onnx")

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        captured = capsys.readouterr()
        assert (exit.value.code or 0) == status, captured.err
        return captured.err if status else captured.out

    return run


def test_demo_shows_each_node_with_its_fate_and_kernel(jaxgraph):
    rows = {line.split()[0]: line.split()[1:] for line in jaxgraph("demo").splitlines() if line}
    assert {node.name for node in demo()[0].graph.node} <= set(rows)
    assert rows["stem/BatchNorm"][::2] == ["computed", "batch_norm_into_conv"]
    assert rows["head/Identity"] == ["removed"]


def test_run_with_files(jaxgraph):
    feed = {"a": floats(2, 3), "b": floats(2, 3, seed=1)}
    np.savez("feed.npz", **feed)
    np.save("a.npy", feed["a"])
    np.save("other.npy", feed["b"])
    for inputs in ("-i feed.npz", "-i a.npy --input b=other.npy"):
        assert "f32[2,3]" in jaxgraph(f"run sum.onnx {inputs} -o out.npz")
        assert_same(dict(np.load("out.npz")), oracle("sum.onnx", feed))


def test_run_with_seeded_random_inputs(jaxgraph):
    first = jaxgraph("run sum.onnx --dim batch=5")
    assert "f32[5,3]" in first
    assert (
        first
        == jaxgraph("run sum.onnx --shape a=5,3")
        != jaxgraph("run sum.onnx --dim batch=5 --seed 1")
    )


@pytest.mark.parametrize(
    ("form", "present", "absent"),
    [
        ("onnx", "= BatchNormalization(", "%"),
        ("imported", "= batch_norm[", "gelu["),
        ("ir", "= gelu[", "batch_norm["),
        ("stablehlo", "stablehlo.convolution", "ENTRY"),
        ("hlo", "ENTRY", "stablehlo."),
    ],
)
def test_show(jaxgraph, form, present, absent):
    text = jaxgraph(f"show demo.onnx {form}")
    assert present in text
    assert "attention/Softmax" in text
    assert absent not in text


def test_kernels_and_explain_on_a_model_and_on_its_saved_map(jaxgraph):
    table = jaxgraph("kernels demo.onnx stem/Relu --save map.json")
    assert table == jaxgraph("kernels map.json stem/Relu")
    kernel = table.splitlines()[2].split()[0]
    assert f"stem/Relu (Relu) is computed in {kernel}" in jaxgraph(f"explain map.json %{kernel}")
    assert len(jaxgraph("explain map.json mlp/gelu/*").splitlines()) == 5
    assert "Did you mean 'stem/Relu'" in jaxgraph("explain map.json stem/relu", status=2)


def test_annotate(jaxgraph, tmp_path):
    (tmp_path / "model.hlo").write_text(jaxgraph("show demo.onnx hlo --dump-to dump"))
    assert "// onnx: " in jaxgraph("annotate model.hlo --map dump/source_map.json")
    jaxgraph("annotate dump -o named")
    assert all("// onnx: " in path.read_text() for path in (tmp_path / "named").iterdir())
    for same in ("model.hlo -o ./model.hlo", "dump -o dump/"):
        assert "never overwrites" in jaxgraph(f"annotate {same}", status=2)


def test_profile(jaxgraph, tmp_path):
    assert "wall time" in jaxgraph("profile demo.onnx --json p.json --csv p.csv --perfetto t.json")
    assert json.loads((tmp_path / "p.json").read_text())["kernels"]
    assert "shared ms" in jaxgraph("profile sum.onnx --by op-type")


def test_diff(jaxgraph):
    assert "head/Transpose" in jaxgraph("diff demo.onnx --no-optimize-b")
    assert jaxgraph("diff sum.onnx sum.onnx").startswith("0 nodes differ")


def test_diagnose_as_a_check(jaxgraph):
    assert "1 of 1 nodes" in jaxgraph("diagnose sum.onnx --min-xla-fraction 1")
    model = parse(SUM)
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, "odd.onnx")
    assert "unsupported" in jaxgraph("diagnose odd.onnx")
    assert "cannot run" in jaxgraph("diagnose odd.onnx --min-xla-fraction 0.5", status=1)
    assert "Unheard" in jaxgraph("run odd.onnx", status=2)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("run absent.onnx", "cannot read absent.onnx"),
        ("run sum.onnx --dim btach=1", "Did you mean 'batch'"),
        ("run sum.onnx --dim batch=many", "whole number"),
        ("run sum.onnx -i a.npy", "missing input: 'b'"),
        ("run demo.onnx -i a.npy", "'image' has the shape [2, 3]"),
        ("run sum.onnx -i sum.onnx", "not an .npy or .npz"),
        ("run sum.onnx --disable nothing", "no rule 'nothing'"),
        ("annotate sum.onnx", "not HLO"),
        ("run sum.onnx -o .", "it is a folder"),
        ("run sum.onnx -o absent/out.npz", "No such file"),
        ("profile sum.onnx --json out --csv ./out", "two outputs"),
    ],
)
def test_bad_input_gets_one_message(jaxgraph, line, complaint):
    np.save("a.npy", floats(2, 3))
    assert complaint in jaxgraph(line, status=2)


def _npy_header(file, shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _damaged_zip(file):
    np.savez_compressed(file, a=floats(200, 3))
    file.seek(60)
    file.write(b"\xff" * 10)


class Bomb:
    def __reduce__(self):
        return open, ("unpickled", "w")


BAD_ARRAYS = {
    "empty": lambda file: None,
    "a pickle": lambda file: pickle.dump(Bomb(), file),
    "objects": lambda file: np.save(file, np.array([Bomb()])),
    "zipped objects": lambda file: np.savez(file, a=np.array([Bomb()])),
    "records": lambda file: np.savez(file, a=np.zeros((2, 3), "i4,i4")),
    "cut off": lambda file: _npy_header(file, (2, 3)),
    "64 TB": lambda file: _npy_header(file, (1 << 44,)),
    "a broken header": lambda file: file.write(b"\x93NUMPY\x01\x00\x10\x00{'descr': (((  \n"),
    "a damaged zip": _damaged_zip,
}


@pytest.mark.parametrize("kind", BAD_ARRAYS)
def test_bad_arrays(jaxgraph, kind):
    with open("bad.npz", "wb") as file:
        BAD_ARRAYS[kind](file)
    for line in ("run sum.onnx -i a=bad.npz", "verify sum.onnx --reference bad.npz"):
        assert "bad.npz" in jaxgraph(line, status=2)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    "line",
    [
        "run sum.onnx -o link.onnx",
        "run sum.onnx -i feed.npz -o feed.npz",
        "run sum.onnx -i a=feed.npz -i b=feed.npz -o feed.npz",
        "dump sum.onnx --save sum.onnx",
        "kernels sum.onnx --save sum.onnx",
        "profile sum.onnx --csv sum.onnx",
        "report sum.onnx -o sum.onnx",
        "optimize sum.onnx -i feed.npz -o feed.npz",
        "verify model.onnx --reproduce .",
    ],
)
def test_an_output_is_never_an_input(jaxgraph, line):
    np.savez("feed.npz", a=floats(2, 3), b=floats(2, 3))
    for name in ("link.onnx", "model.onnx"):
        Path(name).symlink_to("sum.onnx")
    assert "never overwrites" in jaxgraph(line, status=2)


def test_verify_reads_what_run_wrote(jaxgraph):
    text = """g (float[3] x) => (float[3] "a/y", seq(float16[3]) s) {
        "a/y" = Neg(x) h = Cast<to = 10>(x) s = SequenceConstruct(h, h) }"""
    onnx.save(parse(text), "sequence.onnx")
    jaxgraph("run sequence.onnx -o out.npz")
    assert set(np.load("out.npz")) == {"a/y", "s.0", "s.1"}
    assert "agree" in jaxgraph("verify sequence.onnx --reference out.npz")
    jaxgraph("verify sequence.onnx --reference out.npz --seed 1", status=1)


def test_a_saved_map_cannot_be_compiled_again(jaxgraph):
    jaxgraph("kernels sum.onnx --save map.json")
    for line in ("kernels map.json --target h100", "diff sum.onnx map.json --no-optimize-b"):
        assert "need a model" in jaxgraph(line, status=2)
    for files in ("sum.onnx map.json", "map.json sum.onnx"):
        assert jaxgraph(f"diff {files} --dim batch=1").startswith("0 nodes differ")


def test_help_does_not_import_jax():
    script = "import sys, jaxgraph.cli as c\ntry: c.main(['run', '--help'])\n"
    script += "except SystemExit: assert 'jax' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--dim" in result.stdout


@pytest.mark.parametrize("arguments", [["show", "{}", "imported"], ["optimize", "{}", "-o", "{}"]])
def test_a_command_that_shows_no_hlo_compiles_none(arguments, tmp_path):
    onnx.save(demo_network.build(), path := tmp_path / "model.onnx")
    with compilations() as seen:
        result = CliRunner().invoke(cli.app, [each.format(path) for each in arguments])
    assert (result.exit_code, seen) == (0, [])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("optimize sum.onnx -o out --target h100", "--target does not apply"),
        ("optimize sum.onnx -o out --keep-float32 sum", "--keep-float32 does not apply"),
        ("optimize sum.onnx -o out --tune", "--tune does not apply"),
        ("optimize sum.onnx -o out --seed 1 --no-check", "--seed does not apply"),
        ("optimize sum.onnx -o out --dump-to out", "--dump-to does not apply"),
        ("optimize sum.onnx -o out --cache-dir out", "--cache-dir does not apply"),
        ("show sum.onnx onnx --no-optimize", "--no-optimize does not apply"),
        ("show sum.onnx onnx --dim batch=2", "--dim does not apply"),
        ("show sum.onnx imported --tune", "--tune does not apply"),
        ("report sum.onnx -o out --runs 3", "--runs needs --profile"),
        ("run sum.onnx -o out -i a.npy --shape a=5,3", "--shape does not fit 'a'"),
        ("verify sum.onnx --reference . --dim batch=2", "cannot resize"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(jaxgraph, line, complaint):
    np.save("a.npy", floats(2, 3))
    assert complaint in jaxgraph(line, status=2)
    assert not Path("out").exists()
