"""Ops on boxes: pooling over regions of an image, and suppression of overlaps.

How much work a box needs depends on its content, so these loop inside XLA.
"""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops import loops
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.indexing import saturated
from jaxgraph.ops.registry import Array, op
from jaxgraph.ops.resize import filter_taps

_BLOCK = 128  # boxes that are compared with each other at once


@op()
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    size: tuple[int, int],
    scale: float,
    samples: int,
    half_pixel: bool,
    mode: str,
) -> Array:
    """Pools each box (x1, y1, x2, y2) of the image with its index in `images` to (C, *size).

    A bin takes `samples` samples along each axis, or about one a pixel if that is 0.
    """
    pixels = jnp.moveaxis(widen(x), 1, -1)

    def pool(box: Array, image: Array) -> Array:
        start, end = box.reshape(2, 2)[:, ::-1] * scale - (0.5 if half_pixel else 0)
        span = end - start if half_pixel else jnp.maximum(end - start, 1)
        counts = (samples, samples) if samples else _samples_per_bin(span, size)

        def taps(axis: int, sample: Array) -> list[tuple[Array, Array]]:
            extent, width = x.shape[2 + axis], div(jnp, span[axis], size[axis])
            share = div(jnp, sample.astype(box.dtype) + 0.5, jnp.asarray(counts[axis], box.dtype))
            at = start[axis] + (np.arange(size[axis], dtype=box.dtype) + share) * width
            positions, weights = filter_taps(jnp, jnp.clip(at, 0, extent - 1), None)
            indices = jnp.minimum(positions, extent - 1).astype(np.int32)
            return list(zip(indices, weights * ((at >= -1) & (at <= extent)), strict=True))

        def add_sample(step: Array, pooled: Array) -> Array:
            down, across = jnp.divmod(step, counts[1])
            terms = [
                _read_grid(pixels, image, rows, columns) * jnp.outer(upright, level)[..., None]
                for (rows, upright), (columns, level) in itertools.product(
                    taps(0, down), taps(1, across)
                )
            ]
            # ONNX takes the maximum of the four weighted taps, not of the value that they sum to.
            return sum(terms, pooled) if mode == "avg" else jnp.stack([pooled, *terms]).max(0)

        total = counts[0] * counts[1]
        nothing = jnp.full((*size, x.shape[1]), 0 if mode == "avg" else -np.inf, pixels.dtype)
        pooled = loops.fori_loop(0, total, add_sample, nothing)
        if mode == "avg":
            pooled = div(jnp, pooled, jnp.asarray(total, pooled.dtype))
        return jnp.where(total > 0, pooled, 0)

    images = saturated(images, len(x))
    return jnp.moveaxis(jax.vmap(pool)(boxes.astype(pixels.dtype), images), -1, 1).astype(x.dtype)


