"""Small networks with the structures that XLA merges, splits and renames."""

import functools

import numpy as np
import pytest

import jaxgraph
from jaxgraph.cli import demo_network
from tests.support import floats, ints, parse

TARGETS = ["cpu", pytest.param("h100", marks=pytest.mark.gpu_compiler)]


def demo():
    return demo_network.build(), {"image": floats(1, 3, 32, 32)}


def residual():
    model = parse(
        """g (float[1,32,16,16] x) => (float[1,10] y) {
          [conv1] a = Conv<pads=[1,1,1,1]>(x, w1, b1)   [relu1] b = Relu(a)
          [conv2] c = Conv(b, w2, b2)                   [side] s = Conv(x, w3, b3)
          [join] d = Add(c, s)                          [relu2] e = Relu(d)
          [pool] f = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e)
          [mean] h = GlobalAveragePool(f)               [flat] i = Flatten(h)
          [head] y = Gemm<transB=1>(i, w4, b4)
        }""",
        w1=floats(32, 32, 3, 3),
        w2=floats(64, 32, 1, 1),
        w3=floats(64, 32, 1, 1, seed=1),
        w4=floats(10, 64),
        b1=floats(32),
        b2=floats(64),
        b3=floats(64, seed=1),
        b4=floats(10),
    )
    return model, {"x": floats(1, 32, 16, 16)}


def transformer(layers=2, width=256):
    lines, weights = [], {}
    for i in range(layers):
        at = f"/layer.{i}"
        for j, role in enumerate(("query", "key", "value")):
            order = "0,2,3,1" if role == "key" else "0,2,1,3"
            weights[f"w{role}{i}"] = floats(width, width, seed=3 * i + j) / 16
            weights[f"b{role}{i}"] = floats(width, seed=3 * i + j)
            lines += [
                f'["{at}/attention/{role}/MatMul"] {role}{i} = MatMul(x{i}, w{role}{i})',
                f'["{at}/attention/{role}/Add"] {role}b{i} = Add({role}{i}, b{role}{i})',
                f'["{at}/attention/{role}/Reshape"] {role}r{i} = Reshape({role}b{i}, heads)',
                f'["{at}/attention/{role}/T"] {role}t{i} = Transpose<perm=[{order}]>({role}r{i})',
            ]
        weights[f"wout{i}"] = floats(width, width, seed=100 + i) / 16
        weights[f"gain{i}"] = floats(width, seed=100 + i)
        lines += [
            f'["{at}/attention/Mask"] mask{i} = Where(keep, zero, low)',
            f'["{at}/attention/MatMul"] s{i} = MatMul(queryt{i}, keyt{i})',
            f'["{at}/attention/Add"] sm{i} = Add(s{i}, mask{i})',
            f'["{at}/attention/Softmax"] p{i} = Softmax(sm{i})',
            f'["{at}/attention/MatMul_1"] c{i} = MatMul(p{i}, valuet{i})',
            f'["{at}/attention/Transpose"] ct{i} = Transpose<perm=[0,2,1,3]>(c{i})',
            f'["{at}/attention/Reshape"] cr{i} = Reshape(ct{i}, joined)',
            f'["{at}/output/MatMul"] o{i} = MatMul(cr{i}, wout{i})',
            f'["{at}/output/Add"] r{i} = Add(o{i}, x{i})',
            f'["{at}/output/Norm"] x{i + 1} = LayerNormalization(r{i}, gain{i})',
        ]
    header = f"g (float[1,64,{width}] x0, bool[64] keep) => (float[1,64,{width}] x{layers})"
    constants = {"zero": np.float32(0), "low": np.float32(-1e4)}
    constants |= {"heads": ints(1, 64, 4, -1), "joined": ints(1, 64, -1)}
    model = parse(header + "{" + "\n".join(lines) + "}", **weights, **constants)
    return model, {"x0": floats(1, 64, width), "keep": np.arange(64) < 50}


def looping():
    model = parse(
        """g (float[64,64] x, bool go, int64 n) => (float[64,64] z) {
          [loop] y = Loop(n, go, x) <body = b (int64 i, bool c, float[64,64] a)
              => (bool again, float[64,64] next) {
            [keep] again = Identity(c)  [step] t = MatMul(a, w)  [squash] next = Tanh(t)
          }>
          [choice] z = If(go) <
            then_branch = t () => (float[64,64] u) { [soft] u = Softmax(y) },
            else_branch = e () => (float[64,64] v) { [negate] v = Neg(y) }>
        }""",
        w=floats(64, 64) / 8,
    )
    return model, {"x": floats(64, 64), "go": np.array(True), "n": np.array(20)}


def staged():
    model = parse(
        """g (float[6,4] x, int64[2] half) => (float[?,?] y) {
          [before] t = Tanh(x)  [double] shape = Add(half, half)
          [reshape] r = Reshape(t, shape)  [after] y = Softmax(r)
        }"""
    )
    return model, {"x": floats(6, 4), "half": ints(1, 6)}


@functools.cache
def compiled(network, target="cpu", optimize=True):
    model, feed = network()
    return jaxgraph.load(model).compile(feed, target=target, optimize=optimize)
