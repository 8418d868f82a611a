"""Exporters: functions from an IR node's operands and attributes to ONNX nodes.

    @exports("transpose")
    def transpose(e: Emitter, x: Value, *, perm: Ints) -> Value:
        return e.onnx("Transpose", x, perm=perm)

An exporter may also build simpler IR ops, which are exported in turn. Its signature says what is
implemented: a node with any other attribute is refused.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from jaxgraph.errors import Error
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OpDefinition, as_tuple, define

Ints = Sequence[int]
Pads = Sequence[tuple[int, int]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

OLDEST_OPSET = 21  # exporters write ops that mean the same in every opset from this one on
FUSED_OPSET = 23  # has Attention, RMSNormalization and RotaryEmbedding

ONNX, RANDOM_ONNX = "onnx", "random_onnx"
_WRITTEN_AS_IS = (ONNX, RANDOM_ONNX, "literal", "weight", "if", "while", "scan", "call")


@dataclass(frozen=True, repr=False)
class Call:
    """The one attribute of an IR node that stands for an ONNX node.

    Of the names in `proto`, it only matters which are empty.
    """

    proto: onnx.NodeProto
    opset: int

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        # Common subexpressions are found by this text.
        return f"{self.opset}:{self.proto.SerializeToString()!r}"

    @classmethod
    def of(cls, proto: onnx.NodeProto, opset: int) -> Call:
        for names in (proto.input, proto.output):
            names[:] = ["_" if name else "" for name in names]
        return cls(proto, opset)


def _refuse_lowering(*operands: Any, call: Call) -> None:
    raise NotImplementedError(f"{call.proto.op_type} is only kept in order to be exported")


define(ONNX, OpDefinition(_refuse_lowering))
define(RANDOM_ONNX, OpDefinition(_refuse_lowering, random=True))


class NotExportable(Error):
    pass


class Emitter(Builder):
    """Builds what takes the place of one IR node."""

    def __init__(self, root: Node, opset: int) -> None:
        super().__init__(root.graph)
        self.root, self.opset = root, opset

    def onnx(
        self,
        op_type: str,
        *inputs: Value | Ints | None,
        result: TensorType | None = None,
        **attrs: Any,
    ) -> Any:
        """An ONNX node, with the root's result types unless told. Integers become an input."""
        names = ["" if each is None else "_" for each in inputs]
        while names and not names[-1]:
            names.pop()
        operands = [
            each if isinstance(each, Value) else self.literal(each, np.int64)
            for each in inputs
            if each is not None
        ]
        types = [result] if result else [value.type for value in self.root.outputs]
        proto = onnx.helper.make_node(op_type, names, ["_"] * len(types), **attrs)
        outputs = self.node(ONNX, operands, {"call": Call(proto, self.opset)}, types).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def require(self, condition: bool, lacking: str) -> None:
        if not condition:
            raise NotExportable(f"ONNX has no {self.root.op} {lacking}")

    def reshaped(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self.reshape(x, shape=shape)

    def expanded(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self.broadcast(x, shape=shape)

    def as_type(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == dtype else self.cast(x, to=np.dtype(dtype))

    def widened(self, x: Value) -> Value:
        """At least float32, if it is a float."""
        return self.as_type(x, np.float32) if x.type.is_float and x.dtype.itemsize < 4 else x


EXPORTERS: dict[str, Callable[..., Any]] = {}
_signature = functools.cache(inspect.signature)


def exports(*ops: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for op in ops:
            if EXPORTERS.setdefault(op, function) is not function:
                raise ValueError(f"{op} has two exporters")
        return function

    return register


def can_export(node: Node) -> bool:
    """Tries it, and leaves the graph as it was."""
    if node.op in _WRITTEN_AS_IS:
        return True
    emitter = Emitter(node, OLDEST_OPSET)
    try:
        _emit(emitter)
        return all(map(can_export, emitter.fresh))
    except NotExportable:
        return False
    finally:
        emitter.abandon()


def translate(graph: Graph, opset: int) -> None:
    """Leaves only ONNX nodes, constants and control flow. Symbols follow as in any edit."""
    # Users first, so that an exporter can still look through the ops that feed it.
    pending = list(graph.walk())
    while pending:
        node = pending.pop()
        if node.is_live and node.op not in _WRITTEN_AS_IS:
            emitter = Emitter(node, opset)
            try:
                results = _emit(emitter)
            except NotExportable as error:
                raise Error(f"cannot export the nodes {list(node.symbols)}: {error}") from None
            replace(emitter, dict(zip(node.outputs, results, strict=True)), rule="export")
            pending += emitter.fresh


def _emit(emitter: Emitter) -> tuple[Value, ...]:
    node = emitter.root
    if (exporter := EXPORTERS.get(node.op)) is None:
        raise NotExportable(
            f"a rule made the op {node.op!r}, which has no exporter: compile without that rule"
        )
    try:
        _signature(exporter).bind(emitter, *node.inputs, **node.attrs)
    except TypeError as error:
        raise NotExportable(f"the exporter of {node.op!r} does not fit it: {error}") from None
    return as_tuple(exporter(emitter, *node.inputs, **node.attrs))
