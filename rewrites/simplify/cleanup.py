"""Rules that tidy up: dead code, no-ops, common subexpressions, constant folding."""

from __future__ import annotations

from typing import Any

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import recipes_for
from jaxgraph.ops.open_shapes import has_dims
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.helpers import settled
from jaxgraph.rewrites.engine.pattern import AnyNode, Op, Scalar
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule

# A folded constant has at most this many elements, or as many as its operands have together.
FOLDING_CAP = 4096


@rule(AnyNode(unused=True))
def dead_code(b: Builder, root: Node) -> Outcome:
    """Delete a node whose results nothing uses."""
    b.discard(root)
    return {}


@rule(AnyNode(shared=True))
def common_subexpression(b: Builder, root: Node, memo: dict[Any, Node]) -> Outcome:
    """Compute once what two nodes compute alike. Random ops are independent draws."""
    if root.is_constant or root.bodies or OPS[root.op].random:
        return None
    key = _computation(root)
    # The memo lacks a node that was an operand's only user then. It is that operand's oldest now.
    oldest = [next(iter(value.uses))[0] for value in root.inputs if len(value.uses) > 1]
    for twin in (memo.get(key, root), *oldest):
        is_other = twin is not root and twin.op == root.op and twin.is_live and twin.is_used
        if is_other and _computation(twin) == key and _spelling(twin) == _spelling(root):
            return twin.outputs
    memo[key] = root
    return None


def _computation(node: Node) -> Any:
    # Constants compare by content, so they never need merging, and symbols never pile up on them.
    operands = [constant.digest if (constant := v.constant) else v for v in node.inputs]
    return node.graph, node.op, frozenset(node.attrs.items()), *operands


def _spelling(node: Node) -> str:
    """Tells apart the attributes that compare equal, as 0.0 and -0.0 do."""
    return repr(sorted(node.attrs.items()))


@rule(AnyNode(constants=True), exact=False)
def fold_constants(b: Builder, root: Node) -> Outcome:
    """Evaluate an op on literals now, and turn an op on weights into a recipe."""
    # A quantized tensor stays one for export and for the integer kernels. A scalar is a parameter.
    return None if root.op == "dequantize" and root.output.type.size > 1 else _folded(b, root)


@rule(Op("dequantize"), exact=False)
def fold_dequantize(b: Builder, root: Node) -> Outcome:
    """Dequantize before the run a weight that no integer kernel has taken."""
    return _folded(b, root)


def _folded(b: Builder, root: Node) -> Outcome:
    operands = []
    for value in root.inputs:
        if (constant := value.constant) is None:
            return None
        operands.append(constant)
    if root.is_constant or OPS[root.op].fold is None or OPS[root.op].random:
        return None
    if root.graph._dimensions and has_dims(root):
        return None
    size = sum(value.type.size for value in root.outputs)
    if size > max(FOLDING_CAP, sum(operand.type.size for operand in operands)):
        return Declined(f"the constant would grow to {size:,} elements")
    return [b.constant(settled(recipe)) for recipe in recipes_for(root, operands)]


@rule(Op(("reshape", "broadcast", "cast", "slice", "concat", "split", "transpose")))
def identity_op(b: Builder, root: Node) -> Outcome:
    """Remove a reshape, slice, cast or the like that changes nothing."""
    x, perm = root.inputs[0], root.attrs.get("perm", ())
    if len(root.inputs) > 1 or len(root.outputs) > 1 or list(perm) != sorted(perm):
        return None
    return x if root.output.type == x.type else None


@rule(Op(("add", "sub"), "x", Scalar(0)), Op(("mul", "div", "pow"), "x", Scalar(1)))
def neutral_operand(b: Builder, root: Node, x: Value) -> Outcome:
    """x + 0, x - 0, x * 1, x / 1, x ** 1 -> x. Like XLA, this keeps a -0 that + 0 would clear."""
    return x if root.output.type == x.type else Declined("the constant broadcasts its operand")
