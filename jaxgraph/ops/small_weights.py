"""Products with weights that stay as small as they are stored: 2- to 8-bit codes, or 16-bit floats.

A product with few rows is bound by reading its weight, and XLA's CPU dot would first widen that in
memory. So it is written as *slabs*: sixteen rows of the weight, each times its element of `x`, are
added up in one elementwise kernel, and only those partial sums are stored and reduced.

Codes lie in int32 *words* of the shape [depth / codes in a word, columns], the first one lowest.
`scales` and `zeros` broadcast to [blocks, columns]. For a GPU, all three are transposed.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.registry import WIDE_VECTORS, Array, Namespace, op, portable_op

_Function = TypeVar("_Function", bound=Callable[..., Any])

SLAB = 16  # 32 rows gain a tenth, and take twice as long to compile
_LARGE_WEIGHT = 1 << 18  # codes. From here on that tenth is worth the time.
# The default schedule widens all weights first, since nothing that they depend on is pending.
_ONE_AT_A_TIME = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def _traced_once(function: _Function) -> _Function:
    """A slab has hundreds of primitives, and a model's layers have only a few shapes."""
    jitted = jax.jit(
        jax.disable_jit()(function), static_argnames=_attributes(function), inline=True
    )
    return cast(_Function, functools.wraps(function)(jax.disable_jit(False)(jitted)))


