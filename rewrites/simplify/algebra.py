"""Identities that hold for every value, NaN and infinity among them. Floats never reassociate."""

from __future__ import annotations

from functools import reduce

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.dims import broadcast_shapes
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import is_float, is_integer
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import ops_with
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.engine.pattern import Const, Op, Scalar, Uncrowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule

# The smaller types differ in which of infinity, NaN and -0 they have.
_ORDINARY_TYPES = frozenset(
    np.dtype(each)
    for each in (
        *(np.bool_, jnp.bfloat16, np.float16, np.float32, np.float64),
        *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    )
)


@rule(*(Op(name, Op(name, "x", name="inner")) for name in ops_with("involution")))
def cancel_involution(b: Builder, root: Node, inner: Node, x: Value) -> Outcome:
    """neg(neg(x)), not(not(x)), flip(flip(x)) -> x."""
    return x if root.attrs == inner.attrs else None


@rule(
    *(Op(name, Op(name)) for name in ops_with("idempotent")),
    Op(ops_with("idempotent"), "x", "x"),
)
def idempotent_op(b: Builder, root: Node) -> Outcome:
    """relu(relu(x)) -> relu(x), max(x, x) -> x, and the like."""
    return root.inputs[0]


@rule(Uncrowded(("add", "sub"), "x", Op("neg", "y")))
def absorb_negation(b: Builder, root: Node, x: Value, y: Value) -> Outcome:
    """x + -y -> x - y, and x - -y -> x + y."""
    return b.sub(x, y) if root.op == "add" else b.add(x, y)


@rule(Op("div", "x", Const("divisor")))
def divide_by_power_of_two(b: Builder, x: Value, divisor: Value) -> Outcome:
    """x / 2**k -> x * 2**-k."""
    if divisor.literal is None or divisor.dtype not in _ORDINARY_TYPES:
        return None
    if not x.type.is_float:
        return Declined("integer division truncates")
    magnitude = np.abs(divisor.literal.astype(np.float64))
    if not np.all(np.frexp(magnitude)[0] == 0.5):
        return None
    smallest = float(jnp.finfo(x.dtype).smallest_normal)
    if not np.all((smallest <= magnitude) & (magnitude <= 1 / smallest)):
        return Declined("the divisor or its reciprocal is subnormal")
    return b.mul(x, b.literal(1 / divisor.literal.astype(np.float64), x.dtype))


@rule(Op("pow", "x", Scalar(2)))
def square_as_product(b: Builder, root: Node, x: Value) -> Outcome:
    """x ** 2 -> x * x."""
    if not x.type.is_float:
        return Declined("an integer power overflows in another way than a product")
    if root.output.type != x.type:
        return Declined("the exponent broadcasts the base")
    return b.mul(x, x)


@rule(Op("where", Const("condition"), "if_true", "if_false"))
def constant_condition(
    b: Builder, root: Node, condition: Value, if_true: Value, if_false: Value
) -> Outcome:
    """where(true, x, y) -> x, and where(false, x, y) -> y."""
    mask = condition.literal
    if mask is None or mask.any() != mask.all():
        return None
    taken, other = (if_true, if_false) if mask.all() else (if_false, if_true)
    if other.producer is not None:
        b.discard(other.producer)
    return taken if taken.type == root.output.type else b.broadcast(taken, shape=root.output.shape)


@rule(Uncrowded("where", Op("not", "condition"), "if_true", "if_false"))
def negated_condition(b: Builder, condition: Value, if_true: Value, if_false: Value) -> Outcome:
    """where(not(c), x, y) -> where(c, y, x)."""
    return b.where(condition, if_false, if_true) if condition.dtype == np.bool_ else None


@rule(Op(ops_with("broadcasts")))
def absorb_broadcast(b: Builder, root: Node) -> Outcome:
    """op(broadcast(x), y) -> op(x, y), where the op broadcasts to the same shape by itself."""
    for position, value in enumerate(root.inputs):
        if (broadcast := made_by(value, "broadcast")) is not None:
            operands = list(root.inputs)
            operands[position] = broadcast.inputs[0]
            if reduce(broadcast_shapes, [each.shape for each in operands]) == root.output.shape:
                return b.emit(root.op, *operands, **root.attrs)
    return None


@rule(Uncrowded("cast", Op("cast", "x", name="inner")))
def merge_casts(b: Builder, root: Node, inner: Node, x: Value) -> Outcome:
    """cast(cast(x)) -> cast(x), or x, where the inner cast loses nothing."""
    between, final = inner.output.dtype, root.output.dtype
    if not _ORDINARY_TYPES.issuperset((x.dtype, between, final)):
        return None
    if not _holds(between, x.dtype):
        return Declined(f"{between} does not hold every {x.dtype}")
    if is_integer(x.dtype) and is_float(between) and not _holds(final, x.dtype):
        return Declined("an integer and a float are narrowed in different ways")
    return x if x.dtype == final else b.cast(x, to=final)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow == np.bool_ or wide == np.bool_:
        return narrow == np.bool_
    if is_float(narrow):
        if not is_float(wide):
            return False
        outer, inner = jnp.finfo(wide), jnp.finfo(narrow)
        return bool(outer.nmant >= inner.nmant and outer.nexp >= inner.nexp)
    limits = np.iinfo(narrow)
    if is_float(wide):
        return max(limits.max, -limits.min) <= 2 ** (int(jnp.finfo(wide).nmant) + 1)
    return np.iinfo(wide).min <= limits.min and limits.max <= np.iinfo(wide).max
