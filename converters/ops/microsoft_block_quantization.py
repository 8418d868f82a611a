"""The com.microsoft ops whose weights alone are quantized, in blocks."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.linalg import transposed
from jaxgraph.converters.ops.quantization import zero_point_of
from jaxgraph.ir.graph import Value


def unpacked(c: Context, x: Value, bits: int, count: int) -> Value:
    """The first `count` codes in each row of bytes."""
    c.require(bits in (2, 4, 8), f"bits={bits} is not supported")
    fits = x.dtype == np.uint8 and x.shape[-1] == -(-count * bits // 8)
    c.require(fits, f"the rows of {x.type} are not {count} codes of {bits} bits")
    return x if bits == 8 else c.unpack(x, radix=2**bits, group=1, count=count)


@converts("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    c: Context,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    block_of: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least that is allowed, so full precision serves every level
    weight_prepacked: int = 0,
) -> Value:
    c.require(not weight_prepacked, "weights prepacked for a CUDA kernel are not supported")
    c.require(block_size > 0, "block_size must be positive")
    c.require(a.shape[-1:] == (K,), f"the rows of {a.type} do not have K={K} elements")
    if b.type.size:
        weights = _weights(c, b, scales, zero_points, block_of, K, N, block_size, bits)
        y = c.matmul(a, transposed(c, weights))
    else:  # an omitted projection
        y = c.full((*a.shape[:-1], N), 0, a.dtype)
    c.require(bias is None or bias.shape == (N,), "needs one bias for each column")
    return y if bias is None else c.add(y, bias)


def _weights(
    c: Context,
    packed: Value,
    scales: Value,
    zero_points: Value | None,
    block_of: Value | None,
    depth: int,
    columns: int,
    block_size: int,
    bits: int,
) -> Value:
    """Dequantized, as (columns, depth)."""
    blocks = -(-depth // block_size)
    codes = unpacked(c, c.reshaped(packed, (columns, blocks, -1)), bits, block_size)
    if block_of is not None:  # each element names its block
        codes = _first_columns(c, c.reshape(codes, shape=(columns, -1)), depth)
        block_of = _first_columns(c, c.reshape(block_of, shape=(1, -1)), depth)
        require_in_range(c, block_of, blocks, "position")

    def spread(per_block: Value) -> Value:
        if block_of is None:
            return c.reshape(per_block, shape=(columns, blocks, 1))
        chosen = c.gather(c.reshaped(per_block, (columns, blocks)), block_of, axis=1)
        return c.reshape(chosen, shape=(columns, depth))

    if zero_points is None:
        zero_points = c.literal(2 ** (bits - 1), np.uint8)
    elif zero_points.type.is_float:
        codes, zero_points = c.cast(codes, to=zero_points.dtype), spread(zero_points)
    else:
        zero_points = spread(unpacked(c, c.reshaped(zero_points, (columns, -1)), bits, blocks))
    weights = c.dequantize(codes, spread(scales), zero_points, to=scales.dtype)
    return _first_columns(c, c.reshape(weights, shape=(columns, -1)), depth)


def _first_columns(c: Context, x: Value, count: int) -> Value:
    return x if x.shape[1] == count else c.slice(x, ranges=[(0, x.shape[0], 1), (0, count, 1)])


# What bitsandbytes' sixteen codes stand for, by quant_type: FP4, and NF4 (the normal's quantiles).
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_BNB4_LEVELS = {
    0: (*_FP4, *(-level for level in _FP4)),
    1: (
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
}


@converts("MatMulBnb4", domain="com.microsoft")
def matmul_bnb4(
    c: Context,
    a: Value,
    b: Value,
    peaks: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # only keeps ONNX Runtime from caching the weights
) -> Value:
    """The blocks run through the flattened (N, K) matrix, and a byte's high half comes first."""
    c.require(quant_type in _BNB4_LEVELS, f"quant_type={quant_type} is not supported")
    c.require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    depth, count = K if transB else N, N * K
    pairs, blocks = -(-count // 2), -(-count // block_size)
    c.require(a.shape[-1:] == (depth,), f"the rows of {a.type} do not have {depth} elements")
    fits = b.type.size >= pairs and peaks.type.size >= blocks
    c.require(fits, f"needs {pairs} bytes and {blocks} scales, not {b.type} and {peaks.type}")

    def first(x: Value, size: int) -> Value:
        return _first_columns(c, c.reshape(x, shape=(1, -1)), size)

    codes = c.flip(unpacked(c, c.reshape(b, shape=(-1, 1)), 4, 2), axes=[1])
    levels = c.gather(c.literal(_BNB4_LEVELS[quant_type], a.dtype), first(codes, count), axis=0)
    scales = c.repeat(first(peaks, blocks), axis=1, count=min(block_size, count))
    weights = c.reshape(c.mul(levels, first(scales, count)), shape=(N, K))
    return c.matmul(a, transposed(c, weights) if transB else weights)


@converts("GatherBlockQuantized", domain="com.microsoft")
def gather_block_quantized(
    c: Context,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gathers first, so that only the chosen rows are ever dequantized.

    An index out of range is treated as Gather treats it. ONNX Runtime reads zeros there.
    """
    gathered, blocked = c.axis(gather_axis, data.rank), c.axis(quantize_axis, data.rank)
    is_packed = data.dtype == np.uint8 and bits != 8
    c.require(not is_packed or bits in (2, 4), f"bits={bits} is not supported")
    c.require(not is_packed or gathered < blocked == data.rank - 1, "packs only the last axis")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits) if is_packed else data.shape
    c.require(block_size >= (0 if data.type.is_float else 1), "block_size must be positive")
    block_size = block_size or shape[blocked]
    per_block = tuple(-(-n // block_size) if i == blocked else n for i, n in enumerate(shape))
    if data.type.is_float and scales.rank == data.rank and scales.shape != per_block:
        scales = c.broadcast(scales, shape=per_block)
    c.require(scales.shape == per_block, f"needs scales of the shape {list(per_block)}")

    size, wanted = shape[gathered], c.as_type(indices, np.int64)
    require_in_range(c, indices, size)
    is_inside = c.and_(c.greater_equal(wanted, -size), c.less(wanted, size))
    rows = c.mod(wanted, size)

    def pick(x: Value, positions: Value, count: int) -> Value:
        x = c.gather(x, positions, axis=gathered)
        return unpacked(c, x, bits, count) if is_packed and x.dtype == np.uint8 else x

    def pick_parameter(x: Value) -> Value:
        if gathered == blocked:
            return pick(x, c.div(rows, block_size), per_block[-1])
        block_of = c.div(c.iota(size=shape[blocked], dtype=np.int64), block_size)
        axis = blocked + (indices.rank - 1 if blocked > gathered else 0)
        return c.gather(pick(x, rows, per_block[-1]), block_of, axis=axis)

    if zero_points is None:
        zero_points = c.literal(2 ** (bits - 1) if data.dtype == np.uint8 else 0, data.dtype)
    else:
        fits = zero_points.shape[:-1] == per_block[:-1]
        fits = fits and (is_packed or zero_points.shape == per_block)
        c.require(fits, f"needs one zero point for each scale, not {zero_points.type}")
        zero_points = pick_parameter(zero_point_of(c, data, zero_points))
    codes = pick(data, rows, shape[-1])
    y = c.dequantize(codes, pick_parameter(scales), zero_points, to=scales.dtype)
    trailing = (1,) * (data.rank - gathered - 1)
    return c.where(c.reshaped(is_inside, indices.shape + trailing), y, np.nan)
