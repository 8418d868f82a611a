"""Random graphs with open dimensions, whose ops change and mix those. x is [b, 4, n, m]."""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import jaxgraph
from tests.buckets.support import assert_same_bits, dimensions_of, poisoned
from tests.rewrites.random_graphs import Scope
from tests.support import assert_same, floats, ints, oracle

EXAMPLES = int(os.environ.get("JAXGRAPH_EXAMPLES", 40))
BUCKETS = {"b": [3], "n": [11], "m": [12]}


def size(g, x, axis):
    return g.Gather(g.Shape(x), ints(axis))


def like(g, x, other):
    """`x` resized to the other's shape."""
    sizes = g.Concat(size(g, x, 0), ints(4), g.Slice(g.Shape(other), ints(2), ints(4)), axis=0)
    return g.Resize(x, "", "", sizes, mode="linear")


def pointwise(g, x):
    return g.pick(g.Tanh, g.Sigmoid, g.Relu, lambda x: g.Add(x, g.weight(4, 1, 1)))(x)


def window(g, x):
    steps = {"strides": [g.pick(1, 2), g.pick(1, 2, 3)]}
    steps |= g.pick({"pads": [g.pick(0, 1) for _ in range(4)]}, {"auto_pad": "SAME_UPPER"})
    if g.pick(True, False):
        return g.one_of("MaxPool", "AveragePool")(x, kernel_shape=[3, 3], **steps)
    return g.Conv(x, g.weight(4, 4, 3, 3), g.weight(4), **steps)


def enlarge(g, x):
    if g.pick(True, False):
        return g.ConvTranspose(x, g.weight(4, 4, 3, 2), strides=[2, g.pick(1, 2)])
    return g.Resize(
        x, "", np.float32([1, 1, g.pick(2, 1.5), 1.25]), mode=g.pick("nearest", "linear")
    )


def normalize(g, x):
    axis = g.pick(0, 2, 3)
    return g.pick(
        lambda: g.Softmax(x, axis=axis),
        lambda: g.Sub(x, g.one_of("ReduceMean", "ReduceMax", "ReduceMin")(x, ints(axis, 1))),
        lambda: g.InstanceNormalization(x, g.weight(4), g.weight(4), epsilon=0.1),
        lambda: g.Tanh(g.CumSum(x, np.array(axis), reverse=g.pick(0, 1))),
    )()


def cut(g, x):
    axis = g.pick(2, 3)
    half = g.Div(size(g, x, axis), ints(2))
    start, end = g.pick(ints(0), ints(1), ints(-3), half), g.pick(ints(99), ints(-1), ints(5))
    if g.pick(True, False, False):
        return g.Slice(x, ints(-1), ints(-99), ints(axis), ints(-g.pick(1, 2)))
    return g.Slice(x, start, end, ints(axis), ints(g.pick(1, 2)))


def lengthen(g, x):
    axis = g.pick(2, 3)
    odd = g.Mod(size(g, x, axis), ints(g.pick(2, 3)))
    amounts = g.Concat(g.pick(odd, ints(1)), g.pick(odd, ints(0)), axis=0)
    return g.pick(
        lambda: g.Pad(x, amounts, "", ints(axis), mode=g.pick("constant", "edge")),
        lambda: g.Concat(x, g.Neg(x), axis=axis),
        lambda: g.Concat(g.ReduceMax(x, ints(axis)), x, axis=axis),
    )()


def regroup(g, x):
    b, n, m = (size(g, x, axis) for axis in (0, 2, 3))
    rows = g.Transpose(g.Reshape(x, ints(0, 4, -1)), perm=[0, 2, 1])
    rows = g.pick(g.Relu, lambda x: g.MatMul(x, g.weight(4, 4)), lambda x: g.Softmax(x, axis=1))(
        rows
    )
    shape = g.Concat(b, ints(4), *g.pick((n, m), (m, n)), axis=0)
    return g.Reshape(g.Transpose(rows, perm=[0, 2, 1]), shape)


def attend(g, x):
    scores = g.Mul(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), 0.125)
    return g.MatMul(g.Softmax(scores), x)


def join(g, x):
    return g.Add(x, like(g, g.pick(*g.tensors), x))


def turn(g, x):
    return g.Transpose(x, perm=[0, 1, 3, 2])


MOTIFS = pointwise, window, window, enlarge, normalize, cut, lengthen, regroup, attend, join, turn


def random_model(rng):
    g = Scope(rng, inputs=("x",))
    for _ in range(rng.randint(3, 6)):
        g.share(g.pick(*MOTIFS)(g, g.tensors[-1]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["b", 4, "n", "m"])
    graph = g.graph([x], [helper.make_empty_tensor_value_info(g.tensors[-1])])
    graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in g.constants.items())
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_padding_changes_no_result_and_no_refusal(seed):
    rng = random.Random(seed)
    model = random_model(rng)
    print(onnx.printer.to_text(model.graph))
    loaded, options = jaxgraph.load(model), {"optimize": bool(seed % 4)}
    for _ in range(4):
        feed = {"x": floats(rng.randint(2, 3), 4, rng.randint(7, 11), rng.randint(7, 12))}
        try:
            with poisoned():
                actual = loaded.run(feed, buckets=BUCKETS, **options)
        except jaxgraph.Error as error:
            with pytest.raises(jaxgraph.Error) as exact:
                jaxgraph.load(model).run(feed)
            assert str(error) == str(exact.value)
            continue
        assert_same_bits(actual, loaded.run(feed, buckets=BUCKETS, **options))
        # ONNX Runtime refuses to resize what a slice has left empty.
        is_empty = not all(each.size for each in actual.values())
        expected = loaded.run(feed, buckets=False) if is_empty else oracle(model, feed)
        assert_same(actual, expected, 1e-4, terms=1)
    assert [x for x in dimensions_of(loaded) if x.reason and "the size" not in x.reason] == []
