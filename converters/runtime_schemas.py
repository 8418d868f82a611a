"""The operands of ONNX Runtime's own ops, for which ONNX has no schemas."""

from __future__ import annotations

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_BYTES = ("int8", "uint8")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")

_TYPES = {
    "b": ("bool",),
    "f": _FLOATS,
    "i": ("int32", "int64"),
    "q": _BYTES,
    "Q": (*_BYTES, *_FLOAT8, "float4_e2m1fn", "int4", "uint4", "int16", "uint16", "int32"),
    "c": (*_FLOATS, *_BYTES, *_FLOAT8),  # may or may not be quantized
    "n": (*_FLOATS, "int32", "int64", "uint32", "uint64"),
}

# A letter of the table above for each input. Only QLinearConcat has more, in threes.
_INPUTS = {
    "Attention": "fffiffi",
    "BiasGelu": "ff",
    "DequantizeLinear": "QfQ",
    "DynamicQuantizeLSTM": "fqqfiffffqfq",
    "DynamicQuantizeMatMul": "fqfqf",
    "EmbedLayerNormalization": "iifffffii",
    "FastGelu": "ff",
    "FusedConv": "ffff",
    "FusedGemm": "nnn",
    "FusedMatMul": "ff",
    "GatherBlockQuantized": "QifQ",
    "Gelu": "f",
    "GroupQueryAttention": "fffcciiffiffffffi",
    "MatMulIntegerToFloat": "qqffqqf",
    "MatMulNBits": "fqfcif",
    "MultiHeadAttention": "ffffifffii",
    "QAttention": "qqfffiqqf",
    "QEmbedLayerNormalization": "iiqqqqqifffffqqqqq",
    "QGemm": "qfqqfqifq",
    "QLinearAdd": "qfqqfqfq",
    "QLinearAveragePool": "qfqfq",
    "QLinearConcat": "fqqfq",
    "QLinearConv": "qfqqfqfqi",
    "QLinearGlobalAveragePool": "qfqfq",
    "QLinearLeakyRelu": "qfqfq",
    "QLinearMul": "qfqqfqfq",
    "QLinearSigmoid": "qfqfq",
    "QLinearSoftmax": "qfqfq",
    "QLinearWhere": "bqfqqfqfq",
    "QuantizeLinear": "ffQ",
    "QuickGelu": "f",
    "RotaryEmbedding": "fiff",
    "SimplifiedLayerNormalization": "ff",
    "SkipLayerNormalization": "fffff",
    "SkipSimplifiedLayerNormalization": "ffff",
}


def element_types(op_type: str, position: int) -> tuple[str, ...]:
    """The names of the types that an input may have. Empty if the op has no such input."""
    letters = _INPUTS[op_type]
    if op_type == "QLinearConcat":
        letters += letters[2:] * (position // 3)
    return _TYPES[letters[position]] if position < len(letters) else ()
