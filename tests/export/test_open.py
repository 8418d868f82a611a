"""`Model.to_onnx`: dynamic shapes stay, any model goes through, and nothing is lost."""

import numpy as np
import onnx
import pytest
from onnx import helper

import jaxgraph
from jaxgraph.converters.export import saving
from jaxgraph.rewrites import Op, rule
from tests.export.checks import exported_alike, op_counts
from tests.support import assert_same, floats, ints, oracle, parse
from tests.test_cases import CASES, feed_for

SIZES = [(2, 3), (1, 1), (0, 3), (2, 0), (5, 1)]
HEADS = """g (float[b,s,8] x) => (float[b,2,s,4] y) {
  [shape] shape = Shape(x)  [batch] b = Gather(shape, zero)  [length] s = Gather(shape, one)
  [target] target = Concat<axis=0>(b, s, heads)  [split] split = Reshape(x, target)
  [swap] y = Transpose<perm=[0,2,1,3]>(split) }"""


def heads(opset=17):
    return parse(HEADS, opset, zero=ints(0), one=ints(1), heads=ints(2, 4))


def rows(sizes=SIZES, width=8):
    return [{"x": floats(*each, width)} for each in sizes]


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 23])
def test_shape_arithmetic_is_deleted_and_the_opset_stays(opset):
    exported = exported_alike(heads(opset), rows())
    assert ops(exported) == ["Reshape", "Transpose"]
    assert exported.opset_import == heads(opset).opset_import


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    model = parse(path.read_text().split("\n", 1)[1])
    exported = jaxgraph.load(model).to_onnx()
    assert_same(oracle(exported, feed := feed_for(model)), oracle(model, feed))


def test_dims_fixes_only_what_it_names():
    exported = exported_alike(heads(), rows([(2, 3), (0, 3)]), dims={"s": 3})
    shapes = [x.type.tensor_type.shape.dim for x in (*exported.graph.input, *exported.graph.output)]
    assert [[d.dim_param or d.dim_value for d in each] for each in shapes] == [
        ["b", 3, 8],
        ["b", 2, 3, 4],
    ]


def test_axes_with_one_name_may_differ():
    model = parse("""g (float[n] a, float[n] b) => (int64[1] joined, int64[1] summed) {
      c = Concat<axis=0>(a, b)  joined = Shape(c)  d = Add(a, b)  summed = Shape(d) }""")
    sizes = [(3, 3), (1, 4), (4, 1), (0, 1), (1, 0)]
    exported_alike(model, [{"a": floats(a), "b": floats(b)} for a, b in sizes])


def test_a_size_of_zero_in_a_reshape_still_copies():
    model = parse(
        """g (float[a,b] x, float[n] z) => (float[?,?] y, int64[2] shape) { n = Shape(z)
          target = Concat<axis=0>(n, rest)  y = Reshape(x, target)  shape = Shape(y) }""",
        rest=ints(-1),
    )
    exported_alike(model, [{"x": floats(4, 6), "z": floats(n)} for n in (0, 1, 2)])


def test_rules_work_around_sizes_that_depend_on_data():
    model = parse(
        """g (float[n] x) => (float[?,1] y) {
          a = Mul(x, one)  found = NonZero(a)  again = NonZero(a)
          both = Add(found, again)  count = Shape<start=1>(both)  c = Cast<to=1>(both)
          d = Neg(c)  e = Neg(d)  target = Concat<axis=0>(count, last)  y = Reshape(e, target) }""",
        one=np.float32(1),
        last=ints(1),
    )
    exported = exported_alike(model, [{"x": np.float32(x)} for x in ([1, 0, 2], [3])])
    assert ops(exported) == ["NonZero", "Add", "Cast", "Reshape"]


