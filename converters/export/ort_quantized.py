"""MatMul(x, DequantizeLinear(codes)) as ONNX Runtime's MatMulNBits, which reads the codes."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from jaxgraph.converters.export.ort_layers import MICROSOFT, has_kernels
from jaxgraph.converters.export.registry import Emitter, Target, kept, sizes_as_written
from jaxgraph.ir.constants import Initializer, weight_name
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.folding import evaluate

_BLOCKS = (128, 64, 32, 16)
_INT8_ACTIVATIONS = 4  # the accuracy level of its fast kernels, which round activations by block


def fuse_quantized_products(graph: Graph, target: Target) -> None:
    """In a translated graph."""
    for node in list(graph.walk()):
        if node.is_live and node.outputs and kept(node.outputs[0], "MatMul", "Gemm"):
            with sizes_as_written(node.graph):
                e = Emitter(node, target)
                if (y := _as_n_bits(e)) is None:
                    e.abandon()
                else:
                    replace(e, {node.output: y}, rule="export")


def part_quantized_products_in_bodies(graph: Graph, target: Target) -> None:
    """Puts a Reshape that changes nothing between a body's product and its DequantizeLinear.

    ONNX Runtime would try to fuse the two, and refuse the file since the codes are not the body's.
    """
    for node in list(graph.walk()):
        if node.graph is graph or not (node.outputs and kept(node.outputs[0], "MatMul", "Gemm")):
            continue
        x, matrix, *bias = node.inputs
        dequantize = kept(matrix, "DequantizeLinear")
        if dequantize and dequantize.inputs[0].constant and not kept(x, "DequantizeLinear"):
            with sizes_as_written(node.graph):
                e = Emitter(node, target)
                parted = e.onnx("Reshape", matrix, matrix.shape, result=matrix.type)
                op_type = node.attrs["call"].proto.op_type
                y = e.onnx(op_type, x, parted, *bias, **_attributes(node))
                replace(e, {node.output: y}, rule="export")


def _attributes(node: Node) -> dict[str, Any]:
    return {x.name: helper.get_attribute_value(x) for x in node.attrs["call"].proto.attribute}


def _as_n_bits(e: Emitter) -> Value | None:
    x, matrix, *bias = e.root.inputs
    turn = kept(matrix, "Transpose")
    dequantize = kept(turn.inputs[0] if turn else matrix, "DequantizeLinear")
    # With quantized activations too, the runtime has an integer product of its own.
    if dequantize is None or kept(x, "DequantizeLinear") or _attributes(e.root):
        return None
    is_plain = matrix.rank == 2 and x.rank > 1 and all(v.shape == matrix.shape[1:] for v in bias)
    if not (is_plain and has_kernels(x, matrix) and all(v.constant for v in dequantize.inputs)):
        return None
    (depth, columns), attrs, codes = matrix.shape, _attributes(dequantize), dequantize.inputs[0]
    scales, *zeros = (evaluate(v.constant) for v in dequantize.inputs[1:] if v.constant)
    axis, block = attrs.get("axis", 1) % 2, attrs.get("block_size")
    if codes.dtype.name == "uint4" and not turn and not axis and block in _BLOCKS:
        bits, packed = 4, _nibbles(_content(codes).T, block).reshape(columns, -1, block // 2)
        points = _nibbles((zeros[0] if zeros else np.zeros(scales.shape)).T, 2)
        named = zip(("packed", "scales", "zeros"), (packed, scales.T, points), strict=True)
        operands: list[Any] = [_weight(e, codes, part, array) for part, array in named]
    elif codes.dtype == np.int8 and not block and axis == (not turn) and scales.shape == (columns,):
        block = next((each for each in _BLOCKS if depth % each == 0), None)
        if block is None or any(each.any() for each in zeros):
            return None
        bits, operands = 8, _unsigned_rows(e, codes, dequantize.inputs[1], bool(turn), block)
    else:
        return None
    operands += [None] * (4 - len(operands)) + bias
    attrs = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return e.onnx(
        "MatMulNBits", x, *operands, domain=MICROSOFT, accuracy_level=_INT8_ACTIVATIONS, **attrs
    )


def _unsigned_rows(
    e: Emitter, codes: Value, scales: Value, is_by_rows: bool, block: int
) -> list[Any]:
    """Both are constants or neither is: the kernel gives zeros if only its codes are."""
    columns, depth = codes.shape if is_by_rows else codes.shape[::-1]
    blocked, spread = (columns, depth // block, block), (columns, depth // block)
    if not is_by_rows:
        rows = (_content(codes).T.view(np.uint8) ^ 128).reshape(blocked)
        repeated = np.broadcast_to(_content(scales)[:, None], spread)
        return [_weight(e, codes, "packed", rows), _weight(e, codes, "scales", repeated)]
    # The runtime folds these nodes as it loads, so in the file a tied table stays one tensor.
    wide = e.onnx("Cast", codes, to=TensorProto.INT32, result=TensorType(np.int32, codes.shape))
    wide = e.onnx("Add", wide, e.literal(128, np.int32), result=wide.type)
    table = e.onnx("Cast", wide, to=TensorProto.UINT8, result=TensorType(np.uint8, codes.shape))
    column = e.onnx("Unsqueeze", scales, [1], result=TensorType(scales.dtype, (columns, 1)))
    return [
        e.onnx("Reshape", table, blocked, result=TensorType(np.uint8, blocked)),
        e.onnx("Expand", column, spread, result=TensorType(scales.dtype, spread)),
    ]


def _nibbles(rows: np.ndarray, multiple: int) -> np.ndarray:
    """Two to a byte, the first in the low half, in rows that are filled up to a multiple."""
    padded = np.pad(rows.astype(np.uint8), ((0, 0), (0, -rows.shape[1] % multiple)))
    return padded[:, ::2] | padded[:, 1::2] << 4


def _content(value: Value) -> np.ndarray:
    assert value.constant is not None
    return evaluate(value.constant)


def _weight(e: Emitter, codes: Value, part: str, array: np.ndarray) -> Value:
    assert codes.constant is not None
    name = weight_name(codes.constant) or codes.constant.digest.hex()
    return e.constant(Initializer(f"{name}_{part}", np.ascontiguousarray(array)))
