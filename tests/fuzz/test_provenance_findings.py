"""What mutants and variants of dumps and source maps have found."""

import gzip
import io
import json

import onnx
import pytest

import jaxgraph
from tests.files.samples import command, model
from tests.fuzz.targets import STORED


@pytest.mark.parametrize("prefix", ["", "I0412 10:15:32.000001 7 dump.cc:9] "])
def test_a_few_instructions_without_their_module(prefix):
    line = '%b = f32[2] sine(%a), metadata={op_name="jit(f)/onnx[wave]/sin"}'
    assert jaxgraph.annotate(f"{prefix}{line}\n") == f"{line}  // onnx: wave\n"


@pytest.mark.parametrize("token", [None, 7, "", "x", "onnx[a]onnx[b]"])
def test_a_plan_with_a_scope_that_is_none(token, tmp_path):
    document = json.loads((STORED / "version_1.json").read_text())
    document["stages"][0]["plan"]["scopes"][0][0] = token
    (tmp_path / "map.json").write_text(json.dumps(document))
    with pytest.raises(jaxgraph.Error, match="damaged"):
        jaxgraph.SourceMap.load(tmp_path / "map.json")


def test_the_command_tells_a_model_in_json_from_a_source_map(tmp_path, capsys):
    onnx.save(model(), tmp_path / "model.json")
    (tmp_path / "map").write_text((STORED / "version_1.json").read_text(), "utf-8-sig")
    for name, id in (("model.json", "first"), ("map", "conv1")):
        assert command("explain", tmp_path / name, id) == 0
        assert capsys.readouterr().out.startswith(id)


def test_a_gzipped_dump_on_standard_input(monkeypatch, capsys):
    packed = gzip.compress((STORED / "version_1.hlo").read_text().encode("utf-16"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(packed)))
    assert command("annotate", "-") == 0
    assert "// onnx: conv1" in capsys.readouterr().out
