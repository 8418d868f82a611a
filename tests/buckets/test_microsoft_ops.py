"""ONNX Runtime's own ops along open axes."""

import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.support import floats, ints, parse

HEADER = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>\n'


def codes(*shape, count=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, count, shape).astype(dtype)


def test_the_ops_of_an_optimized_transformer():
    text = """g (int32[b,n] ids, int32[b,n] mask) => (y0, y1, y2, y3, y4, y5, y6, y7, y8) {
        x, ends = com.microsoft.EmbedLayerNormalization(ids, , words, places, , v, v, mask)
        y0 = com.microsoft.Attention<num_heads=2>(x, w, bias, ends)
        y1 = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, bias, mask)
        y2 = com.microsoft.MultiHeadAttention<num_heads=2>(x, y0, y1, bias, mask)
        y3 = com.microsoft.SkipLayerNormalization(x, y0, v, v, v)
        y4 = com.microsoft.MatMulNBits<K=8, N=8, block_size=16>(x, nibbles, v)
        y5 = com.microsoft.DynamicQuantizeMatMul(x, bytes, scale)
        y6 = com.microsoft.RotaryEmbedding<num_heads=2>(x, start, angles, angles)
        y7 = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, y0)
        q, step, zero = DynamicQuantizeLinear(x)
        y8 = com.microsoft.QAttention<num_heads=2>(q, bytes, bias, step, scale, mask, zero) }"""
    model = parse(
        HEADER + text,
        words=floats(5, 8),
        places=floats(10, 8),
        angles=floats(10, 2),
        start=ints(0),
        v=floats(8),
        w=floats(8, 24) / 3,
        bias=floats(24),
        nibbles=codes(8, 1, 8),
        bytes=codes(8, 24, count=128),
        scale=np.float32(0.004),
    )
    feeds = [
        {
            "ids": codes(b, n, count=5, dtype=np.int32),
            "mask": np.int32(np.arange(n) < n - np.arange(b)[:, None]),
        }
        for b, n in ((2, 8), (3, 3), (4, 7), (2, 10))
    ]
    dimensions = agree_in_buckets(model, feeds, {"b": [4], "n": [12]}, terms=4)
    assert [each for each in dimensions if each.reason] == []


def test_an_average_pool_with_its_channels_last():
    text = """g (uint8[1,n,m,4] x) => (y) { y = com.microsoft.QLinearAveragePool
        <kernel_shape=[3,3], pads=[1,1,1,1], channels_last=1>(x, old, zero, new, zero) }"""
    model = parse(HEADER + text, old=np.float32(0.1), new=np.float32(0.0937), zero=np.uint8(3))
    feeds = [{"x": codes(1, n, m, 4)} for n, m in ((3, 5), (4, 4))]
    agree_in_buckets(model, feeds, {"n": [6], "m": [6]})


def test_a_size_that_only_a_reshape_refuses():
    text = """g (float[1,3,32] q, float[1,3,16] k, float[h] sinks) => (y, keys, values) {
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, k, , , last, total, , , , , sinks) }"""
    model = jaxgraph.load(parse(HEADER + text, last=np.int32([2]), total=np.int32(3)))
    feed = {"q": floats(1, 3, 32), "k": floats(1, 3, 16)}
    model.run({**feed, "sinks": floats(2)}, buckets={"h": [4]})
    with pytest.raises(jaxgraph.Error, match="reshape"):
        model.run({**feed, "sinks": floats(3)}, buckets={"h": [4]})
