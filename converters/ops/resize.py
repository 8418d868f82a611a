"""Resize and Upsample, as one resampling for each axis that changes; and sampling on a grid.

Sizes and coordinates are computed in float32, as ONNX Runtime does: which pixel is the nearest, and
even how many there are, can hang on the last bit.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import along, crop, require_choice
from jaxgraph.ir import dims
from jaxgraph.ir.graph import Value
from jaxgraph.ops.registry import as_tuple
from jaxgraph.ops.resize import ROUNDINGS, nearest_taps, weighted_taps

Table = Value | np.ndarray  # a Value only where a region of interest depends on data

_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    _CROP,
)


@dataclass(frozen=True, eq=False)
class _Axis:
    index: int
    old: int
    new: int
    factor: float | None  # where that is given, and the new size is rounded

    @property
    def scale(self) -> float:
        ratio = (
            np.float32(int(self.new)) / np.float32(int(self.old) or 1)
            if self.factor is None
            else self.factor
        )
        return float(ratio)

    @property
    def changes(self) -> bool:
        return self.new != self.old if self.factor is None else self.factor != 1

    @property
    def is_open(self) -> bool:
        return dims.is_open(self.old) or dims.is_open(self.new)


@dataclass(frozen=True)
class _Filter:
    mode: str
    rounding: str | None  # None before opset 11: down to enlarge, and up to shrink
    cubic: float
    antialias: bool
    exclude_outside: bool


@converts("Resize", "Upsample")
def resize(
    c: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | Sequence[float] | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
) -> Value:
    if c.opset < 11 and roi is not None:  # the second input was the scales
        roi, scales = None, roi
    transformation = coordinate_transformation_mode
    require_choice(c, "mode", mode, ("nearest", "linear", "cubic"))
    require_choice(c, "coordinate_transformation_mode", transformation, _TRANSFORMATIONS)
    if nearest_mode is not None:
        require_choice(c, "nearest_mode", nearest_mode, ROUNDINGS)
    is_number = x.type.is_float or x.type.is_integer
    c.require(mode == "nearest" or is_number, f"cannot interpolate {x.dtype}")
    chosen = range(x.rank) if axes is None else c.axes(axes, x.rank)
    plan = _plan(c, x, chosen, _given(scales), _given(sizes), keep_aspect_ratio_policy)
    extents = dict(enumerate(x.shape)) | {axis.index: axis.new for axis in plan}
    if 0 in extents.values():
        return c.full(extents.values(), 0, x.dtype)
    c.require(x.type.size > 0, f"cannot resize the empty {x.type} to {list(extents.values())}")
    c.require_room("the result", extents.values(), x.dtype)
    for axis in plan:  # the tables are made in NumPy, before any node
        taps = 1 if mode == "nearest" else 4 * (math.ceil(1 / axis.scale) if antialias else 1)
        c.require_room("a table of its taps", (taps, axis.new), np.float64)

    real = np.float64 if x.dtype == np.float64 and mode != "nearest" else np.float32
    coordinates: Mapping[_Axis, Any]
    if transformation == _CROP:
        coordinates = _crop_coordinates(c, plan, _given(roi), real)
    else:
        # The tables of an open axis are made for each call's sizes.
        locate = functools.partial(_coordinates, transformation=transformation, real=real)
        coordinates = {x: locate if x.is_open else locate(x) for x in plan if x.changes}
    if not coordinates:
        return x

    method = _Filter(mode, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    y = x if mode == "nearest" else c.as_type(x, _arithmetic_type(x))
    for axis in sorted(coordinates, key=_cheapest_first):
        y = _resize_axis(c, y, axis, coordinates[axis], method)
    y = _narrowed(c, y, x)
    if transformation == _CROP:
        for axis, table in coordinates.items():
            y = c.where(
                along(c, _is_inside(c, table, axis), axis.index, x.rank), y, extrapolation_value
            )
    return y


def _given(value: Any) -> Any:
    """Opset 11 has no way to leave an input out but to make it empty."""
    return None if isinstance(value, Value) and not value.type.size else value


def _plan(
    c: Context, x: Value, axes: Sequence[int], scales: Any, sizes: Value | None, policy: str
) -> list[_Axis]:
    c.require((scales is None) != (sizes is None), "needs either scales or sizes")
    require_choice(c, "keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    target: Any = c.static(scales).astype(np.float32).tolist() if sizes is None else c.dims(sizes)
    is_vector = getattr(sizes or scales, "rank", 1) == 1
    c.require(is_vector and len(target) == len(axes), f"{target} does not fit {len(axes)} axes")
    old = [x.shape[axis] for axis in axes]
    if sizes is None:
        c.require(all(factor > 0 for factor in target), f"the scales {target} must be positive")
        return [
            _Axis(axis, n, _scaled(n, f), f) for axis, n, f in zip(axes, old, target, strict=True)
        ]
    c.require(all(size >= 0 for size in target), f"the sizes {target} must not be negative")
    plan = [_Axis(*each, None) for each in zip(axes, old, target, strict=True)]
    if policy == "stretch":
        return plan
    factor = (min if policy == "not_larger" else max)(x.scale if x.old else 1 for x in plan)
    return [_Axis(x.index, x.old, _scaled(x.old, factor, 0.5), factor) for x in plan]


def _scaled(size: int, factor: float, offset: float = 0) -> int:
    if dims.is_open(size) and factor.is_integer() and size * int(factor) < 2**23:
        return size * int(factor)  # float32 is exact here
    return dims.call(lambda n: int(np.float32(n) * np.float32(factor) + np.float32(offset)), size)


def _coordinates(axis: _Axis, transformation: str, real: type) -> np.ndarray:
    """Where in the input each output pixel lies."""
    pixels: np.ndarray = np.arange(axis.new, dtype=real)
    centres = (pixels + 0.5) / axis.scale
    match transformation:
        case "align_corners":
            return pixels * (axis.old - 1) / max(axis.new - 1, 1)
        case "asymmetric":
            return pixels / axis.scale
        case "tf_half_pixel_for_nn":
            return centres
        case "half_pixel_symmetric":
            offset = axis.old / 2 * (1 - axis.new / (real(axis.scale) * axis.old))
            return (offset + (np.arange(axis.new) + 0.5) / axis.scale - 0.5).astype(real)
        case "pytorch_half_pixel" if axis.new == 1:
            return pixels
    return centres - 0.5


def _crop_coordinates(
    c: Context, plan: list[_Axis], roi: Value | None, real: type
) -> dict[_Axis, Table]:
    """The region decides no shape, so one that depends on data stays an operand."""
    plan = [dataclasses.replace(axis, old=int(axis.old), new=int(axis.new)) for axis in plan]
    count = len(plan)
    if roi is None:
        roi = c.literal([0] * count + [1] * count, real)
    c.require(roi.shape == (2 * count,), f"the roi {roi.type} does not fit {count} axes")
    known = c.known(roi)
    coordinates: dict[_Axis, Table] = {}
    for i, axis in enumerate(plan):
        # A blend of the region's two ends, so that rounding cannot push either out of the image.
        ahead = _coordinates(axis, "align_corners", real)
        if axis.new == 1:
            ahead += (axis.old - 1) / 2
        behind = axis.old - 1 - ahead
        if known is None:
            start, end = (c.as_type(crop(c, roi, {0: (j, j + 1)}), real) for j in (i, count + i))
            coordinates[axis] = c.add(c.mul(start, behind), c.mul(end, ahead))
        elif (known[i], known[count + i], axis.new) != (0, 1, axis.old):
            coordinates[axis] = real(known[i]) * behind + real(known[count + i]) * ahead
    return coordinates


def _is_inside(c: Context, coordinates: Table, axis: _Axis) -> Value:
    if isinstance(coordinates, np.ndarray):
        return c.literal((coordinates >= 0) & (coordinates <= axis.old - 1))
    return c.and_(c.greater_equal(coordinates, 0), c.less_equal(coordinates, axis.old - 1))


def _cheapest_first(axis: _Axis) -> tuple[bool, int]:
    """Shrink before enlarging, and read along the inner axes while the tensor is smallest."""
    grows = axis.new > axis.old
    return grows, -axis.index if grows else axis.index


def _resize_axis(c: Context, x: Value, axis: _Axis, coordinates: Any, method: _Filter) -> Value:
    """`coordinates` are a `Table`, or for an open axis a function that makes one."""
    op: Callable[..., Any]
    if method.mode == "nearest":
        rounding = method.rounding or (
            "ceil" if (axis.factor or axis.new // axis.old) < 1 else "floor"
        )
        op, attrs = nearest_taps, dict[str, Any](rounding=rounding)
    else:
        op, attrs = (
            weighted_taps,
            {
                "cubic": method.cubic if method.mode == "cubic" else None,
                "stretch": max(1 / axis.scale, 1) if method.antialias else 1,
                "exclude_outside": method.exclude_outside,
            },
        )

    def in_numpy(old: int, new: int) -> tuple[np.ndarray, ...]:
        fixed = dataclasses.replace(axis, old=old, new=new)
        positions = coordinates(fixed) if callable(coordinates) else coordinates
        return as_tuple(op(np, positions, extent=old, **attrs))

    def repeats(size_of: dims.SizeOf) -> bool:
        old, new = size_of(axis.old), size_of(axis.new)
        return not new % old and np.array_equal(
            in_numpy(old, new)[0], np.arange(new) // (new // old)
        )

    if isinstance(coordinates, Value):
        tables = as_tuple(c.emit(op.__name__, coordinates, extent=int(axis.old), **attrs))
    elif (
        op is nearest_taps and not dims.is_open(count := axis.new // axis.old) and c.decide(repeats)
    ):
        return c.repeat(x, axis=axis.index, count=count)
    else:
        tables = c.tables(in_numpy, axis.old, axis.new)
    return c.emit("gather" if op is nearest_taps else "resample", x, *tables, axis=axis.index)


def _arithmetic_type(x: Value) -> type:
    is_wide = x.dtype.itemsize > (2 if x.type.is_integer else 4)
    return np.float64 if is_wide else np.float32


def _narrowed(c: Context, y: Value, like: Value) -> Value:
    """Back in the input's type. Integers round and saturate, since a cubic filter overshoots."""
    if like.type.is_integer and y.type.is_float:
        limits = np.iinfo(like.dtype)
        y = c.min(c.max(c.round(y), float(limits.min)), float(limits.max))
    return c.as_type(y, like.dtype)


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
