"""Sampling of images on a grid."""

from __future__ import annotations

from jaxgraph.converters.context import Context
from jaxgraph.converters.ops.shape import require_choice
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value


@converts("AffineGrid")
def affine_grid(c: Context, theta: Value, size: Value, *, align_corners: int) -> Value:
    shape = c.ints(size)
    rank = len(shape) - 2
    fits = rank in (2, 3) and theta.shape == (shape[0], rank, rank + 1) and min(shape) >= 0
    c.require(fits, f"the matrices {theta.type} do not fit the size {shape}")
    c.require_room(
        "the grid", (max(shape[0], 1), *(max(n, 1) for n in shape[2:]), rank), theta.dtype
    )
    return c.affine_grid(theta, size=shape[2:], align_corners=bool(align_corners))


@converts("GridSample")
def grid_sample(
    c: Context, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)  # the names before opset 20
    require_choice(c, "mode", mode, ("nearest", "linear", "cubic"))
    require_choice(c, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    fits = x.rank == grid.rank > 2 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.rank - 2)
    c.require(fits, f"cannot sample {x.type} on the grid {grid.type}")
    if not x.type.size or not grid.type.size:
        return c.full((*x.shape[:2], *grid.shape[1:-1]), 0, x.dtype)
    return c.grid_sample(
        x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners)
    )