def test_rules_work_inside_bodies():
    model = parse(
        """g (float[n,2] x, bool c, int64 count) => (float[?,?] y, float[?,2] grown) {
          y = If(c) <then_branch = a () => (float[?,2] r) { t = Transpose(x)  u = Transpose(t)
                       r = Relu(u) },
                     else_branch = b () => (float[2,?] r2) { v = Mul(x, one)  r2 = Transpose(v) }>
          grown = Loop(count, , x) <body = l (int64 i, bool go, float[?,2] s)
            => (bool on, float[?,2] t2) {
            on = Identity(go)  n1 = Neg(s)  n2 = Neg(n1)  t2 = Concat<axis=0>(n2, x) }> }""",
        one=np.float32(1),
    )
    cases = [(3, True, 2), (1, False, 0), (0, False, 1)]
    feeds = [{"x": floats(n, 2), "c": np.array(c), "count": np.array(k)} for n, c, k in cases]
    counts = op_counts(exported_alike(model, feeds))
    assert (counts["Transpose"], counts["Mul"], counts["Neg"]) == (1, 0, 0)


def test_a_branch_tells_nothing_of_the_sizes_outside_it():
    model = parse(
        """g (float[a,b] x, bool c) => (float[?,?] y, int64[2] shape) { shape = Shape(x)
          y = If(c) <then_branch = a () => (float[?,?] r) { r = MatMul(x, w) },
                     else_branch = b () => (float[?,?] r2) { r2 = Relu(x) }> }""",
        w=floats(4, 4),
    )
    exported_alike(model, [{"x": floats(2, n), "c": np.array(n == 4)} for n in (4, 5)])


def test_host_ops_and_sequences_stay():
    model = parse("""g (string[n] text, float[m] x) => (string[n] both, float[?] y) {
      both = StringConcat(text, text)  copy = Identity(x)  list = SequenceConstruct(copy, x)
      y = ConcatFromSequence<axis=0>(list) }""", 20)  # fmt: skip
    exported = exported_alike(model, [{"text": np.array(["a", "é"], object), "x": floats(3)}])
    assert sorted(ops(exported)) == ["ConcatFromSequence", "SequenceConstruct", "StringConcat"]


def test_an_unknown_op_stays_and_is_not_merged():
    model = parse(
        """<ir_version: 8, opset_import: ["" : 13, "mine" : 3]> g (float[n,4] x) => (float[n,4] y) {
          a = Mul(x, one)  [own] b = mine.Noise<level=2>(a)  c = mine.Noise<level=2>(a)
          t = Transpose<perm=[1,0]>(b)  u = Transpose<perm=[1,0]>(t)  y = Add(u, c) }""",
        one=np.float32(1),
    )
    exported = jaxgraph.load(model).to_onnx()
    assert op_counts(exported) == {"Noise": 2, "Add": 1}
    assert exported.opset_import == model.opset_import
    own = next(node for node in exported.graph.node if node.name == "own")
    assert (own.domain, own.input, own.attribute) == ("mine", ["x"], model.graph.node[1].attribute)


def test_what_the_model_says_of_itself_stays():
    model = heads()
    model.doc_string, model.model_version, model.domain = "Splits heads.", 7, "org.example"
    model.producer_name, model.graph.doc_string = "a tool", "The graph."
    model.graph.input[0].doc_string = model.graph.node[-1].doc_string = "Noted."
    helper.set_model_props(model, {"labels": "a,b"})
    exported = exported_alike(model, rows()[:1])
    for field in "doc_string", "model_version", "domain", "producer_name", "ir_version":
        assert getattr(exported, field) == getattr(model, field)
    assert (exported.graph.name, exported.graph.doc_string) == ("g", "The graph.")
    assert exported.metadata_props[0] == model.metadata_props[0]
    assert exported.graph.node[-1].doc_string == "Noted."


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("tail", ["y = MatMul(h, t)", "u = MatMul(h, t)  y = Mul(u, half)"])
def test_tied_weights_stay_tied(precision, tail):
    text = f"""g (int64[n] ids) => (float[n,512] y) {{
      h = Gather(table, ids)  t = Transpose(table)  {tail} }}"""
    model = parse(text, table=floats(512, 32), half=np.float32(0.5))
    exported = exported_alike(model, [{"ids": ints(3, 1)}], 1e-2, precision=precision)
    assert exported.ByteSize() < (0.55 if precision else 1.01) * model.ByteSize()


