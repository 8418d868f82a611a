"""The cheapest ONNX for a reshape: one that needs no shape arithmetic, wherever that is provable.

[b, s, 384] -> [b, s, 12, 32]     Reshape(x, [0, 0, 12, 32])
[b, s, 768] -> [b * s, 768]       Reshape(x, [-1, 768])
[b, s] -> [b, 1, s]               Unsqueeze(x, [1])
[b * s, 768] -> [b, s, 768]       Reshape(x, Concat(b, s, [768]))
"""

from __future__ import annotations

import math

from jaxgraph.converters.export.registry import Emitter, Ints, exports
from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.facts import Facts
from jaxgraph.ir.graph import Value


@exports("reshape")
def reshape(e: Emitter, x: Value, *, shape: Ints) -> Value:
    shape = e.root.output.shape  # without a -1
    origins = e.graph.ledger.origins
    were = {origins[id].op_type for id in e.root.symbols.working if id in origins}
    # The model's own op comes first, since runtimes look for it in their patterns.
    own = [_constant] * ("Reshape" in were) + [_flattened] * ("Flatten" in were)
    for form in dict.fromkeys([*own, _by_axes, _constant, _flattened]):
        if y := form(e, x, shape):
            return y
    if (target := _without_zeros(e, x, shape)) is not None:
        return e.onnx("Reshape", x, target)
    return e.onnx("Reshape", x, shape, allowzero=1)


def _constant(e: Emitter, x: Value, shape: Ints) -> Value | None:
    target = _copying(x, shape)
    if any(same(size, 0) for size in shape) or len(opened := [*filter(is_open, target)]) > 1:
        return None
    if opened:
        axis = next(i for i, size in enumerate(target) if is_open(size))
        if not all(e.is_positive(size) for i, size in enumerate(shape) if i != axis):
            return None
        target[axis] = -1
    return e.onnx("Reshape", x, target)


def _copying(x: Value, shape: Ints) -> list[int]:
    """With a 0 for each open size that `x` has on the same axis."""
    own = (*x.shape, *[1] * len(shape))
    return [0 if is_open(size) and same(size, own[i]) else size for i, size in enumerate(shape)]


def _without_zeros(e: Emitter, x: Value, shape: Ints) -> list[int] | None:
    """A target in which no size turns into a 0 that copies another size."""
    facts = e.graph._dimensions
    for axis, size in enumerate(shape):
        is_harmless = (
            isinstance(facts, Facts) and axis < x.rank and facts.vanishes_with(size, x.shape[axis])
        )
        if not (is_harmless or e.is_positive(size)):
            return None
    return _copying(x, shape)


def _by_axes(e: Emitter, x: Value, shape: Ints) -> Value | None:
    if axes := _ones_added(x.shape, shape):
        return e.onnx("Unsqueeze", x, axes)
    if axes := _ones_added(shape, x.shape):
        return e.onnx("Squeeze", x, axes)
    return None


def _flattened(e: Emitter, x: Value, shape: Ints) -> Value | None:
    for axis in range(x.rank + 1) if len(shape) == 2 else ():
        if same(shape, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))):
            return e.onnx("Flatten", x, axis=axis)
    return None


def _ones_added(short: Ints, long: Ints) -> list[int] | None:
    """The axes of size 1 that make the one shape into the other."""
    left, axes = list(short), []
    for axis, size in enumerate(long):
        if left and same(size, left[0]):
            del left[0]
        elif same(size, 1):
            axes.append(axis)
        else:
            return None
    return None if left else axes
