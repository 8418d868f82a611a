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
        """g (float[1,64,16,16] x) => (float[1,10] y) {
          [conv1] a = Conv<pads=[1,1,1,1]>(x, w1, b1)   [relu1] b = Relu(a)
          [conv2] c = Conv(b, w2, b2)                   [side] s = Conv(x, w3, b3)
          [join] d = Add(c, s)                          [relu2] e = Relu(d)
          [pool] f = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e)
          [mean] h = GlobalAveragePool(f)               [flat] i = Flatten(h)
          [head] y = Gemm<transB=1>(i, w4, b4)
        }""",
        w1=floats(64, 64, 3, 3),
        w2=floats(64, 64, 1, 1),
        w3=floats(64, 64, 1, 1, seed=1),
        w4=floats(10, 64),
        b1=floats(64, seed=2),
        b2=floats(64),
        b3=floats(64, seed=1),
        b4=floats(10),
    )
    return model, {"x": floats(1, 64, 16, 16)}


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


def int4_decoder(layers=4, width=64):
    """As ONNX Runtime's model builder writes one, with a cache of 8 tokens."""
    rng, lines, weights = np.random.default_rng(0), [], {"gain": 1 + floats(width) / 8}
    angles = np.arange(32)[:, None] / 10.0 ** np.arange(8)
    weights |= {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}

    def project(name, x, y, depth, columns):
        weights[f"{y}_q"] = rng.integers(0, 256, (columns, depth // 32, 16), np.uint8)
        weights[f"{y}_s"] = np.float32(rng.uniform(0.01, 0.04, (columns, depth // 32)))
        settings = f"K={depth}, N={columns}, bits=4, block_size=32, accuracy_level=4"
        return f'["{name}"] {y} = com.microsoft.MatMulNBits<{settings}>({x}, {y}_q, {y}_s)'

    def norm(name, y, total, *summands):
        op = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>"
        return f'["{name}"] {y}, "", "", {total} = {op}({", ".join(summands)}, gain)'

    for i in range(layers):
        at = f"/layers.{i}"
        lines += [
            project(f"{at}/qkv", f"x{i}", f"qkv{i}", width, 2 * width),
            f"""["{at}/attention"] a{i}, nk{i}, nv{i} = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2, do_rotary=1>
                (qkv{i}, "", "", k{i}, v{i}, last, total, cos, sin)""",
            project(f"{at}/out", f"a{i}", f"o{i}", width, width),
            norm(f"{at}/norm", f"n{i}", f"h{i}", f"r{i}", f"o{i}"),
            project(f"{at}/up", f"n{i}", f"u{i}", width, 2 * width),
            f'["{at}/Sigmoid"] s{i} = Sigmoid(u{i})  ["{at}/Mul"] g{i} = Mul(u{i}, s{i})',
            project(f"{at}/down", f"g{i}", f"d{i}", 2 * width, width),
            norm(f"{at}/next_norm", f"x{i + 1}", f"r{i + 1}", f"h{i}", f"d{i}"),
        ]
    lines.append(project("head", f"x{layers}", "logits", width, 256))
    past = [f"{part}{i}" for i in range(layers) for part in "kv"]
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (int64[1,1] ids, int64[1,9] mask, {", ".join(f"float[1,2,8,16] {x}" for x in past)})
            => (float[1,1,256] logits, {", ".join(f"float[1,2,9,16] n{x}" for x in past)})
            <int32 total = {{9}}> {{
        one = Constant<value = int64[1] {{1}}>()  rows = Constant<value_ints = [256, -1]>()
        [count] count = ReduceSum<keepdims=0>(mask, one)
        [less] less = Sub(count, one)  [narrow] last = Cast<to=6>(less)
        table = Reshape(logits_q, rows)
        [embed] r0 = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, logits_s)
        [first_norm] x0 = SimplifiedLayerNormalization<epsilon=1e-5>(r0, gain)
        {" ".join(lines)} }}"""
    feed = {name: floats(1, 2, 8, 16, seed=seed) for seed, name in enumerate(past)}
    return parse(text, **weights), {"ids": np.array([[7]]), "mask": np.ones((1, 9), "i8"), **feed}


def quantized(layers=4, width=64):
    """Layers as ONNX Runtime's dynamic and static quantizers write them, in turn."""
    rng, lines = np.random.default_rng(0), []
    weights = {"scale": np.float32(0.02), "zero": np.int8(0), "middle": np.uint8(128)}
    weights["table"] = rng.integers(-127, 128, (100, width), np.int8)
    for i in range(layers):
        weights[f"w{i}"] = rng.integers(-9, 10, (width, width), np.int8)
        dynamic = [
            f"q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i})",
            f"p{i} = MatMulInteger(q{i}, w{i}, z{i}, zero)",
            f"f{i} = Cast<to=1>(p{i})  t{i} = Mul(s{i}, scale)  y{i} = Mul(f{i}, t{i})",
        ]
        static = [
            f"q{i} = QuantizeLinear(x{i}, scale, middle)",
            f"d{i} = DequantizeLinear(q{i}, scale, middle)",
            f"f{i} = DequantizeLinear(w{i}, scale, zero)  y{i} = MatMul(d{i}, f{i})",
        ]
        lines += [*(static if i % 2 else dynamic), f"x{i + 1} = Tanh(y{i})"]
    text = f"""g (int64[32] ids) => (float[32,{width}] x{layers}) {{
        rows = Gather(table, ids)  x0 = DequantizeLinear(rows, scale, zero)  {" ".join(lines)} }}"""
    return parse(text, **weights), {"ids": np.arange(32)}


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