def test_a_gemm_stays_one_node_and_a_product_with_a_bias_becomes_one():
    model = parse(
        """g (float[n,8] x) => (float[n,8] y) { a = Gemm<alpha=0.5, transB=1>(x, w, c)
          b = MatMul(a, w)  y = Add(b, c) }""",
        w=floats(8, 8),
        c=floats(8),
    )
    assert ops(exported_alike(model, rows([(3,), (0,)]))) == ["Gemm", "Gemm"]


def test_a_batch_norm_folds_into_a_convolution_of_any_size():
    vectors = {name: 1 + abs(floats(4, seed=i)) for i, name in enumerate("sbmv")}
    text = """g (float[n,3,h,w] x) => (float[n,4,?,?] y) {
      c = Conv<strides=[2,2]>(x, k)  y = BatchNormalization(c, s, b, m, v) }"""
    feeds = [{"x": floats(*shape)} for shape in [(1, 3, 3, 3), (2, 3, 8, 5)]]
    assert ops(exported_alike(parse(text, 9, k=floats(4, 3, 3, 3), **vectors), feeds)) == ["Conv"]


def test_a_narrow_weight_is_not_widened():
    text = "g (float[n,64] x) => (float[n,64] y) { w = Cast<to=1>(half)  y = MatMul(x, w) }"
    model = parse(text, half=floats(64, 64, dtype=np.float16))
    assert exported_alike(model, rows([(2,)], 64)).ByteSize() < 1.05 * model.ByteSize()


def test_the_names_survive_two_exports():
    exported = heads()
    for _ in range(2):
        exported = jaxgraph.load(exported).to_onnx()
        program = jaxgraph.load(exported).compile({"x": (2, 3, 8)})
        nodes = {node.id: node for node in program.source_map().nodes()}
        assert set(nodes) == {node.name for node in heads().graph.node}
        assert (nodes["length"].op_type, nodes["length"].fate) == ("Gather", "folded")
        assert program.explain("swap").kernels


def test_an_unchanged_model_gains_no_byte():
    model = parse("g (float[b,s] x) => (float[b,s] y) { [only] y = Relu(x) }")
    assert jaxgraph.load(model).to_onnx().ByteSize() <= model.ByteSize()


NORM = """g (float[b,s,8] x) => (float[b,s,8] y) {
  m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
  e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  g = Mul(n, gain)  h = Add(g, bias)
  a = Div(h, root)  f = Erf(a)  o = Add(f, one)  t = Mul(h, o)  y = Mul(t, half) }"""


