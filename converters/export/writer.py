"""Writes a translated graph as protobuf messages: names, constants, control flow and symbols."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jaxgraph.converters.export.opsets import in_opset, value_info
from jaxgraph.converters.export.value_types import declared_proto
from jaxgraph.converters.reading.lineage import write_symbols
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant, Initializer, Literal, weight_name
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.ledger import Origin
from jaxgraph.ir.scopes import heaviest_first
from jaxgraph.ir.symbols import Symbols
from jaxgraph.ir.types import TensorType

_CONDITION = TensorType(np.bool_, ())


class Names:
    """Hands out each name once. A reserved one goes only to who claims it as their own."""

    def __init__(self, taken: Iterable[str], reserved: Iterable[str]) -> None:
        self._taken, self._reserved = set(taken), set(reserved)
        self._suffixes: collections.Counter[str] = collections.Counter()

    def claim(self, own: Iterable[str], stem: str) -> str:
        """The first of `own` that is free, or else a new name after `stem`."""
        name = next((each for each in own if each not in self._taken and each == utf8(each)), None)
        if name is None:
            name = stem = utf8(stem)
            while name in self._taken or name in self._reserved:
                self._suffixes[stem] += 1
                name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def utf8(name: str) -> str:
    """Protobuf refuses to write any other text."""
    return name.encode(errors="backslashreplace").decode()


class Writer:
    """One for each model. Constants, those of bodies too, become the main graph's initializers."""

    def __init__(
        self,
        opset: int,
        origins: Mapping[str, Origin],
        interface: Iterable[str],
        own: Iterable[str],
        lists_types: bool = True,
    ) -> None:
        """`interface` are the model's inputs and outputs, and `own` its other tensors."""
        self._lists_types = lists_types
        self.opsets, self._origins = {"": opset}, origins
        self.tensors, self._nodes = Names(interface, own), Names((), origins)
        self.names: dict[Value, str] = {}
        self.constants: dict[Constant, str] = {}

    def write(self, graph: Graph, into: onnx.GraphProto) -> None:
        """The graph's inputs must have names by now. Any other value may."""
        for node in graph:
            if node.is_constant:
                self.names[node.output] = self.constant(node.attrs["value"], _own(node.output))
                continue
            for value in node.outputs:
                if value not in self.names:
                    stem = f"{next(iter(node.symbols), 'value')}_output"
                    self.names[value] = self.tensors.claim(_own(value), stem)
                    if self._lists_types:
                        into.value_info.append(value_info(self.names[value], value.type))
            inputs, outputs = self._named(node.inputs), self._named(node.outputs)
            (self._call if "call" in node.attrs else self._control)(node, inputs, outputs, into)

    def constant(self, constant: Constant, own: Sequence[str] = ()) -> str:
        if constant not in self.constants:
            own = [constant.name] if isinstance(constant, Initializer) else own
            self.constants[constant] = self.tensors.claim(own, weight_name(constant) or "constant")
        return self.constants[constant]

    def index(self, number: int) -> str:
        return self.constant(Literal(np.array(number, np.int64)))

    def add(
        self,
        into: onnx.GraphProto,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        symbols: Iterable[str] = (),
        **attrs: Any,
    ) -> None:
        self._append(into, helper.make_node(op_type, inputs, outputs, **attrs), Symbols(symbols))

    def _append(self, into: onnx.GraphProto, proto: onnx.NodeProto, symbols: Symbols) -> None:
        ids = heaviest_first(symbols.working, self._origins)
        alike = [id for id in ids if self._origins[id].op_type == proto.op_type]
        stem = "/".join([*ids[:1], proto.op_type])
        proto.name = self._nodes.claim(alike or (ids if len(ids) == 1 else ()), stem)
        write_symbols(proto, symbols)
        into.node.append(proto)

    def _named(self, values: Iterable[Value]) -> list[str]:
        return [self.names[value] for value in values]

    def _call(
        self, node: Node, inputs: list[str], outputs: list[str], into: onnx.GraphProto
    ) -> None:
        call = node.attrs["call"]
        domain = call.proto.domain
        if domain and self.opsets.setdefault(domain, call.opset) != call.opset:
            raise Error(f"cannot export a model that uses two opsets of the domain {domain!r}")
        names = {f"in{i}": name for i, name in enumerate(inputs)} | {"": ""}
        names |= {f"out{i}": name for i, name in enumerate(outputs)}
        for proto in in_opset(node, self.opsets[""]):
            self._add_subgraphs(node, inputs, proto)
            for name in proto.output:
                if name not in names:
                    names[name] = self.tensors.claim((), f"{outputs[0]}_operand")
            proto.input[:] = [names[name] for name in proto.input]
            proto.output[:] = [names[name] for name in proto.output]
            self._append(into, proto, node.symbols)

    def _add_subgraphs(self, node: Node, inputs: list[str], into: onnx.NodeProto) -> None:
        """Those of a kept node, with the interface that they had."""
        for (name, source), body in zip(node.attrs.get("subgraphs", ()), node.bodies, strict=True):
            proto = self._body(body, inputs[len(inputs) - node.attrs["captures"] :])
            declared = [type for key, type in source.inputs.items() if key not in source.constants]
            declared += source.output_types
            for info, type in zip([*proto.input, *proto.output], declared, strict=True):
                info.type.CopyFrom(declared_proto(type))
            into.attribute.append(helper.make_attribute(name, proto))

    def _control(
        self, node: Node, inputs: list[str], outputs: list[str], into: onnx.GraphProto
    ) -> None:
        own = len(inputs) - node.attrs["captures"]
        operands, captured = inputs[:own], inputs[own:]
        if node.op == "call":
            (body,) = node.bodies
            self.names.update(zip(body.inputs, inputs, strict=True))
            self.write(body, into)
            for result, output in zip(self._named(body.outputs), outputs, strict=True):
                self.add(into, "Identity", [result], [output], node.symbols)
            return
        bodies = [self._body(body, captured) for body in node.bodies]
        attrs: dict[str, Any]
        if node.op == "if":
            op_type, attrs = "If", {"then_branch": bodies[0], "else_branch": bodies[1]}
        elif node.op == "scan" and own > node.attrs["carried"]:
            if node.bodies[0].inputs[0].uses:
                raise Error(f"cannot export {list(node.symbols)}: a Scan has no iteration number")
            del bodies[0].input[0]
            scanned = own - node.attrs["carried"]
            op_type, attrs = "Scan", {"body": bodies[0], "num_scan_inputs": scanned}
        else:
            running = self.tensors.claim((), "running")
            bodies[0].input.insert(1, value_info(running, _CONDITION))
            if node.op == "scan":
                operands = [self.index(node.attrs["length"]), "", *operands]
                bodies[0].output.insert(0, self._passed_on(bodies[0], running, _CONDITION))
            op_type, attrs = "Loop", {"body": bodies[0]}
        self.add(into, op_type, operands, outputs, node.symbols, **attrs)

    def _body(self, body: Graph, captured: list[str]) -> onnx.GraphProto:
        proto = onnx.GraphProto(name="body")
        own = len(body.inputs) - len(captured)
        self.names.update(zip(body.inputs[own:], captured, strict=True))
        for value in body.inputs[:own]:
            self.names[value] = self.tensors.claim(_own(value), "argument")
            proto.input.append(value_info(self.names[value], value.type))
        self.write(body, proto)
        # Each output of a subgraph needs a node of its own in that subgraph.
        unclaimed = {name for node in proto.node for name in node.output}
        for value in body.outputs:
            if (name := self.names[value]) in unclaimed:
                unclaimed.remove(name)
                proto.output.append(value_info(name, value.type))
            else:
                proto.output.append(self._passed_on(proto, name, value.type))
        return proto

    def _passed_on(self, into: onnx.GraphProto, name: str, type: TensorType) -> onnx.ValueInfoProto:
        copy = self.tensors.claim((), name)
        self.add(into, "Identity", [name], [copy])
        return value_info(copy, type)


def _own(value: Value) -> list[str]:
    """The ONNX tensors that the value is, in their layout."""
    return [name for name, perm in value.tensors.items() if perm is None]
