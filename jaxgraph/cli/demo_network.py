"""The demo's network: a convolution, attention and an MLP, spelt as an exporter would."""

from __future__ import annotations

import numpy as np
import onnx
import onnx.parser

_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
demo (float[1, 3, 32, 32] image) => (float[1, 10] logits)
<int64[3] tokens = {1, 64, 256}, float scale = {0.125}, float root2 = {1.4142135},
 float one = {1}, float half = {0.5}>
{
  ["stem/Conv"]           features = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, filters)
  ["stem/BatchNorm"]      normal = BatchNormalization(features, gamma, beta, mean, variance)
  ["stem/Relu"]           active = Relu(normal)
  ["stem/Reshape"]        flat = Reshape(active, tokens)
  ["stem/Transpose"]      x = Transpose<perm = [0, 2, 1]>(flat)

  ["attention/query"]     q = MatMul(x, wq)
  ["attention/key"]       k = MatMul(x, wk)
  ["attention/value"]     v = MatMul(x, wv)
  ["attention/Transpose"] kt = Transpose<perm = [0, 2, 1]>(k)
  ["attention/scores"]    scores = MatMul(q, kt)
  ["attention/scale"]     scaled = Mul(scores, scale)
  ["attention/Softmax"]   shares = Softmax(scaled)
  ["attention/mix"]       mixed = MatMul(shares, v)
  ["attention/residual"]  y = Add(x, mixed)

  ["mlp/MatMul"]          hidden = MatMul(y, w1)
  ["mlp/gelu/Div"]        argument = Div(hidden, root2)
  ["mlp/gelu/Erf"]        curve = Erf(argument)
  ["mlp/gelu/Add"]        gate = Add(curve, one)
  ["mlp/gelu/Mul"]        gated = Mul(hidden, gate)
  ["mlp/gelu/Mul_1"]      gelu = Mul(gated, half)

  ["head/Identity"]       kept = Identity(gelu)
  ["head/ReduceMean"]     pooled = ReduceMean<axes = [1], keepdims = 0>(kept)
  ["head/Transpose"]      classes = Transpose(w2)
  ["head/MatMul"]         logits = MatMul(pooled, classes)
}
"""
_WEIGHTS = {
    "filters": (64, 3, 3, 3),
    **dict.fromkeys(("gamma", "beta", "mean", "variance"), (64,)),
    **dict.fromkeys(("wq", "wk", "wv"), (64, 64)),
    "w1": (64, 128),
    "w2": (10, 128),
}


def build() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_TEXT), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        values = rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, 0.125, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f4"), name))
    return model
