"""Small ONNX models, and ONNX Runtime with its optimizations off as the oracle."""

import jax
import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import jaxgraph
from jaxgraph import ir

onnxruntime.set_default_logger_severity(4)


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def parse(text, opset=17, **initializers):
    """A model from a graph in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>\n'
    model = onnx.parser.parse_model(text if text.lstrip().startswith("<") else header + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in initializers.items())
    return model


class Fixed:
    """Marks an input of `one_node` as an initializer."""

    def __init__(self, content):
        self.array = np.asarray(content)


def one_node(op_type, *inputs, opset=17, outputs=1, domain="", **attributes):
    """A model of one node, and its feed. An input is an array, a `Fixed`, or None if absent."""
    while inputs and inputs[-1] is None:  # ONNX Runtime can crash on a trailing empty name
        inputs = inputs[:-1]
    named = {f"in{i}": each for i, each in enumerate(inputs) if each is not None}
    feed = {name: np.asarray(x) for name, x in named.items() if not isinstance(x, Fixed)}
    results = [f"out{i}" for i in range(outputs)]
    names = ["" if each is None else f"in{i}" for i, each in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="node", domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x.array, name) for name, x in named.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def oracle(model, feed):
    return reference_session(model)(feed)


def reference_session(model, trusts_names=True):
    """A function from inputs to outputs. `model` is a message or a path.

    ONNX Runtime reuses a buffer for a tensor whose dimensions have the same names.
    """
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = trusts_names
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def assert_same(actual, expected, tolerance=1e-5, terms=None):
    """Types, shapes and integers exactly, and each float to `tolerance * (|itself| + terms)`.

    A sum that cancels keeps the rounding errors of its terms. `terms` is their size, as a number
    or an array: 0 where nothing cancels, and by default the median magnitude of the elements,
    which a few large ones do not move. No bound exceeds that share of the largest element.
    """
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance, terms)
    elif not isinstance(expected, np.ndarray):
        assert actual == expected
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            _assert_close(np.asarray(actual, "f8"), np.asarray(expected, "f8"), tolerance, terms)
        else:
            np.testing.assert_array_equal(actual, expected)


def _assert_close(actual, expected, tolerance, terms):
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    if terms is None:  # the zeros of a relu or of padding say nothing about the terms
        terms = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 0
    bounds = tolerance * np.minimum(sizes + terms, sizes.max(initial=0))
    wrong = ~np.isclose(actual, expected, rtol=0, atol=bounds, equal_nan=True)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements differ. "
            f"The first, at {at}, is {actual[at]}, not {expected[at]} ± {bounds[at]:.2g}."
        )


def agree(model, feed, tolerance=1e-5, terms=None, **options):
    """Run the model, compare it with the oracle, verify its IR, and return its program."""
    program = jaxgraph.load(model).compile(feed, **options)
    assert_same(program.run(feed), oracle(model, feed), tolerance, terms)
    ir.verify(program.graph)
    return program


def check_op(op_type, *inputs, tolerance=1e-5, terms=None, **node):
    """One node agrees with the oracle, and runs in XLA."""
    return agree(*one_node(op_type, *inputs, **node), tolerance, terms, strict=True)


def ops(program):
    """The program's ops, without its constants."""
    return [node.op for node in program.graph.walk() if not node.is_constant]


def every_way(model, feed, **options):
    """The outputs of `run`, of `to_jax` under the user's own `jit`, and of `export`."""
    loaded = jaxgraph.load(model)
    program = loaded.compile(feed, **options)
    yield program.run(feed)
    fn, params = loaded.to_jax(**options)
    with jax.enable_x64(True):
        # As constants the weights are XLA's to fold, which makes more of its rules apply.
        embedded = jax.jit(lambda feed: fn(params, feed))(feed), program.export().call(feed)
    for outputs in embedded:
        yield {output.name: np.asarray(outputs[output.name]) for output in model.graph.output}
