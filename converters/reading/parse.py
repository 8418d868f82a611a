"""From protobuf messages to source graphs: ids, unique tensor names, and inlining."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import re
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

from jaxgraph.converters.reading.lineage import LEDGER_KEY, NODE_KEYS, read_ledger, read_lineage
from jaxgraph.converters.reading.node_count import require_depth, require_within_limits
from jaxgraph.converters.reading.source import (
    ModelMetadata,
    SourceGraph,
    SourceModel,
    SourceNode,
    in_order,
)
from jaxgraph.converters.reading.tensors import (
    FunctionKey,
    TensorReader,
    as_constant,
    attribute_value,
    bound_attributes,
    callee,
    declared_type,
    domain_name,
    opset_versions,
    text,
)
from jaxgraph.errors import Error
from jaxgraph.ir.ledger import Ledger
from jaxgraph.limits import Limits
from jaxgraph.util.collector import collector_paused


@collector_paused()
def parse_model(
    proto: onnx.ModelProto,
    reader: TensorReader,
    weights: Mapping[int, np.ndarray],
    opaque: Container[tuple[str, str]],
    limits: Limits,
) -> SourceModel:
    """`weights` is the raw data that was lifted out of the initializers, by position."""
    functions = {
        (domain_name(function.domain), function.name, function.overload): function
        for function in proto.functions
        if (domain_name(function.domain), function.name) not in opaque
    }
    require_within_limits(proto.graph, functions, limits)
    history = read_ledger(proto.metadata_props)
    parser = _Parser(reader, functions, history)
    parser.reserve(proto.graph.node)
    scope = _Scope(limits, opset_versions(proto.opset_import), itertools.count())
    graph = parser.graph(proto.graph, scope, weights)
    kept = tuple(map(copy.copy, proto.functions)) if len(functions) < len(proto.functions) else ()
    about = ModelMetadata(
        text(proto.producer_name),
        text(proto.graph.name),
        text(proto.domain),
        text(proto.doc_string),
        text(proto.graph.doc_string),
        proto.model_version,
        {text(each.key): text(each.value) for each in proto.metadata_props},
    )
    return SourceModel(graph, parser.calls, history or Ledger(), _header(proto), kept, about)


def _header(proto: onnx.ModelProto) -> onnx.ModelProto:
    header = onnx.ModelProto()
    _copy_fields(proto, header, ("graph", "functions", "training_info", "metadata_props"))
    _copy_fields(proto.graph, header.graph, ("node", "initializer", "sparse_initializer"))
    header.metadata_props.extend(each for each in proto.metadata_props if each.key != LEDGER_KEY)
    return header


def _copy_fields(source: Message, target: Message, left_out: Container[str]) -> None:
    for descriptor, value in source.ListFields():
        if descriptor.name in left_out:
            continue
        if descriptor.message_type:
            getattr(target, descriptor.name).MergeFrom(value)
        else:
            setattr(target, descriptor.name, _writable(value))


def _writable(value: Any) -> Any:
    """Protobuf reads a text that is not UTF-8, but refuses to write it."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _notes(proto: onnx.NodeProto) -> bytes:
    if not (proto.doc_string or proto.metadata_props):
        return b""
    entries = [each for each in proto.metadata_props if each.key not in NODE_KEYS]
    notes = onnx.NodeProto(doc_string=_writable(proto.doc_string) or None, metadata_props=entries)
    return notes.SerializeToString()


def inline_function(
    call: SourceNode, function: onnx.FunctionProto, limits: Limits
) -> list[SourceNode]:
    """The body of an op's schema, in place of `call`."""
    scope = _Scope(limits, {}, itertools.count())
    return _Parser(TensorReader(None, limits), {}).inline(call, function, scope, {})


def alias(owner: SourceNode, source: str, target: str) -> SourceNode:
    """An Identity that stands for `owner` handing a tensor on."""
    opsets = {"": onnx.defs.onnx_opset_version()}
    return SourceNode(owner.id, "Identity", (source,), (target,), opsets, parent=owner.parent)


@dataclass(frozen=True)
class _Scope:
    limits: Limits
    opsets: Mapping[str, int]
    positions: Iterator[int]  # subgraphs count on from where their outer graph ended
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # as written -> unique
    prefix: str = ""
    parent: str | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    homes: Mapping[str, _Scope] = field(default_factory=dict)  # where each argument was written
    depth: int = 0

    def nested(self, parent: str, **changes: Any) -> _Scope:
        require_depth(
            self.limits, parent, self.depth + 1
        )  # the count of nodes meets a function only once
        return dataclasses.replace(self, parent=parent, depth=self.depth + 1, **changes)

    def resolve(self, written: Iterable[str], reader: str) -> tuple[str, ...]:
        names, own = self.names, self.names.maps[0]  # most are in `own`, and a ChainMap is slow
        try:
            return tuple([(own.get(name) or names[name]) if name else "" for name in written])
        except KeyError as error:
            raise Error(f"{reader} reads {error.args[0]!r}, which nothing defines") from None

    def homes_of(self, proto: onnx.NodeProto) -> dict[str, _Scope]:
        return {each.name: self.homes.get(each.ref_attr_name, self) for each in proto.attribute}

    def subgraph(self, owner: str, home: _Scope) -> _Scope:
        """Its ids say where a subgraph is used, but its names mean what they do at `home`."""
        lexical = {name: getattr(home, name) for name in ("opsets", "arguments", "homes")}
        return self.nested(owner, names=home.names.new_child(), **lexical)


