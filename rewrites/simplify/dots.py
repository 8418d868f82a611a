"""Matrix products: several over one input as one, and transposed operands read in place."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from jaxgraph.ir.constants import Constant, before_swap
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import swaps_last_axes
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import is_costly_to_copy, made_by
from jaxgraph.rewrites.engine.pattern import Const, Op
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Declined, Outcome, RuleContext, rule

# Query, key and value. With more, a kernel's name would say too little about its time.
_MOST_IN_ONE = 3
_DOTS = ("matmul", "integer_matmul")

_Waiting = dict[Any, collections.deque[Node]]  # by their attributes, the dots not yet merged


@rule(Op("matmul", "x", Const()), exact=False)
def merge_dots(
    b: Builder, root: Node, x: Value, memo: dict[Value, _Waiting], context: RuleContext
) -> Outcome:
    """x @ A + a, x @ B + b -> slices of x @ concat(A, B) + concat(a, b), for up to three."""
    if _feeds_cudnn(x, context):
        return Declined("cuDNN's attention would need copies of the slices, which are large")
    return _merged(b, root, x, memo, context)


def _feeds_cudnn(x: Value, context: RuleContext) -> bool:
    """Whether `x` is large, and its dots are the query, key and value of a fused attention."""
    is_half = context.precision in HALF_TYPES or x.dtype in HALF_TYPES.values()
    if context.platform != "gpu" or context.purpose != "run" or context.is_faithful or not is_half:
        return False
    if len(x.uses) > 2 * _MOST_IN_ONE or not is_costly_to_copy(x):
        return False
    dots = [user for user in x.users if _can_merge(user, x)]
    return len(dots) > 1 and all(map(_ends_in_attention, dots)) and context.why_no_cudnn() is None


def _ends_in_attention(dot: Node) -> bool:
    node = (_bias_add(dot) or [dot])[0]
    while len(node.output.uses) == 1:
        (node,) = node.output.users
        if node.op not in ("reshape", "transpose", "where"):  # a bucket masks the keys
            return node.op == "attention"
    return False


@rule(Op("integer_matmul", "x", Const()))
def merge_integer_dots(
    b: Builder, root: Node, x: Value, memo: dict[Value, _Waiting], context: RuleContext
) -> Outcome:
    """Merge up to three 8-bit dots over one input, such as a query, a key and a value."""
    return _merged(b, root, x, memo, context)


def _merged(
    b: Builder, root: Node, x: Value, memo: dict[Value, _Waiting], context: RuleContext
) -> Outcome:
    if len(x.uses) < 2 or not _can_merge(root, x):
        return None
    if 1 in context.split_of(root.inputs[1].constant):
        return Declined("its columns are split over devices")
    dots = _group(root, x, memo, context)
    if len(dots) < 2:
        return None
    b.symbols = _symbols(dots)
    y = b.emit(root.op, x, b.concat(*(dot.inputs[1] for dot in dots), axis=1), **root.attrs)
    ends = dots
    biased = [found for found in map(_bias_add, dots) if found is not None]
    if len(biased) == len(dots) and not any(context.split_of(bias.constant) for _, bias in biased):
        ends = [add for add, _ in biased]
        b.symbols = _symbols(ends)
        vectors = [b.reshape(bias, shape=bias.shape[-1:]) for _, bias in biased]
        y = b.add(y, b.concat(*vectors, axis=0))
    # A slice may fuse into the next dot, so it names only the node whose result it is.
    rows = [(0, dim, 1) for dim in y.shape[:-1]]
    edges = itertools.accumulate((end.output.shape[-1] for end in ends), initial=0)
    return {
        end.output: b.slice(y, ranges=[*rows, (start, stop, 1)], like=end)
        for end, (start, stop) in zip(ends, itertools.pairwise(edges), strict=True)
    }


def _group(root: Node, x: Value, memo: dict[Value, _Waiting], context: RuleContext) -> list[Node]:
    """`root` and its partners. The users of `x` are read once, however many there are."""

    def kind(dot: Node) -> Any:
        return (
            dot.op,
            frozenset(dot.attrs.items()),
            *context.split_of(dot.inputs[1].constant).items(),
        )

    if x not in memo:
        memo[x] = collections.defaultdict(collections.deque)
        for user in x.users:
            if _can_merge(user, x):
                memo[x][kind(user)].append(user)
    waiting = memo[x][kind(root)]
    by_weight = {root.inputs[1].constant: root}  # equal weights are a common subexpression
    while waiting and len(by_weight) < _MOST_IN_ONE:
        if _can_merge(dot := waiting.popleft(), x):
            by_weight.setdefault(dot.inputs[1].constant, dot)
    if len(by_weight) == 1:
        waiting.append(root)
    return list(by_weight.values())


def _can_merge(node: Node, x: Value) -> bool:
    if node.op not in _DOTS or not node.is_live or node.inputs[0] is not x or not node.is_used:
        return False
    weight = node.inputs[1]
    if weight.constant is None or weight.rank != 2:
        return False
    user, _ = next(iter(node.output.uses))
    if user.op == "add" and user.is_used:
        user, _ = next(iter(user.output.uses))
    return user.op != "slice"  # as follows one that is merged already


def _bias_add(dot: Node) -> tuple[Node, Value] | None:
    """The dot's only user and its other operand, if that adds a constant to each column."""
    y = dot.output
    (add, position), *others = y.uses
    if others or add.op != "add" or add.output.type != y.type:
        return None
    bias = add.inputs[1 - position]
    is_row = bias.rank > 0 and bias.shape[-1] == bias.type.size == y.shape[-1]
    return (add, bias) if bias.constant is not None and is_row else None


def _symbols(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(id for node in nodes for id in node.symbols.working)


@rule(Op("matmul"), exact=False)
def transpose_into_dot(b: Builder, root: Node, memo: dict[Graph, set[Constant]]) -> Outcome:
    """x @ transpose(y) -> einsum(x, y), where y is a run-time value or a weight kept anyway."""
    left, right = (_before_transpose(b, value, memo) for value in root.inputs)
    if left is None and right is None:
        return None
    x, y = root.inputs
    if min(x.rank, y.rank) < 2:
        return Declined("the other operand is a vector")
    equation = f"...{'km' if left else 'mk'},...{'nk' if right else 'kn'}->...mn"
    return b.einsum(left or x, right or y, equation=equation, **root.attrs)


def _before_transpose(b: Builder, value: Value, memo: dict[Graph, set[Constant]]) -> Value | None:
    if (original := tied_weight(value, memo)) is not None:
        return b.constant(original)
    node = made_by(value, "transpose")
    if node is None or not swaps_last_axes(node.attrs["perm"]):
        return None
    return node.inputs[0]


def tied_weight(value: Value, memo: dict[Graph, set[Constant]]) -> Constant | None:
    """The weight that `value` is the transpose of, if its graph reads that one too."""
    if (original := before_swap(value.constant)) is None:
        return None
    if value.graph not in memo:
        memo[value.graph] = {node.attrs["value"] for node in value.graph if node.op == "weight"}
    return original if original in memo[value.graph] else None
