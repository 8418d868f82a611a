"""Exporters: functions from an IR node's operands and attributes to ONNX nodes.

    @exports("transpose")
    def transpose(e: Emitter, x: Value, *, perm: Ints) -> Value:
        return e.onnx("Transpose", x, perm=perm)

An exporter may also build simpler IR ops, which are exported in turn. Its signature says what is
implemented: a node with any other attribute is refused.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.dims import dims_in, is_open
from jaxgraph.ir.edit import replace
from jaxgraph.ir.facts import Facts, Undecided
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OpDefinition, as_tuple, define

Ints = Sequence[int]
Pads = Sequence[tuple[int, int]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

OLDEST_OPSET = (
    21  # exporters spell ops as this one does, and `Emitter.onnx` fits them to older ones
)
FUSED_OPSET = 23  # has Attention, RMSNormalization and RotaryEmbedding

ONNX, RANDOM_ONNX = "onnx", "random_onnx"
_WRITTEN_AS_IS = (ONNX, RANDOM_ONNX, "literal", "weight", "sizes", "if", "while", "scan", "call")


@dataclass(frozen=True)
class Target:
    """What a file may use."""

    opset: int = OLDEST_OPSET
    runtime: str | None = None  # whose own ops
    shared_weights: Container[Constant] = ()  # to change one for one user would copy it
    precision: str | None = None  # that the translated graph will get
    quantizes_activations: bool = False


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

    def __init__(self, root: Node, target: Target, may_absorb: bool = False) -> None:
        super().__init__(root.graph)
        self.root, self.target, self.opset = root, target, target.opset
        self._may_absorb = may_absorb
        self.also_replaced: dict[Value, Value] = {}  # beside the root's results

    def onnx(
        self,
        op_type: str,
        *inputs: Value | Ints | None,
        result: TensorType | Sequence[TensorType | None] | None = None,
        domain: str = "",
        **attrs: Any,
    ) -> Any:
        """An ONNX node, with the root's result types unless told. Integers become an input."""
        given, attrs = list(inputs), {k: v for k, v in attrs.items() if v is not None}
        while given and given[-1] is None:
            given.pop()
        if not domain:
            self._fit_to_opset(op_type, given, attrs)
        self.require(not any(map(is_open, dims_in(attrs.values()))), "with an open attribute")
        operands = [
            each if isinstance(each, Value) else self.literal(each, np.int64)
            for each in given
            if each is not None
        ]
        types = [result] if isinstance(result, TensorType) else result
        types = types or [value.type for value in self.root.outputs]
        read, made = (["" if each is None else "_" for each in side] for side in (given, types))
        proto = onnx.helper.make_node(op_type, read, made, domain=domain or None, **attrs)
        call = Call(proto, 1 if domain else self.opset)
        outputs = self.node(ONNX, operands, {"call": call}, filter(None, types)).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def _fit_to_opset(self, op_type: str, inputs: list[Any], attrs: dict[str, Any]) -> None:
        """Older opsets have as attributes what later became inputs, such as `axes`."""
        schema = find_schema("", op_type, self.opset)
        if schema is None or schema.deprecated:
            raise NotExportable(f"opset {self.opset} has no {op_type}")
        formals = _input_names(op_type, max(self.opset, OLDEST_OPSET))
        known = _attribute_names(op_type, self.opset)
        while 0 < len(inputs) <= len(formals) and (name := formals[len(inputs) - 1]) in known:
            self.require(not isinstance(inputs[-1], Value), f"with {name} as an input")
            attrs[name] = inputs.pop()
        fits = len(inputs) <= schema.max_input and known.issuperset(attrs)
        self.require(fits, f"of this form in opset {self.opset}")
        for position, each in enumerate(inputs):
            if isinstance(each, Value):
                is_taken = takes(op_type, self.opset, position, each.dtype)
                self.require(is_taken, f"of {each.dtype} in opset {self.opset}")

    def require(self, condition: bool, lacking: str) -> None:
        if not condition:
            raise NotExportable(f"ONNX has no {self.root.op} {lacking}")

    def absorbed(self, value: Value, *ops: str, is_shared: bool = False) -> Node | None:
        """The node that makes the value, if it has one of these ops and no other user."""
        node = value.producer
        is_free = self._may_absorb and (is_shared or len(value.uses) == 1)
        return node if is_free and node is not None and node.op in ops else None

    def is_positive(self, size: int) -> bool:
        """Whether that is certain."""
        facts = self.graph._dimensions
        return facts.is_positive(size) if isinstance(facts, Facts) else size > 0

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


