"""Attention on a GPU. A rule chooses cuDNN's kernel, since without cuDNN it cannot be traced."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.precision import HALF_TYPES
from jaxgraph.rewrites.rules import Declined, Outcome, Rule, rule

_LARGEST_HEAD = 128  # on every GPU that has the kernel
# In float32, a bias of this size rounds away any score below 32.
_ABSORBING = 2.0**29
# This far below the row's top a key has no weight, and the kernel's exponents are still accurate.
_FLOOR = -(2.0**24)

# The kernel's bias, the rows whose scores are lost, and those that are to be zeros.
_Mask = tuple[Value, Value, Value | None]


class Gpu(Protocol):
    def why_no_fused_attention(self) -> str | None: ...

    def __hash__(self) -> int: ...


@functools.cache  # rules compare by identity, and are part of a program's key
def rule_for(gpu: Gpu) -> Rule:
    function = functools.partial(attention_to_cudnn.function, gpu=gpu)
    return dataclasses.replace(attention_to_cudnn, function=function)


@rule(Op("attention"), exact=False)
def attention_to_cudnn(b: Builder, root: Node, memo: dict[Any, _Mask], gpu: Gpu) -> Outcome:
    """Run half-precision attention in cuDNN's fused kernel, which never stores the scores.

    The kernel only adds a mask, so a score that is NaN or infinite then makes its row NaN, even
    where the model overwrote it.
    """
    q, k, v, *bias = root.inputs[:4]
    if q.dtype not in HALF_TYPES.values():
        return Declined(f"cuDNN's kernel takes bfloat16 or float16, not {q.dtype}")
    if root.attrs.get("softcap"):
        return Declined("cuDNN's kernel does not cap the scores")
    if root.attrs["scale"] <= 0:
        return Declined("the scale is not positive")
    if not (q.type.size and k.type.size):
        return Declined("an operand is empty")
    size = q.shape[3]
    if size % 8 or size > _LARGEST_HEAD or v.shape[3] != size:
        return Declined(f"the heads are not of one size, a multiple of 8 up to {_LARGEST_HEAD}")
    # Not every version of cuDNN takes these, and a refusal would fail the whole compilation.
    if k.shape[2] == 1 or (bias and k.shape[2] % 2):
        return Declined("there is one key, or a bias and an odd number of keys")
    if (reason := gpu.why_no_fused_attention()) is not None:
        return Declined(reason)
    scale = root.attrs["scale"]
    if not bias:
        return b.cudnn_attention(q, k, v, scale=scale, like=root)
    key = (bias[0], q.dtype, q.shape[2], k.shape[2], root.attrs.get("zero_masked_rows", False))
    if key not in memo or not memo[key][0].uses:
        memo[key] = _mask(b, root, *key)
    distances, lost, masked = memo[key]
    # A row that a finite mask covers whole is uniform in the model.
    q = b.where(lost, 0, q, like=root)
    if masked is not None and masked.shape[1:3] == (1, 1):
        v, masked = b.where(masked, 0, v, like=root), None  # fuses into what computes v
    y = b.cudnn_attention(q, k, v, distances, scale=scale, like=root)
    return y if masked is None else b.where(masked, 0, y, like=root)


def _mask(
    b: Builder, root: Node, bias: Value, half: np.dtype, queries: int, keys: int, zeroes: bool
) -> _Mask:
    """The usual masks overflow in half precision. Distances from each row's top act the same.

    Layers share this work. Inside the op, it would bring every layer's names to each one's kernels.
    """
    emit = functools.partial(b.emit, like=bias.producer or root)
    if bias.dtype.itemsize < 4:
        bias = emit("cast", bias, to=np.float32)
    if bias.rank < 4:
        bias = emit("reshape", bias, shape=(1,) * (4 - bias.rank) + bias.shape)
    top = emit("reduce_max", bias, axes=[3], keepdims=True)
    lost = emit("greater_equal", emit("abs", top), _ABSORBING)
    distances = emit("max", emit("sub", bias, top), max(_FLOOR, float(jnp.finfo(half).min)))
    masked = None
    if zeroes:  # otherwise such a row is NaN by now, as it should be
        masked = emit("equal", top, -np.inf)
        distances = emit("where", masked, 0, distances)
    distances = emit("cast", distances, to=half)
    return emit("broadcast", distances, shape=(*bias.shape[:2], queries, keys)), lost, masked
