"""Checks that the tests of several families of ops share."""

import numpy as np
import pytest

import jaxgraph
from tests.support import Fixed, agree, assert_same, check_op, one_node, ops


def fixed(*values, dtype=np.int64):
    return Fixed(np.array(values, dtype))


def run_op(op_type, *inputs, **node):
    """The first output, for cases that ONNX Runtime cannot judge."""
    model, feed = one_node(op_type, *inputs, **node)
    return jaxgraph.load(model).run(feed, strict=True)["out0"]


def as_constants(inputs):
    return [x if x is None or isinstance(x, Fixed) else Fixed(x) for x in inputs]


def check_both_ways(op_type, *inputs, **node):
    """The node agrees with the oracle in XLA, and again when NumPy folds it."""
    check_op(op_type, *inputs, **node)
    assert not ops(check_op(op_type, *as_constants(inputs), **node))


def check_spec(expected, op_type, *inputs, **node):
    """The same against a result that follows from the specification."""
    assert_same(run_op(op_type, *inputs, **node), expected)
    assert_same(run_op(op_type, *as_constants(inputs), **node), expected)


def check_refused(complaint, op_type, *inputs, **node):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run_op(op_type, *inputs, **node)


def check_stages(count, op_type, *inputs, **node):
    """The node agrees with the oracle, and takes this many XLA programs."""
    model, feed = one_node(op_type, *inputs, **node)
    assert agree(model, feed, strict=True).hlo().count("HloModule") == count
