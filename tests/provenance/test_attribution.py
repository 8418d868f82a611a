import collections
import re

import numpy as np
import pytest

import jaxgraph
from benchmarks import inference
from benchmarks.symbols import without_metadata
from tests.provenance.audit import faults, kernel_texts
from tests.provenance.networks import (
    TARGETS,
    compiled,
    demo,
    int4_decoder,
    looping,
    quantized,
    residual,
    staged,
    transformer,
)
from tests.support import floats, ints, parse


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", [demo, residual, transformer, looping])
def test_the_map_is_whole_right_and_tight(network, target, optimize):
    assert faults(compiled(network, target, optimize)) == []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", [int4_decoder, quantized])
def test_so_is_that_of_a_decoder_and_of_a_quantized_model(network, target):
    assert faults(compiled(network, target)) == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_name_that_comes_through_something_shared_is_no_evidence(target):
    """All layers unpack with the same shifts, and work out the same positions and masks."""
    program = compiled(int4_decoder, target)
    texts = kernel_texts(program.hlo())
    for kernel in program.kernels():
        attentions = [id for id in kernel.nodes if id.endswith("attention")]
        if re.search(r" (exponential|dynamic-update-slice)\(", texts[kernel.name]):
            assert len(attentions) <= 1, kernel
        if any(id.endswith(("qkv", "up", "down", "head")) for id in kernel.nodes):
            assert "embed" not in kernel.nodes or "/layers.0/qkv" in kernel.nodes, kernel
    assert len(program.explain("less").kernels) <= 2


@pytest.mark.parametrize("target", TARGETS)
def test_hidden_names_come_back(target):
    programs = [compiled(each, target, False) for each in (demo, residual, transformer)]
    scores = (inference.score(program, seed) for program in programs for seed in range(12))
    counts = sum(scores, collections.Counter())
    assert counts["hidden"] > 100
    assert min(inference.precision_and_recall(counts)) >= 0.95


@pytest.mark.parametrize("target", TARGETS)
def test_symbols_do_not_change_the_program(target):
    model, feed = transformer()
    bare = jaxgraph.load(model).compile(feed, target=target, symbols=False)
    assert "onnx[" not in bare.stablehlo()
    assert without_metadata(bare.hlo()) == without_metadata(compiled(transformer, target).hlo())
    assert "symbols=False" in str(bare.explain("/layer.0/attention/Softmax"))


@pytest.mark.gpu_compiler
def test_cudnn_swallows_what_its_config_and_operands_say():
    program = compiled(residual, "h100", False)
    texts = kernel_texts(program.hlo())
    calls = {k.nodes: texts[k.name] for k in program.kernels() if k.kind == "convolution"}
    assert set(calls) == {("conv1", "relu1"), ("conv2", "join", "relu2"), ("side",)}
    for nodes, text in calls.items():
        assert ("kRelu" in text) == nodes[-1].startswith("relu")
        assert ('"side_input_scale":1' in text) == ("join" in nodes)
    assert program.explain("relu2").inferred == program.explain("relu2").kernels


@pytest.mark.gpu_compiler
def test_merged_dots_are_found_by_their_weights():
    program = compiled(transformer, "h100", False)
    ids = [f"/layer.1/attention/{role}/MatMul" for role in ("query", "key", "value")]
    (merged,) = [kernel for kernel in program.kernels(ids[1]) if kernel.kind == "dot"]
    assert set(ids) <= set(merged.nodes)
    assert set(merged.inferred) >= set(ids[1:])
    # The key's bias is added inside the next dot, which does not put the key's MatMul there.
    (scores,) = [k for k in program.kernels("/layer.1/attention/MatMul") if k.kind == "dot"]
    assert set(ids).isdisjoint(scores.nodes)


