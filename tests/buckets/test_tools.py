"""What the tools show of a program with buckets."""

import onnx
import pytest
from typer.testing import CliRunner

import jaxgraph
from jaxgraph import cli
from jaxgraph.rewrites.padding.padder import Padder
from tests.buckets.test_serving import ENCODER, UNIQUE, feed
from tests.provenance.audit import faults

RANGES = {"batch": 1, "seq": range(1, 33), "length": range(1, 33)}
BUCKETS = {"seq": [16], "length": [16]}


def test_dump_shows_true_shapes_and_no_padding(tmp_path):
    model, inputs = jaxgraph.load(ENCODER), feed(11)
    padded, exact = (x.dump(inputs) for x in (model.compile(dims=RANGES), model.compile(inputs)))
    assert padded.to_dict() == exact.to_dict()


def test_a_mask_belongs_to_the_node_that_it_serves():
    program = jaxgraph.load(ENCODER).compile(dims=RANGES)
    program.run(feed(11))
    masks = [node for node in program.graph if node.op == "where" and node.output.type.is_float]
    assert [list(node.symbols) for node in masks] == [["mean"]]
    assert all(kernel.nodes for kernel in program.kernels())
    assert "unknown" not in {node.fate for node in program.source_map().nodes()}
    assert faults(program) == []
    assert program.profile(feed(11)).named_fraction == 1
    assert "ONNX" in program.report()._repr_html_() and "seq in range" in program._repr_html_()


def test_diagnose_shows_each_open_dimension():
    model = jaxgraph.load(ENCODER)
    diagnosis = model.diagnose(feed(12), dims=RANGES)
    (seq,) = diagnosis.dimensions
    assert (seq.name, seq.size, seq.buckets) == ("seq", 12, (8, 16, 24, 32))
    assert seq.padding_fraction == pytest.approx(0.25, abs=0.01)
    assert "seq has the buckets 8, 16, 24, 32; at the size 12, 25%" in str(diagnosis)
    assert [each.name for each in model.diagnose().dimensions] == ["batch", "seq"]


def test_diagnose_knows_the_buckets_of_earlier_runs():
    model = jaxgraph.load(ENCODER)
    for seq in (3, 7, 20):
        model.run(feed(seq))
    assert [each.buckets for each in model.diagnose(feed(12)).dimensions] == [(8, 16, 24)]


def test_diagnose_names_the_node_that_pins():
    (n,) = jaxgraph.load(UNIQUE).diagnose().dimensions
    assert (n.name, n.pinned_by, n.buckets) == ("n", "distinct", ())
    assert "Unique" in n.reason


def test_verify_blames_a_leak_on_the_padding(monkeypatch):
    assert jaxgraph.load(ENCODER).verify(feed(11), buckets=BUCKETS).ok
    monkeypatch.setattr(
        Padder, "masked", lambda self, x, sizes, fill: self.add(x, 1) if x.type.is_float else x
    )
    result = jaxgraph.load(ENCODER).verify(feed(11), buckets=BUCKETS)
    assert (result.ok, result.culprit, result.first_divergence) == (False, "padding", "mean")

    model = jaxgraph.load(ENCODER)
    assert model.verify(feed(10)).ok
    assert model.verify(feed(11)).culprit == model.verify(feed(11)).culprit == "padding"
    assert model.verify(feed(11), buckets=False).ok


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run", "[1,20,6]"),
        ("diagnose", "buckets 8, 16, 20"),
        ("show", "'sizes'"),
        ("verify", "agree"),
    ],
)
def test_the_command_takes_a_range(command, expected, tmp_path):
    onnx.save(ENCODER, path := tmp_path / "model.onnx")
    result = CliRunner().invoke(
        cli.app, [command, str(path), "--dim=seq=1:20", "--dim=length=1:20"]
    )
    assert result.exit_code == 0
    assert expected in result.output.replace(", 20, 6", ",20,6")
