"""Small graphs in which each node is named after its result."""

import numpy as np
from onnx import helper

from tests.graphs import declined
from tests.support import agree, ops, parse


def run(nodes, feed, constants, outputs="y", opset=17, tolerance=1e-5, precision=None):
    """The program, which agrees with the oracle. Nodes that no output needs are left out."""
    lines = " ".join(f"[{name.split(',')[0]}] {name} = {node}" for name, node in nodes.items())
    model = parse(f"g () => ({outputs}) {{ {lines} }}", opset)
    makers = {name: node for node in model.graph.node for name in node.output}
    ordered, names = {}, set()

    def visit(name):
        names.add(name)
        if (node := makers.get(name)) is not None and node.name not in ordered:
            for operand in node.input:
                visit(operand)
            ordered[node.name] = node

    for output in model.graph.output:
        visit(output.name)
    feed = {name: array for name, array in feed.items() if name in names and name not in makers}
    arrays = {k: _array(v) for k, v in constants.items() if k in names and k not in feed}
    needed = parse(f"g () => ({outputs}) {{}}", opset, **arrays)
    needed.graph.node.extend(ordered.values())
    for name, array in feed.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        needed.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    return agree(needed, feed, tolerance, precision=precision, target="cpu")


def _array(content):
    if isinstance(content, float):
        return np.float32(content)
    return np.array(content, np.int64) if isinstance(content, list | int) else content


def assert_stays(program, op, rule, reason):
    """An empty reason stands for a pattern that does not match at all."""
    assert op not in ops(program)
    found = declined(program.graph).get(rule, "")
    assert reason in found if reason else not found


def only(program, op):
    (node,) = (node for node in program.graph if node.op == op)
    return node