@pytest.mark.gpu_compiler
def test_the_products_of_a_recognized_attention_keep_their_own_dots():
    program = compiled(transformer, "h100")
    first, softmax, second = (
        program.explain(f"/layer.0/attention/{name}") for name in ("MatMul", "Softmax", "MatMul_1")
    )
    assert "recognize_attention" in softmax.rules
    order = [kernel.name for kernel in program.kernels() if kernel.kind == "dot"]
    (before,), (after,) = ({*order} & {*each.kernels} for each in (first, second))
    assert order.index(before) < order.index(after)
    assert {before, after}.isdisjoint(softmax.kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_what_xla_computes_once_belongs_to_every_node_that_asked(target):
    program = compiled(transformer, target, False)
    first, second = (program.explain(f"/layer.{i}/attention/Mask") for i in range(2))
    assert first.fate == second.fate == "computed"
    assert set(first.kernels) == set(second.kernels)


@pytest.mark.parametrize("optimize", [True, False])
def test_every_fate(optimize):
    model = parse(
        """g (float[2,6] x) => (float[3,4] y, int64[2] dims) <float zero = {0}> {
          [relu] a = Relu(x)           [plus_zero] b = Add(a, zero)   [alias] c = Identity(b)
          [unused] u = Exp(x)          [measured] m = Sin(x)          [shape] dims = Shape(m)
          [target] t = Constant<value = int64[2] {3, 4}>()            [view] y = Reshape(c, t)
        }"""
    )
    program = jaxgraph.load(model).compile(optimize=optimize)
    assert {node.id: node.fate for node in program.source_map().nodes()} == {
        "relu": "computed",
        "plus_zero": "removed",
        "alias": "removed",
        "unused": "dead",
        "measured": "dead",
        "shape": "folded",
        "target": "folded",
        "view": "view",
    }
    assert faults(program) == []
    assert program.explain("plus_zero").rules == (("neutral_operand",) if optimize else ())


def test_a_model_that_only_copies_still_names_its_kernel():
    model = parse("g (float[4] x) => (float[4] y) { [alias] y = Identity(x) }")
    assert [kernel.nodes for kernel in jaxgraph.load(model).compile().kernels()] == [("alias",)]


def test_a_call_shares_the_lot_of_its_body():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[4] x) => (float[4] y) { [call] y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 17]>
        Twice (a) => (b) { [inner] b = Add(a, a) }"""
    )
    program = jaxgraph.load(model).compile()
    call, inner = program.explain("call"), program.explain("call/inner")
    assert (call.fate, call.kernels, inner.parent) == ("computed", inner.kernels, "call")


def test_a_host_node():
    model = parse(
        """g (float[2] x) => (string[2] y) { [double] d = Add(x, x)  [text] y = Cast<to = 8>(d) }"""
    )
    with pytest.warns(jaxgraph.PerformanceWarning):
        program = jaxgraph.load(model).compile()
    assert [node.fate for node in program.source_map().nodes()] == ["computed", "host"]


def test_later_stages_join_the_map_as_a_run_reaches_them():
    model, feed = staged()
    program = jaxgraph.load(model).compile(feed)
    assert program.explain("after").fate == "unknown"
    program.run(feed)
    assert program.explain("reshape").fate == "view"
    assert all(name.startswith("stage1/") for name in program.explain("after").kernels)
    assert "/" not in program.explain("before").kernels[0]


def test_kernels_in_a_loop_say_so():
    program = compiled(looping)
    (dot,) = [kernel for kernel in program.kernels("step") if kernel.kind == "dot"]
    (loop,) = program.kernels(dot.within)
    assert (loop.kind, loop.nodes) == ("while", ("loop",))


def test_explain_reads_as_a_sentence_and_suggests_near_ids():
    program = compiled(demo)
    explanation = program.explain("stem/BatchNorm")
    assert explanation.rules[0] == "batch_norm_into_conv"
    assert str(explanation).startswith("stem/BatchNorm (BatchNormalization) is computed in ")
    with pytest.raises(jaxgraph.Error, match="Did you mean 'stem/Relu'"):
        program.explain("stem/Rellu")
    with pytest.raises(jaxgraph.Error, match="no node or kernel matches"):
        program.kernels("nothing*")


@pytest.mark.parametrize("target", TARGETS)
def test_flops_and_bytes(target):
    model = parse(
        "g (float[8,4,10,10] x) => (float[8,6,8,8] y) { [conv] y = Conv(x, w) }",
        w=floats(6, 4, 3, 3),
    )
    kernels = jaxgraph.load(model).compile(target=target).kernels()
    (conv,) = [kernel for kernel in kernels if kernel.kind == "convolution"]
    assert conv.flops == 2 * (8 * 6 * 8 * 8) * (4 * 3 * 3)
    assert conv.bytes == 4 * (8 * 4 * 10 * 10 + 6 * 4 * 3 * 3 + 8 * 6 * 8 * 8)


def test_a_gather_reads_only_its_rows():
    model = parse("g (int64[2] i) => (float[2,8] y) { y = Gather(w, i) }", w=floats(5000, 8))
    kernels = jaxgraph.load(model).compile({"i": ints(1, 2)}).kernels()
    (kernel,) = (each for each in kernels if each.kind == "gather")
    assert kernel.bytes == 2 * np.dtype(np.int64).itemsize + 2 * (2 * 8 * 4)
