"""Random models with open dimensions, made of shape arithmetic and of the ops that use it."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.rewrites.random_graphs import Scope
from tests.support import floats, ints, oracle

INPUTS = {"x": ["a", "b", 4], "y": ["b", 4], "z": ["a", None]}
END = 2**63 - 1


def feed_at(a, b, other_b=None, other_a=None, unnamed=None):
    """Axes with one name may differ, as they do in the calls of real models."""
    shapes = {
        "x": (a, b, 4),
        "y": (b if other_b is None else other_b, 4),
        "z": (a if other_a is None else other_a, b if unnamed is None else unnamed),
    }
    return {name: floats(*shape) for name, shape in shapes.items()}


EXAMPLE = feed_at(2, 6)


def size(g, depth=2):
    """A vector of one element."""
    if not depth or g.pick(True, True, False):
        name, shape = tensor(g)
        axis = g.random.randrange(len(shape))
        if g.pick(True, False):
            return g.Gather(g.Shape(name), ints(axis - g.pick(0, len(shape))))
        return g.Slice(g.Shape(name), ints(axis), ints(axis + 1))
    other = g.pick(ints(1), ints(2), ints(3), ints(-2), size(g, depth - 1))
    op = g.one_of("Add", "Sub", "Mul", "Min", "Max", *["Div", "Mod"] * (type(other) is not str))
    return op(size(g, depth - 1), other)


def tensor(g):
    name = g.pick(*list(g.shapes)[-3:], *g.shapes)
    return name, g.shapes[name]


def own_size(g, x, axis):
    return g.Gather(g.Shape(x), ints(axis))


def reshape(g, x, shape):
    sizes = [own_size(g, x, axis) for axis in range(len(shape))]
    match g.pick("merge", "split", "shuffle", "foreign"):
        case "merge" if len(sizes) > 1:
            i = g.random.randrange(len(sizes) - 1)
            sizes[i : i + 2] = [g.Mul(*sizes[i : i + 2])]
        case "split":
            sizes[-1:] = [g.Div(sizes[-1], ints(2)), ints(2)]
        case "shuffle":
            g.random.shuffle(sizes)
        case _:
            sizes[g.random.randrange(len(sizes))] = size(g)
    for special in g.pick([], [-1], [0], [0, -1]):
        sizes[g.random.randrange(len(sizes))] = ints(special)
    allowzero = g.pick(None, None, 1) if g.opset >= 14 else None
    return g.Reshape(x, g.Concat(*sizes, axis=0), allowzero=allowzero)


def cut(g, x, shape):
    def bound(*usual):
        return g.pick(*map(ints, usual), size(g), g.Neg(size(g)))

    axis, step = g.random.randrange(len(shape)), g.pick(1, 1, 1, 2, -1)
    return g.Slice(x, bound(0, 0, 1, -1), bound(END, END, 2, -1, -END), ints(axis), ints(step))


def pad(g, x, shape):
    amounts = [ints(0)] * (2 * len(shape))
    amounts[g.random.randrange(len(amounts))] = g.pick(ints(1), ints(-1), size(g))
    return g.Pad(x, g.Concat(*amounts, axis=0))


def expand(g, x, shape):
    sizes = [g.pick(ints(1), ints(1), size(g, 0)) for _ in range(len(shape) + g.pick(0, 1))]
    return g.Expand(x, g.Concat(*sizes, axis=0))


def count(g, x, shape):
    start, limit = (g.Squeeze(each, ints(0)) for each in (g.pick(ints(0), size(g)), size(g)))
    return g.Cast(g.Range(start, limit, np.int64(g.pick(1, 1, 2, -1))), to=TensorProto.FLOAT)


def branch(g, x, shape):
    def body(name):
        inner = Scope(g.random, g, inputs=())
        inner.shapes, inner.opset = g.shapes, g.opset
        result = inner.Relu(g.pick(cut, pad, reshape)(inner, x, shape))
        taken = Scope(g.random, g, inputs=())
        taken.nodes, taken.opset = [*g.nodes, *inner.nodes], g.opset
        oracle(model_of(taken, [result]), EXAMPLE)  # each branch must be valid
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        return helper.make_graph(inner.nodes, name, [], [output])

    test = g.one_of("Less", "Equal", "Greater")(size(g), g.pick(ints(0), ints(1), size(g)))
    return g.If(test, then_branch=body("then"), else_branch=body("else"))


def convolve(g, x, shape):
    rows = g.Reshape(x, ints(0, 1, -1))
    return g.Conv(rows, floats(2, 1, 3), pads=g.pick([0, 0], [1, 1]), strides=[g.pick(1, 2)])


def join(g, x, shape):
    """The pads are there since ONNX Runtime passes over an empty operand of any shape."""
    other, _ = tensor(g)
    parts = (g.Pad(each, ints(*[0] * len(shape), *[1] * len(shape))) for each in (x, other))
    return g.Concat(*parts, axis=g.pick(0, -1))


def swapped(g, x, shape):
    return g.Transpose(x, perm=g.random.sample(range(len(shape)), len(shape)))


STEPS = (
    *(reshape, reshape, reshape, cut, cut, pad, expand, count, branch, convolve, swapped, join),
    lambda g, x, _: g.one_of("Add", "Mul")(x, tensor(g)[0]),
    lambda g, x, _: g.MatMul(x, swapped(g, *tensor(g))),
    lambda g, x, _: g.Flatten(x, axis=g.pick(0, 1, -1)),
    lambda g, x, _: g.Unsqueeze(x, ints(g.pick(0, 1, -1))),
    lambda g, x, _: g.Squeeze(g.Unsqueeze(x, ints(1))),
    lambda g, x, _: g.Split(x, axis=-1, outputs=2)[1],
    lambda g, x, _: g.ReduceMax(x, axes=[0], keepdims=g.pick(0, 1)),
    lambda g, x, _: g.Cast(g.NonZero(g.Relu(x)), to=TensorProto.FLOAT),
    lambda g, x, _: g.ConstantOfShape(g.Concat(size(g), g.Shape(x), axis=0)),
    lambda g, x, shape: g.Tile(x, g.Concat(size(g, 1), ints(*[1] * len(shape))[1:], axis=0)),
)


def model_of(g, outputs):
    graph = helper.make_graph(
        g.nodes,
        "random",
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in INPUTS.items()],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(np.asarray(x), name) for name, x in g.constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)], ir_version=8)


def random_model(random, steps=5):
    """A step stays only if ONNX Runtime takes it at the example's sizes."""
    g = Scope(random, inputs=(), feed=EXAMPLE)
    g.shapes, g.opset = {name: x.shape for name, x in EXAMPLE.items()}, random.choice([13, 17])
    while len(g.shapes) < len(INPUTS) + steps:
        before = len(g.nodes)
        try:
            name = g.pick(*STEPS)(g, *tensor(g))
            (result,) = oracle(model_of(g, [name]), EXAMPLE).values()
        except Exception:  # ONNX Runtime's errors have no common base
            result = np.zeros(())
        if result.ndim and 0 < result.size < 2000:
            g.shapes[name] = result.shape
        else:
            del g.nodes[before:]
    made = list(g.shapes)[len(INPUTS) :]
    return model_of(g, [*made[-2:], *map(g.Shape, made)])
