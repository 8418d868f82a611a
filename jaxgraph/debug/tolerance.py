"""How far one result is from another, and how far rounding alone can take it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxgraph.compiler.options import Options
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType, is_float

_MASK_LIKE = -5e3  # scores under a mask of -10,000 or less must not set a tensor's scale
_SURELY_MASKED = -1e9


@dataclass(frozen=True, order=True)
class Tolerance:
    """A bound on the worst element's |difference| / (|expected| + scale).

    The scale is the expected tensor's "typical" (root mean square) or "largest" magnitude. With
    "norm" the bound is on the norm of the difference over the norm of the tensor.
    """

    bound: float
    scale: Literal["typical", "largest", "norm"] = "typical"


BY_TYPE = {
    "float64": Tolerance(1e-9),
    "float32": Tolerance(1e-4),
    "float16": Tolerance(1e-2, "largest"),
    "bfloat16": Tolerance(5e-2, "largest"),
}
_FOR_8_BITS = Tolerance(0.25, "largest")
# For outputs, once each node is known to be right: how far a model may amplify rounding errors.
AMPLIFIED = Tolerance(1e-2, "largest")
QUANTIZED = Tolerance(0.2, "norm")


def of_type(dtype: np.dtype) -> Tolerance:
    if dtype.kind == "c":
        dtype = np.finfo(dtype).dtype
    return BY_TYPE.get(dtype.name, _FOR_8_BITS) if is_float(dtype) else Tolerance(0)


def of_options(options: Options) -> Tolerance:
    """The tolerance of the chosen precision. A GPU's TF32 has as many digits as float16."""
    is_tf32 = options.precision is None and options.target.platform == "gpu"
    return BY_TYPE.get("float16" if is_tf32 else options.precision or "", Tolerance(0))


def of_graphs(graphs: Iterable[Graph]) -> Tolerance:
    """The tolerance of the narrowest type that the graphs compute in. 8-bit types only store."""
    nodes = (node for graph in graphs for node in graph.walk() if not node.is_constant)
    dtypes = {value.dtype for node in nodes for value in node.outputs}
    return max((of_type(each) for each in dtypes if each.itemsize > 1), default=Tolerance(0))


@dataclass(frozen=True)
class Comparison:
    """`error` is relative; for integers and strings it is the share of elements that differ.

    It is infinite where no number would do, and then `remark` says why.
    """

    name: str
    error: float
    tolerance: float
    largest_difference: float = 0.0
    remark: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return self.remark or f"error {self.error:.2g}, tolerance {self.tolerance:.2g}"


def compare(
    name: str, actual: Any, expected: Any, floor: Tolerance, *, is_exact_bound: bool = False
) -> Comparison:
    """Compares within `floor`, or the type's tolerance if looser and not `is_exact_bound`."""
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        pairs = zip(actual, expected, strict=True)
        items = (compare(name, *pair, floor, is_exact_bound=is_exact_bound) for pair in pairs)
        return max(items, key=lambda x: (not x.ok, x.error), default=Comparison(name, 0, 0))
    if isinstance(expected, dict) and isinstance(actual, dict) and set(actual) == set(expected):
        actual, expected = (np.float32([d[k] for k in expected]) for d in (actual, expected))  # type: ignore[arg-type]
    if (found := kind_of(actual)) != (wanted := kind_of(expected)):
        return Comparison(name, math.inf, 0, remark=f"{found} instead of {wanted}")
    if not isinstance(expected, np.ndarray):
        return Comparison(name, 0 if actual == expected else math.inf, 0)
    own = of_type(expected.dtype)
    is_quantized = floor.scale == "norm" and expected.dtype.kind in "iu" and expected.itemsize <= 2
    if not expected.size:
        return Comparison(name, 0, own.bound)
    if not own.bound and not is_quantized:
        share = float(np.mean(actual != expected))
        return Comparison(name, share, 0, remark=f"{share:.2%} differ" if share else "")
    with np.errstate(all="ignore"):
        return _compare_numbers(
            name, actual, expected, floor if is_exact_bound else max(own, floor)
        )


def kind_of(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return str(TensorType.of(data))
    return "none" if data is None else f"a {type(data).__name__} of {len(data)}"


def _compare_numbers(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance
) -> Comparison:
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    a, b = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    counts = np.isfinite(a) & np.isfinite(b)
    is_alike = counts | (a == b) | (np.isnan(a) & np.isnan(b))
    if tolerance.scale != "typical":  # a narrower type has another lowest number
        masked = (a.real <= _SURELY_MASKED) & (b.real <= _SURELY_MASKED)
        counts, is_alike = counts & ~masked, is_alike | masked
    if not is_alike.all():
        remark = f"{np.sum(~is_alike)} of {a.size} elements differ by a NaN or an Inf"
        return Comparison(name, math.inf, tolerance.bound, math.inf, remark)
    if not counts.all():
        a, b = a[counts], b[counts]
    difference, size = np.abs(a - b), np.abs(b)
    if not difference.any():
        return Comparison(name, 0, tolerance.bound)
    unmasked = size[b.real > _MASK_LIKE]
    sample = unmasked if unmasked.any() else size if size.any() else difference
    largest = sample.max()
    typical = largest * np.sqrt(np.mean(np.square(sample / largest)))
    if tolerance.scale == "norm":
        error = np.sqrt(np.mean(np.square(difference / typical)))
    else:
        error = np.max(difference / (size + (typical if tolerance.scale == "typical" else largest)))
    return Comparison(name, float(error), tolerance.bound, float(difference.max()))
