"""Attention on a GPU. A rule chooses cuDNN's kernel, since without cuDNN it cannot be traced."""

from __future__ import annotations

import dataclasses
import functools
from typing import Protocol

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.precision import HALF_TYPES
from jaxgraph.rewrites.rules import Declined, Outcome, Rule, rule

_LARGEST_HEAD = 128  # on every GPU that has the kernel


class Gpu(Protocol):
    def why_no_fused_attention(self) -> str | None: ...

    def __hash__(self) -> int: ...


@functools.cache  # rules compare by identity, and are part of a program's key
def rule_for(gpu: Gpu) -> Rule:
    function = functools.partial(attention_to_cudnn.function, gpu=gpu)
    return dataclasses.replace(attention_to_cudnn, function=function)


@rule(Op("attention"), exact=False)
def attention_to_cudnn(b: Builder, root: Node, gpu: Gpu) -> Outcome:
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
    scale, zeroes = root.attrs["scale"], root.attrs.get("zero_masked_rows", False)
    return b.cudnn_attention(q, k, v, *bias, like=root, scale=scale, zero_masked_rows=zeroes)
