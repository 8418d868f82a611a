import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph import cli
from jaxgraph.converters.export import saving
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import rule
from tests.export.checks import round_trip
from tests.graphs import rules_of
from tests.provenance import networks
from tests.support import Fixed, assert_same, floats, one_node, oracle, parse
from tests.test_cases import CASES, feed_for

STORED = Path(__file__).with_name("stored") / "version_1.onnx"
SMALL = """g (float[2] unused, float[2] x) => (float[2] y, float[2] same, float[2] x) {
  [one] a = Constant<value_float=1.0>()  [half] h = Sub(a, a)  [zero] z = Add(x, h)
  [squash] y = Tanh(z)  [copy] same = Identity(y)  [idle] d = Neg(x)
}"""
X = floats(1, 2, 4, 6)


def dense(seed=0):
    text = "g (float[2,64] x) => (float[2,64] y) { t = MatMul(x, w)  y = MatMul(t, v) }"
    return parse(text, w=floats(64, 64, seed=seed), v=floats(64, 64, seed=9)), {"x": floats(2, 64)}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    model = parse(path.read_text().split("\n", 1)[1])
    round_trip(model, feed_for(model))


@pytest.mark.parametrize("name", ["demo", "residual", "transformer", "looping"])
def test_network(name):
    round_trip(*getattr(networks, name)(), 1e-4)


@pytest.mark.parametrize(
    "node",
    [
        one_node("TopK", X, opset=9, outputs=2, k=2),
        one_node("Upsample", X, Fixed(np.float32([1, 1, 2, 2.5])), opset=9, mode="linear"),
        one_node("Resize", X, Fixed(np.float32([1, 1, 0.6, 0.6])), opset=10),
        one_node("Resize", X, Fixed(np.float32([1, 1, 1.6, 1.6])), opset=10),
        one_node("AveragePool", X, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        one_node("Attention", X, X, X, opset=23, is_causal=1),
        one_node("QuickGelu", X, domain="com.microsoft"),
    ],
    ids=lambda node: node[0].graph.name,
)
def test_node_becomes_standard(node):
    exported, _ = round_trip(*node)
    assert [each.domain for each in exported.opset_import] == [""]


def test_scan_with_a_capture():
    model = parse("""g (float[2] s, float[3,2] x) => (float[2] y, float[3,2] rows) {
      y, rows = Scan(s, x) <num_scan_inputs=1, body = b (float[2] a, float[2] r)
        => (float[2] n, float[2] o) { m = Mul(r, s)  n = Add(a, m)  o = Identity(n) }> }""")
    round_trip(model, {"s": floats(2), "x": floats(3, 2)})


def test_keeps_the_interface():
    model = parse(SMALL)
    exported, _ = round_trip(model, feed_for(model))
    assert (exported.graph.input, exported.graph.output) == (model.graph.input, model.graph.output)


def test_an_input_with_a_default_can_still_be_fed():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=floats(2))
    exported, _ = round_trip(model, {"x": floats(2)})
    feed = {"x": floats(2), "w": floats(2, seed=1)}
    assert_same(oracle(exported, feed), oracle(model, feed))


def test_version_1_loads_and_survives_another_export():
    stored = jaxgraph.load(STORED).compile()
    for program in (stored, jaxgraph.load(stored.to_onnx()).compile()):
        nodes = {node.id: (node.op_type, node.fate) for node in program.source_map().nodes()}
        assert nodes["squash"] == ("Tanh", "computed")
        assert nodes["half"] == ("Sub", "folded")
        assert nodes["zero"] == ("Add", "removed")
        assert nodes["idle"] == ("Neg", "dead")
        assert "neutral_operand" in program.explain("zero").rules
        assert any("squash" in kernel.nodes for kernel in program.kernels())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"version":2}', "newer version"), ("{", "damaged"), ('{"version":1,"nodes":[]}', "damaged")],
)
def test_refuses_metadata_that_it_cannot_read(text, complaint):
    model = onnx.load(STORED)
    model.metadata_props[0].value = text
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model)


def test_refuses_several_stages():
    with pytest.raises(jaxgraph.Error, match="'reshape' depend on data"):
        networks.compiled(networks.staged).to_onnx()


def test_refuses_an_op_without_an_exporter():
    @rule(Op("tanh", "x"))
    def to_sinh(b, x):
        """Makes an op that no built-in rule makes."""
        return b.sinh(x)

    with pytest.raises(jaxgraph.Error, match=r"squash.*'sinh'"):
        jaxgraph.load(parse(SMALL)).compile(rules=[to_sinh]).to_onnx()


def test_refuses_an_attribute_that_its_exporter_does_not_know():
    @rule(Op("matmul", "x", "w"))
    def widen(b, root, x, w):
        return None if root.attrs else b.matmul(x, w, float32_result=True)

    with pytest.raises(jaxgraph.Error, match="float32_result"):
        jaxgraph.load(dense()[0]).compile(rules=[widen]).to_onnx()


def test_exports_the_joined_ops():
    model = parse(
        """g (int64[2,3] ids, int64[2,3] places) => (float[2,3,4] y) {
          words = Gather(table, ids)  positions = Gather(other, places)  sum = Add(words, positions)
          a = LayerNormalization(sum, gain, bias)  b = MatMul(a, table)  c = Add(b, bias)
          d = Gelu(c)  e = Add(d, a)  y = LayerNormalization(e, gain, bias)
        }""",
        opset=20,
        table=floats(4, 4),
        other=floats(4, 4, seed=1),
        gain=floats(4, seed=2),
        bias=floats(4, seed=3),
    )
    feed = {"ids": np.int64([[0, 1, 2], [3, 1, 0]]), "places": np.int64([[0, 1, 2]] * 2)}
    program = jaxgraph.load(model).compile(rules=rules_of("joining"))
    joined = {"embed_layer_norm", "skip_layer_norm", "bias_activation"}
    assert joined <= {node.op for node in program.graph}
    round_trip(model, feed, rules=rules_of("joining"))


def test_the_command_overwrites_a_model_with_mapped_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    path = tmp_path / "model.onnx"
    for seed in (0, 1):
        model, feed = dense(seed)
        jaxgraph.load(model).compile().to_onnx(path)
    with pytest.raises(SystemExit) as exit:
        cli.main(["optimize", str(path), "-o", str(path)])
    assert not exit.value.code
    assert sorted(each.suffix for each in tmp_path.iterdir()) == [".data", ".onnx"]
    onnx.checker.check_model(path, full_check=True)
    assert_same(oracle(path, feed), oracle(model, feed))


@pytest.mark.parametrize("successes", [0, 1])
def test_a_failed_write_changes_nothing(tmp_path, monkeypatch, successes):
    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    jaxgraph.load(dense()[0]).compile().to_onnx(tmp_path / "model.onnx")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    program, left = jaxgraph.load(dense(1)[0]).compile(), iter(range(successes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(jaxgraph.Error, match="No space"):
        program.to_onnx(tmp_path / "model.onnx")
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_programs_half_precision_is_refused_rather_than_dropped(precision):
    model = jaxgraph.load(parse("g (float[2,2] x) => (y) { y = MatMul(x, x) }"))
    with pytest.raises(jaxgraph.Error, match=f"precision '{precision}'.*the model's to_onnx"):
        model.compile(precision=precision).to_onnx()
