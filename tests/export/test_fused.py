"""Fused attention holds for every mask, position and size. Half precision keeps the interface."""

import functools
import itertools

import numpy as np
import onnx
import pytest

import jaxgraph
from tests.export.checks import exported_alike, nodes_of, op_counts
from tests.models import seeded
from tests.state import decoders
from tests.support import assert_same, floats, ints, oracle, parse

# batch, new tokens, past. ONNX Runtime's GroupQueryAttention refuses the last.
STEPS = [(1, 1, 0), (1, 5, 0), (3, 4, 0), (1, 1, 6), (2, 1, 3), (1, 3, 2), (2, 3, 4)]
optimum = functools.cache(lambda: seeded.model("narrow-optimum", scale=0.1))


def steps(model, seed=0):
    """Masks with left padding, holes and rows of nothing, and positions in no order."""
    rng = np.random.default_rng(seed)
    for (batch, new, past), share in itertools.product(STEPS, (1, 0.5)):
        feed = {
            "input_ids": rng.integers(50, size=(batch, new)),
            "attention_mask": (rng.random((batch, past + new)) < share).astype(np.int64),
            "position_ids": rng.integers(200, size=(batch, new)),
        }
        for each in model.graph.input[3:]:
            _, groups, _, size = (dim.dim_value for dim in each.type.tensor_type.shape.dim)
            feed[each.name] = rng.standard_normal((batch, groups, past, size), np.float32)
        yield feed


def test_a_decoder_in_the_ops_of_opset_23():
    counts = op_counts(exported_alike(optimum(), steps(optimum()), 1e-4, opset=23))
    assert [counts[op] for op in ("Attention", "RotaryEmbedding", "RMSNormalization")] == [3, 6, 7]


@pytest.mark.parametrize("opset", [None, 23])
def test_a_decoder_in_the_ops_of_onnx_runtime(opset):
    feeds = [*steps(optimum())]
    feeds.append(feeds[-1] | {"position_ids": feeds[-1]["position_ids"][:1]})
    counts = op_counts(exported_alike(optimum(), feeds, 1e-4, runtime="onnxruntime", opset=opset))
    fused = "GroupQueryAttention", "RotaryEmbedding", "SkipSimplifiedLayerNormalization", "Softmax"
    assert [counts[op] for op in fused] == [3, 6, 6, 0]


def test_for_one_row_group_query_attention_needs_no_alternative():
    feeds = [feed for feed in steps(optimum()) if len(feed["input_ids"]) == 1]
    options = {"runtime": "onnxruntime", "dims": {"batch_size": 1}}
    counts = op_counts(exported_alike(optimum(), feeds, 1e-4, **options))
    assert (counts["GroupQueryAttention"], counts["If"]) == (3, 0)


def test_jaxgraph_reads_those_ops_back():
    exported = jaxgraph.load(jaxgraph.load(optimum()).to_onnx(runtime="onnxruntime"))
    for feed in [*steps(optimum())][-3::2]:
        assert_same(exported.run(feed, buckets=False), oracle(optimum(), feed), 1e-4)


@pytest.mark.parametrize("options", [{"opset": 23}, {"runtime": "onnxruntime"}])
def test_a_finite_mask_still_averages_a_row_that_it_hides_whole(options):
    model = decoders.spelled_out()
    counts = op_counts(exported_alike(model, steps(model), 1e-4, **options))
    assert counts["Attention"] == counts["GroupQueryAttention"] == 0
    assert counts["MultiHeadAttention"] == 3 * ("runtime" in options)


