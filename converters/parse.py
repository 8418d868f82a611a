"""From protobuf messages to source graphs: ids, unique tensor names, order, and inlining."""

from __future__ import annotations

import copy
import dataclasses
import heapq
import itertools
import re
from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from jaxgraph.converters.lineage import LEDGER_KEY, read_ledger, read_lineage
from jaxgraph.converters.source import SourceGraph, SourceModel, SourceNode
from jaxgraph.converters.tensors import TensorReader, as_constant, declared_type
from jaxgraph.errors import Error
from jaxgraph.ir.collector import collector_paused
from jaxgraph.ir.ledger import Ledger

_DEEPEST_NESTING = 64


@collector_paused()
def parse_model(
    proto: onnx.ModelProto,
    reader: TensorReader,
    weights: Mapping[int, np.ndarray],
    opaque: Container[tuple[str, str]],
) -> SourceModel:
    """`weights` is the raw data that was lifted out of the initializers, by position."""
    functions = {
        (_domain(function.domain), function.name, function.overload): function
        for function in proto.functions
        if (_domain(function.domain), function.name) not in opaque
    }
    history = read_ledger(proto.metadata_props)
    parser = _Parser(reader, functions, history)
    parser.reserve(proto.graph.node)
    scope = _Scope(_opsets(proto.opset_import), itertools.count())
    graph = parser.graph(proto.graph, scope, weights)
    metadata = tuple(copy.copy(each) for each in proto.metadata_props if each.key != LEDGER_KEY)
    return SourceModel(graph, parser.calls, history or Ledger(), proto.ir_version, metadata)


def inline_function(call: SourceNode, function: onnx.FunctionProto) -> list[SourceNode]:
    """The body of an op's schema, in place of `call`."""
    return _Parser(TensorReader(), {}).inline(call, function, _Scope({}, itertools.count()), {})


def alias(owner: SourceNode, source: str, target: str) -> SourceNode:
    """An Identity that stands for `owner` handing a tensor on."""
    opsets = {"": onnx.defs.onnx_opset_version()}
    return SourceNode(owner.id, "Identity", (source,), (target,), opsets, parent=owner.parent)


def attribute_value(attribute: AttributeProto, reader: TensorReader | None = None) -> Any:
    """As Python data: a number, a string, an array, or a tuple of those."""

    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode(errors="surrogateescape")
        if isinstance(item, onnx.TensorProto):
            return (reader or TensorReader()).read(item)
        if isinstance(item, onnx.SparseTensorProto):
            return (reader or TensorReader()).read_sparse(item)
        return item

    if attribute.type == AttributeProto.UNDEFINED:
        raise Error("it has no type")
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(convert, value)) if isinstance(value, list) else convert(value)


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    positions: Iterator[int]  # subgraphs count on from where their outer graph ended
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # as written -> unique
    prefix: str = ""
    parent: str | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    homes: Mapping[str, _Scope] = field(default_factory=dict)  # where each argument was written
    callers: tuple[onnx.FunctionProto, ...] = ()
    depth: int = 0

    def nested(self, parent: str, **changes: Any) -> _Scope:
        if self.depth == _DEEPEST_NESTING:
            raise Error(f"node {parent!r} is nested more than {_DEEPEST_NESTING} deep")
        return dataclasses.replace(self, parent=parent, depth=self.depth + 1, **changes)

    def homes_of(self, proto: onnx.NodeProto) -> dict[str, _Scope]:
        return {each.name: self.homes.get(each.ref_attr_name, self) for each in proto.attribute}

    def subgraph(self, owner: str, home: _Scope) -> _Scope:
        """Its ids say where a subgraph is used, but its names mean what they do at `home`."""
        lexical = {
            name: getattr(home, name) for name in ("opsets", "arguments", "homes", "callers")
        }
        return self.nested(owner, names=home.names.new_child(), **lexical)


