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


def sentences(rows_may_be_empty=True):
    for batch, length in (1, 1), (3, 5), (0, 4), (2, 0):
        mask = (floats(batch, length) > 0).astype(np.int64)
        mask[:1] = not rows_may_be_empty
        mask[1:, :1] = 1
        yield {"x": floats(batch, length, 16), "mask": mask}
    yield {"x": floats(3, 2, 16), "mask": ints(1, 0)[None]}


def test_an_encoder_in_the_ops_of_onnx_runtime():
    counts = op_counts(exported_alike(encoder(), sentences(), 1e-4, runtime="onnxruntime"))
    assert [counts[op] for op in ("Attention", "SkipLayerNormalization", "BiasGelu")] == [1, 1, 1]
    assert counts["MatMul"] == 2


def test_by_default_an_encoder_keeps_the_patterns_that_runtimes_look_for():
    exported = exported_alike(encoder(), sentences())
    assert op_counts(exported) == op_counts(encoder())


def weight_types(model, name):
    types = {each.name: each.data_type for each in model.graph.initializer}
    node = next(node for node in nodes_of(model) if node.name == name)
    return [onnx.TensorProto.DataType.Name(types[x]) for x in node.input if x in types]


@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
def test_float16(runtime):
    options = {"precision": "float16", "keep_float32": ["out"], "runtime": runtime}
    exported = exported_alike(encoder(), sentences(rows_may_be_empty=False), 3e-2, **options)
    assert (weight_types(exported, "up"), weight_types(exported, "out")) == (["FLOAT16"], ["FLOAT"])
    assert all(np.isfinite(oracle(exported, feed)["y"]).all() for feed in sentences())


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
