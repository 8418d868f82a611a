"""Large weights that are stored by outputs on the CPU."""

import copy
import re
import weakref

import jax
import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph.util import processor
from tests.support import agree, assert_same, floats, ints, one_node, ops, oracle, parse

W = floats(512, 256) / 16
PRODUCT = parse("g (float[N,512] x) => (y) { [product] y = MatMul(x, w) }", w=W)


def product(x_shape, weight):
    x = floats(*x_shape, dtype=weight.dtype, seed=1)
    kind = {"float32": "float", "float64": "double"}[weight.dtype.name]
    model = parse(f"g ({kind}{list(x_shape)} x) => (y) {{ y = MatMul(x, w) }}", w=weight)
    return model, {"x": x}


@pytest.mark.parametrize("rows", [(), (1,), (5,), (64,), (65,), (2, 3), (2, 40), (0,), (2, 0)])
def test_any_number_of_rows(rows):
    assert ops(agree(*product((*rows, 512), W), target="cpu")) == ["streamed_matmul"]


AVX2, ICE_LAKE = {"AVX2": True}, {"AVX512F": True}
ZEN_5 = {**ICE_LAKE, "AVX512BF16": True}
SAPPHIRE_RAPIDS = {**ZEN_5, "AVX512FP16": True}


def on(features, monkeypatch):
    monkeypatch.setattr(processor, "host", lambda: processor.Processor.having(features))


def test_a_zen_5_streams_only_a_large_model(monkeypatch):
    on(ZEN_5, monkeypatch)
    assert ops(agree(*product((8, 512), W), target="cpu")) == ["matmul"]
    program = agree(*product((8, 512), np.tile(W, 128)), target="cpu")
    assert re.search(r"f32\[32768,16\]\S* dot\(", program.hlo())


@pytest.mark.parametrize(
    ("features", "rows", "columns"),
    [(AVX2, 4, 4), (AVX2, 5, 8), (AVX2, 49, 56), (ICE_LAKE, 5, 8), (SAPPHIRE_RAPIDS, 49, 64)],
)
def test_more_than_a_few_rows_fill_whole_vectors(features, rows, columns, monkeypatch):
    on(features, monkeypatch)
    program = agree(*product((rows, 512), W), target="cpu")
    assert re.search(rf"f32\[256,{columns}\]\S* dot\(", program.hlo())


@pytest.mark.parametrize("weight", [W[:, :255], W.astype(np.float64), np.stack([W, -W])])
def test_near_misses_stay_plain_products(weight):
    assert ops(agree(*product((3, 512), weight), target="cpu")) == ["matmul"]


@pytest.mark.parametrize(
    ("nodes", "streamed"),
    [
        ("a = Gather(w, ids) turned = Transpose(w) y = MatMul(a, turned)", 1),
        ("turned = Transpose(w) a = Gather(turned, ids) y = MatMul(a, w)", 1),
        ("a = MatMul(x, w) y = Gemm<transB = 1>(a, w)", 1),
        ("a = Gather(w, ids) b = MatMul(x, w) y = Add(a, b)", 0),
        ("t = Transpose(w) a = Gather(t, ids) b = Slice(a, zero, half, one) y = MatMul(b, t)", 0),
    ],
)
def test_a_tied_weight_is_kept_once(nodes, streamed):
    text = f"g (int64[3] ids, float[3,512] x) => (y) {{ {nodes} }}"
    model = parse(text, w=W, zero=ints(0), one=ints(1), half=ints(256))
    program = agree(model, {"ids": ints(0, 7, 255), "x": floats(3, 512)}, target="cpu")
    assert ops(program).count("streamed_matmul") == streamed
    assert len(program._runner.first.executable.weights) == 1


def test_signatures_share_the_weight_and_its_first_layout_is_freed(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PRODUCT.SerializeToString())
    model = jaxgraph.load(path)
    first_layout = weakref.ref(model._compiler.source.graph.constants["w"].array.base)
    stored = []
    for rows in (2, 200):
        feed = {"x": floats(rows, 512)}
        assert_same(model.run(feed, target="cpu"), oracle(PRODUCT, feed))
        stored += model.compile(feed, target="cpu")._runner.first.executable._device_weights.arrays
    assert stored[0] is stored[1] and first_layout() is None


@pytest.mark.parametrize("is_external", [False, True])
def test_the_model_is_the_same_after_its_weight_has_turned(is_external, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(copy.deepcopy(PRODUCT), path, save_as_external_data=is_external)
    model, feed = jaxgraph.load(path), {"x": floats(2, 512)}
    program, expected = model.compile(feed, target="cpu"), oracle(PRODUCT, feed)
    program.run(feed)
    assert_same(model.run(feed, optimize=False), expected)
    assert_same(oracle(program.to_onnx(), feed), expected)
    np.testing.assert_array_equal(model.to_jax()[1]["w"], W)


def test_the_kernel_with_the_dot_names_the_node():
    program = jaxgraph.load(PRODUCT).compile({"x": (4, 512)}, target="cpu")
    assert {kernel.nodes for kernel in program.kernels() if kernel.flops} == {("product",)}


def test_trainable_weights_are_not_turned_in_every_call():
    fn, params = jaxgraph.load(PRODUCT).to_jax(target="cpu")
    assert "transpose" not in jax.jit(fn).lower(params, {"x": floats(4, 512)}).as_text()


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "is_stored"),
    [
        (6, 1, 512, True),
        (2, 8, 600, True),
        (6, 1, 511, False),
        (2, 1, 512, False),
        (6, 3, 512, False),
    ],
)
def test_few_queries_over_many_keys(heads, queries, keys, is_stored):
    k, v = (floats(1, 2, keys, 16, seed=seed) for seed in (1, 2))
    program = agree(*one_node("Attention", floats(1, heads, queries, 16), k, v, opset=23))
    (node,) = (node for node in program.graph if node.op == "attention")
    assert bool(node.attrs.get("stores_scores")) == is_stored