class _Parser:
    def __init__(
        self,
        reader: TensorReader,
        functions: Mapping[FunctionKey, onnx.FunctionProto],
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
            self._reserved.add(text(node.name))
            for attribute in node.attribute[:]:
                if attribute.type == AttributeProto.GRAPH:
                    self.reserve(attribute.g.node)

    def graph(
        self, proto: onnx.GraphProto, scope: _Scope, weights: Mapping[int, np.ndarray]
    ) -> SourceGraph:
        inputs = {self._define(i.name, scope): declared_type(i.type) for i in proto.input}
        arrays = {
            tensor.name: self._reader.read_initializer(tensor, weights.get(position))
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
        outputs = scope.resolve([output.name for output in proto.output], "a graph output")
        own = {*inputs, *constants, *(name for node in nodes for name in node.outputs)}
        reads = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        captures = tuple(name for name in reads if name and name not in own)
        types = tuple(declared_type(output.type) for output in proto.output)
        return SourceGraph(inputs, outputs, types, tuple(in_order(nodes)), constants, captures)

    def inline(
        self,
        call: SourceNode,
        function: onnx.FunctionProto,
        outer: _Scope,
        homes: Mapping[str, _Scope],
    ) -> list[SourceNode]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise Error(f"{call}: has more inputs or outputs than its function")
        scope = outer.nested(
            call.id,
            opsets={**call.opsets, **opset_versions(function.opset_import)},
            positions=itertools.count(),
            names=ChainMap(dict(itertools.zip_longest(function.input, call.inputs, fillvalue=""))),
            prefix=f"{call.id}/",
            arguments={each.name: each for each in (*function.attribute_proto, *call.raw_attrs)},
            homes=homes,
        )
        # The body writes the call's outputs directly wherever it can.
        written = {name for node in function.node for name in node.output}
        wanted = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        direct = {formal: actual for formal, actual in wanted if formal in written}
        nodes = self._nodes(function.node, scope, direct)
        for formal, actual in wanted:
            if direct.get(formal) != actual:
                nodes.append(alias(call, scope.resolve([formal], str(call))[0], actual))
        return in_order(nodes)

    def _nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        scope: _Scope,
        given_names: Mapping[str, str] | None = None,
    ) -> list[SourceNode]:
        protos = protos[:]  # here and below: protobuf slices a list much faster than it iterates
        ids = [self._id(proto, scope) for proto in protos]
        for proto in protos:
            for name in filter(None, proto.output[:]):
                self._define(name, scope, given_names.get(name) if given_names else None)
        nodes = []
        for id, proto in zip(ids, protos, strict=True):
            function = self._functions.get(callee(proto)) if self._functions else None
            node = self._node(id, proto, scope, is_call=function is not None)
            if function is None:
                nodes.append(node)
            else:
                self.calls[id] = node
                nodes += self.inline(node, function, scope, scope.homes_of(proto))
        return nodes

    def _node(self, id: str, proto: onnx.NodeProto, scope: _Scope, is_call: bool) -> SourceNode:
        domain, subject = domain_name(proto.domain), f"node {id!r} ({proto.op_type})"
        opsets = scope.opsets
        if domain not in opsets:
            if not domain:
                # The opsets come last in a file, so it may well end before them.
                raise Error(f"{subject}: the model imports no ai.onnx opset, or is cut off")
            opsets = {**opsets, domain: 1}
        attrs: dict[str, Any] = {}
        raw_attrs: list[AttributeProto] = []
        captures: list[str] = []
        for attribute in bound_attributes(proto, scope.arguments) if proto.attribute else ():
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
            text(proto.op_type),
            scope.resolve(proto.input[:], subject),
            scope.resolve(proto.output[:], subject),
            opsets,
            domain,
            attrs,
            tuple(raw_attrs),
            tuple(dict.fromkeys(captures)),
            scope.parent,
            _module(proto),
            read_lineage(proto.metadata_props, self._history, subject) if self._history else None,
            _notes(proto),
        )

    def _id(self, proto: onnx.NodeProto, scope: _Scope) -> str:
        position, name = next(scope.positions), text(proto.name)
        id = scope.prefix + name
        if not name or id in self._ids or (scope.prefix and id in self._reserved):
            id = f"{scope.prefix}{name or text(proto.op_type)}#{position}"
            while id in self._ids or id in self._reserved:
                id += f"#{position}"
        self._ids.add(id)
        return id

    def _define(self, written: str, scope: _Scope, name: str | None = None) -> str:
        if written in scope.names.maps[0]:
            raise Error(f"the tensor {written!r} is defined twice")
        if name is None:
            # "::" keeps clear of outer names when a schema's body is inlined after loading.
            name = f"{scope.prefix}::{written}" if scope.prefix else text(written)
            if name in self._tensors:
                name += f"::{len(self._tensors)}"
        self._tensors.add(name)
        scope.names.maps[0][written] = name
        return name


def _module(proto: onnx.NodeProto) -> str:
    """PyTorch's dynamo exporter numbers its nodes, and keeps their modules in the metadata."""
    for entry in proto.metadata_props[:]:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # A Python list: the root, ever deeper dotted paths, and the op.
            paths = text(entry.value).strip("[]").split(", ")[:-1]
            dotted = paths[-1].strip("'") if paths else ""
            return "/" + re.sub(r"\.(?!\d)", "/", dotted) if dotted else ""
    return ""
