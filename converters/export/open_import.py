"""Imports a model for export with its sizes open. It takes any valid model.

An ONNX node becomes IR if that is one op which is written back as it was, or is shape arithmetic,
which is worked out here. Any other node is *kept*: it stays one opaque IR node, around which the
rules work. What ONNX cannot infer of its results' sizes are new variables.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from jaxgraph.converters.export import kept_types
from jaxgraph.converters.export.opaque import COMMON_TYPES
from jaxgraph.converters.export.open_ops import OPEN_CONVERTERS, Kept
from jaxgraph.converters.export.opsets import in_opset, is_unchanged
from jaxgraph.converters.export.registry import (
    ONNX,
    RANDOM_ONNX,
    Call,
    Target,
    spelling,
)
from jaxgraph.converters.export.type_hints import with_hints
from jaxgraph.converters.export.value_types import from_proto, is_numeric
from jaxgraph.converters.importing.byte_limit import ByteLimit
from jaxgraph.converters.importing.context import Context, Inline, NeedsHost, NeedsValue
from jaxgraph.converters.importing.importer import Importer
from jaxgraph.converters.importing.registry import (
    CONVERTERS,
    Converter,
    ConverterTable,
    find_schema,
    present,
)
from jaxgraph.converters.reading.source import SourceGraph, SourceNode, pruned, walk
from jaxgraph.errors import Error
from jaxgraph.ir import dims
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.constants import Constant, Initializer, Literal
from jaxgraph.ir.edit import sweep
from jaxgraph.ir.facts import Facts
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.ledger import Ledger
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import Limits
from jaxgraph.ops.open_shapes import has_dims
from jaxgraph.ops.registry import OPS

FIRST_BROADCASTING_OPSET = 7  # for a file of an older one, every node is kept
SMALL_GROWTH = 4096  # bytes by which a folded constant may grow the file
_FIRST_OPSET_FOR_SIZES = 9  # it has Where
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_INTERCHANGEABLE = ("ConstantOfShape", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_NEVER_FOLDED = ("DequantizeLinear", "QuantizeLinear")  # they tell a runtime what to fuse


class _Converters:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def converter(self, node: SourceNode) -> Converter:
        return OPEN_CONVERTERS.get(node.op_type) or CONVERTERS["", node.op_type]


class _OpenByteLimit(ByteLimit):
    def admit(self, node: Node, source: SourceNode) -> bool:
        return has_dims(node) or super().admit(node, source)


class _OpenContext(Context):
    def require_room(self, subject: str, shape: Iterable[int], dtype: Any) -> None:
        if not any(map(dims.is_open, shape := tuple(shape))):
            super().require_room(subject, shape, dtype)


class OpenImport:
    """What the graphs of one model share."""

    def __init__(
        self, dialect: ConverterTable, target: Target, declared: Mapping[str, onnx.TypeProto]
    ) -> None:
        self.dialect, self.target, self.declared = dialect, target, declared
        self.facts = collections.defaultdict[SourceGraph, Facts](Facts)

    def main_graph(self, source: SourceGraph, inputs: Mapping[str, onnx.TypeProto]) -> Graph:
        """A later node may settle what an earlier one asked, such as that a height is at least 1.

        So if shape arithmetic stays, the model is imported again with all that was learnt.
        """
        nodes = list(walk(source.nodes))
        graphs = [source, *(body for node in nodes for body in node.subgraphs)]
        self.readers = collections.Counter(name for node in nodes for name in node.inputs)
        self.readers.update(name for each in graphs for name in each.outputs)
        graph = self._attempt(source, inputs)
        return self._attempt(source, inputs) if any(map(_is_unsettled, graph.walk())) else graph

    def _attempt(self, source: SourceGraph, inputs: Mapping[str, onnx.TypeProto]) -> Graph:
        self.ledger = Ledger()
        # A graph has further outputs after its own: the tensors that its variables are read from.
        self.own_outputs: dict[Graph, int] = {}
        constants = {name: x for name, x in source.constants.items() if name not in inputs}
        importer = _GraphImporter(self, source, constants)
        for name, type in inputs.items():
            importer.add_input(name, type)
        return importer.run()


def _is_unsettled(node: Node) -> bool:
    reads_sizes = any(each.op == "sizes" for each in node.producers)
    op_type = node.attrs["call"].proto.op_type if "call" in node.attrs else node.op
    return reads_sizes and op_type not in ("Pad", "Range", "Slice")


class _GraphImporter(Importer):
    def __init__(
        self, whole: OpenImport, source: SourceGraph, constants: Mapping[str, Constant | np.ndarray]
    ) -> None:
        super().__init__(Graph(whole.ledger), _Converters(whole.dialect.limits), constants)
        self.graph._dimensions = self._facts = whole.facts[source]
        self._source = source
        self.byte_limit = _OpenByteLimit(self.dialect.limits)
        self._whole, self._target = whole, whole.target
        self._declared = with_hints(source, whole.declared)
        self._anchors: dict[Hashable, Value] = {}
        self._stored: dict[str, int] = {}  # the bytes of the weights that only this tensor needs
        # Equal computations have one number, so that their unknown sizes are the same variables.
        self._numbers: dict[Value, Hashable] = {}
        self._computations: dict[Hashable, int] = {}

    def add_input(self, name: str, proto: onnx.TypeProto) -> None:
        type = from_proto(proto, lambda axis, dim: self._facts.variable((name, axis), dim))
        self.bind(name, self.graph.add_input(type))

    def capture(self, name: str, outer: Value, facts: Facts) -> None:
        def inner(size: int) -> int:
            return (
                self._facts.variable(repr(size), facts.name_of(size))
                if dims.is_open(size)
                else size
            )

        type = outer.type
        if isinstance(type, TensorType):
            type = TensorType(type.dtype, map(inner, type.shape))
        self.bind(name, self.graph.add_input(type))

    def run(self) -> Graph:
        source = self._source
        needed = pruned(source, source.outputs).nodes
        self._leave_out(set(source.nodes).difference(needed), source.nodes)
        self.convert_all(needed)
        outputs = [self._value(name) for name in source.outputs]
        self._whole.own_outputs[self.graph] = len(outputs)
        self.graph.outputs = [*outputs, *dict.fromkeys(self._anchors.values())]
        self._apply_facts()
        sweep(self.known.unused(), "folded", "import")
        sweep(list(self.graph), "dead", "import")
        return self.graph

    def convert(self, node: SourceNode) -> list[SourceNode]:
        self.account_for(node)
        c = _OpenContext(self, node)
        inputs = [self._value(name) if name else None for name in present(node.inputs)]
        if taken := self._taken_branch(node, inputs):
            return taken
        computation = self._number(node, inputs)
        results = self._converted(c, inputs)
        if isinstance(results, Inline):  # strings
            self.constants.update(results.constants)
            self.depart(node, "folded")
            return []
        if folded := self._folded_weights(c, inputs, results):
            results = folded
        elif results is None or isinstance(results, Kept) or not self._is_welcome(c, results):
            results = self._in_place_of(c, inputs, results, computation)
        self._bind_results(c, results)
        for index, value in enumerate(results):
            if value is not None and value.producer in c.fresh:
                self._numbers[value] = computation, index
        return []

    def _value(self, name: str) -> Value:
        if name not in self.items:
            self.constants[name] = _as_rules_see_it(name, self.constants[name])
        value = self.read(name)
        assert isinstance(value, Value)
        return value

    def _leave_out(self, dead: Iterable[SourceNode], order: Sequence[SourceNode]) -> None:
        dead = set(dead)
        for node in walk(each for each in order if each in dead):
            self.account_for(node)
            self.depart(node, "dead")

    def _taken_branch(self, node: SourceNode, inputs: list[Value | None]) -> list[SourceNode]:
        """The nodes that stand for an If whose condition is known."""
        is_if = (node.domain, node.op_type) == ("", "If")
        if not (is_if and inputs[0] and inputs[0] in self.known):
            return []
        inlined = CONVERTERS["", "If"].function(_OpenContext(self, node), inputs[0], **node.attrs)
        self.depart(node, "inlined")
        self.constants.update(inlined.constants)
        return list(inlined.nodes)

    def _number(self, node: SourceNode, inputs: list[Value | None]) -> int:
        def number(value: Value | None) -> Hashable:
            if value is None or value.constant is not None:
                return value and value.constant
            sizes = self.known.sizes(value)
            return self._numbers.get(value, value) if sizes is None else repr(sizes.tolist())

        attributes = (each.SerializeToString() for each in node.raw_attrs)
        key = node.domain, node.op_type, len(node.outputs), *attributes, *map(number, inputs)
        unique = node.subgraphs or _may_be_random(node)
        return self._computations.setdefault(node if unique else key, len(self._computations))

    def _converted(self, c: Context, inputs: list[Value | None]) -> Any:
        """What the node's converter makes of it, or None if that cannot tell."""
        node, opset = c.source, self._target.opset
        if node.domain or node.subgraphs or ("", node.op_type) not in CONVERTERS:
            return None
        if node.op_type == "Identity":
            return tuple(inputs)
        given = [value for value in inputs if value is not None]
        is_open = any(dims.is_open(size) for value in given for size in value.shape)
        is_barred = (opset < FIRST_BROADCASTING_OPSET and node.op_type != "Constant") or (
            opset < _FIRST_OPSET_FOR_SIZES and is_open and node.op_type in ("Shape", "Size")
        )
        is_structural = self.dialect.converter(node).structural or self._is_custom(node)
        is_barred |= kept_types.has_disputed_windows(node)
        if is_barred or is_structural or not all(map(is_numeric, given)):
            return None
        try:
            results = self._call(c, node)
        except (Error, NeedsHost, NeedsValue):
            return None
        is_unwieldy = self._facts.is_unwieldy  # such a size becomes a new variable
        if isinstance(results, Kept):
            sizes = [None if n is None or is_unwieldy(n) else n for n in results.shape]
            return Kept(results.dtype, sizes)
        if isinstance(results, Inline) and not results.nodes:
            return results
        results = results if isinstance(results, tuple) else (results,)
        wanted = [x if name else None for name, x in zip(node.outputs, results, strict=False)]
        is_whole = len(wanted) >= len(present(node.outputs))
        if not is_whole or not all(isinstance(x, Value | None) for x in wanted):
            return None
        return None if any(is_unwieldy(n) for x in wanted if x for n in x.shape) else tuple(wanted)

    def _folded_weights(
        self, c: Context, inputs: list[Value | None], results: Any
    ) -> tuple[Value | None, ...]:
        """An op on weights that `fold_constants` would leave, if its results take no more room."""
        source = c.source
        if results is None or isinstance(results, Kept) or source.op_type in _NEVER_FOLDED:
            return ()
        made = [value for value in results if value is not None]
        if not made or not all(value in self.known for value in made):
            return ()
        freed = sum(
            self._stored.get(name, value.type.nbytes if value.constant else 0)
            for name, value in zip(source.inputs, inputs, strict=False)
            if value is not None and self._whole.readers[name] == 1
        )
        names, nodes = [*filter(None, source.outputs)], _computing(c, results)
        is_left = all(OPS[node.op].fold for node in nodes) and self._is_welcome(c, results)
        size = sum(value.type.nbytes for value in made)
        if is_left or size > freed + SMALL_GROWTH:
            self._stored |= dict.fromkeys(names, freed // len(names) if is_left else 0)
            return ()
        constants = [
            self.known.portable(value) or Initializer(name, self.known.content(value))  # type: ignore[arg-type]
            for name, value in zip(names, made, strict=True)
        ]
        c.abandon()
        return _placed(source, map(c.constant, constants))

    def _is_custom(self, node: SourceNode) -> bool:
        return self._whole.dialect.converter(node).is_custom

    def _is_welcome(self, c: Context, results: tuple[Value | None, ...]) -> bool:
        """Whether the node's IR would be written back as no more than the node."""
        nodes = _computing(c, results)
        if len(nodes) != 1:
            return not nodes
        (node,) = nodes
        if any(value.dtype.name not in COMMON_TYPES for value in (*node.inputs, *node.outputs)):
            return node.op in ("reshape", "transpose") and self._spelling(node) is not None
        ops = self._spelling(node) or ()
        return ops == [c.source.op_type] or (len(ops) == 1 and c.source.op_type in _INTERCHANGEABLE)

    def _spelling(self, node: Node) -> list[str] | None:
        ops = spelling(node, Target(self._target.opset))
        return ops and [op for op in ops if op != "sizes"]

    def _in_place_of(
        self, c: Context, inputs: list[Value | None], results: Any, computation: int
    ) -> tuple[Value | None, ...]:
        """The node as constants, else kept, else, where the opset lacks it, spelled out."""
        source = c.source
        is_converted = results is not None and not isinstance(results, Kept)
        made = [value for value in results if value is not None] if is_converted else []
        if made and source.op_type not in _NEVER_FOLDED:
            constants = [self.known.portable(value) for value in made]
            if all(constants):
                c.abandon()
                return _placed(source, [c.constant(each) for each in constants if each])
        keeper = NodeBuilder(self.graph, source.ids)
        node = self._keep(keeper, source, inputs, made or results, computation)
        try:
            if not is_unchanged(source.op_type, source.opset, self._target.opset):
                in_opset(node, self._target.opset)
        except Error:
            if not made or any(self._spelling(each) is None for each in _computing(c, results)):
                raise
            keeper.abandon()
            return results
        c.abandon()
        c.fresh[node] = None
        return _placed(source, node.outputs)

    def _keep(
        self,
        keeper: NodeBuilder,
        source: SourceNode,
        inputs: list[Value | None],
        results: list[Value] | Kept | None,
        computation: int,
    ) -> Node:
        operands = [value for value in inputs if value is not None]
        attrs: dict[str, Any] = {"call": Call.of(source.to_proto(), source.opset)}
        bodies, born = [], collections.defaultdict[int, list[Hashable]](list)

        def unknown(output: int, axis: int) -> int:
            born[output].append(key := (self.graph, computation, output, axis))
            return self._facts.variable(key)

        if source.subgraphs:
            captured = [name for name in source.captures if self.as_constant(name) is None]
            bodies = [self._body(each, captured) for each in source.subgraphs]
            returned = [body.outputs[: self._whole.own_outputs[body]] for body in bodies]
            protos = kept_types.of_control_flow(source, inputs, returned)
            operands += map(self._value, captured)
            named = tuple(x for x in source.attrs.items() if isinstance(x[1], SourceGraph))
            attrs |= {"captures": len(captured), "subgraphs": named}
            types = kept_types.with_sizes(protos, operands, unknown)
        elif isinstance(results, Kept):
            sizes = (unknown(0, i) if n is None else n for i, n in enumerate(results.shape))
            types = [TensorType(results.dtype, sizes)]
        elif results:
            types = [value.type for value in results]
        else:
            protos = kept_types.inferred(source, inputs, self.known, self._declared)
            types = kept_types.with_sizes(protos, operands, unknown)
        op = RANDOM_ONNX if _may_be_random(source) else ONNX
        node = keeper.node(op, operands, attrs, types, bodies=bodies)
        node.symbols.merge(source.symbols, riding=True)
        for output, keys in born.items():
            for key in keys:
                self._anchors.setdefault(key, node.outputs[output])
        return node

    def _body(self, source: SourceGraph, captured: list[str]) -> Graph:
        outer = {name: self.as_constant(name) for name in source.captures}
        constants = {name: each for name, each in outer.items() if each is not None}
        importer = _GraphImporter(self._whole, source, constants | dict(source.constants))
        for name, declared in source.inputs.items():
            if name not in source.constants:
                importer.add_input(name, kept_types.of_body_input(declared))
        for name in captured:
            importer.capture(name, self._value(name), self._facts)
        return importer.run()

    def _apply_facts(self) -> None:
        """A later node may have fixed a size that an earlier one had open."""
        values = list(self.graph.inputs)
        for node in self.graph:
            values += node.outputs
            node.attrs = {k: dims.map_sizes(dims.simplified, v) for k, v in node.attrs.items()}
        for value in values:
            if isinstance(value.type, TensorType):
                value.type = TensorType(value.dtype, value.shape)


def _as_rules_see_it(name: str, constant: Constant | np.ndarray) -> Constant:
    """A file's weights are final, so a rule may read a bias of zeros or a gain of ones."""
    if isinstance(constant, np.ndarray):  # of strings
        return Initializer(name, constant)
    if isinstance(constant, Initializer) and constant.type.is_float and constant.type.rank < 4:
        array = constant.array
        is_vector = array.size == max(array.shape, default=1)
        if is_vector and array.flat[0] in (0, 1) and (array == array.flat[0]).all():
            return Literal(array)
    return constant


def _computing(c: Context, results: Iterable[Value | None]) -> list[Node]:
    """The nodes that the converter made, and that its results need."""
    needed = [value.producer for value in results if value is not None]
    found = dict[Node, None]()
    while needed:
        if (node := needed.pop()) in c.fresh and node is not None and node not in found:
            found[node] = None
            needed += node.producers
    return [node for node in found if not node.is_constant and node.op != "sizes"]


def _placed(source: SourceNode, values: Iterable[Value]) -> tuple[Value | None, ...]:
    given = iter(values)
    return tuple(next(given) if name else None for name in source.outputs)


def _may_be_random(node: SourceNode) -> bool:
    """Nothing is known of an op without a schema."""
    is_foreign = find_schema(node.domain, node.op_type, node.opset) is None
    return is_foreign or node.op_type.startswith(_RANDOM)
