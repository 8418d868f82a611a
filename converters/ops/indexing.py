"""Reads and writes at computed positions."""

from __future__ import annotations

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value


def require_in_range(c: Context, indices: Value, extents: int | tuple[int, ...]) -> None:
    """Refuse indices that are known to be out of range. One extent, or one for each column."""
    c.require(indices.type.is_integer, f"the indices must be integers, not {indices.dtype}")
    if (known := c.known(indices)) is not None:
        outside = known[(known >= extents) | (~known >= extents)]
        c.require(not outside.size, f"the index {outside[:1].tolist()} is outside {extents}")


@converts("Gather")
def gather(c: Context, x: Value, indices: Value, *, axis: int) -> Value:
    axis = c.axis(axis, x.rank)
    require_in_range(c, indices, x.shape[axis])
    return c.gather(x, indices, axis=axis)


@converts("GatherND")
def gather_nd(c: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    fits = indices.shape[:batch_dims] == x.shape[:batch_dims] and batch_dims < indices.rank
    fits = fits and batch_dims + indices.shape[-1] <= x.rank
    c.require(fits, f"cannot index {x.type} with {indices.type} and batch_dims={batch_dims}")
    require_in_range(c, indices, x.shape[batch_dims:][: indices.shape[-1]])
    return c.gather_nd(x, indices, batch_dims=batch_dims)
