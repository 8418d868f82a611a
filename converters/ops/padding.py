"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import Ints, as_scalar, crop, require_choice
from jaxgraph.ir.graph import Value


def pad_or_crop(
    c: Context,
    x: Value,
    amounts: Mapping[int, tuple[int, int]],
    fill: Value | float | None = None,
    mode: str = "constant",
) -> Value:
    """Adds a (before, after) to some axes. Negative amounts crop, before anything is added."""
    bounds, pads = {}, [(0, 0)] * x.rank
    for axis, (before, after) in amounts.items():
        extent = x.shape[axis] + before + after
        c.require(extent >= 0, f"cannot pad the axis {axis} of {x.type} by {before, after}")
        start, stop = max(-before, 0), x.shape[axis] - max(-after, 0)
        if start < stop:
            bounds[axis], pads[axis] = (start, stop), (max(before, 0), max(after, 0))
        else:
            bounds[axis], pads[axis] = (0, 0), (extent, 0)
    kept = crop(c, x, bounds)
    if mode == "reflect":  # JAX traces each reflection
        growth = list(zip(kept.shape, map(sum, pads), strict=True))
        c.require_room("the result", map(sum, growth), x.dtype)
        c.require_nodes(sum(added // (extent - 1) for extent, added in growth if extent > 1))
    return c.pad(kept, fill, pads=pads, mode=mode) if any(map(any, pads)) else kept


@converts("Pad")
def pad(
    c: Context,
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Value:
    require_choice(c, "mode", mode, ("constant", "edge", "reflect", "wrap"))
    flat, chosen = c.ints(pads), range(x.rank) if axes is None else c.axes(axes, x.rank)
    c.require(len(flat) == 2 * len(chosen), f"{len(chosen)} axes do not fit the pads {flat}")
    amounts = {axis: (flat[i], flat[len(chosen) + i]) for i, axis in enumerate(chosen)}
    if mode != "constant":
        return pad_or_crop(c, x, amounts, mode=mode)
    fill = (value or None) if constant_value is None else as_scalar(c, constant_value)
    return pad_or_crop(c, x, amounts, fill)


@converts("CenterCropPad")
def center_crop_pad(
    c: Context, x: Value, shape: Value, *, axes: Sequence[int] | None = None
) -> Value:
    extents, chosen = c.ints(shape), range(x.rank) if axes is None else c.axes(axes, x.rank)
    c.require(len(extents) == len(chosen), f"{len(chosen)} axes do not fit the shape {extents}")
    amounts = {}
    for axis, extent in zip(chosen, extents, strict=True):
        change = extent - x.shape[axis]
        before = int(change / 2)  # toward zero, so that an odd element goes or comes at the end
        amounts[axis] = before, change - before
    return pad_or_crop(c, x, amounts)
