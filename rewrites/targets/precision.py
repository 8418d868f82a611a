"""Half precision for dots, convolutions and attention, and full precision for angles.

A rewritten op still hands float32 to its users, so each step leaves a graph that runs, and a
value with an ONNX name has that tensor's type. On a GPU that float32 is a `from_half` of the op's
result, which sinks through the bias and the activation until the next dot reads what is under it.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.ledger import Origin
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS, as_tuple, ops_with
from jaxgraph.rewrites.engine.helpers import made_by, recipe, settled
from jaxgraph.rewrites.engine.pattern import Op, newest_users
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

_KEPT = Declined("keep_float32 names it")
_FARTHEST_ANGLE = 16  # nodes to search
_DOTS = ("matmul", "einsum")


def is_kept(node: Node, context: RuleContext) -> bool:
    return is_named(node.symbols.working, node.graph.ledger.origins, context.keep_float32)


def is_named(ids: list[str], origins: Mapping[str, Origin], patterns: tuple[str, ...]) -> bool:
    """Whether a pattern names one of these ONNX nodes, or a call or a loop around one."""
    pending = list(ids) if patterns else []
    while pending:
        if _expression(patterns).match(id := pending.pop()):
            return True
        if id in origins and (parent := origins[id].parent):
            pending.append(parent)
    return False


@functools.lru_cache(maxsize=8)
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(rf"{re.escape(x)}\Z|{fnmatch.translate(x)}" for x in patterns))


def require_matches(
    patterns: Iterable[str], ids: Iterable[str], option: str = "keep_float32"
) -> None:
    known = dict.fromkeys(ids)
    for pattern in patterns:
        if pattern not in known and not fnmatch.filter(known, pattern):
            raise Error(f"{option}: no node matches {pattern!r}.{did_you_mean(pattern, known)}")


@rule(Op(ops_with("factors")), exact=False)
def half_precision(b: Builder, root: Node, context: RuleContext) -> Outcome:
    """With a half `precision`, give a float32 dot, convolution or attention half operands."""
    factors = root.inputs[OPS[root.op].factors or slice(0)]
    if len(factors) < 2 or any(value.dtype != np.float32 for value in factors):
        return None
    if is_kept(root, context):
        return _KEPT
    if _is_outer_product(root):
        return Declined("it sums nothing, so half precision would save nothing")
    if root.op in _DOTS and _makes_angles(root):
        return Declined("a sine or a cosine needs all digits of its result")
    operands = [_half(b, value, context.half_type, root) for value in factors]
    rest = root.inputs[len(factors) :]
    # A GPU's library call absorbs a bias and an activation only into a half result.
    if context.platform != "gpu" or _needs_float32_result(root):
        return b.emit(root.op, *operands, *rest, like=root, **root.attrs, float32_result=True)
    if root.op == "conv":
        rest = [_half(b, bias, context.half_type, root) for bias in rest]
    return b.from_half(b.emit(root.op, *operands, *rest, like=root, **root.attrs), like=root)


@rule(Op(_DOTS))
def angles_without_tf32(b: Builder, root: Node) -> Outcome:
    """Keep all of float32's digits in a dot that makes angles, as a rotary embedding's does.

    TF32 rounds a position of 4,000 by up to 1, and so its angle by up to a radian.
    """
    if root.attrs.get("full_precision") or any(x.dtype != np.float32 for x in root.inputs):
        return None
    if not _makes_angles(root):
        return None
    return b.emit(root.op, *root.inputs, like=root, **root.attrs, full_precision=True)


def _is_outer_product(node: Node) -> bool:
    """Whether each result is one product, as the angles of a rotary embedding are."""
    if node.op == "einsum":
        return all(extent == 1 for extent in _summed_extents(node))
    if node.op == "conv":
        filters = node.output.shape[-1 if node.attrs["channels_last"] else 1]
        return node.inputs[1].type.size == filters
    return node.op in ("matmul", "grouped_matmul") and node.inputs[0].shape[-1] == 1


def _summed_extents(einsum: Node) -> Iterator[int]:
    terms, arrow, result = einsum.attrs["equation"].partition("->")
    for term, value in zip(terms.split(","), einsum.inputs, strict=True):
        labels = term.replace("...", "." * (value.rank - len(term) + 3))
        for label, extent in zip(labels, value.shape, strict=True):
            is_kept = label in result if arrow else label == "." or terms.count(label) == 1
            if not is_kept:
                yield extent


def _makes_angles(product: Node) -> bool:
    """Whether a sine or a cosine follows closely, with no other sum of products between."""
    reached = [product]
    for node in reached:
        for user in (user for value in node.outputs for user in newest_users(value)):
            if user.op in ("sin", "cos"):
                return True
            passes = user.op in OPS and (not OPS[user.op].product or _is_outer_product(user))
            if passes and user not in reached and len(reached) < _FARTHEST_ANGLE:
                reached.append(user)
    return False


def _needs_float32_result(node: Node) -> bool:
    """Scores can overflow float16, and widening an output costs a second pass over it."""
    if node.op in ("conv", "attention"):  # cuDNN has no such form
        return False
    is_output = all(user.op == "return" for user in node.output.users)
    return is_output or not any(value.constant for value in node.inputs)


@rule(Op(ops_with("selects")))
def select_in_half(b: Builder, root: Node, context: RuleContext) -> Outcome:
    """op(from_half(x)) -> from_half(op(x)) for a relu, a clip, a max pool, a choice or a move."""
    data = [value for value in root.inputs if value.type.is_float]
    if not any(map(_under_cast, data)):
        return None
    if not all(_under_cast(value) or _fits(value, context.half_type) for value in data):
        return None
    return _KEPT if is_kept(root, context) else _in_half(b, root, context.half_type)


@rule(Op("add", Op("from_half", "x"), "addend"), exact=False)
def add_in_half(b: Builder, root: Node, x: Value, addend: Value, context: RuleContext) -> Outcome:
    """Add a dot's bias, or a residual that exists in half precision too, in that precision."""
    # Any other constant may be a mask, which would overflow.
    is_vector = addend.constant is not None and addend.shape[-1:] == (addend.type.size,)
    if not _twin(addend) and not (is_vector and made_by(x, "matmul", "conv")):
        return None
    return _KEPT if is_kept(root, context) else _in_half(b, root, context.half_type)


def _in_half(b: Builder, node: Node, dtype: np.dtype) -> list[Value]:
    operands = [_half(b, x, dtype, node) if x.type.is_float else x for x in node.inputs]
    results = b.emit(node.op, *operands, like=node, **node.attrs)
    return [b.from_half(result, like=node) for result in as_tuple(results)]


def _under_cast(value: Value) -> Value | None:
    cast = made_by(value, "from_half")
    return None if cast is None else cast.inputs[0]


def _twin(value: Value) -> Value | None:
    """The value in half precision, if the graph has it already."""
    casts = (user.output for user in newest_users(value) if user.op == "to_half")
    return _under_cast(value) or (None if value.constant else next(casts, None))


def _fits(value: Value, dtype: np.dtype) -> bool:
    """Whether it is a literal that the type holds exactly."""
    with np.errstate(over="ignore"):
        return value.literal is not None and (value.literal.astype(dtype) == value.literal).all()


def _half(b: Builder, value: Value, dtype: np.dtype, user: Node) -> Value:
    if (half := _twin(value)) is not None:
        return half
    if value.constant is None:
        return b.to_half(value, to=dtype, like=user)
    return b.constant(settled(recipe("to_half", value.constant, to=dtype)))


RULES = (half_precision, select_in_half, add_in_half)
