"""Random ONNX models, made of what the rules look for and of near misses.

A motif maps tensors of one shape to another of that shape, so any two compose. Three axes have the
same extent, so an op along the wrong axis is still a valid one.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support import floats, ints

N = 4
BROADCASTING = [(), (1,), (N,), (N, 1), (N, 1, 1), (1, N, 1, 1)]


def feed_of(batch):
    return {
        "x": floats(batch, N, N, N, seed=1),
        "y": floats(batch, N, N, N, seed=2),
        "row": floats(N, seed=3),
        "yes": np.array(True),
        "no": np.array(False),
        "never": np.array(0),
        "twice": np.array(2),
    }


FEED = feed_of(batch=2)


def typed(name, example):
    element = helper.np_dtype_to_tensor_dtype(example.dtype)
    return helper.make_tensor_value_info(name, element, example.shape)


class Scope:
    """A graph or a subgraph. `g.Add(a, b)` adds a node, and `g.share` offers it to later motifs."""

    def __init__(self, random, outer=None, inputs=("x", "y"), feed=FEED):
        self.random, self.pick, self.nodes = random, lambda *options: random.choice(options), []
        self.ids, self.constants = (outer.ids, outer.constants) if outer else ([], {})
        self.tensors = [*(outer.tensors if outer else ()), *inputs]
        self.depth = outer.depth + 1 if outer else 0
        self.example = outer.example if outer else feed["x"]
        self.shape = self.example.shape

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            self.ids.append(id := f"{op_type}_{len(self.ids)}")
            names = [f"{id}:{i}" for i in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op_type, inputs, names, id, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def one_of(self, *op_types):
        return getattr(self, self.pick(*op_types))

    def constant(self, content):
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.float32(content) if type(content) in (int, float) else content
        return name

    def weight(self, *shape):
        """A constant, and now and then one that is in use already."""
        floating = {name: x for name, x in self.constants.items() if x.dtype == np.float32}
        alike = [name for name, x in floating.items() if shape and x.shape == shape]
        if alike and self.pick(False, False, False, True):
            return self.pick(*alike)
        return self.constant(floats(*shape, seed=len(self.constants)) * np.float32(0.4))

    def operand(self):
        return self.weight(*self.pick(*BROADCASTING, (self.shape[0], 1, 1, 1), self.shape))

    def share(self, tensor):
        self.tensors.append(tensor)
        return tensor

    def grow(self, steps):
        for _ in range(steps):
            x = self.pick(self.tensors[-1], self.pick(*self.tensors))
            self.share(self.pick(*MOTIFS, *(CONTROL if self.depth < 2 else ()))(self, x))
        return self.tensors[-1]

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, f"graph_{len(self.ids)}", inputs, outputs)


def unary(g, x):
    ops = g.pick(["Neg"], ["Relu"], ["Abs"], ["Neg", "Relu", "Abs", "Tanh", "Identity", "Sigmoid"])
    return g.one_of(*ops)(g.share(g.one_of(*ops)(x)))


def binary(g, x):
    other = g.pick(
        lambda: g.pick(*g.tensors),
        lambda: g.share(g.Neg(g.pick(*g.tensors))),
        lambda: g.share(g.Expand(g.pick("row", g.operand()), ints(*g.shape))),
        lambda: g.pick(0, 1, x),
        g.operand,
    )()
    return g.one_of("Add", "Sub", "Mul", "Max", "Min")(*g.pick((x, other), (other, x)))


def negated(g, x):
    return g.one_of("Add", "Sub")(*g.pick((x, g.share(g.Neg("y"))), (g.share(g.Neg(x)), "y")))


def power(g, x):
    return g.pick(g.Div, g.Pow)(g.Tanh(x), g.pick(1, 2, 3, 4))


def select(g, x):
    compared = g.Less("x", "y")
    masks = np.array(True), np.zeros((N, 1), bool), np.arange(N) < 2, compared, g.Not(compared)
    return g.Add(g.Where(g.pick(*masks), g.pick(x, "row"), g.share(g.Tanh(x))), "y")


def casts(g, x):
    # A step function would magnify a difference in rounding, so it reads a graph input.
    y = g.Mul("x", 50)
    types = "DOUBLE", "FLOAT", "FLOAT16", "INT64", "INT32", "INT16", "BOOL"
    y = g.Cast(y, to=getattr(TensorProto, g.pick(*types)))
    y = g.Cast(g.Cast(y, to=getattr(TensorProto, g.pick(*types))), to=TensorProto.FLOAT)
    return g.Add(x, g.Div(y, 64))


def moves(g, x):
    perms = (0, 1, 3, 2), (0, 3, 1, 2), (0, 2, 3, 1), (0, 1, 2, 3)
    if g.pick(True, False):
        return g.Transpose(g.share(g.Transpose(x, perm=g.pick(*perms))), perm=g.pick(*perms))
    return g.Reshape(g.Reshape(x, g.pick(ints(-1), ints(N, 2, -1))), ints(*g.shape))


def slices(g, x):
    axis = g.pick(1, 2, 3)
    y = g.Concat(x, g.share(g.Tanh(x)), g.pick(*g.tensors), axis=axis)
    start, step = g.pick((0, 1), (N, 1), (1, 1), (1, 2))
    if g.pick(True, False):
        y, start = g.Slice(y, ints(start), ints(99), ints(axis)), 0
    return g.Slice(y, ints(start), ints(start + N * step), ints(axis), ints(step))


def parts(g, x):
    axis = g.pick(1, 2, 3)
    if g.pick(True, False):
        pieces = g.Split(x, g.pick(ints(2, 2), ints(0, 4), ints(1, 3)), axis=axis, outputs=2)
        return g.Concat(*g.pick(pieces, pieces[::-1]), axis=axis)
    joined = g.Concat(x, g.Relu("y"), axis=axis)
    return g.pick(*g.Split(joined, ints(N, N), axis=axis, outputs=2))


def scaled(g, x):
    op, factor = g.pick(("Mul", g.operand()), ("Mul", 0.3), ("Div", 3), ("Add", g.operand()))
    return g.share(getattr(g, op)(x, factor)) if g.pick(True, False) else x


def dots(g, x):
    x, has_bias = scaled(g, x), g.pick(True, False)
    for _ in range(g.pick(1, 2, 3, 4)):
        weight = g.weight(N, N)
        y = g.share(g.MatMul(x, g.pick(weight, weight, g.Transpose(weight))))
        if has_bias:
            y = g.share(g.Add(y, g.pick(g.weight(N), g.weight(N), g.operand())))
        y = g.Add(scaled(g, y), g.pick(*g.tensors))
        g.share(y)
    return y


def transposed_dot(g, x):
    def turned(tensor):
        return g.share(g.Transpose(tensor, perm=g.pick((0, 1, 3, 2), (0, 2, 1, 3))))

    other = g.Tanh(g.pick(*g.tensors))
    return g.MatMul(*g.pick((turned(x), other), (x, turned(other)), (turned(x), turned(other))))


def windows(g, x):
    pads = g.pick((1, 1, 1, 1), (0, 2, 2, 0), (0, 0, 0, 0), (1, 0, 0, 1))
    own = [2 - pads[0] - pads[2], 0, 0, 2 - pads[1] - pads[3]]  # restores the shape
    x = g.pick(x, g.share(g.Relu(x)), scaled(g, x))
    if any(pads):
        amounts, mode = (
            ints(0, 0, *pads[:2], 0, 0, *pads[2:]),
            g.pick("constant", "constant", "edge"),
        )
        x = g.Pad(x, amounts, g.pick(0, 0, 1), mode=mode)
    op = g.pick("Conv", "Conv", "Conv", "MaxPool", "AveragePool")
    if op != "Conv":
        counting = {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
        return getattr(g, op)(x, kernel_shape=[3, 3], pads=own, **counting)
    groups = g.pick(1, 2, N)
    weights = g.weight(N, N // groups, 3, 3), *g.pick([], [g.weight(N)])
    return scaled(g, g.share(g.Conv(x, *weights, pads=own, group=groups)))


def conv_with_norm(g, x):
    y = g.share(g.Conv(scaled(g, x), g.weight(N, N, 1, 1)))
    y = scaled(g, g.one_of("Add", "Sub")(y, g.weight(N, 1, 1)) if g.pick(True, False) else y)
    return g.BatchNormalization(y, *(g.weight(N) for _ in range(3)), floats(N) ** 2 + 1)


def normalized(g, x):
    axes = [g.pick(1, 3)]
    centred = g.share(g.Sub(x, g.ReduceMean(x, axes=axes)))
    variance = g.ReduceMean(g.Pow(centred, 2), axes=g.pick(axes, axes, [2]))
    y = g.share(g.Div(centred, g.Sqrt(g.Add(variance, 0.25))))
    return g.Add(g.share(g.Mul(y, g.operand())), g.operand())


def root_mean_square(g, x):
    mean = g.ReduceMean(g.Pow(x, 2), axes=[g.pick(1, 3, 3)])
    return g.Mul(g.share(g.Div(x, g.Sqrt(g.Add(mean, 0.25)))), g.operand())


def activation(g, x):
    if g.pick(True, False):
        return g.Mul(x, g.share(g.Sigmoid(g.pick(x, g.Mul(x, 1.702), "y"))))
    gate = g.Add(g.share(g.Erf(g.Div(x, g.pick(2**0.5, 2**0.5, 1.5)))), 1)
    return g.Mul(g.Mul(x, gate), 0.5)


def attention(g, x):
    key = g.Transpose(g.Tanh(g.pick(*g.tensors)), perm=(0, 1, 3, 2))
    scores = scaled(g, scaled(g, g.share(g.MatMul(g.Tanh(x), key))))
    return g.MatMul(g.share(g.Softmax(scores, axis=g.pick(3, 3, 2))), g.pick(*g.tensors))


def quantized(g, x):
    dtype = g.pick(np.int8, np.uint8)
    grid = 0.03125, dtype(g.pick(0, 100))
    y = g.share(g.DequantizeLinear(g.QuantizeLinear("x", *grid), *grid))
    if g.pick(False, True):
        grid = g.pick(grid, grid, (0.0625, dtype(3)))
        y = g.DequantizeLinear(g.QuantizeLinear(y, *grid), *grid)
    op, shape = g.pick((g.MatMul, (N, N)), (g.Conv, (N, N, 1, 1)))
    steps = (np.abs(floats(*shape)) * 30).astype(g.pick(np.int8, np.uint8))
    each = np.linspace(0.002, 0.01, N, dtype=np.float32), np.arange(N, dtype=steps.dtype)
    parameters = g.pick(each, (0.01, steps.dtype.type(7)))
    return g.Add(x, op(y, g.DequantizeLinear(steps, *parameters, axis=g.pick(0, 1))))


def branches(g, x):
    def branch():
        inner = Scope(g.random, g, [x])
        return inner.graph([], [typed(inner.Identity(inner.grow(g.pick(1, 2))), g.example)])

    condition = g.pick("yes", "no", np.array(True))
    return g.If(condition, then_branch=branch(), else_branch=branch())


def loop(g, x):
    counter, running, state = (f"{role}_{len(g.ids)}_{g.depth}" for role in "irs")
    inner = Scope(g.random, g, [])
    invariant = inner.grow(1)
    inner.share(state)
    step = inner.Tanh(inner.Add(inner.grow(g.pick(0, 1)), invariant))
    inputs = [typed(counter, FEED["twice"]), typed(running, FEED["yes"]), typed(state, g.example)]
    outputs = [typed(inner.Identity(running), FEED["yes"]), typed(step, g.example)]
    count = g.pick("twice", "never", np.array(2), np.array(0))
    return g.Loop(count, np.array(True), x, body=inner.graph(inputs, outputs))


MOTIFS = (
    *(unary, binary, negated, power, select, casts, moves, slices, parts, dots, dots),
    *(transposed_dot, windows, windows, conv_with_norm, normalized, root_mean_square),
    *(activation, attention, quantized),
)
CONTROL = (branches, loop, loop)


def random_model(random, feed=FEED):
    """A model that takes the feed, and the names of all of its nodes."""
    g = Scope(random, feed=feed)
    outputs = [g.grow(random.randint(1, 6))]
    outputs += [g.pick(*g.tensors[2:]) for _ in range(g.pick(0, 1, 3))]
    inputs = [typed(name, array) for name, array in feed.items()]
    graph = g.graph(inputs, [typed(name, g.example) for name in dict.fromkeys(outputs)])
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in g.constants.items()
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), g.ids
