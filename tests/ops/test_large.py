"""Ops on every element type, beside reductions, at a size where XLA's library fusions start.

All cases of one type share a model. ONNX Runtime lacks kernels for many types, so it computes in a
wider one, and NumPy narrows the result. For a long search, set JAXGRAPH_EXAMPLES.
"""

import os
import random

import jax.numpy as jnp
import numpy as np
import onnx.defs
import pytest
from onnx import TensorProto, helper

import jaxgraph
from tests.support import Fixed, assert_same, every_way, ints, one_node, oracle

EXAMPLES = int(os.environ.get("JAXGRAPH_EXAMPLES", 0))
SIZE = 4096  # the fewest elements that XLA hands to YNNPACK
OPSET = 22

INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
FLOATS = [np.dtype(each) for each in (np.float16, jnp.bfloat16, np.float32, np.float64)]
TYPES = [*INTEGERS, *FLOATS]
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 41, 88.5, -80]

UNARY = [
    *("Abs", "Neg", "Sign", "Relu", "Floor", "Ceil", "Round", "Sqrt", "Reciprocal", "Exp", "Log"),
    *("Sin", "Cos", "Tanh", "Erf", "Sigmoid", "HardSigmoid", "LeakyRelu", "BitwiseNot"),
]
BINARY = ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "BitwiseXor"]
ALONG_ROWS = {
    **{f"Reduce{name}": [ints(1)] for name in ("Sum", "Mean", "Max", "Min", "L1", "SumSquare")},
    "CumSum": [np.array(1)],
    "TopK": [ints(3)],
    "Softmax": [],
    "LogSoftmax": [],
    "ArgMax": [],
}
EXTREMES = [("ReduceMax", np.max), ("ReduceMin", np.min)]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def allows(op, dtype):
    allowed = onnx.defs.get_schema(op, OPSET).type_constraints[0].allowed_type_strs
    return f"tensor({TensorProto.DataType.Name(code(dtype)).lower()})" in allowed