def norm():
    numbers = {"two": 2, "tiny": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    scalars = {name: np.float32(x) for name, x in numbers.items()}
    return parse(NORM, 11, gain=floats(8), bias=floats(8, seed=1), **scalars)


@pytest.mark.parametrize(("opset", "count"), [(None, 14), (17, 6), (23, 2)])
def test_only_the_fused_ops_of_the_opset_are_used(opset, count):
    exported = exported_alike(norm(), rows(), 1e-4, opset=opset)
    assert (len(exported.graph.node), exported.opset_import[0].version) == (count, opset or 11)


def test_an_older_opset_spells_fused_ops_out():
    fused = jaxgraph.load(norm()).to_onnx(opset=23)
    assert "Erf" in ops(exported_alike(fused, rows(), 1e-4, opset=13))


def test_the_options_for_rules():
    @rule(Op("transpose", "x"))
    def with_a_copy(b, root, x):
        return None if x.producer.op == "neg" else b.neg(b.transpose(b.neg(x), **root.attrs))

    assert op_counts(exported_alike(heads(), rows(), rules=[with_a_copy]))["Neg"] == 2
    for options in {"optimize": False}, {"disable": ["recognize_gelu"]}:
        assert "Erf" in ops(exported_alike(norm(), rows(), 1e-4, opset=23, **options))


def test_a_large_model_gets_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    model = parse("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    jaxgraph.load(model).to_onnx(path := tmp_path / "model.onnx")
    jaxgraph.load(path).to_onnx(path)
    assert sorted(each.suffix for each in tmp_path.iterdir()) == [".data", ".onnx"]
    assert_same(oracle(path, feed := {"x": floats(3, 64)}), oracle(model, feed))


def test_the_file_is_the_message(tmp_path):
    model = parse("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    assert jaxgraph.load(model).to_onnx(path := tmp_path / "model.onnx") == onnx.load(path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dims": {"m": 2}}, "no input has the dimension 'm'"),
        ({"dims": {"n": range(4)}}, "one size"),
        ({"dims": {"n": -1}}, "whole number"),
        ({"opset": 10}, "Det.*opset 10"),
        ({"dims": {"n": 2**70}}, "more than ONNX can hold"),
        ({"opset": 1000}, "opset must be"),
        ({"opset": "23"}, "opset must be"),
        ({"runtime": "tensorrt"}, "runtime must be"),
        ({"target": "cpu"}, "no option 'target'"),
        ({"precision": "float16", "keep_float32": ["absent"]}, "no node matches"),
        ({"precision": "bfloat16", "opset": 12}, "cannot hold"),
    ],
)
def test_bad_input_leaves_the_old_file(tmp_path, options, complaint):
    (path := tmp_path / "out.onnx").write_bytes(b"old")
    model = jaxgraph.load(parse("g (float[n,n] x) => (float y) { y = Det(x) }"))
    with pytest.raises(jaxgraph.Error, match=complaint):
        model.to_onnx(path, **options)
    assert path.read_bytes() == b"old"
    with pytest.raises(jaxgraph.Error, match="cannot write"):
        model.to_onnx(tmp_path / "absent" / "out.onnx")


def test_a_multiple_of_a_size_may_pass_the_limit_of_sizes():
    text = """g (float[n] x) => (bool[1] small, int32[1] wrapped) { n = Shape(x)  k = Mul(n, factor)
      small = Less(k, limit)  narrow = Cast<to=6>(k)  wrapped = Div(narrow, two) }"""
    model = parse(text, factor=ints(10**9), limit=ints(3 * 10**9), two=np.int32([2]))
    exported_alike(model, [{"x": floats(n)} for n in (0, 2, 3, 5)])


def test_a_long_chain_of_open_slices():
    """Each doubles the expression for the size."""
    chain = " ".join(f"a{i + 1} = Slice(a{i}, one, end)" for i in range(60))
    text = f"g (float[n] a0) => (int64[1] y) {{ {chain} y = Shape(a60) }}"
    model = parse(text, one=ints(1), end=ints(2**63 - 1))
    exported_alike(model, [{"a0": floats(n)} for n in (0, 1, 60, 65)])


def test_a_constant_output_needs_no_node():
    text = """g (float[n,4] x) => (float[4] w, float[4] again, int64[1] width) {
      again = Identity(w)  width = Shape<start=1>(x) }"""
    assert ops(exported_alike(parse(text, w=floats(4)), [{"x": floats(2, 4)}])) == ["Identity"]


def test_an_older_opset_for_a_tensor_of_unknown_rank():
    model = parse(
        "g (float[n,m] x) => (float[] y, int64[?] shape) { y = Squeeze(x)  shape = Shape(y) }"
    )
    exported = exported_alike(model, [{"x": floats(1, 3)}, {"x": floats(2, 3)}], opset=13)
    assert exported.opset_import[0].version == 13
