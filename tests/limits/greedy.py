"""Tiny models that ask for terabytes. Only for a process whose memory is capped."""

import json
import warnings

import numpy as np
from onnx import helper, numpy_helper

import jaxgraph
from jaxgraph.compiler import examples
from tests.support import Fixed, floats, ints, one_node, parse

N = 2**44  # float32 elements in 64 TiB
SIDE = 2**22
ONE, IMAGE = floats(1), floats(1, 1, 2, 2)
BYTES = np.ones((1, 1, 2, 2), np.uint8)
TEXT = np.array(["a"], object)
COUNT, SHAPE = Fixed(np.int64(N)), Fixed(ints(N))


def graph(text, feed=None, opset=17, **initializers):
    return parse(f"g {text}", opset, **initializers), feed or {}


def sparse(as_attribute):
    values, indices = numpy_helper.from_array(ONE, "node"), numpy_helper.from_array(ints(0))
    tensor = helper.make_sparse_tensor(values, indices, [N])
    if as_attribute:
        return one_node("Constant", sparse_value=tensor)
    model, feed = graph("() => (y) { y = Neg(node) }")
    model.graph.sparse_initializer.append(tensor)
    return model, feed


def loop(trips, row):
    body = "b (i, c) => (c, r) { r = Expand(x, row) }"
    text = f"(float[1] x) => (y) {{ [node] y = Loop(trips, ) <body = {body}> }}"
    return graph(text, {"x": ONE}, trips=np.int64(trips), row=ints(row))


def after_expand(nodes):
    text = f"(float[1] x) => (y) {{ [node] big = Expand(x, shape) {nodes} }}"
    return graph(text, {"x": ONE}, shape=ints(N))


def resize(x, sizes, **attributes):
    return one_node("Resize", x, None, None, Fixed(ints(*sizes)), opset=18, **attributes)


def forest():
    of_nodes = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    leaf = {f"nodes_{each}": [0] for each in of_nodes}
    leaf |= {f"target_{each}": [0] for each in ("treeids", "nodeids", "ids")}
    leaf |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0], "target_weights": [1.0]}
    model, feed = one_node(
        "TreeEnsembleRegressor", floats(1, 1), domain="ai.onnx.ml", n_targets=N, **leaf
    )
    model.opset_import[1].version = 3  # the first with shape inference
    return model, feed


WINDOW = {"kernel_shape": [N, 1], "pads": [N - 1, 0, N - 1, 0]}
GRAMS = {"pool_int64s": [5], "ngram_counts": [0], "min_gram_length": 1, "max_gram_length": 1}
BOXES = floats(1, 4)
MODELS = {
    "ConstantOfShape": one_node("ConstantOfShape", SHAPE),
    "Expand": one_node("Expand", ONE, SHAPE),
    "Expand, then a sum": after_expand("y = ReduceSum(big)"),
    "Tile": one_node("Tile", ONE, SHAPE),
    "Range": one_node("Range", Fixed(np.int64(0)), COUNT, Fixed(np.int64(1))),
    "Pad": one_node("Pad", ONE, Fixed(ints(0, N))),
    "Pad by reflection": one_node("Pad", floats(2), Fixed(ints(0, N)), mode="reflect"),
    "OneHot": one_node("OneHot", ints(0), COUNT, Fixed(floats(2))),
    "Resize": resize(IMAGE, (1, 1, SIDE, SIDE)),
    "Resize along one axis": resize(IMAGE, (1, 1, 2, N), mode="cubic"),
    "HannWindow": one_node("HannWindow", COUNT),
    "DFT": one_node("DFT", floats(1, 2, 1), COUNT),
    "ConvInteger": one_node("ConvInteger", BYTES, BYTES, pads=[2**40, 0, 0, 0]),
    "Conv with a long stride": one_node("Conv", IMAGE, IMAGE, pads=[N] * 4, strides=[N, N]),
    "ConvTranspose": one_node("ConvTranspose", IMAGE, IMAGE, strides=[2, 2], dilations=[N + 1, 1]),
    "AveragePool": one_node("AveragePool", IMAGE, **WINDOW),
    "MaxPool": one_node("MaxPool", IMAGE, **WINDOW),
    "AffineGrid": one_node("AffineGrid", floats(1, 2, 3), Fixed(ints(1, 1, N, 1)), opset=20),
    "RoiAlign": one_node("RoiAlign", IMAGE, BOXES, ints(0), output_height=N),
    "RandomNormal": one_node("RandomNormal", shape=[N]),
    "an empty product": one_node("MatMul", floats(SIDE, 0), floats(0, SIDE)),
    "a sparse initializer": sparse(as_attribute=False),
    "a sparse constant": sparse(as_attribute=True),
    "a loop's scan output": loop(SIDE, SIDE),
    "a constant that decides a shape": graph(
        "(float[1] x) => (y) { [node] t = Tile(one, many) s = ReduceMax(t) y = Reshape(x, s) }",
        {"x": ONE},
        one=ints(1),
        many=ints(N),
    ),
    "a shape that is an input": one_node("Expand", ONE, ints(N)),
    "a length that is an input": one_node("Range", np.int64(0), np.int64(N), np.int64(1)),
    "strings": one_node("Tile", TEXT, SHAPE),
    "a forest": forest(),
    "n-grams": one_node(
        "TfIdfVectorizer", ints(5), mode="TF", max_skip_count=0, ngram_indexes=[N], **GRAMS
    ),
}
DECLARED = parse(f"g (float[{N}] node) => (y) {{ y = Neg(node) }}")
UNROLLED = {
    "SplitToSequence": graph(
        "(float[1] x) => (y) { big = Expand(x, shape) [node] y = SplitToSequence(big) }",
        {"x": ONE},
        shape=ints(2**33),
    ),
    "Scan": graph(
        """(float[1] x) => (y) { big = Expand(x, shape)
            [node] y = Scan(, big) <num_scan_inputs = 1, body = b (a) => (r) { r = Neg(a) }> }""",
        {"x": ONE},
        opset=8,
        shape=ints(2**33, 1),
    ),
}


