"""Reshapes of padded tensors.

A reshape falls into groups of axes with equal products. One whose open axis is outermost on both
sides is free. Any other would mix padding into the true elements, and takes a gather:

    [n, 768] -> [n, 12, 64]    free
    [3, n]   -> [3 n]          a gather, or left *merged*: an axis that is still [3, n] inside

Exporters merge axes for a dot and part them again after it, so the gather is seldom needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxgraph.ir import dims
from jaxgraph.ir.dims import is_open, same, value_of
from jaxgraph.ir.graph import Value
from jaxgraph.ops.axes import Shape

if TYPE_CHECKING:
    from jaxgraph.rewrites.padding.padder import Padder

Factors = dict[int, Shape]  # for each merged axis, the axes that it is made of


def regroup(
    p: Padder, x: Value, source: Shape, target: Shape, may_merge: bool = False
) -> tuple[Value, Factors]:
    """`x`, which has the padded elements of the true shape `source`, in the shape `target`."""
    if not x.type.size:
        return p.reshape(x, shape=p.bucket.shape(target)), {}

    def capacity(sizes: Shape) -> int:
        return math.prod(p.bucket.shape(sizes))

    groups, factors = list(_groups(source, target)), {}
    x = p.reshape(x, shape=[capacity(old) for old, _, _ in groups])
    for axis, (old, new, place) in enumerate(groups):
        if not any(map(is_open, (*old[1:], *new[1:]))):
            x = p.fit_axis(x, axis, capacity(new))
        elif may_merge and len(new) == 1 and capacity(old) == capacity(new):
            factors[place] = old
        else:
            x = p.gather(x, _sources(p, old, new), axis=axis)
    return p.reshape(x, shape=p.bucket.shape(target)), factors


def _groups(source: Shape, target: Shape) -> Iterator[tuple[Shape, Shape, int]]:
    """Each group's sizes on both sides, without ones, and its last axis in the target."""
    olds = [size for size in source if not same(size, 1)]
    news = [(axis, size) for axis, size in enumerate(target) if not same(size, 1)]
    while olds:
        old, new = [olds.pop(0)], [news.pop(0)]
        while (olds or news) and not _agree(a := math.prod(old), b := math.prod(n for _, n in new)):
            if olds and value_of(a) <= value_of(b):
                old.append(olds.pop(0))
            else:
                new.append(news.pop(0))
        yield tuple(old), tuple(size for _, size in new), new[-1][0]


def _agree(a: int, b: int) -> bool:
    """It guards `n == 7 * (n // 7)`, but not a height that happens to equal a width."""
    if same(a, b) or value_of(a) != value_of(b):
        return same(a, b)
    return dims.variables_in(a) == dims.variables_in(b) and dims.equal(a, b)


def _sources(p: Padder, old: Shape, new: Shape) -> Value:
    """For each padded position of the new axes, the padded position among the old ones."""
    b = p.shared
    flat = p.positions(new[0])
    for size in new[1:]:
        rows = b.mul(b.reshape(flat, shape=(flat.type.size, 1)), p.size(size))
        flat = b.add(rows, p.positions(size))
    flat = b.reshape(flat, shape=[flat.type.size])
    position, stride = b.literal(0, flat.dtype), 1
    for size in reversed(old[1:]):
        position = b.add(position, b.mul(b.mod(flat, p.size(size)), stride))
        flat, stride = b.div(flat, p.size(size)), stride * p.capacity(size)
    return b.add(position, b.mul(b.min(flat, p.capacity(old[0]) - 1), stride))
