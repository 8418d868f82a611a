"""How much a model may ask for, and what becomes of running out of memory or stack below that."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType

_ADDRESSABLE = 2**62  # bytes. NumPy and XLA compute sizes in 64 bits, and XLA aborts on overflow.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What `load` lets a model ask for.

    Attributes:
        nodes: ONNX nodes, with those of subgraphs and those that inlining makes.
        nesting: levels of subgraphs and function calls.
        bytes: the size of one tensor, and of the buffer that XLA plans for intermediate results.
        cache_bytes: the size of all entries in `cache_dir`.
    """

    nodes: int = 1_000_000
    nesting: int = 64
    bytes: int = 256 * 2**30
    cache_bytes: int = 2**30

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not (is_whole and 0 <= value <= _ADDRESSABLE):
                raise Error(f"the limit {name} must be a whole number up to 2**62, not {value!r}")


DEFAULT_LIMITS = Limits()


def exceeded(limits: Limits, name: str, fact: str) -> Error:
    return Error(
        f"{fact}, and the limit is {getattr(limits, name):,}. To raise it, give load "
        f"limits=jaxgraph.Limits({name}=...), or the command --max-{name}."
    )


def require_bytes(limits: Limits, subject: str, type: TensorType) -> None:
    if not type.size:
        require_addressable(subject, type)
    elif type.nbytes > limits.bytes:
        raise exceeded(limits, "bytes", f"{subject} is {type}, which takes {type.nbytes:,} bytes")


def require_addressable(subject: str, type: TensorType) -> None:
    """Even a tensor that takes no memory has strides."""
    if math.prod(filter(None, type.shape)) * type.dtype.itemsize > _ADDRESSABLE:
        raise Error(f"{subject} is {type}, which is beyond what 64 bits can address")


def exhaustion(error: BaseException | None) -> str | None:
    """What has run out, if that is what the error says."""
    if isinstance(error, RecursionError):
        return (
            f"the model is nested too deeply for Python's {sys.getrecursionlimit():,} frames. "
            "To allow more, call sys.setrecursionlimit"
        )
    if isinstance(error, RuntimeError | ValueError) and "YNNPACK operation failed" in str(error):
        # Its status does not say why. It allocates its own buffers, which are in no plan.
        return (
            "there is not enough memory, most likely, for the intermediate tensors of one fused "
            "kernel. Use a smaller batch or shorter inputs, or allow the process more memory. "
            f"XLA says: {str(error).splitlines()[0]}"
        )
    # JAX passes XLA's status on as text, in errors of either class.
    is_status = isinstance(error, RuntimeError | ValueError) and any(
        words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
    if is_status or isinstance(error, MemoryError):
        detail = str(error).partition("\n")[0]
        return f"there is not enough memory{detail and ': '}{detail}"
    return None


class _ExhaustionAsError(contextlib.ContextDecorator):
    def __enter__(self) -> None:
        pass

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if error is not None and (reason := exhaustion(error)):
            raise Error(reason) from error


exhaustion_as_error = _ExhaustionAsError()  # a context or a decorator
