"""Real models, exported and loaded again."""

import onnx
import pytest

import jaxgraph
from benchmarks import zoo
from jaxgraph import cli
from tests.export.checks import exported_alike, op_counts, round_trip
from tests.provenance.audit import faults

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["minilm", "minilm-ort", *zoo.EXPORTED])
def test_exports_as_standard_onnx(name):
    exported, again = round_trip(zoo.path(name), zoo.inputs(name, 2, 16), 1e-4)
    assert [each.domain for each in exported.opset_import] == [""]
    assert faults(again) == []
    if name == "minilm":
        assert len(exported.graph.node) < 250


# At the model's own opset and at 23, as shares of what onnxslim 0.1.99 leaves
MOST_NODES = {
    "minilm": (0.9 * 466, 0.6 * 466),
    "distilgpt2": (0.9 * 653, 0.6 * 653),
    "smollm2-optimum": (0.9 * 2847, 0.6 * 2847),
    "bert": (695, 0.8 * 695),
    "whisper": (694, 0.8 * 694),
    "piper": (2670, 2670),
}


@pytest.mark.parametrize("name", MOST_NODES)
def test_the_command_keeps_dynamic_shapes_and_deletes_their_arithmetic(name, tmp_path, capsys):
    source, path = zoo.path(name), tmp_path / "out.onnx"
    with pytest.raises(SystemExit, match="0"):
        cli.main(["optimize", str(source), "-o", str(path)])
    assert "Checked in ONNX Runtime" in capsys.readouterr().out
    assert path.stat().st_size <= source.stat().st_size
    for exported, most in zip(
        (onnx.load(path), jaxgraph.load(source).to_onnx(opset=23)), MOST_NODES[name], strict=True
    ):
        assert op_counts(exported).total() <= most


@pytest.mark.parametrize("name", ["minilm"])
def test_onnx_runtimes_ops_serve_any_padding(name):
    feeds = [zoo.inputs(name, batch, tokens) for batch, tokens in ((1, 1), (3, 16), (0, 4))]
    feeds[1]["attention_mask"][:2, :5] = 0
    exported = exported_alike(onnx.load(zoo.path(name)), feeds, 1e-4, runtime="onnxruntime")
    assert op_counts(exported)["Attention"] == 6
