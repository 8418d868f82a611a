import json
import os
import re
from pathlib import Path

import pytest

import jaxgraph
from tests.provenance.networks import compiled, demo, residual, transformer

STORED = Path(__file__).with_name("stored")


def test_a_saved_map_is_whole(tmp_path):
    program = compiled(transformer)
    program.source_map().save(tmp_path / "map.json")
    loaded = jaxgraph.SourceMap.load(tmp_path / "map.json")
    assert loaded == program.source_map()
    assert jaxgraph.annotate(program.hlo(), loaded) == jaxgraph.annotate(
        program.hlo(), program.source_map()
    )
    assert os.getcwd() not in (tmp_path / "map.json").read_text()


def test_version_1_still_opens():
    """The residual network for an H100. These files are never regenerated."""
    source_map = jaxgraph.SourceMap.load(STORED / "version_1.json")
    relu = source_map.explain("relu2")
    assert (source_map.target, relu.fate, relu.inferred) == ("h100", "computed", relu.kernels)
    assert source_map.kernels(relu.kernels[0])[0].nodes == ("conv2", "join", "relu2")
    annotated = jaxgraph.annotate(STORED / "version_1.hlo", source_map)
    assert "// onnx: conv2, join (inferred), relu2 (inferred)" in annotated


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "map.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(jaxgraph.Error, match="No space left"):
        compiled(demo).source_map().save(tmp_path / "map.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda d: d.update(version=2), "newer version"),
        (lambda d: d.update(format="other"), "not a jaxgraph source map"),
        (lambda d: d.pop("stages"), "damaged"),
        (lambda d: d["nodes"].pop(0), "damaged"),
        (lambda d: d["nodes"][0].update(kernels="text"), "damaged"),
        (lambda d: d["stages"][0]["kernels"][0].update(flops=None), "damaged"),
        (lambda d: d["stages"][0]["plan"]["ops"][0][4].append(99), "damaged"),
    ],
)
def test_a_bad_map_is_refused(damage, complaint, tmp_path):
    document = json.loads((STORED / "version_1.json").read_text())
    damage(document)
    (tmp_path / "map.json").write_text(json.dumps(document))
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.SourceMap.load(tmp_path / "map.json")


def test_a_cut_off_or_missing_map_is_refused(tmp_path):
    (tmp_path / "map.json").write_text((STORED / "version_1.json").read_text()[:500])
    with pytest.raises(jaxgraph.Error, match="cut off"):
        jaxgraph.SourceMap.load(tmp_path / "map.json")
    with pytest.raises(jaxgraph.Error, match="cannot read"):
        jaxgraph.SourceMap.load(tmp_path / "other.json")


def test_diff_shows_what_a_rule_changes():
    model, feed = demo()
    unfolded = jaxgraph.load(model).compile(feed, disable=["fold_constants"])
    changes = {change.id: change for change in jaxgraph.diff(compiled(demo), unfolded).changes}
    assert changes["head/Transpose"].a.fate == "folded"
    assert changes["head/Transpose"].b.fate != "folded"
    assert "head/Identity" not in changes
    assert not jaxgraph.diff(compiled(demo), compiled(demo).source_map())


def test_diff_of_a_program_and_a_saved_map_for_another_target():
    difference = jaxgraph.diff(compiled(residual, "cpu", False), STORED / "version_1.json")
    (change,) = [change for change in difference.changes if change.id == "relu2"]
    assert "side" in change.a.fused_with
    assert change.b.fused_with == ("conv2", "join")
    assert str(change) in str(difference)
    with pytest.raises(jaxgraph.Error, match="no ONNX node in common"):
        jaxgraph.diff(compiled(demo), compiled(residual))


@pytest.mark.gpu_compiler
def test_a_kernel_is_found_by_its_launch_name():
    program = compiled(demo, "h100")
    kernel = next(each for each in program.kernels() if "." in each.name)
    launched = re.sub(r"[.-]", "_", kernel.name)
    assert list(program.kernels(launched)) == [kernel]
    with pytest.raises(jaxgraph.Error, match=f"'{kernel.name}' is a kernel"):
        program.explain(launched)
