"""Keeps quantized and 16-bit weights small. `ops/small_weights.py` has the forms.

Few rows and many read the same array, so a decoder's prompt and its tokens share each weight.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import recipes_for
from jaxgraph.ops.small_weights import SLAB
from jaxgraph.rewrites.engine.helpers import made_by, recipe, settled
from jaxgraph.rewrites.engine.pattern import Const, Op
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Declined, Outcome, RuleContext, rule

_LARGE_WEIGHT = 1 << 14  # elements
# Slabs take a time for each row. At these counts, by the bits of a weight, a dot catches up.
_FEW_ROWS = {2: 8, 4: 8, 8: 2, 16: 4}
_BY_OUTPUTS = "...mk,...nk->...mn"


class _Packed(NamedTuple):
    """Each has a row for each column of the product."""

    words: Constant
    scales: Constant
    zeros: Constant
    bits: int
    blocks: int


@rule(Op("matmul", "x", Op(("dequantize", "reshape", "transpose"))), exact=False)
def pack_weight(b: Builder, root: Node, x: Value, context: RuleContext) -> Outcome:
    """x @ dequantize(w) -> a product with the codes of w, packed in words."""
    weight = root.inputs[1]
    least = _LARGE_WEIGHT if context.platform == "cpu" else 1  # slabs are slow to compile
    if weight.rank != 2 or weight.type.size < least or not x.type.size or root.attrs:
        return None
    if not isinstance(packed := _packed(weight), _Packed):
        return packed
    has_few_rows = _rows(x) <= _FEW_ROWS[packed.bits]
    is_cpu, constants = context.platform == "cpu", list(packed[:3])
    constants = (
        [recipe("transpose", each, perm=(1, 0)) for each in constants] if is_cpu else constants
    )
    operands = [b.constant(settled(each)) for each in constants]
    layout: dict[str, Any] = {"bits": packed.bits, "blocks": packed.blocks}
    if has_few_rows and is_cpu:
        return b.packed_slab_matmul(x, *operands, **layout)
    dtype = np.dtype(np.float32) if is_cpu and x.dtype == np.float16 else x.dtype  # a faster dot
    matrix = b.emit("unpack_words", *operands, **layout, axis=int(not is_cpu), to=dtype)
    if dtype == x.dtype:
        return b.matmul(x, matrix)
    return b.cast(b.matmul(b.cast(x, to=dtype), matrix), to=x.dtype)


def _packed(weight: Value) -> _Packed | Declined | None:
    columns = weight.shape[1]
    turn = made_by(weight, "transpose")
    matrix = turn.inputs[0] if turn else weight
    merge = made_by(matrix, "reshape")
    if (dequantize := made_by(merge.inputs[0] if merge else matrix, "dequantize")) is None:
        return None
    codes, scales, zeros = map(_as_constant, dequantize.inputs)
    if not (
        codes and scales and zeros and codes.type.is_integer and codes.type.dtype.itemsize == 1
    ):
        return None
    shape = dequantize.output.shape
    if codes.type.shape != shape or len(shape) not in (2, 3) or shape[0 if turn else -1] != columns:
        return None

    def by_columns(each: Constant) -> Constant:
        """As [columns, blocks, block], where any may be 1."""
        sizes = [*(1,) * (len(shape) - each.type.rank), *each.type.shape]
        if len(sizes) == 2:
            sizes.insert(1 if turn else 0, 1)
        each = recipe("reshape", each, shape=tuple(sizes))
        return each if turn else recipe("transpose", each, perm=(2, 0, 1))

    scales, zeros, (_, blocks, block) = (
        by_columns(scales),
        by_columns(zeros),
        by_columns(codes).type.shape,
    )
    if scales.type.shape[2] > 1 or zeros.type.shape[2] > 1:
        return Declined("a scale or a zero point varies along the summed axis")
    limits = jnp.iinfo(codes.type.dtype)
    bits = stored_bits = int(limits.bits)
    unpack = made_by(dequantize.inputs[0], "unpack")
    if unpack and _holds_whole_bytes(unpack) and turn:
        bits, codes = (
            unpack.attrs["radix"].bit_length() - 1,
            _as_constant(unpack.inputs[0]) or codes,
        )
    if math.gcd(block, SLAB) * bits % 32:
        return Declined("its blocks do not fill whole words")
    rows = recipe("reshape", by_columns(codes), shape=(columns, codes.type.size // columns))
    offset = -int(limits.min)  # makes signed codes unsigned
    if offset:
        wide = recipe("cast", zeros, to=np.dtype(np.int16))
        zeros = recipe("add", wide, Literal(np.array(offset, np.int16)))
    words = recipe("pack_words", rows, bits=stored_bits, offset=offset)
    scales, zeros = (recipe("reshape", x, shape=x.type.shape[:2]) for x in (scales, zeros))
    return _Packed(words, scales, zeros, bits, blocks)


def _holds_whole_bytes(unpack: Node) -> bool:
    """Whether its operand is the codes' words already, a byte at a time."""
    (packed,), radix = unpack.inputs, unpack.attrs["radix"]
    is_plain = packed.dtype == np.uint8 and unpack.attrs["group"] == 1 and radix in (4, 16)
    return is_plain and radix ** unpack.attrs["count"] == 256 ** packed.shape[-1]


def _as_constant(value: Value) -> Constant | None:
    """Folding leaves an `unpack` alone, since it makes a weight larger."""
    if (node := made_by(value, "unpack", "reshape")) is None:
        return value.constant
    operand = _as_constant(node.inputs[0])
    return operand and recipes_for(node, [operand])[0]


def _rows(x: Value) -> int:
    return math.prod(x.shape[:-1])


@rule(Op(("matmul", "integer_matmul", "einsum"), "x", Const("weight")), exact=False)
def weight_in_slabs(b: Builder, root: Node, x: Value, weight: Value) -> Outcome:
    """Multiply few rows by an int8, float16 or bfloat16 weight without widening it in memory."""
    is_small = weight.dtype in HALF_TYPES.values() or root.op == "integer_matmul"
    if not is_small or weight.rank != 2 or weight.type.size < _LARGE_WEIGHT or not x.type.size:
        return None
    attrs = dict(root.attrs)
    if root.op == "einsum" and attrs.pop("equation") != _BY_OUTPUTS:
        return None
    if _rows(x) > _FEW_ROWS[8 * weight.dtype.itemsize] or weight.constant is None:
        return None
    if x.shape[-1] % 4:
        return Declined("its depth is no multiple of 4")
    if root.op == "einsum":
        weight = b.constant(recipe("transpose", weight.constant, perm=(1, 0)))
    return b.slab_matmul(x, weight, **attrs)


@rule(Op(("matmul", "einsum"), "x", Const("weight")), exact=False)
def float16_dot_in_float32(b: Builder, root: Node, x: Value, weight: Value) -> Outcome:
    """Widen a float16 weight just before its product, since the CPU's float16 dot is slow."""
    if weight.dtype != np.float16 or weight.type.size < _LARGE_WEIGHT:
        return None
    attrs = {name: value for name, value in root.attrs.items() if name != "float32_result"}
    y = b.emit(root.op, b.cast(x, to=np.float32), b.widen_weight(weight), **attrs)
    return y if y.dtype == root.output.dtype else b.cast(y, to=root.output.dtype)
