"""Ops on boxes: pooling over regions of an image, and suppression of overlaps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.selection import count_true
from jaxgraph.converters.ops.shape import as_scalar, crop, require_choice
from jaxgraph.ir.graph import Value


def _require_regions(c: Context, x: Value, rois: Value, columns: int, size: Sequence[int]) -> None:
    c.require(x.rank == 4, f"expected images of rank 4, not {x.type}")
    c.require(rois.shape[1:] == (columns,), f"expected rows of {columns}, not {rois.type}")
    c.require(len(size) == 2 and min(size) > 0, f"cannot pool to the size {list(size)}")
    c.require_room("the result", (max(rois.shape[0], 1), max(x.shape[1], 1), *size), x.dtype)


@converts("RoiAlign")
def roi_align(
    c: Context,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    size, shift = (output_height, output_width), coordinate_transformation_mode
    require_choice(c, "mode", mode, ("avg", "max"))
    require_choice(c, "coordinate_transformation_mode", shift, ("half_pixel", "output_half_pixel"))
    _require_regions(c, x, rois, 4, size)
    c.require(batch_indices.shape == rois.shape[:1], "expected one batch index for each region")
    require_in_range(c, batch_indices, x.shape[0], "position")
    return c.roi_align(
        x,
        rois,
        batch_indices,
        size=size,
        scale=spatial_scale,
        samples=max(sampling_ratio, 0),
        half_pixel=shift == "half_pixel",
        mode=mode,
    )


@converts("MaxRoiPool")
def max_roi_pool(
    c: Context, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Value:
    _require_regions(c, x, rois, 5, pooled_shape)
    if c.importer.checks_indices:
        require_in_range(c, c.cast(rois, to=np.int64), x.shape[0], "position", column=0)
    return c.max_roi_pool(x, rois, size=pooled_shape, scale=spatial_scale)


@converts("NonMaxSuppression")
def non_max_suppression(
    c: Context,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    c.require(center_point_box in (0, 1), "center_point_box must be 0 or 1")
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    c.require(fits, f"the boxes {boxes.type} do not fit the scores {scores.type}")
    if limit is None or not scores.type.size:
        return c.full((0, 3), 0, np.int64)
    limit, capacity = as_scalar(c, limit), scores.shape[2]
    if (known := c.known(limit)) is not None:
        capacity = min(capacity, max(int(known), 1))
    suppress = functools.partial(
        c.non_max_suppression,
        boxes,
        scores,
        limit,
        np.float32(0) if iou_threshold is None else as_scalar(c, iou_threshold),
        None if score_threshold is None else as_scalar(c, score_threshold),
        capacity=capacity,
        centered=bool(center_point_box),
    )
    chosen = c.once("survivors", suppress)
    is_box = c.greater_equal(chosen, 0)
    count = count_true(c, is_box)
    places = c.transpose(c.nonzero(is_box, count=count), perm=(1, 0))
    indices = c.reshape(c.gather_nd(chosen, places, batch_dims=0), shape=(count, 1))
    return c.concat(crop(c, places, {1: (0, 2)}), indices, axis=1)
