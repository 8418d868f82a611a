"""Small float models, with the outliers that make quantization hard."""

import numpy as np

from tests.support import floats, oracle, parse

WIDTH, WORDS = 64, 96


def language_model():
    """A table that is also the head, two products that share their input, and a Gemm."""
    text = f"""g (int64[n] ids) => (float[n,{WORDS}] logits) {{
      [embed] x = Gather(table, ids)  [spread] s = Mul(x, outliers)
      [gate] a = MatMul(s, wa)  [up] b = MatMul(s, wb)  [act] t = Tanh(a)  [join] h = Mul(t, b)
      [down] d = Gemm<alpha=0.5, beta=2.0, transB=1>(h, wd, bias)  [skip] r = Add(d, x)
      [turn] head = Transpose(table)  [head] logits = MatMul(r, head) }}"""
    outliers = np.where(np.arange(WIDTH) % 16 == 3, 30, 1).astype(np.float32)
    weights = {f"w{p}": floats(WIDTH, WIDTH, seed=i) / 8 for i, p in enumerate("abd")}
    weights |= {name: weights[name] / outliers[:, None] for name in ("wa", "wb")}
    mixing = floats(12, WIDTH, seed=5)  # so that the channels are correlated
    table = (floats(WORDS, 12) @ mixing + floats(WORDS, WIDTH) / 2) / 4
    return parse(text, table=table, outliers=outliers, bias=floats(WIDTH) / 8, **weights)


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"ids": rng.integers(WORDS, size=24)} for _ in range(count)]


def conv_net():
    text = """g (float[n,3,h,w] x) => (float[n,10] y) {
      [stem] a = Conv<pads=[1,1,1,1]>(x, k1, b1)  [act] r = Relu(a)
      [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
      [depthwise] d = Conv<pads=[1,1,1,1], group=16>(p, k2)  [point] c = Conv(d, k3, b1)
      [skip] s = Add(c, p)  t = Relu(s)  m = GlobalAveragePool(t)  f = Flatten(m)
      [classes] y = Gemm(f, w, b2) }"""
    kernels = {"k1": floats(16, 3, 3, 3) / 5, "k2": floats(16, 1, 3, 3) / 3}
    others = {"k3": floats(16, 16, 1, 1) / 4, "w": floats(16, 10), "b1": floats(16) / 4}
    return parse(text, b2=floats(10), **kernels, **others)


def images(count, seed=0):
    return [{"x": floats(1, 3, 12, 12, seed=100 * seed + i)} for i in range(count)]


def error_of(exported, model, feeds):
    """In ONNX Runtime."""
    actual, expected = (
        np.concatenate([next(iter(oracle(each, feed).values())).ravel() for feed in feeds])
        for each in (exported, model)
    )
    return np.linalg.norm((actual - expected).astype("f8")) / np.linalg.norm(expected.astype("f8"))