class _Parser:
    def __init__(
        self,
        reader: TensorReader,
        functions: Mapping[tuple[str, str, str], onnx.FunctionProto],
        history: Ledger | None = None,
    ) -> None:
        self._reader, self._functions, self._history = reader, functions, history
        self._ids: set[str] = set()
        self._reserved: set[str] = set()
        self._tensors: set[str] = set()
        self.calls: dict[str, SourceNode] = {}

    def reserve(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Keep made-up ids clear of the names that the model itself uses."""
        for node in nodes:
            self._reserved.add(_text(node.name))
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    self.reserve(attribute.g.node)

    def graph(
        self, proto: onnx.GraphProto, scope: _Scope, weights: Mapping[int, np.ndarray]
    ) -> SourceGraph:
        inputs = {self._define(i.name, scope): declared_type(i.type) for i in proto.input}
        arrays = {
            tensor.name: self._reader.read(tensor, weights.get(position))
            for position, tensor in enumerate(proto.initializer)
        }
        arrays |= {t.values.name: self._reader.read_sparse(t) for t in proto.sparse_initializer}
        constants = {}
        for written, array in arrays.items():
            name = scope.names.maps[0].get(written) or self._define(written, scope)
            constants[name] = as_constant(name, array, is_initializer=True)

        nodes = self._nodes(proto.node, scope)
        if not all(value.name for value in (*proto.input, *proto.output)):
            raise Error(f"the graph {proto.name!r} has an input or output without a name")
        outputs = tuple(_resolve(output.name, scope, "a graph output") for output in proto.output)
        own = {*inputs, *constants, *(name for node in nodes for name in node.outputs)}
        reads = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        captures = tuple(name for name in reads if name and name not in own)
        types = tuple(declared_type(output.type) for output in proto.output)
        return SourceGraph(inputs, outputs, types, tuple(_sorted(nodes)), constants, captures)

    def inline(
        self,
        call: SourceNode,
        function: onnx.FunctionProto,
        outer: _Scope,
        homes: Mapping[str, _Scope],
    ) -> list[SourceNode]:
        if any(caller is function for caller in outer.callers):
            raise Error(f"{call}: the function {function.name!r} is recursive")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise Error(f"{call}: has more inputs or outputs than its function")
        scope = outer.nested(
            call.id,
            opsets={**call.opsets, **_opsets(function.opset_import)},
            positions=itertools.count(),
            names=ChainMap(dict(itertools.zip_longest(function.input, call.inputs, fillvalue=""))),
            prefix=f"{call.id}/",
            arguments={each.name: each for each in (*function.attribute_proto, *call.raw_attrs)},
            homes=homes,
            callers=(*outer.callers, function),
        )
        # The body writes the call's outputs directly wherever it can.
        written = {name for node in function.node for name in node.output}
        wanted = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        direct = {formal: actual for formal, actual in wanted if formal in written}
        nodes = self._nodes(function.node, scope, direct)
        for formal, actual in wanted:
            if direct.get(formal) != actual:
                nodes.append(alias(call, _resolve(formal, scope, str(call)), actual))
        return _sorted(nodes)

    def _nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        scope: _Scope,
        given_names: Mapping[str, str] | None = None,
    ) -> list[SourceNode]:
        ids = [self._id(proto, scope) for proto in protos]
        for proto in protos:
            for name in filter(None, proto.output):
                self._define(name, scope, given_names.get(name) if given_names else None)
        nodes = []
        for id, proto in zip(ids, protos, strict=True):
            function = self._functions.get((_domain(proto.domain), proto.op_type, proto.overload))
            node = self._node(id, proto, scope, is_call=function is not None)
            if function is None:
                nodes.append(node)
            else:
                self.calls[id] = node
                nodes += self.inline(node, function, scope, scope.homes_of(proto))
        return nodes

    def _node(self, id: str, proto: onnx.NodeProto, scope: _Scope, is_call: bool) -> SourceNode:
        domain, subject = _domain(proto.domain), f"node {id!r} ({proto.op_type})"
        opsets = scope.opsets
        if domain not in opsets:
            if not domain:
                # The opsets come last in a file, so it may well end before them.
                raise Error(f"{subject}: the model imports no ai.onnx opset, or is cut off")
            opsets = {**opsets, domain: 1}
        attrs: dict[str, Any] = {}
        raw_attrs: list[AttributeProto] = []
        captures: list[str] = []
        for attribute in _bound_attributes(proto, scope.arguments):
            if attribute.name in attrs:
                raise Error(f"{subject} has the attribute {attribute.name!r} twice")
            if attribute.type == AttributeProto.GRAPH and not is_call:
                inner = scope.subgraph(id, scope.homes_of(proto)[attribute.name])
                attrs[attribute.name] = subgraph = self.graph(attribute.g, inner, {})
                captures += subgraph.captures
            else:
                try:
                    attrs[attribute.name] = attribute_value(attribute, self._reader)
                except Error as error:
                    raise Error(f"{subject}, attribute {attribute.name!r}: {error}") from None
                if proto.op_type == "Constant" and not is_call:  # large, and never passed on
                    attribute = AttributeProto(name=attribute.name, type=attribute.type)
                raw_attrs.append(attribute)
        return SourceNode(
            id,
            _text(proto.op_type),
            tuple(_resolve(name, scope, subject) for name in proto.input),
            tuple(_resolve(name, scope, subject) for name in proto.output),
            opsets,
            domain,
            attrs,
            tuple(raw_attrs),
            tuple(dict.fromkeys(captures)),
            scope.parent,
            _module(proto),
            read_lineage(proto.metadata_props, self._history, subject) if self._history else None,
        )

    def _id(self, proto: onnx.NodeProto, scope: _Scope) -> str:
        position, name = next(scope.positions), _text(proto.name)
        id = scope.prefix + name
        if not name or id in self._ids or (scope.prefix and id in self._reserved):
            id = f"{scope.prefix}{name or _text(proto.op_type)}#{position}"
            while id in self._ids or id in self._reserved:
                id += f"#{position}"
        self._ids.add(id)
        return id

    def _define(self, written: str, scope: _Scope, name: str | None = None) -> str:
        if written in scope.names.maps[0]:
            raise Error(f"the tensor {written!r} is defined twice")
        if name is None:
            # "::" keeps clear of outer names when a schema's body is inlined after loading.
            name = f"{scope.prefix}::{written}" if scope.prefix else _text(written)
            if name in self._tensors:
                name += f"::{len(self._tensors)}"
        self._tensors.add(name)
        scope.names[written] = name
        return name


def _bound_attributes(
    proto: onnx.NodeProto, arguments: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    """Copies, with a function's attribute references replaced by the caller's values."""
    for attribute in proto.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if not isinstance(attribute.name, str):
            raise Error(f"the name of the attribute {attribute.name!r} is not UTF-8")
        # ONNX leaves names that begin with two underscores to tools.
        if source is not None and not attribute.name.startswith("__"):
            bound = AttributeProto()
            bound.CopyFrom(source)
            bound.name = attribute.name
            yield bound


def _resolve(name: str, scope: _Scope, reader: str) -> str:
    if name and name not in scope.names:
        raise Error(f"{reader} reads {name!r}, which nothing defines")
    return scope.names[name] if name else ""


def _sorted(nodes: list[SourceNode]) -> list[SourceNode]:
    """Topologically, and otherwise as the model has them."""
    made = {name for node in nodes for name in node.outputs}
    readers, missing = defaultdict(list), [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in made.intersection(node.reads):
            readers[name].append(index)
            missing[index] += 1
    ready, order = [index for index, count in enumerate(missing) if not count], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in (index for name in order[-1].outputs for index in readers[name]):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        stuck = [node.id for node, count in zip(nodes, missing, strict=True) if count]
        raise Error(f"the graph has a cycle at or before the nodes {stuck[:5]}")
    return order


def _module(proto: onnx.NodeProto) -> str:
    """PyTorch's dynamo exporter numbers its nodes, and keeps their modules in the metadata."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # A Python list: the root, ever deeper dotted paths, and the op.
            paths = _text(entry.value).strip("[]").split(", ")[:-1]
            dotted = paths[-1].strip("'") if paths else ""
            return "/" + re.sub(r"\.(?!\d)", "/", dotted) if dotted else ""
    return ""


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string field is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")
