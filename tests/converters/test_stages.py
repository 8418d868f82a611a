"""Shapes that depend on data, and nodes that fall back to the host."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper

import jaxgraph
from tests.graphs import agree_on_all, compilations, departures, stages, work
from tests.support import assert_same, floats, ints, oracle, parse

X = floats(6)


def model(nodes, outputs="y"):
    text = f"g (float[6] x, int64[1] n) => ({outputs}) {{ {nodes} }}"
    return parse(text, first=ints(0), one=ints(1), w=floats(6, seed=1))


def feed(n):
    return {"x": X, "n": ints(n)}


def ops_by_stage(program):
    return [[op for op, _ in work(graph)] for graph in stages(program)]


def test_a_shape_that_is_an_input_costs_no_cut():
    proto = model("a = Exp(x) b = Slice(a, first, n) y = Neg(b)")
    assert ops_by_stage(agree_on_all(proto, feed(2), feed(0))) == [["exp", "slice", "neg"]]


def test_independent_cuts_share_a_stage_and_other_work_goes_first():
    nodes = """k = Add(n, one) a = Slice(x, first, k) m = Sub(n, one) b = Tile(w, m)
        y = Concat<axis = 0>(a, b) z = Exp(x)"""
    program = agree_on_all(model(nodes, "y, z, x, w"), feed(2))
    assert ops_by_stage(program) == [["add", "sub", "exp"], ["slice", "concat"]]


def test_a_cut_behind_a_cut():
    nodes = """k = Add(n, one) a = Slice(x, first, k) s = Shape(a) m = Mul(s, n)
        b = Unsqueeze(a, one) y = Expand(b, m)"""
    assert len(stages(agree_on_all(model(nodes), feed(2), feed(1)))) == 3


def test_one_node_with_two_deciding_values():
    proto = model("k = Add(n, one) m = Sub(n, one) y = Slice(x, first, k, first, m)")
    assert ops_by_stage(agree_on_all(proto, feed(2), feed(3))) == [["add", "sub"], ["slice"]]


def test_shape_arithmetic_crosses_a_cut_as_a_constant():
    nodes = """k = Add(n, one) a = Slice(x, first, k) b = Unsqueeze(a, one)
        s = Shape(x) t = Concat<axis = 0>(one, s) y = Expand(b, t)"""
    assert len(stages(agree_on_all(model(nodes), feed(2)))) == 2


def test_stages_are_cached_by_their_deciding_values():
    program = agree_on_all(model("k = Add(n, one) y = Slice(x, first, k)"), feed(1), feed(2))
    with compilations() as seen:
        assert_same(program.run({"x": -X, "n": ints(1)}), {"y": -X[:2]})
        assert not seen
        program.run(feed(3))
        assert len(seen) == 1


def test_repeated_recompilation_warns_once_and_names_the_node():
    loaded = jaxgraph.load(model("k = Add(n, one) [cause] y = ConstantOfShape(k)"))
    with pytest.warns(jaxgraph.PerformanceWarning, match="'cause'") as caught:
        for n in range(12):
            assert loaded.run(feed(n), buckets=False)["y"].shape == (n + 1,)
    assert len(caught) == 1


def test_a_bad_deciding_value_is_refused_and_the_program_still_works():
    program = agree_on_all(model("[it] y = Reshape(x, n)"), feed(6))
    with pytest.raises(jaxgraph.Error, match=r"node 'it' .* cannot reshape f32\[6\] to \[4\]"):
        program.run(feed(4))
    assert_same(program.run(feed(-1)), {"y": X})


HEADER = '<ir_version: 10, opset_import: ["" : 20, "ai.onnx.ml" : 3]>'
LABELS = f"""{HEADER} g (string[N] words) => (y, joined) {{
    suffix = Constant<value_strings = ["s"]>()
    [join] joined = StringConcat(words, suffix)
    [encode] a = ai.onnx.ml.LabelEncoder<keys_strings = ["cats"], values_floats = [2.0],
        default_float = 1.0>(joined)
    [exp] y = Exp(a) }}"""
WORDS = {"words": np.array(["cat", "dög"], object)}


def test_the_host_runs_strings_and_ml_ops_and_says_so_once():
    with pytest.warns(jaxgraph.PerformanceWarning, match="onnx.reference") as caught:
        program = agree_on_all(parse(LABELS), WORDS, WORDS)
    said = " ".join(str(warning.message) for warning in caught)
    assert (said.count("'join'"), said.count("'encode'")) == (1, 1)
    with warnings.catch_warnings(action="error"):
        assert_same(program.run({"words": ["cat", "dög"]}), oracle(parse(LABELS), WORDS))
    assert work(stages(program)[-1]) == [("exp", ["exp"])]


def test_strict_refuses_the_host():
    with pytest.raises(jaxgraph.Error, match=r"strict=True .* 'join' \(StringConcat"):
        jaxgraph.load(parse(LABELS)).run(WORDS, strict=True)


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
class TestOnTheHost:
    def test_a_node_between_two_stages(self):
        text = """g (float[6] x) => (y) {
            a = Cast<to = 7>(x)
            [host] b = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
                max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1, 2, 3, 4, 5],
                pool_int64s = [0, 1, 2, 3, 4, 5]>(a)
            y = Add(x, b) }"""
        program = agree_on_all(parse(HEADER + text), {"x": X})
        assert ops_by_stage(program) == [["cast"], ["add"]]
        assert departures(stages(program)[0]) == {"host": "host"}

    def test_ordinary_ops_and_control_flow_on_strings(self):
        text = """g (string[2] words, bool c, int64 n) => (y, size, words, label) {
            label = Constant<value_string = "fixed">()
            a = If(c) <then_branch = t () => (p) { p = Concat<axis = 0>(words, words) },
                       else_branch = e () => (p) { p = Identity(words) }>
            y = Loop(n, , a) <body = b (int64 i, bool go, s) => (go, t) {
                t = StringConcat(s, label) }>
            size = Shape(y) }"""
        feeds = [WORDS | {"c": np.array(c), "n": np.array(2)} for c in (True, False)]
        agree_on_all(parse(HEADER + text), *feeds)

    def test_a_map_as_input(self):
        text = """g (map(string, float) counts) => (y) {
            a = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts) y = Neg(a) }"""
        model, feed = parse(HEADER + text), {"counts": {"b": 2.0}}
        assert_same(jaxgraph.load(model).run(feed), oracle(model, feed))

    def test_a_failure_names_the_node(self):
        proto = parse(
            HEADER + "g (string[N] a, string[M] b) => (y) { [it] y = StringConcat(a, b) }"
        )
        with pytest.raises(jaxgraph.Error, match=r"node 'it' .* failed on the host"):
            jaxgraph.load(proto).run({"a": ["x"] * 2, "b": ["y"] * 3})

    def test_strings_for_an_input_without_a_declared_type(self):
        node = helper.make_node("Cast", ["a"], ["y"], to=TensorProto.FLOAT)
        assert_same(jaxgraph.backend.run_node(node, [np.array(["1.5"])])[0], np.float32([1.5]))