def _samples_per_bin(span: Array, size: tuple[int, int]) -> Array:
    whole = jnp.where(jnp.isfinite(span) & (span > 0), jnp.ceil(span), 0).astype(np.int32)
    return -(-whole // np.array(size, np.int32))


def _read_grid(pixels: Array, image: Array, rows: Array, columns: Array) -> Array:
    return pixels.at[image, rows[:, None], columns].get(mode="fill", wrap_negative_indices=False)


@op()
def max_roi_pool(x: Array, boxes: Array, *, size: tuple[int, int], scale: float) -> Array:
    """Pools each box (image, x1, y1, x2, y2), rounded to whole pixels, to (C, *size)."""
    pixels = jnp.moveaxis(x, 1, -1)

    def pool(box: Array) -> Array:
        first, last = lax.round(box[1:].reshape(2, 2)[:, ::-1] * scale)
        (top, bottom), (left, right) = (
            _bins(first[axis], last[axis], size[axis], x.shape[2 + axis]) for axis in (0, 1)
        )
        height, width = (bottom - top).max(), (right - left).max()

        def add_pixel(step: Array, pooled: Array) -> Array:
            down, across = jnp.divmod(step, width)
            # A bin that is smaller than the largest reads its last pixel again.
            rows = jnp.minimum(top + down, bottom - 1)
            columns = jnp.minimum(left + across, right - 1)
            return jnp.maximum(pooled, _read_grid(pixels, box[0].astype(np.int32), rows, columns))

        nothing = jnp.full((*size, x.shape[1]), -np.inf, x.dtype)
        pooled = loops.fori_loop(0, height * width, add_pixel, nothing)
        return jnp.where(((top < bottom)[:, None] & (left < right))[..., None], pooled, 0)

    return jnp.moveaxis(jax.vmap(pool)(widen(boxes)), -1, 1)


def _bins(first: Array, last: Array, count: int, extent: int) -> Array:
    """The starts and the stops of `count` bins that cover the pixels from `first` to `last`."""
    width = div(jnp, jnp.maximum(last - first + 1, 1).astype(np.float32), count)
    edges = np.arange(count + 1, dtype=np.float32) * width
    bounds = jnp.stack([jnp.floor(edges[:-1]), jnp.ceil(edges[1:])]) + first
    return jnp.clip(bounds, 0, extent).astype(np.int32)


@op()
def non_max_suppression(
    boxes: Array,
    scores: Array,
    limit: Array,
    iou_threshold: Array,
    score_threshold: Array | None = None,
    *,
    capacity: int,
    centered: bool,
) -> Array:
    """For each image and class, the boxes that survive, best first, then -1 up to `capacity`.

    `boxes` is (image, box, 4): two opposite corners, or if `centered` a centre and a size.
    `scores` is (image, class, box).
    """
    one, other = jnp.split(jnp.swapaxes(boxes, 1, 2), 2, 1)
    if centered:
        lows, highs = one - other / 2, one + other / 2
    else:
        lows, highs = jnp.minimum(one, other), jnp.maximum(one, other)
    geometry = jnp.concatenate([lows, highs, (highs - lows).prod(1, keepdims=True)], 1)
    is_candidate = ~jnp.isnan(scores) if score_threshold is None else scores > score_threshold
    # XLA ranks by the bits: -0 below 0, and -NaN below everything.
    last = np.array(-np.nan, scores.dtype)
    keys = jnp.where(is_candidate, jnp.where(scores == 0, 0, scores), last)
    size, limit = min(_BLOCK, scores.shape[2]), jnp.minimum(limit, capacity)
    places = np.arange(size, dtype=np.int32)
    is_before = places[:, None] < places

    def select(image: Array, keys: Array, candidates: Array) -> Array:
        """Takes the candidates in blocks, best first, so the other boxes are never compared."""

        def read(indices: Array) -> Array:
            """A -1 gives NaNs, which overlap nothing."""
            return geometry.at[image, :, indices].get(mode="fill", wrap_negative_indices=False).T

        def unfinished(state: tuple[Array, ...]) -> Array:
            seen, count, *_ = state
            return (seen < candidates) & (count < limit)

        def take_block(state: tuple[Array, ...]) -> tuple[Array, ...]:
            seen, count, keys, chosen = state
            block = lax.top_k(keys, size)[1]
            own = read(block)

            def beside_chosen(step: Array, alive: Array) -> Array:
                earlier = read(lax.dynamic_slice_in_dim(chosen, step * size, size))
                return alive & ~(_ious(earlier, own) > iou_threshold).any(0)

            steps = (count + size - 1) // size
            alive = loops.fori_loop(0, steps, beside_chosen, seen + places < candidates)
            alive = _survivors(alive, (_ious(own, own) > iou_threshold) & is_before)
            slots = count + (alive[:, None] & is_before).sum(0, np.int32)
            chosen = chosen.at[jnp.where(alive, slots, len(chosen))].set(block, mode="drop")
            return seen + size, count + alive.sum(dtype=np.int32), keys.at[block].set(last), chosen

        state = jnp.int32(0), jnp.int32(0), keys, jnp.full(capacity + size, -1, np.int32)
        return loops.while_loop(unfinished, take_block, state)[-1][:capacity]

    # A CPU does least work with one class after another, and a GPU with all of them in step.
    chosen = lax.platform_dependent(
        np.repeat(np.arange(len(scores), dtype=np.int32), scores.shape[1]),
        keys.reshape(-1, scores.shape[2]),
        is_candidate.sum(2, np.int32).ravel(),
        cpu=lambda *problems: loops.map(lambda each: select(*each), problems),
        default=jax.vmap(select),
    )
    chosen = jnp.where(np.arange(capacity) < limit, chosen, -1)
    return chosen.reshape(*scores.shape[:2], capacity).astype(np.int64)


def _ious(rows: Array, columns: Array) -> Array:
    """Of boxes along the second axis. The first has two low edges, two high ones, and the area."""
    a, b = rows[:, :, None], columns[:, None]
    height, width = (
        jnp.maximum(jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]), 0) for i in (0, 1)
    )
    return div(jnp, height * width, a[4] + b[4] - height * width)


def _survivors(alive: Array, hides: Array) -> Array:
    """The boxes that no survivor hides. Only earlier ones hide, so each round settles one more."""

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        survivors = alive & ~(state[0][:, None] & hides).any(0)
        return survivors, (survivors != state[0]).any()

    return loops.while_loop(lambda state: state[1], settle, (alive, jnp.bool_(True)))[0]
