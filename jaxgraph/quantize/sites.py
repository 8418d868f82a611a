"""The nodes of an optimized float model that can be quantized, grouped by their weight."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.reading.lineage import working_ids
from jaxgraph.interop.open_export import node_protos

Kind = Literal["product", "conv", "table"]

_FLOATS = ("float32", "float16", "bfloat16")
_FEWEST_ELEMENTS = 32
_LEAST_GELU = -0.1701
_SHORTEST_ROW = 4  # with fewer elements, a row's scale would outweigh what its codes save


@dataclasses.dataclass(eq=False)
class Site:
    """A node that reads a weight."""

    node: onnx.NodeProto
    kind: Kind
    is_turned: bool  # whether its channels are the weight's columns rather than its rows
    is_in_body: bool
    least_input: float | None  # below which its data cannot be, if that comes from an activation

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def ids(self) -> list[str]:
        """Those of the original nodes whose work it does."""
        return working_ids(self.node)

    @property
    def data(self) -> str:
        """The tensor that meets the weight: activations, or a table's indices."""
        return self.node.input[self.kind == "table"]

    @property
    def turns_data(self) -> bool:
        return bool(attributes(self.node).get("transA"))

    @property
    def bias(self) -> str:
        """Empty if it has none."""
        return [*self.node.input, ""][2]


@dataclasses.dataclass(eq=False)
class Weight:
    """`matrix` has a row for each output channel, or for each entry of a table."""

    name: str
    shape: tuple[int, ...]  # with the rows first
    matrix: np.ndarray
    sites: list[Site]
    stored_bytes: int  # of all of its copies in the float model
    obstacle: str = ""  # why it must stay as it is

    @property
    def kind(self) -> Kind:
        kinds = {site.kind for site in self.sites}
        return "table" if "table" in kinds else self.sites[0].kind

    @property
    def only_data(self) -> str | None:
        """The one tensor that it is multiplied with, if calibration can see that."""
        (site, *others) = self.sites
        is_hidden = site.is_in_body or site.turns_data or site.kind == "table"
        return None if others or is_hidden else site.data


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def constants_of(written: WrittenModel) -> dict[str, np.ndarray]:
    """Without the defaults of inputs."""
    graph = written.model.graph
    arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    inputs = {each.name for each in graph.input}
    return {k: x for k, x in (arrays | dict(written.weights)).items() if k not in inputs}


def find_weights(written: WrittenModel, constants: Mapping[str, np.ndarray]) -> list[Weight]:
    graph = written.model.graph
    nodes, outer = list(node_protos(graph)), {node.name for node in graph.node}
    turned = {
        node.output[0]: node.input[0]
        for node in nodes
        if (node.domain, node.op_type) == ("", "Transpose") and node.input[0] in constants
        if constants[node.input[0]].ndim == 2 and attributes(node).get("perm") != [0, 1]
    }
    readers = collections.Counter(turned.get(x, x) for node in nodes for x in node.input)
    readers.subtract(turned.values())
    readers.update(turned.get(each.name, each.name) for each in graph.output)
    least = functools.partial(_least, {x: node for node in nodes for x in node.output}, constants)
    found: dict[str, list[tuple[Site, bool]]] = collections.defaultdict(list)
    for node in nodes:
        for kind, operand, by_columns in _uses(node, constants):
            name = turned.get(operand, operand)
            if _is_worthwhile(constants.get(name), kind, by_columns != (operand in turned)):
                site = Site(node, kind, False, node.name not in outer, least(node.input[0]))
                found[name].append((site, by_columns != (operand in turned)))
    weights = []
    for name, uses in found.items():
        array = constants[name]
        by_columns = min(uses, key=lambda use: use[0].kind != "table")[1]
        for site, own in uses:
            site.is_turned = own != by_columns
        array = array.T if by_columns else array
        sites = [site for site, _ in uses]
        weight = Weight(name, array.shape, array.reshape(len(array), -1), sites, array.nbytes)
        if readers[name] > len(sites) or any(x.is_turned and x.kind == "table" for x in sites):
            weight.obstacle = "another node needs its weight in float"
        weights.append(weight)
    return _with_copies_tied(weights)


def _uses(node: onnx.NodeProto, constants: Mapping[str, Any]) -> Iterator[tuple[Kind, str, bool]]:
    """The operand that could be a weight, and whether its columns are the channels."""
    if node.domain or node.op_type not in ("Conv", "Gather", "Gemm", "MatMul"):
        return
    attrs, is_computed = attributes(node), node.input[0] not in constants
    if node.op_type == "Gather" and not attrs.get("axis") and node.input[1] not in constants:
        yield "table", node.input[0], False
    elif node.op_type == "Conv" and is_computed:
        yield "conv", node.input[1], False
    elif node.op_type in ("Gemm", "MatMul") and is_computed:
        yield "product", node.input[1], not attrs.get("transB")


def _least(
    producers: Mapping[str, onnx.NodeProto], constants: Mapping[str, np.ndarray], name: str
) -> float | None:
    """The lower bound of a Relu or a Gelu, also as `to_onnx` spells that before opset 20."""

    def operand(name: str, op_type: str, scalar: float | None = None) -> str:
        node = producers.get(name)
        if node is None or (node.domain, node.op_type) != ("", op_type):
            return ""
        last = constants.get(node.input[-1], np.empty(0))
        fits = scalar is None or (last.size == 1 and last.item() == np.float32(scalar))
        return node.input[0] if fits else ""

    if operand(name, "Relu"):
        return 0.0
    if x := operand(doubled := operand(name, "Mul", 0.5), "Mul"):
        curve = operand(producers[doubled].input[1], "Add", 1)
        return _LEAST_GELU if operand(operand(curve, "Erf"), "Div", math.sqrt(2)) == x else None
    return _LEAST_GELU if operand(name, "Gelu") else None


def _is_worthwhile(array: np.ndarray | None, kind: Kind, by_columns: bool) -> bool:
    if array is None or array.dtype.name not in _FLOATS or array.size < _FEWEST_ELEMENTS:
        return False
    is_long = array.size // array.shape[-1 if by_columns else 0] >= _SHORTEST_ROW
    return is_long and (kind == "conv" or array.ndim == 2)


def _with_copies_tied(weights: Iterable[Weight]) -> list[Weight]:
    """Exporters write a tied head as a transposed copy of the embedding table."""
    kept: dict[Any, list[Weight]] = collections.defaultdict(list)
    ordered = list(weights)
    for weight in list(ordered):
        alike = kept[weight.shape, weight.matrix.dtype, weight.matrix[-1].tobytes()]
        twins = (each for each in alike if not (each.obstacle or weight.obstacle))
        twin = next((each for each in twins if np.array_equal(each.matrix, weight.matrix)), None)
        if twin is None:
            alike.append(weight)
        else:
            twin.sites += weight.sites
            twin.stored_bytes += weight.stored_bytes
            ordered.remove(weight)
    return ordered