def _attributes(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


@op(product=True, cpu_options=WIDE_VECTORS)
@_traced_once
def slab_matmul(x: Array, weight: Array, *, float32_result: bool = False) -> Array:
    """`x @ weight`, which for int8 is int32.

    A slab's rows lie far apart, so that the kernel reads long runs, which the CPU prefetches.
    """
    depth, columns = weight.shape
    height, wide = math.gcd(depth, SLAB), np.int32 if weight.dtype == np.int8 else np.float32
    runs = weight.reshape(height, -1, columns)
    factors = lax.optimization_barrier(x.astype(wide).reshape(-1, height, depth // height, 1))
    total = _total(_sum(runs[i].astype(wide) * factors[:, i] for i in range(height)), x)
    return total if float32_result or wide is np.int32 else total.astype(x.dtype)


@op(product=True, cpu_options=WIDE_VECTORS)
@_traced_once
def packed_slab_matmul(
    x: Array, words: Array, scales: Array, zeros: Array, *, bits: int, blocks: int
) -> Array:
    """`x @ unpack_words(...)`, for few rows on the CPU."""
    depth, per_word = x.shape[-1], 32 // bits
    is_large = depth * words.shape[1] > _LARGE_WEIGHT
    height = math.gcd(depth // blocks, 2 * SLAB if is_large else SLAB)
    layout = (blocks, depth // blocks // height)
    slabs, factors = words.reshape(*layout, height // per_word, -1), _factors(x, *layout, height)
    scales, zeros = (each.astype(np.float32)[:, None] for each in (scales, zeros))
    unit = 1 / (height << bits)  # of a code, so that no sum overflows before it is scaled
    scales, zeros = scales * (height << bits), zeros * unit
    words_at = [slabs[:, :, i] for i in range(height // per_word)]
    halves = [x for word in words_at for x in (word, lax.shift_right_logical(word, np.int32(16)))]

    # A code stays where it lies, in the mantissa of a float whose digit there is one unit.
    # The halves share these, since XLA takes as long to merge equal ops as to compile them.
    def constants(shift: int) -> list[Array]:
        base = np.float32(unit * 2 ** (23 - shift))
        parts = np.int32(2**bits - 1 << shift), base.view(np.int32), base + zeros
        return [jnp.broadcast_to(each, halves[0].shape) for each in parts]

    def term(pair: tuple[Array, list[Array]], factor: Array) -> Array:
        half, (mask, exponent, zero) = pair
        raised = lax.bitwise_or(lax.bitwise_and(half, mask), exponent)
        # Taken from the sum, the zero point would cancel what a huge input had rounded away.
        return lax.mul(lax.sub(lax.bitcast_convert_type(raised, np.float32), zero)[None], factor)

    codes = itertools.product(halves, map(constants, range(0, 16, bits)))
    sums = _sum(map(term, codes, factors)) * scales
    return _total(sums.reshape(len(sums), -1, words.shape[1]), x).astype(x.dtype)


@op(product=True)
@_traced_once
def packed_row_matmul(
    x: Array,
    words: Array,
    scales: Array,
    zeros: Array,
    *,
    bits: int,
    blocks: int,
    by_word: bool,
) -> Array:
    """The same for a GPU, where a sum along each row is one kernel that stores no matrix.

    With `by_word` a thread adds up the codes of a word and scales them once. Else it has one code.
    The result is float32.
    """
    per_word = 32 // bits
    if x.size == x.shape[-1] and not by_word:
        weight = _dequantized(words, scales, zeros, bits, blocks, axis=1)
        y = (weight * x.astype(np.float32).reshape(weight.shape[1:])).sum((1, 2, 3))
        return lax.optimization_barrier(y).reshape(*x.shape[:-1], -1)
    # The rows are the inner axis, so that those which read the same words run together.
    words = words.reshape(len(words), 1, blocks, -1)
    rows = x.astype(np.float32).reshape(1, -1, *words.shape[2:], per_word)
    scales, zeros = (each.astype(np.float32)[:, None, :, None] for each in (scales, zeros))
    unit = 1 / (per_word << bits)  # of a code, so that nothing overflows before it is scaled

    def terms(words: Array, shifts: Any, zeros: Array, rows: Array) -> Array:
        # The row comes before the scale. XLA would store a whole weight that several rows share.
        return (((words >> shifts) & (2**bits - 1)).astype(np.float32) - zeros) * unit * rows

    if by_word:
        sums = _sum(terms(words, i * bits, zeros, rows[..., i]) for i in range(per_word))
    else:
        shifts, scales = np.arange(0, 32, bits, dtype=np.int32), scales[..., None]
        sums = terms(words[..., None], shifts, zeros[..., None], rows)
    y = (sums * (scales * (per_word << bits))).sum(tuple(range(2, sums.ndim)))
    return lax.optimization_barrier(y).T.reshape(*x.shape[:-1], -1)


@op(cpu_options=_ONE_AT_A_TIME)
def unpack_words(
    words: Array, scales: Array, zeros: Array, *, bits: int, blocks: int, axis: int, to: np.dtype
) -> Array:
    """The matrix `(codes - zeros) * scales`, made anew in each run. The words run along `axis`."""
    weight = _dequantized(words, scales, zeros, bits, blocks, axis).astype(to)
    return weight.reshape(len(words), -1).T if axis else weight.reshape(-1, words.shape[1])


@op(cpu_options=_ONE_AT_A_TIME)
def widen_weight(weight: Array) -> Array:
    """The weight in float32, made anew in each run."""
    return lax.optimization_barrier(weight.astype(np.float32))


@portable_op()
def pack_words(xp: Namespace, codes: Array, *, bits: int, offset: int) -> Array:
    """Words of `codes + offset`, along the last axis."""
    codes = (codes.astype(np.int16) + offset if offset else codes).astype(np.uint8)
    per_byte = 8 // bits
    packed = _sum(codes[:, i::per_byte] << i * bits for i in range(per_byte))
    return packed.reshape(-1).view(np.int32).reshape(len(codes), -1)


def _dequantized(
    words: Array, scales: Array, zeros: Array, bits: int, blocks: int, axis: int
) -> Array:
    """With three axes for the one of the words: blocks, words in a block, and codes in a word."""
    words = words.reshape(*words.shape[:axis], blocks, -1, 1, *words.shape[axis + 1 :])
    shifts = np.arange(0, 32, bits, dtype=np.int32).reshape(-1, *(1,) * (1 - axis))
    scales, zeros = (
        jnp.expand_dims(x, (axis + 1, axis + 2)).astype(np.float32) for x in (scales, zeros)
    )
    return (((words >> shifts) & (2**bits - 1)).astype(np.float32) - zeros) * scales


def _factors(x: Array, *layout: int) -> list[Array]:
    """For each row of a slab, its elements of `x`. The barrier keeps their making out of it."""
    rows = lax.optimization_barrier(x.astype(np.float32).reshape(-1, *layout))
    return [lax.slice_in_dim(rows, i, i + 1, axis=-1) for i in range(layout[-1])]


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _total(sums: Array, x: Array) -> Array:
    """Fused into the reduction, the slabs would not be vectorized."""
    total = jnp.sum(lax.optimization_barrier(sums), 1, sums.dtype)
    return lax.optimization_barrier(total).reshape(*x.shape[:-1], -1)
