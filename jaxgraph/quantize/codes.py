"""What each weight becomes, and the error that this makes at its nodes."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from jaxgraph.quantize import solvers
from jaxgraph.quantize.sites import Weight
from jaxgraph.quantize.statistics import Channels

_LARGEST_BIAS = 2**30  # in steps of the product, as an int32


@dataclasses.dataclass(eq=False)
class Codes:
    """A weight's matrix as `(codes - zeros) * scales`, with a scale for each row or each block."""

    type: str
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    method: str = "nearest"
    smoothing: np.ndarray | None = None  # by which each column was multiplied
    error: float = 0.0
    least_peak: float | None = None  # of its input's rows, if no negative element is larger

    @property
    def nbytes(self) -> int:
        if self.zeros is None:
            return self.codes.size + self.scales.nbytes
        return (self.codes.size + self.zeros.size) // 2 + self.scales.nbytes

    def dequantized(self) -> np.ndarray:
        steps, scales = self.codes.astype(np.float32), self.scales.astype(np.float32)
        if self.zeros is None:
            return steps * scales[:, None]
        zeros, scales = (
            x.repeat(solvers.BLOCK, 1)[:, : steps.shape[1]] for x in (self.zeros, scales)
        )
        return (steps - zeros) * scales


def solved(
    weight: Weight,
    type: str,
    activations: str | None,
    seen: Channels | None,
    smoothing: np.ndarray | None = None,
    bias_steps: np.ndarray | float = 0.0,
) -> Codes:
    """`bias_steps` is the size of a convolution's bias over its input's scale."""
    matrix, dtype = np.ascontiguousarray(weight.matrix, np.float32), weight.matrix.dtype
    smoothed = matrix if smoothing is None else matrix * smoothing
    # Runtimes gather only int8, and have 4-bit kernels only for matrix products.
    if weight.kind == "table" or (weight.kind, type) == ("conv", "int4"):
        type = "int8"
    method, zeros = "nearest" if smoothing is None else "smoothed", None
    if type == "int8":
        is_by_row = activations == "int8" and any(x.kind == "product" for x in weight.sites)
        codes, scales = solvers.int8(smoothed, dtype, bias_steps / _LARGEST_BIAS, is_by_row)
    elif type == "float8":
        codes, scales = solvers.float8(smoothed, dtype)
    else:
        hessian = seen.hessian if seen and seen.has_usable_hessian else None
        if hessian is not None:
            method = "GPTQ" if smoothing is None else "smoothed, GPTQ"
            hessian = hessian if smoothing is None else hessian / np.outer(smoothing, smoothing)
        codes, scales, found = solvers.int4(smoothed, dtype, hessian)
        zeros = np.array(found)
    stored = np.array(scales).astype(dtype)
    result = Codes(type, np.array(codes), stored, zeros, method, smoothing)
    result.error = _error(matrix, result, activations, seen)
    return result


def _error(
    matrix: np.ndarray, codes: Codes, activations: str | None, seen: Channels | None
) -> float:
    """Of the product on some rows that calibration saw, or without those of the weight itself."""
    if seen is None or not seen.rows.any():
        return relative_error(codes.dequantized(), matrix)
    rows = seen.rows if codes.smoothing is None else seen.rows / codes.smoothing
    if activations:
        peaks = np.maximum(np.abs(rows).max(1, keepdims=True), np.finfo(np.float32).smallest_normal)
        if activations == "int8":
            rows = np.rint(rows / peaks * 127) * peaks / 127
        else:
            steps = (rows / peaks * solvers.LARGEST_FLOAT8).astype(solvers.FLOAT8)
            rows = steps.astype(np.float32) * peaks / solvers.LARGEST_FLOAT8
    return relative_error(rows @ codes.dequantized().T, seen.rows @ matrix.T)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    flat = (x.ravel() for x in (actual - expected, expected))
    # In float64, which the squares cannot overflow, but without a copy in that type.
    difference, size = (math.sqrt(np.einsum("i,i", x, x, dtype=np.float64)) for x in flat)
    return difference / size if size else math.inf if difference else 0.0
