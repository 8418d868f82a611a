"""The limits on nodes and on nesting."""

import sys

import numpy as np
import onnx
import pytest
from onnx import AttributeProto

import jaxgraph
from jaxgraph import Limits
from tests.files.samples import command
from tests.support import assert_same, floats, parse

X = floats(2)
OPSETS = 'opset_import: ["" : 17, "local" : 1]'


def with_functions(call, *functions):
    texts = (f'<domain: "local", {OPSETS}> {each}' for each in functions)
    main = f"g (float[2] x, bool c) => (y) {{ [call] y = {call} }}"
    return parse(f"<ir_version: 10, {OPSETS}> {main} {' '.join(texts)}")


def chain(depth, calls=1, leaf="y = Neg(x)"):
    """Each function calls the next so many times."""

    def body(level):
        names = ["x", *(f"t{i}" for i in range(calls - 1)), "y"]
        return " ".join(f"{names[i + 1]} = local.F{level + 1}({names[i]})" for i in range(calls))

    functions = (f"F{level} (x) => (y) {{ {body(level)} }}" for level in range(1, depth))
    return with_functions("local.F1(x)", *functions, f"F{depth} (x) => (y) {{ {leaf} }}")


def nested_ifs(depth):
    """Built in place, since protobuf cannot copy or parse what is this deep."""
    model = parse("g (float[2] x, bool c) => (y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(name=f"if{level}", op_type="If", input=["c"], output=[f"y{level}"])
        other = node.attribute.add(name="else_branch", type=AttributeProto.GRAPH).g
        other.output.add(name="x")
        graph = node.attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def result(proto, **limits):
    (y,) = jaxgraph.load(proto, limits=Limits(**limits)).run({"x": X, "c": np.array(True)}).values()
    return y


def doubling(name):
    return f"If(c) <then_branch: graph = @{name}, else_branch: graph = @{name}>"


def argument_bomb():
    """Each function hands the next a subgraph that holds its own argument twice."""
    handed = f"b () => (r) {{ r = {doubling('g')} }}"
    functions = [
        f"F{i} <g> (c) => (y) {{ y = local.F{i + 1} <g = {handed}> (c) }}" for i in range(25)
    ]
    last = f"F25 <g> (c) => (y) {{ y = {doubling('g')} }}"
    return with_functions("local.F0 <g = b () => (r) { r = Neg(x) }> (c)", *functions, last)


def default_bomb():
    """Each default subgraph holds the next one twice."""
    defaults = [f"g{i}: graph = b () => (r) {{ r = {doubling(f'g{i + 1}')} }}" for i in range(40)]
    return with_functions(
        "local.F(c)", f"F <{', '.join(defaults)}> (c) => (y) {{ y = {doubling('g0')} }}"
    )


@pytest.mark.parametrize(
    "make", [lambda: chain(60, 2), lambda: chain(60, 2, leaf=""), argument_bomb, default_bomb]
)
def test_a_bomb_is_refused_before_any_node_is_made(make, monkeypatch):
    monkeypatch.delattr("jaxgraph.converters.reading.parse.SourceNode")
    with pytest.raises(
        jaxgraph.Error, match=r"node 'call/.*1,000,000.*Limits\(nodes=.*--max-nodes"
    ):
        jaxgraph.load(make())


def test_the_count_of_nodes_is_exact():
    proto = chain(4, 2)  # 1 + 2 + 4 + 8 calls, and 8 negations
    assert_same(result(proto, nodes=23), X)
    with pytest.raises(jaxgraph.Error, match="at least 23 nodes"):
        result(proto, nodes=22)


@pytest.mark.parametrize("make", [chain, nested_ifs])
def test_nesting_is_limited_and_can_be_raised(make):
    jaxgraph.load(make(64))
    with pytest.raises(jaxgraph.Error, match=r"node '.*65 deep.*Limits\(nesting=.*--max-nesting"):
        result(make(65))
    assert_same(result(make(70), nesting=70), -X)


def test_a_function_that_was_counted_at_one_depth_is_still_limited_at_another():
    proto = with_functions(
        "local.Both(x)",
        "Both (x) => (y) { t = local.Leaf(x) y = local.Deep(t) }",
        "Deep (x) => (y) { y = local.Leaf(x) }",
        "Leaf (x) => (y) { y = Identity(x) }",
    )
    assert_same(result(proto, nesting=3), X)
    with pytest.raises(jaxgraph.Error, match="3 deep"):
        result(proto, nesting=2)


@pytest.mark.parametrize(("make", "share"), [(chain, 1), (nested_ifs, 6)])
def test_past_pythons_recursion_the_error_says_so(make, share):
    with pytest.raises(jaxgraph.Error, match=r"nested too deeply.*setrecursionlimit"):
        result(make(sys.getrecursionlimit() // share), nesting=10**6)


def test_past_protobufs_depth_the_error_says_so():
    assert_same(result(nested_ifs(30).SerializeToString()), -X)
    with pytest.raises(jaxgraph.Error, match="nested deeper than protobuf reads"):
        result(nested_ifs(40).SerializeToString())


def test_scans_that_unroll_inside_each_other_count_together():
    inner = "Scan(, a) <num_scan_inputs = 1, body = i (e) => (n) { n = Neg(e) }>"
    outer = f"Scan(, x) <num_scan_inputs = 1, body = o (a) => (r) {{ [inner] r = {inner} }}>"
    proto = parse(f"g (float[4,1,4,1] x) => (y) {{ y = {outer} }}", opset=8)
    with pytest.raises(jaxgraph.Error, match=r"'inner'.*unrolls to 32 nodes"):
        jaxgraph.load(proto, limits=Limits(nodes=31)).compile()


@pytest.mark.parametrize(("flag", "enough"), [("nodes", 4), ("nesting", 3), ("bytes", 8)])
def test_the_command_has_a_flag_for_each_limit(flag, enough, tmp_path, capsys):
    onnx.save(chain(3), path := tmp_path / "model.onnx")
    assert command("run", path, f"--max-{flag}", enough) == 0
    assert command("run", path, f"--max-{flag}", enough - 1) == 2
    assert f"--max-{flag}" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["show {} onnx", "diagnose {}", "verify {}", "dump {}"])
def test_commands_that_load_by_themselves_heed_the_flags(line, tmp_path, capsys):
    onnx.save(chain(3), path := tmp_path / "model.onnx")
    assert command(*(word.format(path) for word in line.split()), "--max-nodes", 3) == 2
    assert "--max-nodes" in capsys.readouterr().err
