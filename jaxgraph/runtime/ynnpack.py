"""Keeps YNNPACK, the library behind XLA's CPU fusions, from changing results.

In JAX 0.10 its fusions with a reduction miscompile some dots and convolutions, lose the NaNs of a
maximum, and overflow `exp` too early. Our own compilations turn them off. Those of a user, of
`to_jax` or of an exported program, do not, so there the ops at risk are fenced off.

In JAX 0.12 it makes NaNs where two bfloat16 maxima or minima of one fusion share a bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph.ir.types import is_float
from jaxgraph.ops.registry import OPS, Array

ONLY_DOTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

_BOUNDS = frozenset({"max", "min", "relu", "bias_activation"})
_WRONG_IF_FUSED = _BOUNDS | {"hard_sigmoid", "max_of_taps", "exp", "expm1"}
# A reduction -> a number that it prefers to 0
_LOSE_NANS = {"reduce_max": 1, "max_pool": 1, "reduce_min": -1}


def is_faulty(platform: str) -> bool:
    return platform == "cpu" and jax.__version_info__ < (0, 12)


def needs_float32(op: str, platform: str, operands: Sequence[Array]) -> bool:
    return op in _BOUNDS and platform == "cpu" and operands[0].dtype == jnp.bfloat16


def lower_in_float32(op: str, /, *operands: Array, **attrs: Any) -> Array:
    wide = (x.astype(jnp.float32) for x in operands)
    return OPS[op].lower(*wide, **attrs).astype(jnp.bfloat16)


def lower_fenced(op: str, /, *operands: Array, **attrs: Any) -> Any:
    """The op, in a form that is right whatever fusions are on."""
    definition = OPS[op]
    if definition.product:
        arrays = [_fence_gradient(x) if is_float(x.dtype) else x for x in operands]
        return jax.tree.map(_fence, definition.lower(*arrays, **attrs))
    if op in _WRONG_IF_FUSED:
        return _fence(definition.lower(*map(_fence, operands), **attrs))
    y = definition.lower(*operands, **attrs)
    if op in _LOSE_NANS and is_float(y.dtype):
        marks = jnp.isnan(*operands).astype(y.dtype) * _LOSE_NANS[op]
        return jnp.where(definition.lower(marks, **attrs) == _LOSE_NANS[op], jnp.nan, y)
    return y


def _fence(x: Array) -> Array:
    """An identity that YNNPACK cannot fuse. A barrier would be gone before XLA picks fusions."""
    if not is_float(x.dtype):
        return x
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


@jax.custom_jvp
def _fence_gradient(x: Array) -> Array:
    """The gradient of a product's operand is a product too. The operand itself is not copied."""
    return x


_fence_gradient.defjvps(lambda tangent, *_: _fence(tangent))
