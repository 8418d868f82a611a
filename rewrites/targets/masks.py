"""What can be proved of an attention's bias: that it is causal, or hides the keys from a length on.

A bias is read as `where(all(conditions), rest, hidden)`. Conditions that follow from literals are
evaluated, and those that compare the keys' positions with a number are lengths.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.helpers import made_by, number

# This far below the row's top a key has no weight, and the kernel's exponents are still accurate.
FLOOR = -(2.0**24)
_DEEPEST = 16  # ops between a bias and what it is made of
_LARGEST = 2**26  # elements of a mask that is evaluated


@dataclass(frozen=True)
class Structure:
    is_causal: bool = False  # query i gives no weight to the keys after i
    lengths: tuple[Value, ...] = ()  # no weight from these keys on: for all, or by example
    is_complete: bool = False  # the bias says nothing else


def structure(bias: Value, queries: int, keys: int) -> Structure:
    reader = _Reader(keys)
    reader.read_bias(bias, _DEEPEST)
    is_complete, lengths = not reader.has_rest, tuple(reader.lengths)
    # A finite mask hides a key only while its row has a key that nothing hides.
    allowed = reader.finite & reader.unmasked if is_complete else reader.finite
    past = np.tri(queries, keys, dtype=bool) if queries == keys and not allowed.all() else None
    if past is not None and is_complete and (allowed == past).all():
        return Structure(True, lengths, is_complete=True)
    if past is not None and not (reader.finite & ~past).any():
        return Structure(is_causal=True)
    return Structure(False, lengths, is_complete and bool(allowed.all()))


def hides_all(known: Structure, visible: Value, queries: int, keys: int) -> bool:
    """Whether the causal flag and the length cover every score that is not `visible`."""
    reader = _Reader(keys)
    reader.read_condition(visible, True, _DEEPEST)
    if reader.has_rest or not set(reader.lengths) <= set(known.lengths):
        return False
    future = ~np.tri(queries, keys, dtype=bool) if known.is_causal else False
    return bool((reader.finite | future).all())


@dataclass
class _Reader:
    keys: int
    finite: np.ndarray = field(default_factory=lambda: np.array(True))  # elsewhere it is -inf
    unmasked: np.ndarray = field(default_factory=lambda: np.array(True))  # or at most FLOOR
    lengths: list[Value] = field(default_factory=list)
    has_rest: bool = False
    _known: dict[Value, np.ndarray | None] = field(default_factory=dict)

    def read_bias(self, bias: Value, depth: int) -> None:
        bias = _unbroadcast(bias)
        if (content := self._content(bias, depth)) is not None:
            content = content.astype(np.float64)
            self.finite = self.finite & (content != -np.inf)
            self.unmasked = self.unmasked & (content == 0)
            self.has_rest |= not ((content == 0) | (content <= FLOOR)).all()
            return
        if depth and (where := made_by(bias, "where")):
            condition, *choices = where.inputs
            for holds, (kept, other) in ((True, choices), (False, choices[::-1])):
                if number(_unbroadcast(other)) == -np.inf:
                    self.read_condition(condition, holds, depth - 1)
                    self.read_bias(kept, depth - 1)
                    return
        self.has_rest = True

    def read_condition(self, condition: Value, holds: bool, depth: int) -> None:
        """The bias is -inf wherever the condition differs from `holds`."""
        condition = _unbroadcast(condition)
        if (content := self._content(condition, depth)) is not None:
            self.finite = self.finite & (content == holds)
        elif depth and (node := made_by(condition, "not", "and" if holds else "or")):
            for operand in node.inputs:
                self.read_condition(operand, holds != (node.op == "not"), depth - 1)
        elif (node := made_by(condition, "less" if holds else "greater_equal")) and (
            self._is_length(node, depth)
        ):
            self.lengths += [] if node.inputs[1] in self.lengths else [node.inputs[1]]
        else:
            self.has_rest = True

    def _is_length(self, comparison: Node, depth: int) -> bool:
        positions, length = comparison.inputs
        if length.dtype not in (np.int32, np.int64) or set(length.shape[-3:]) - {1}:
            return False
        content = self._content(positions, depth)
        return content is not None and bool((content == np.arange(self.keys)).all())

    def _content(self, value: Value, depth: int) -> np.ndarray | None:
        """What literals alone make of it, also where it was too large to be folded."""
        if value not in self._known:
            self._known[value] = self._evaluate(value, depth)
        return self._known[value]

    def _evaluate(self, value: Value, depth: int) -> np.ndarray | None:
        node = value.producer
        if node is None or node.is_constant:
            return value.literal
        if not depth or node.op not in OPS or len(node.outputs) > 1 or value.type.size > _LARGEST:
            return None
        if (fold := OPS[node.op].fold) is None or OPS[node.op].random:
            return None
        operands = [self._content(operand, depth - 1) for operand in node.inputs]
        if any(operand is None for operand in operands):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(fold(*operands, **node.attrs), value.dtype).reshape(value.shape)


def _unbroadcast(value: Value) -> Value:
    """The value before it was repeated, given leading axes, or widened to another float."""
    while node := made_by(value, "broadcast", "reshape", "cast"):
        x = node.inputs[0]
        if node.op == "reshape" and value.shape != (1,) * (value.rank - x.rank) + x.shape:
            break
        if node.op == "cast" and not (x.type.is_float and x.dtype.itemsize < value.dtype.itemsize):
            break
        value = x
    return value


def may_reach(bias: Value, size: float, depth: int = _DEEPEST // 2) -> bool:
    """Whether an element may be finite, and have at least this magnitude."""
    bias = _unbroadcast(bias)
    if bias.literal is not None:
        content = bias.literal.astype(np.float64)
        return not ((np.abs(content) < size) | (content == -np.inf)).all()
    where = made_by(bias, "where")
    return not (where and depth) or any(may_reach(x, size, depth - 1) for x in where.inputs[1:])
