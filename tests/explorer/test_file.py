"""What a report holds, and what it must not."""

import re
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxgraph
from jaxgraph import cli
from jaxgraph.views.explorer import redaction
from tests.explorer.driver import PANES, data, lines_of, linked_lines
from tests.provenance.networks import TARGETS, compiled, demo, looping, staged
from tests.support import floats, ints, one_node, parse

CALLS = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
g (float[4,8] x) => (float[4,8] y) { [block] y = local.Outer(x) }
<domain: "local", opset_import: ["" : 18, "local" : 1]>
Outer (a) => (c) { [inner] b = local.Inner(a)  [squash] c = Tanh(b) }
<domain: "local", opset_import: ["" : 18]>
Inner (p) => (q) { [wave] q = Sin(p) }
"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_node_has_its_lines_in_every_pane(target):
    report = compiled(demo, target).report()
    expected = ("Erf(argument)", "gelu", "erf", " erf(")
    for pane, text in zip(PANES, expected, strict=True):
        assert text in lines_of(report, pane, "mlp/gelu/Erf")
        assert text not in lines_of(report, pane, "stem/Conv")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", [demo, looping])
def test_each_kernel_is_on_its_instruction(network, target):
    program = compiled(network, target)
    document = data(program.report())
    hlo = document["panes"][3]
    found = {document["kernels"][k]["name"]: hlo["texts"][row] for row, k in hlo["kernels"]}
    assert found.keys() == {kernel.name for kernel in program.kernels()}
    assert all(f"%{name} = " in line for name, line in found.items())
    assert hlo["bodies"]
    for row, kernel in hlo["bodies"]:
        assert f"calls={hlo['texts'][row].split()[0]}" in found[document["kernels"][kernel]["name"]]


def test_a_kernel_reads_its_operands_through_views():
    model = parse(
        """g (float[64,64] x) => (float[32,32] y) {
          [first] a = MatMul(x, v)  [view] b = Reshape(a, shape)  [second] y = MatMul(b, w)
        }""",
        v=floats(64, 64),
        w=floats(128, 32),
        shape=ints(32, 128),
    )
    kernels = data(jaxgraph.load(model).compile(target="cpu").report())["kernels"]
    assert [kernel["reads"] for kernel in kernels] == [[], [0]]


def test_bodies_are_linked():
    report = compiled(looping).report()
    for id, word in (("squash", "tanh"), ("negate", "neg"), ("loop", "while")):
        assert all(word in lines_of(report, pane, id) for pane in PANES[1:])


def test_inlined_calls_head_their_nodes():
    report = jaxgraph.load(parse(CALLS)).compile().report()
    assert [text.partition(":")[0] for text, ids in linked_lines(report, "onnx") if ids] == [
        "  block",
        "    block/inner",
        "      block/inner/wave",
        "    block/squash",
    ]
    assert "sine" in lines_of(report, "hlo", "block/inner/wave")


def test_the_parts_of_an_expanded_op_lead_to_its_line():
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    model, _ = one_node("LinearAttention", *[floats(1, 3, 8)] * 3, opset=27, outputs=2, **heads)
    program = jaxgraph.load(model).compile()
    ids = [node.id for node in program.source_map().nodes()]
    assert len(ids) > 1
    (linked,) = [ids for _, ids in linked_lines(program.report(), "onnx") if ids]
    assert linked == ids


def test_an_exported_model_is_linked_by_the_original_names():
    report = jaxgraph.load(compiled(demo).to_onnx()).compile().report()
    assert "Conv[" in lines_of(report, "onnx", "stem/BatchNorm")


def test_later_stages_appear_once_they_have_run():
    model, feed = staged()
    program = jaxgraph.load(model).compile(feed)
    assert lines_of(program.report(), "hlo", "after") == ""
    assert "compiled in stages" in program.report()._html
    report = program.report(profile=program.profile(feed, runs=1))
    assert "exponential" in lines_of(report, "hlo", "after")
    assert "tanh" in lines_of(report, "stablehlo", "before")
    assert ("// stage 1", []) in linked_lines(report, "ir")


def test_without_symbols_only_the_ir_is_linked():
    report = jaxgraph.load(demo()[0]).compile(symbols=False).report()
    assert [bool(lines_of(report, pane, "stem/Conv")) for pane in PANES] == [1, 1, 0, 0]
    assert "symbols=False, so" in report._html