def diagnose(model, feed):
    raise jaxgraph.Error(model.diagnose(feed).error)


def to_jax(model, feed):
    function, params = model.to_jax()
    function(params, feed)


ROUTES = {
    "run": lambda model, feed: model.run(feed),
    "to_jax": to_jax,
    "dump": lambda model, feed: model.compile(feed).dump(feed),
    "verify": lambda model, feed: model.verify(feed),
    "diagnose": diagnose,
    "to_onnx": lambda model, feed: model.compile(feed).to_onnx(),
}
WITHOUT_DATA = {
    "compile": lambda model, _: model.compile(),
    "diagnose": diagnose,
    "examples": lambda model, _: examples.complete(model._compiler.interface, {}),
}
# Within the limit, but not within the cap.
FITTING = {
    "XLA": one_node("HannWindow", Fixed(np.int64(2**32))),
    "a stage": graph(
        "(float[1] x, int64[1] s) => (y) { w = HannWindow(n) v = Mul(w, x) y = Reshape(v, t) "
        "t = Abs(s) }",
        {"x": ONE, "s": ints(2**32)},
        n=np.int64(2**32),
    ),
    "NumPy": resize(floats(1), (2**32,)),
}

CASES = {
    **{f"bytes: {name}": (*case, ROUTES["run"]) for name, case in MODELS.items()},
    **{f"bytes: Tile by {name}": (*MODELS["Tile"], route) for name, route in ROUTES.items()},
    **{
        f"bytes: a late shape by {name}": (*MODELS["a shape that is an input"], ROUTES[name])
        for name in ("dump", "verify", "diagnose")
    },
    **{f"bytes: an input by {name}": (DECLARED, {}, how) for name, how in WITHOUT_DATA.items()},
    **{f"nodes: {name}": (*case, ROUTES["run"]) for name, case in UNROLLED.items()},
    **{f"memory: {name}": (*case, ROUTES["run"]) for name, case in FITTING.items()},
    **{f"memory: XLA by {name}": (*FITTING["XLA"], ROUTES[name]) for name in ("dump", "verify")},
    "memory: an example": (parse(f"g (float[{2**32}] x) => (x) {{}}"), {}, diagnose),
}


def main():
    warnings.simplefilter("ignore")
    for name, (proto, feed, route) in CASES.items():
        try:
            route(jaxgraph.load(proto), feed)
            outcome = "accepted"
        except jaxgraph.Error as error:
            outcome = str(error)
        print(json.dumps([name, outcome]), flush=True)
