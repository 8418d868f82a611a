"""What mutants of models have found."""

import numpy as np
import pytest
from onnx import AttributeProto

import jaxgraph
from tests.files.samples import refusal
from tests.support import assert_same, floats, ints, one_node, parse


def model(nodes="[p] y = Elu<alpha = 2.0>(x)", **keywords):
    return parse(f"g (float[3] x) => (y) {{ {nodes} }}", **keywords)


def test_an_attribute_whose_name_is_not_utf_8():
    assert "is not UTF-8" in refusal(model().SerializeToString().replace(b"alpha", b"alph\xff"))


def test_an_attribute_without_a_type():
    proto = model()
    proto.graph.node[0].attribute[0].type = AttributeProto.UNDEFINED
    assert "node 'p' (Elu), attribute 'alpha': it has no type" in refusal(proto)


def test_a_graph_output_without_a_name():
    proto = model()
    proto.graph.output.add()
    assert "an input or output without a name" in refusal(proto)


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("version", [0, -(2**63)])
def test_an_opset_before_the_first(domain, version):
    proto = model("y = Gelu(x)")
    proto.graph.node[0].domain = proto.opset_import[0].domain = domain
    proto.opset_import[0].version = version
    assert "opsets begin at 1" in refusal(proto)


def test_an_opset_that_does_not_fit_32_bits():
    proto = model("y = acme.Blend(x)")
    proto.opset_import.add(domain="acme", version=2**31)
    assert "the op is not supported" in refusal(proto)


def test_an_absent_input_among_variadic_ones():
    assert "its input 'data_0' is missing" in refusal(model("y = Max(x, , x)"))


def test_a_constant_whose_attribute_has_another_type_than_its_name_says():
    assert "must be of type INT, not FLOAT" in refusal(model("y = Constant<value_int = 1.5>()"))


def test_an_attribute_that_is_given_twice():
    assert "the attribute 'alpha' twice" in refusal(model("y = Elu<alpha = 1.0, alpha = 2.0>(x)"))


BRANCH = "b (extra) => (r) { r = Neg(extra) }"
SEQUENCE = "s = SequenceConstruct(x) n = Constant<value_int = 2>()"


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (f"y = If(yes) <then_branch = {BRANCH}, else_branch = {BRANCH}>", "takes 1 inputs, not 0"),
        ("y = Loop(n, yes, s) <body = b (i, c, t, u) => (c, u) {}>", "takes 4 inputs, not 3"),
        ("z, y = Loop(n, yes, s) <body = b (i, c, t) => (c, t) {}>", "2 outputs, but its subgraph"),
        ("y = SequenceMap(s) <body = b (t, u) => (u) {}>", "takes 2 inputs, not 1"),
        ("z, y = SequenceMap(s) <body = b (t) => (t) {}>", "2 outputs, but its subgraph gives 1"),
    ],
)
def test_a_subgraph_that_does_not_fit_its_node_and_is_no_xla_body(nodes, cause):
    assert cause in refusal(model(f"{SEQUENCE} {nodes}", yes=np.array(True)))


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
def test_an_offset_far_beyond_the_pool_of_n_grams():
    pool = {"pool_int64s": [5, 6], "ngram_indexes": [0, 1], "ngram_counts": [0, 2**40]}
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    proto, feed = one_node("TfIdfVectorizer", ints(5), mode="TF", **pool, **lengths)
    with pytest.raises(jaxgraph.Error, match="beyond the pool of 2 items"):
        jaxgraph.load(proto).run(feed)


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
def test_skips_far_beyond_the_row_of_n_grams():
    pool = {"pool_int64s": [5, 6], "ngram_indexes": [0], "ngram_counts": [0, 0]}
    lengths = {"min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 2**40}
    proto, feed = one_node("TfIdfVectorizer", ints(5, 6, 0, 6), mode="TF", **pool, **lengths)
    assert jaxgraph.load(proto).run(feed)["out0"].tolist() == [2]


@pytest.mark.parametrize("size", [8, 9, 2**40])
def test_a_response_window_far_wider_than_the_channels(size):
    x = floats(2, 3)
    proto, feed = one_node("LRN", x, size=size, alpha=float(size), beta=1.0)
    assert_same(jaxgraph.load(proto).run(feed)["out0"], x / (1 + (x * x).sum(1, keepdims=True)))


def test_an_attention_modifier_with_a_second_input():
    modifier = parse("m (scores, extra) => (r) { r = Add(scores, extra) }").graph
    inputs = [floats(1, 1, 2, 2)] * 3
    proto, _ = one_node("FlexAttention", *inputs, domain="ai.onnx.preview", score_mod=modifier)
    assert "takes 2 inputs, not 1" in refusal(proto)
