"""ONNX Runtime's own fused norms, activations and rotary embedding."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgraph.converters.export.attention import heads_merged, heads_split, rotary_tables
from jaxgraph.converters.export.registry import FUSED_OPSET, Emitter, Ints, exports, sizes_as_named
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Value

ONNX_RUNTIME, MICROSOFT = "onnxruntime", "com.microsoft"


def has_kernels(*values: Value | None) -> bool:
    return {value.dtype.name for value in values if value} in ({"float32"}, {"float16"})


def without_bias(e: Emitter, x: Value) -> tuple[Value, Value | None]:
    """The two terms, if it is the sum of a tensor and a constant vector."""
    if add := e.absorbed(x, "add"):
        for term, bias in add.inputs, add.inputs[::-1]:
            if bias.constant and bias.shape == x.shape[-1:] and term.type == x.type:
                return term, bias
    return x, None


@exports("layer_norm", "rms_norm", runtime=ONNX_RUNTIME)
def skip_norm(
    e: Emitter,
    x: Value,
    scale: Value | None = None,
    shift: Value | None = None,
    *,
    axes: Ints,
    epsilon: float,
) -> Value | None:
    if e.target.quantizes_activations:  # for the CPU, where the op takes twice as long as its parts
        return None
    add = e.absorbed(x, "add", is_shared=True)
    if add is None or x.rank not in (2, 3) or list(axes) != [x.rank - 1] or is_open(x.shape[-1]):
        return None
    scale = scale or e.literal(np.ones(x.shape[-1], x.dtype))
    vectors = [each for each in (scale, shift) if each]
    if not has_kernels(x, *vectors) or not all(
        v.constant and v.shape == x.shape[-1:] for v in vectors
    ):
        return None
    # The op broadcasts only its second operand, and takes a bias only for its first.
    term, skip = sorted(add.inputs, key=lambda v: (v.type != x.type, not without_bias(e, v)[1]))
    with sizes_as_named(e.graph):
        if term.type != x.type or skip.type != x.type:
            return None
    term, bias = without_bias(e, term)
    is_centred = e.root.op == "layer_norm"
    op_type = "SkipLayerNormalization" if is_centred else "SkipSimplifiedLayerNormalization"
    operands = (term, skip, scale, shift, bias) if is_centred else (term, skip, scale, bias)
    attrs: dict[str, Any] = {"domain": MICROSOFT, "epsilon": float(epsilon)}
    if len(x.uses) == 1:
        return e.onnx(op_type, *operands, **attrs)
    y, e.also_replaced[x] = e.onnx(op_type, *operands, result=[x.type, None, None, x.type], **attrs)
    return y


@exports("gelu", runtime=ONNX_RUNTIME)
def gelu(e: Emitter, x: Value, *, approximate: bool) -> Value | None:
    if not has_kernels(x) or not x.rank:
        return None
    term, bias = without_bias(e, x)
    op_type = "FastGelu" if approximate else "BiasGelu" if bias else "Gelu"
    return e.onnx(op_type, term, bias, domain=MICROSOFT)


@exports("silu", "quick_gelu", runtime=ONNX_RUNTIME)
def quick_gelu(e: Emitter, x: Value, *, alpha: float = 1.0) -> Value | None:
    return e.onnx("QuickGelu", x, domain=MICROSOFT, alpha=float(alpha)) if has_kernels(x) else None


@exports("rotary", runtime=ONNX_RUNTIME)
def rotary(e: Emitter, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value | None:
    if not has_kernels(x) or not (tables := rotary_tables(e, x, cos, sin)) or is_open(x.shape[1]):
        return None
    batch, heads, length, _ = x.shape
    pairs, rows = cos.shape[-1], heads_merged(e, x)
    attrs: dict[str, Any] = {
        "interleaved": int(interleaved),
        "num_heads": heads,
        "rotary_embedding_dim": 2 * pairs,
    }
    if e.opset >= FUSED_OPSET:
        return heads_split(
            e, e.onnx("RotaryEmbedding", rows, *tables, result=rows.type, **attrs), heads
        )
    if not e.is_positive(batch):
        return None
    # It looks up angles by position. With a row for each token, they may be any angles at all.
    tables = [e.reshape(each, shape=(batch * length, pairs)) for each in tables]
    ids = e.reshape(e.iota(size=batch * length, dtype=np.dtype(np.int64)), shape=(batch, length))
    y = e.onnx("RotaryEmbedding", rows, ids, *tables, result=rows.type, domain=MICROSOFT, **attrs)
    return heads_split(e, y, heads)