@functools.cache
def _input_names(op_type: str, opset: int) -> list[str]:
    return [each.name for each in onnx.defs.get_schema(op_type, opset).inputs]


@functools.cache
def _attribute_names(op_type: str, opset: int) -> frozenset[str]:
    return frozenset(onnx.defs.get_schema(op_type, opset).attributes)


@functools.cache
def takes(op_type: str, opset: int, position: int, dtype: np.dtype) -> bool:
    """Whether the schema lets this input have that element type."""
    formals = onnx.defs.get_schema(op_type, opset).inputs
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
    return f"tensor({name.lower()})" in formals[min(position, len(formals) - 1)].types


# By op and runtime. A runtime's own exporter returns None to leave a node to the standard one.
EXPORTERS: dict[tuple[str, str | None], Callable[..., Any]] = {}
_signature = functools.cache(inspect.signature)


def exports(*ops: str, runtime: str | None = None) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for op in ops:
            if EXPORTERS.setdefault((op, runtime), function) is not function:
                raise ValueError(f"{op} has two exporters")
        return function

    return register


def spelling(node: Node, target: Target) -> list[str] | None:
    """The ONNX ops that it would become, and "sizes" for shape arithmetic. None if it cannot.

    The graph stays as it was.
    """
    if "call" in node.attrs:
        return [node.attrs["call"].proto.op_type]
    if node.op in _WRITTEN_AS_IS:
        return [] if node.is_constant else [node.op]
    emitter = Emitter(node, target)
    try:
        with sizes_as_written(node.graph):
            _emit(emitter)
            parts = [spelling(each, target) for each in list(emitter.fresh)]
    except (NotExportable, Undecided):
        return None
    finally:
        emitter.abandon()
    return None if None in parts else [op for part in parts for op in part or ()]


def translate(
    graph: Graph, target: Target, only: Container[str] | None = None, may_absorb: bool = False
) -> None:
    """Leaves only ONNX nodes, constants, sizes and control flow. Symbols follow as in any edit.

    With `only`, it translates these ops alone, so that rules can tidy up around them.
    """
    # Users first, so that an exporter can still look through the ops that feed it.
    pending = list(graph.walk())
    while pending:
        node = pending.pop()
        if not node.is_live or node.op in _WRITTEN_AS_IS or (only and node.op not in only):
            continue
        emitter = Emitter(node, target, may_absorb)
        try:
            with sizes_as_written(node.graph):
                results = dict(zip(node.outputs, _emit(emitter), strict=True))
        except (NotExportable, Undecided) as error:
            raise Error(f"cannot export the nodes {list(node.symbols)}: {error}") from None
        with sizes_as_named(node.graph):
            replace(emitter, results | emitter.also_replaced, rule="export")
        for each in emitter.fresh:
            pending += [each, *(inner for body in each.bodies for inner in body.walk())]


def sizes_as_written(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """In it, two open sizes are equal only if they are the same expression."""
    return graph._dimensions.structurally() if graph._dimensions else contextlib.nullcontext()


def sizes_as_named(graph: Graph) -> contextlib.AbstractContextManager[None]:
    facts = graph._dimensions
    return facts.nominally() if isinstance(facts, Facts) else contextlib.nullcontext()


def _emit(emitter: Emitter) -> tuple[Value, ...]:
    node, runtime = emitter.root, emitter.target.runtime
    if (exporter := EXPORTERS.get((node.op, None))) is None:
        raise NotExportable(
            f"a rule made the op {node.op!r}, which has no exporter: compile without that rule"
        )
    try:
        _signature(exporter).bind(emitter, *node.inputs, **node.attrs)
    except TypeError as error:
        raise NotExportable(f"the exporter of {node.op!r} does not fit it: {error}") from None
    if runtime and (own := EXPORTERS.get((node.op, runtime))):
        if results := own(emitter, *node.inputs, **node.attrs):
            return as_tuple(results)
        emitter.abandon()
        emitter.also_replaced.clear()
    return as_tuple(exporter(emitter, *node.inputs, **node.attrs))


def kept(value: Value, *op_types: str) -> Node | None:
    """The standard ONNX node that makes the value, if it has one of these ops."""
    call = value.producer.attrs.get("call") if value.producer else None
    is_match = call is not None and not call.proto.domain and call.proto.op_type in op_types
    return value.producer if is_match else None
