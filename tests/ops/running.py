"""For what ONNX Runtime cannot be the oracle of: the newest ops, and types that NumPy lacks."""

from onnx.reference import ReferenceEvaluator

import jaxgraph
from tests.support import assert_same, one_node


def run(op_type, *inputs, **node):
    """The first output of one node, run in XLA."""
    model, feed = one_node(op_type, *inputs, **node)
    return jaxgraph.load(model).run(feed, strict=True)["out0"]


def assert_same_values(actual, expected, tolerance=0):
    """`assert_same` for any element type. A NaN equals a NaN."""
    assert actual.dtype == expected.dtype
    assert_same(actual.astype("float64"), expected.astype("float64"), tolerance)


def check_reference(op_type, *inputs, tolerance=0, opset=29, **node):
    """One node agrees with `onnx.reference`."""
    model, feed = one_node(op_type, *inputs, opset=opset, **node)
    expected = ReferenceEvaluator(model).run(None, feed)[0]
    assert_same_values(run(op_type, *inputs, opset=opset, **node), expected, tolerance)
