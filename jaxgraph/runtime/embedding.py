"""Lowering into a computation that the user transforms and compiles, without our XLA options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import is_float
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.executable import xla_options
from jaxgraph.runtime.lowering import Lowering

# The ops that may begin or end with a dot or a convolution.
_PRODUCTS = frozenset(
    ("matmul", "streamed_matmul", "grouped_matmul", "einsum", "attention", "dft", "custom")
    + ("conv", "streamed_conv", "winograd_conv", "deform_conv")
)


@dataclass(frozen=True)
class EmbeddedLowering(Lowering):
    """Where XLA miscompiles a product that it fuses into a reduction, it keeps the two apart."""

    platform: str

    def _lower(self, node: Node, operands: list[Array], keys: Array | None) -> Any:
        if not any(jnp.issubdtype(value.dtype, jnp.inexact) for value in node.outputs):
            # JAX would still differentiate the op's inside, which may be in float64.
            operands = lax.stop_gradient(operands)
        if node.op not in _PRODUCTS or not _has_faulty_fusions(self.platform):
            return super()._lower(node, operands, keys)
        operands = [_fence_gradient(x) if is_float(x.dtype) else x for x in operands]
        return jax.tree.map(_fence, super()._lower(node, operands, keys))


def _has_faulty_fusions(platform: str) -> bool:
    return "xla_cpu_experimental_ynn_fusion_type" in xla_options(platform)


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