def test_a_profile_of_another_program_is_refused(tmp_path):
    model = jaxgraph.load(parse("g (float[n] x) => (float[n] y) { [wave] y = Sin(x) }"))
    profile = model.compile({"x": (4,)}).profile({"x": floats(4)}, runs=1)
    for other in (model.compile({"x": (5,)}), compiled(demo)):
        with pytest.raises(jaxgraph.Error, match="profile is of another program"):
            other.report(tmp_path / "report.html", profile=profile)
    with pytest.raises(jaxgraph.Error, match=r"result of program\.profile\(inputs\), not True"):
        compiled(demo).report(profile=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("target", TARGETS)
def test_no_weight_is_in_the_file(target, optimize):
    """Each is a literal or an attribute that one of the four listings would spell out."""
    secret = np.float32([77771, 77772, 77773, 77774])
    model = parse(
        """g (float[4] x, int32[2,2] i, float[512] u) => (float[4] y, int32[2,2] j, float[512] z) {
          tensor = Constant<value = float[4] {77771, 77772, 77773, 77774}>()
          listed = Constant<value_floats = [77775.0, 77776.0, 77777.0, 77778.0]>()
          a = Mul(x, tensor)  b = Sin(a)  c = Add(b, listed)  d = Max(c, learnt)
          [scale] y = Min(d, limit)  j = Add(i, quantized_bias)  z = Mul(u, table)
        }""",
        learnt=secret,
        quantized_bias=secret.astype(np.int32).reshape(2, 2),
        limit=np.float32(1234.5),
    )
    table = np.resize(secret, 512)
    constant = helper.make_node("Constant", [], ["table"], value=numpy_helper.from_array(table))
    model.graph.node.insert(0, constant)
    program = jaxgraph.load(model).compile(target=target, optimize=optimize)
    spellings = rf"\b7777\d|7\.777\d|{secret[:2].tobytes().hex().upper()}"
    for text in (str(program.graph), program.stablehlo(), program.hlo()):
        assert re.search(spellings, text)
    report = program.report()
    assert re.findall(spellings, report._html) == []
    assert "literal[1234.5]" in report._html


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (ints(1, -1), "(1,-1)"),
        (np.float32([0.5]), "(0.5)"),
        (np.arange(17), "i64[17]"),
        (np.int8([1, 2]), "i8[2]"),
        ((floats(3), floats(3)), "2 values"),
        ((floats(3),), "(f32[3])"),
        (("Tanh", "Relu"), "(Tanh,Relu)"),
        ("x" * 200, "..."),
        (helper.make_graph([], "g", [], [], [numpy_helper.from_array(floats(2))]), "..."),
    ],
)
def test_which_attributes_keep_their_values(value, shown):
    assert redaction.onnx_attribute(value) == shown


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", [demo, looping])
def test_no_local_path_is_in_the_file(network, target, tmp_path):
    model, feed = network()
    model.graph.node[0].doc_string = model.doc_string = f"{tmp_path}/train.py(12): forward"
    onnx.save(model, tmp_path / "model.onnx")
    program = jaxgraph.load(tmp_path / "model.onnx").compile(feed, target=target)
    package = str(Path(jaxgraph.__file__).parent)
    assert package in program.hlo() and package in program.stablehlo()
    html = program.report()._html
    for trace in (package, str(tmp_path), str(Path(jax.__file__).parent), ".py", "#loc", "stack_"):
        assert trace not in html


def test_locations_and_payloads_of_other_forms_are_left_out():
    block = '^bb0(%a: tensor<f32> loc(callsite("f"("/a/b).py":1:2) at #loc3)), %b: i1 loc("/c")):'
    assert redaction.stablehlo_line(block) == "^bb0(%a: tensor<f32>, %b: i1):"
    payload = "/a/b.py" * 30
    call = f'%c = f32[] custom-call(), metadata={{op_name="}}" source_file="/a"}}, ir="{payload}"'
    assert redaction.hlo_line(call, None) == '%c = f32[] custom-call(), ir="..."'


def test_the_report_is_written_and_has_a_short_repr(tmp_path):
    report = compiled(demo).report(tmp_path / "report.html")
    assert re.fullmatch(r"<Report of 24 nodes in \d+ cpu kernels, 0\.\d MB>", repr(report))
    assert (tmp_path / "report.html").read_text("utf-8") == report._html
    with pytest.raises(jaxgraph.Error, match="cannot write"):
        compiled(demo).report(tmp_path / "missing" / "report.html")


def test_the_command(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        return exit.value.code or 0

    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n] x) => (float[n] y) { [wave] y = Sin(x) }"), "wave.onnx")
    assert run("report wave.onnx --dim n=7") == run("report wave.onnx --profile -o timed.html") == 0
    plain, timed = (Path(name).read_text("utf-8") for name in ("report.html", "timed.html"))
    assert "x: f32[7]" in plain and "Time by module" not in plain and "Time by module" in timed
    assert run("report wave.onnx -o wave.onnx") == 2
    assert "is an input" in capsys.readouterr().err