def sample(dtype, seed, largest=2**31 - 1):
    """Integers over their whole range but 0 and -1, which trap as divisors."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        x = rng.standard_normal(SIZE) * 4
        return np.where(rng.random(SIZE) < 0.2, rng.choice(SPECIAL, SIZE), x).astype(dtype)
    limits = np.iinfo(dtype)
    x = rng.integers(max(limits.min, -largest), min(limits.max, largest), SIZE, endpoint=True)
    return np.where((x == 0) | (x == -1), 3, x).astype(dtype)


def expect(op, *operands, constants=(), **attributes):
    dtype = operands[0].dtype
    wide = np.int64 if dtype in INTEGERS else np.float32
    if dtype == np.float64 and op not in ("Erf", "HardSigmoid", "LeakyRelu"):
        wide = np.float64
    if op == "Relu" and dtype in INTEGERS:
        wide = np.int32
    inputs = [x.astype(wide) for x in operands] + [Fixed(x) for x in constants]
    outputs = 2 if op == "TopK" else 1
    y = oracle(*one_node(op, *inputs, opset=OPSET, outputs=outputs, **attributes))["out0"]
    with np.errstate(over="ignore"):
        return y if op == "ArgMax" else y.astype(dtype)


class Cases:
    """Each case has inputs of its own, since XLA fuses only what has one user."""

    def __init__(self):
        self.nodes, self.feed, self.expected = [], {}, {}

    def node(self, op, *inputs, **attributes):
        name = f"{op}_{len(self.nodes)}"
        outputs = [name, f"{name}_at"] if op == "TopK" else [name]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return name

    def constant(self, array):
        return self.node("Constant", value=onnx.numpy_helper.from_array(array))

    def input(self, array, copies=0):
        """With that many more axes, along which each element stands twice."""
        for _ in range(copies):
            array = np.stack([array, array], -1)
        self.feed[name := f"input_{len(self.feed)}"] = array
        return name

    def reduced(self, x, dtype):
        """The maximum of two copies, which is the value itself."""
        if not allows("ReduceMax", dtype):
            wide = self.reduced(self.node("Cast", x, to=TensorProto.FLOAT), np.float32)
            return self.node("Cast", wide, to=code(dtype))
        return self.node("ReduceMax", x, self.constant(ints(-1)), keepdims=0)

    def between_reductions(self, expected, op, x, *others, **attributes):
        first = self.reduced(self.input(x, copies=2), x.dtype)
        y = self.node(op, first, *(self.input(each, copies=1) for each in others), **attributes)
        self.expected[f"{op} {attributes or ''}"] = self.reduced(y, expected.dtype), expected

    def check(self, is_embedded_too):
        inputs = [
            helper.make_tensor_value_info(k, code(x.dtype), x.shape) for k, x in self.feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(k) for k, _ in self.expected.values()]
        graph = helper.make_graph(self.nodes, "cases", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        if is_embedded_too or EXAMPLES:
            results = every_way(model, self.feed)
        else:
            results = [jaxgraph.load(model).run(self.feed, strict=True)]
        wrong = []
        for way, outputs in enumerate(results):
            for case, (name, expected) in self.expected.items():
                try:
                    compare(outputs[name], expected)
                except AssertionError as error:
                    wrong.append(f"{case}, way {way}: {error}")
        assert not wrong, "\n".join(wrong)


def compare(actual, expected):
    assert actual.dtype == expected.dtype
    if expected.dtype in INTEGERS:
        assert_same(actual, expected)
    else:
        tolerance = max(2 * float(jnp.finfo(expected.dtype).eps), 1e-5)
        assert_same(actual.astype(np.float64), expected.astype(np.float64), tolerance)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_ops(dtype):
    cases, x, y = Cases(), sample(dtype, 1), sample(dtype, 2)
    for op in UNARY + BINARY:
        if allows(op, dtype):
            operands = (x, y) if op in BINARY else (x,)
            attributes = {"fmod": 1} if op == "Mod" and dtype in FLOATS else {}
            cases.between_reductions(
                expect(op, *operands, **attributes), op, *operands, **attributes
            )
    finite = sample(dtype, 3, largest=1000)
    rows = np.where(abs(finite.astype(float)) <= 1000, finite, finite.dtype.type(1)).reshape(64, 64)
    if dtype in FLOATS:
        rows = abs(rows / 8).astype(dtype)  # no sum cancels or overflows
    for op, constants in ALONG_ROWS.items():
        if allows(op, dtype):
            result = cases.node(op, cases.input(rows), *map(cases.constant, constants))
            cases.expected[op] = result, expect(op, rows, constants=constants)
    cases.check(is_embedded_too=dtype in (np.int8, np.float32))


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(source):
    """Integers wrap, and floats are truncated. ONNX leaves a float out of range undefined."""
    cases = Cases()
    for target in TYPES:
        x = sample(source, 1, largest=60_000)
        if source in FLOATS and target in INTEGERS:
            x = np.linspace(-120.9 if target.kind == "i" else 0, 120.9, SIZE).astype(source)
        # The library knows no other types than these.
        is_at_risk = any(each.itemsize == 1 or each == jnp.bfloat16 for each in (source, target))
        if target != source and (is_at_risk or EXAMPLES):
            cases.between_reductions(x.astype(target), "Cast", x, to=code(target))
    cases.check(is_embedded_too=source == np.float32)


def random_chain(cases, rng):
    """Arithmetic, casts and reductions on integers, in which every step is exact."""
    dtypes = [*INTEGERS[:2] * 3, np.dtype(np.int32)]
    value = sample(rng.choice(dtypes), rng.getrandbits(32)).reshape(64, 64)
    name, steps = cases.input(value), []
    for _ in range(rng.randint(3, 8)):
        op = rng.choice(["Add", "Sub", "Mul", "Div", "Max", "Abs", "Cast", "Transpose", "scale"])
        if op == "Cast":
            value = value.astype(rng.choice(dtypes))
            name = cases.node(op, name, to=code(value.dtype))
        elif op == "scale" and value.itemsize == 1:
            real = cases.node("Cast", name, to=TensorProto.FLOAT)
            real = cases.node("Mul", real, cases.constant(np.array(0.75, np.float32)))
            name = cases.node("Cast", real, to=code(value.dtype))
            value = (value * 0.75).astype(value.dtype)
        elif op in ("Abs", "Transpose"):
            name, value = cases.node(op, name), expect(op, value)
        elif op != "scale":
            other = sample(value.dtype, rng.getrandbits(32)).reshape(64, 64)
            axis, (reduction, function) = rng.randint(0, 1), rng.choice(EXTREMES)
            peaks = cases.node(reduction, cases.input(other), cases.constant(ints(axis)))
            name = cases.node(op, name, peaks)
            value = expect(op, value, function(other, axis, keepdims=True))
        steps.append(op)
    cases.expected[f"{name} of {steps}"] = cases.node("Identity", name), value


@pytest.mark.parametrize("batch", range(max(EXAMPLES // 20, 1)))
def test_random_integer_chains(batch):
    cases, rng = Cases(), random.Random(None if EXAMPLES else 0)
    for _ in range(20):
        random_chain(cases, rng)
    cases.check(is_embedded_too=False)