def encoder():
    """One layer as BERT was exported in opset 11."""
    projections = "".join(
        f"""{p} = MatMul(x, w{p})  {p}b = Add(bias, {p})  {p}s = Reshape({p}b, split)
        {p}t = Transpose<perm={perm}>({p}s) """
        for p, perm in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    text = f"""g (float[b,s,16] x, int64[b,s] mask) => (float[b,s,16] y) {{
      m1 = Unsqueeze<axes=[1]>(mask)  m2 = Unsqueeze<axes=[2]>(m1)  m3 = Cast<to=1>(m2)
      m4 = Sub(one, m3)  added = Mul(m4, lowest)  {projections}
      [scores] products = MatMul(qt, kt)  scaled = Div(products, two)  masked = Add(scaled, added)
      p = Softmax<axis=3>(masked)  a = MatMul(p, vt)  at = Transpose<perm=[0,2,1,3]>(a)
      am = Reshape(at, merge)  [out] o = MatMul(am, wo)  ob = Add(bias, o)  sum = Add(ob, x)
      m = ReduceMean<axes=[-1]>(sum)  d = Sub(sum, m)  sq = Pow(d, two)
      var = ReduceMean<axes=[-1]>(sq)
      e = Add(var, tiny)  r = Sqrt(e)  n = Div(d, r)  g = Mul(n, gain)  h = Add(g, bias)
      [up] u = MatMul(h, wu)  ub = Add(bias, u)
      z = Div(ub, root)  f = Erf(z)  f1 = Add(f, one)  t = Mul(ub, f1)  y = Mul(t, half) }}"""
    numbers = {"one": 1, "two": 2, "tiny": 1e-12, "root": 2**0.5, "half": 0.5, "lowest": -3.4e38}
    constants = {name: np.float32(x) for name, x in numbers.items()}
    constants |= {f"w{p}": floats(16, 16, seed=i) / 4 for i, p in enumerate("qkvou")}
    constants |= {"bias": floats(16), "gain": floats(16, seed=1)}
    return parse(text, 11, split=ints(0, 0, 4, 4), merge=ints(0, 0, 16), **constants)


def sentences():
    for batch, length in (1, 1), (3, 5), (0, 4), (2, 0):
        mask = (floats(batch, length) > 0).astype(np.int64)
        mask[:1] = 0
        mask[1:, :1] = 1
        yield {"x": floats(batch, length, 16), "mask": mask}
    yield {"x": floats(3, 2, 16), "mask": ints(1, 0)[None]}


def test_an_encoder_in_the_ops_of_onnx_runtime():
    counts = op_counts(exported_alike(encoder(), sentences(), 1e-4, runtime="onnxruntime"))
    assert [counts[op] for op in ("Attention", "SkipLayerNormalization", "BiasGelu")] == [1, 1, 1]
    assert counts["MatMul"] == 2


def test_a_quantized_encoder_gives_its_biases_to_the_attention():
    small = jaxgraph.load(encoder()).quantize("int8", "int8")
    fused, standard = small.to_onnx(runtime="onnxruntime"), small.to_onnx()
    (attention,) = (node for node in fused.graph.node if node.op_type == "MultiHeadAttention")
    assert attention.input[3] and "SkipLayerNormalization" not in op_counts(fused)
    for feed in (feed for feed in sentences() if feed["x"].size):
        assert_same(oracle(fused, feed), oracle(standard, feed), 1e-4)
        assert_same(jaxgraph.load(fused).run(feed), oracle(standard, feed), 1e-4)


def test_by_default_an_encoder_keeps_the_patterns_that_runtimes_look_for():
    exported = exported_alike(encoder(), sentences())
    assert op_counts(exported) == op_counts(encoder())


def attention_with(inputs, masking, join="keys = Identity(kt)  values = Identity(vt)"):
    """`masking` makes `masked` of `scores`."""
    projections = "".join(
        f"""{p} = MatMul(x, w{p})  {p}s = Reshape({p}, split)
        {p}t = Transpose<perm=[0,2,1,3]>({p}s) """
        for p in "qkv"
    )
    text = f"""g (float[b,s,16] x, {inputs}) => (float[b,s,16] y) {{ {projections} {join}
      turned = Transpose<perm=[0,1,3,2]>(keys)  scores = MatMul(qt, turned)  {masking}
      p = Softmax<axis=3>(masked)  a = MatMul(p, values)  at = Transpose<perm=[0,2,1,3]>(a)
      y = Reshape(at, merge) }}"""
    numbers = {"lowest": np.finfo("f").min, "low": -1e4, "never": -np.inf, "nothing": 0}
    constants = {name: np.float32(x) for name, x in numbers.items()}
    constants |= {f"w{p}": floats(16, 16, seed=i) / 8 for i, p in enumerate("qkv")}
    constants |= {name: np.int64(i) for i, name in enumerate(("zero", "one", "two"))}
    shapes = {"split": ints(0, 0, 2, 8), "merge": ints(0, 0, -1), "middle": ints(1, 2)}
    return parse(text, last=ints(1), **shapes, **constants)


def overwriting(fill):
    """As DistilBERT masks."""
    masking = f"""padding = Equal(mask, zero)  row = Unsqueeze(padding, middle)
      shape = Shape(scores)  all = Expand(row, shape)  masked = Where(all, {fill}, scores)"""
    return attention_with("int64[b,s] mask", masking)


def filled_sentences():
    return [feed for feed in sentences() if feed["x"].size]


@pytest.mark.parametrize(("fill", "count"), [("lowest", 1), ("low", 0)])
def test_a_where_is_fused_if_its_fill_absorbs_the_scores(fill, count):
    exported = exported_alike(overwriting(fill), filled_sentences(), 1e-4, runtime="onnxruntime")
    assert op_counts(exported)["Attention"] == count


def test_in_float16_a_row_that_is_hidden_whole_is_still_averaged():
    options = {"runtime": "onnxruntime", "precision": "float16"}
    exported = exported_alike(overwriting("lowest"), filled_sentences(), 3e-2, **options)
    assert op_counts(exported)["MultiHeadAttention"] == 1


def test_a_mask_that_reads_the_cache_does_not_wait_for_the_op_that_appends_to_it():
    join = "keys = Concat<axis=2>(pk, kt)  values = Concat<axis=2>(pv, vt)"
    masking = """old = Shape(pk)  new = Shape(keys)  past = Gather(old, two)  end = Gather(new, two)
      columns = Range(zero, end, one)  queries = Range(past, end, one)
      rows = Unsqueeze(queries, last)  earlier = LessOrEqual(columns, rows)
      peak = ReduceMax<keepdims=0>(keys)  sane = Greater(peak, low)  seen = And(earlier, sane)
      bias = Where(seen, nothing, never)  masked = Add(scores, bias)"""
    model = attention_with("float[b,2,t,8] pk, float[b,2,t,8] pv", masking, join)
    feed = {"x": floats(1, 2, 16), "pk": floats(1, 2, 3, 8), "pv": floats(1, 2, 3, 8, seed=1)}
    exported = exported_alike(model, [feed], 1e-4, runtime="onnxruntime")
    assert op_counts(exported)["Softmax"] == 0


def weight_types(model, name):
    types = {each.name: each.data_type for each in model.graph.initializer}
    node = next(node for node in nodes_of(model) if node.name == name)
    return [onnx.TensorProto.DataType.Name(types[x]) for x in node.input if x in types]


@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
def test_float16(runtime):
    options = {"precision": "float16", "keep_float32": ["out"], "runtime": runtime}
    exported = exported_alike(encoder(), sentences(), 3e-2, **options)
    assert (weight_types(exported, "up"), weight_types(exported, "out")) == (["FLOAT16"], ["FLOAT"])


def test_bfloat16():
    """ONNX Runtime has few kernels for it."""
    exported = jaxgraph.load(encoder()).to_onnx(precision="bfloat16", opset=13)
    onnx.checker.check_model(exported, full_check=True)
    assert weight_types(exported, "up") == ["BFLOAT16"]
    feed = [*sentences()][1]
    assert_same(jaxgraph.load(exported).run(feed), oracle(encoder(), feed), 0.1, terms=1)


@pytest.mark.parametrize("factor", [1e5, 1e-7])
def test_a_weight_beyond_the_range_stays_float32(factor):
    text = """g (float[n,8] x) => (float[n,8] y) {
      [small] a = MatMul(x, v)  t = Transpose(w)  [beyond] y = MatMul(a, t) }"""
    model = parse(text, v=floats(8, 8), w=floats(8, 8, seed=1) * np.float32(factor))
    exported = exported_alike(model, [{"x": floats(3, 8)}], 1e-2, precision="float16")
    assert weight_types(exported, "small") == ["FLOAT16"]
    assert weight_types(exported, "beyond") == ["FLOAT"]


def test_angles_keep_their_digits():
    feed = next(steps(optimum())) | {"position_ids": ints(4001)[None]}
    exported = exported_alike(optimum(), [feed], 2e-2, precision="float16")
    assert exported.ByteSize() < 0.52 * optimum().ByteSize()
