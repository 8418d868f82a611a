"""From a loaded model to an optimized one that is right at every size that the original accepts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.export.half import to_half
from jaxgraph.converters.export.open_import import FIRST_BROADCASTING_OPSET, OpenImport
from jaxgraph.converters.export.ort_layers import ONNX_RUNTIME
from jaxgraph.converters.export.ort_quantized import (
    fuse_quantized_products,
    part_quantized_products_in_bodies,
)
from jaxgraph.converters.export.registry import OLDEST_OPSET, Target, sizes_as_written, translate
from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.export.sizes import write_sizes
from jaxgraph.converters.export.writer import Writer
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.converters.reading.lineage import write_short_ledger
from jaxgraph.converters.reading.source import walk
from jaxgraph.converters.reading.tensors import domain_name, opset_versions
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.interop.export_rules import FUSED, TIDYING, ExportRules, Weights
from jaxgraph.interop.onnx_export import (
    FIRST_IR_WITH_DEFAULTS,
    defaults_of,
    interface_names,
    require_valid,
    set_small_aside,
    whole_ledger,
)
from jaxgraph.interop.peepholes import without_peepholes
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.ledger import Application
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import HALF_TYPES
from jaxgraph.rewrites.simplify import cleanup
from jaxgraph.rewrites.targets.precision import is_kept, require_matches
from jaxgraph.util import progress
from jaxgraph.util.collector import collector_paused

_OPTIONS = ("optimize", "disable", "rules", "precision", "keep_float32")
_FIRST_OPSETS = {"float16": 9, "bfloat16": 13}
_STEPS = ("importing", "rewriting", "writing")


class OpenExport:
    """One request, checked. `write` may be called again, to stop it earlier."""

    def __init__(
        self,
        compiler: Compiler,
        dims: Mapping[str, int | range],
        runtime: str | None,
        opset: int | None,
        options: Mapping[str, Any],
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        for name in options.keys() - _OPTIONS:
            raise Error(f"to_onnx has no option {name!r}.{did_you_mean(name, _OPTIONS)}")
        if runtime not in (None, ONNX_RUNTIME):
            raise Error(f"the runtime must be None or {ONNX_RUNTIME!r}, not {runtime!r}")
        self._compiler, self._source = compiler, compiler.source
        options, self._peepholes = without_peepholes(options)
        self._options = compiler.options({**options, "target": "cpu"})
        nodes = [*walk(self._source.graph.nodes), *self._source.calls.values()]
        require_matches(self._options.keep_float32, (node.id for node in nodes))
        self.runtime, self.precision = runtime, self._options.precision
        self.opset = self._checked_opset(opset)
        self.sizes = self._checked_sizes(dims, shapes or {})
        self.shapes = dict(shapes or {})
        self._defaults = defaults_of(self._source)
        self.applications: list[Application] = []  # of the rules, in the last `write`
        self.lacks_fused_ops = False

    def _checked_opset(self, opset: int | None) -> int:
        own = opset_versions(self._source.header.opset_import).get("", OLDEST_OPSET)
        newest = onnx.defs.onnx_opset_version()
        is_known = type(opset) is int and FIRST_BROADCASTING_OPSET <= opset <= newest
        if opset not in (None, own) and not is_known:
            raise Error(
                f"the opset must be from {FIRST_BROADCASTING_OPSET} to {newest}, not {opset!r}"
            )
        if own > newest:
            raise Error(
                f"the model has opset {own}, and the installed onnx knows only up to {newest}"
            )
        if (opset := opset or own) < (first := _FIRST_OPSETS.get(self.precision or "", 0)):
            raise Error(
                f"opset {opset} cannot hold a {self.precision} model: ask for {first} or newer"
            )
        return opset

    def _checked_sizes(
        self, dims: Mapping[str, int | range], shapes: Mapping[str, Sequence[int]]
    ) -> dict[str, int]:
        for name, size in dims.items() if isinstance(dims, Mapping) else ():
            if isinstance(size, range):
                raise Error(f"a file has no buckets: give {name!r} one size, or leave it open")
        sizes = self._compiler.interface.named_sizes(shapes, dims)  # type: ignore[arg-type]
        for name in (name for name, size in sizes.items() if size >= 2**63):
            raise Error(f"the size of {name!r} is more than ONNX can hold")
        return {name: int(size) for name, size in sizes.items()}

    @collector_paused()
    def write(self, stop_after: int | None = None, is_plain: bool = False) -> WrittenModel:
        """`stop_after` counts applications of rules. `is_plain` leaves out the half precision."""
        model = self._header()
        with progress.counting("optimizing", len(_STEPS)) as show:
            steps = enumerate(_STEPS)
            show(*next(steps))
            declared = {
                each.name: each.type for each in (*model.graph.value_info, *model.graph.output)
            }
            imported = OpenImport(self._compiler.dialect, Target(self.opset), declared)
            inputs = {each.name: each.type for each in model.graph.input}
            graph = imported.main_graph(self._source.graph, inputs)
            show(*next(steps))
            self._rewrite(graph, imported.own_outputs, stop_after, is_plain)
            show(*next(steps))
            return self._written(graph, model)

    def _header(self) -> onnx.ModelProto:
        """The model without nodes, with the sizes that were asked for."""
        model, graph = onnx.ModelProto(), self._source.graph
        model.CopyFrom(self._source.header)
        interface_names(self._source)
        frozen = graph.constants.keys() - self._defaults.keys()
        inputs = [each for each in model.graph.input if each.name not in frozen]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        for each in (*model.graph.input, *model.graph.output, *model.graph.value_info):
            tensor = each.type.tensor_type
            if each.name in self.shapes:
                fixed = helper.make_tensor_type_proto(tensor.elem_type, self.shapes[each.name])
                each.type.CopyFrom(fixed)
            for dim in tensor.shape.dim:
                if dim.dim_param in self.sizes:
                    dim.dim_value = self.sizes[dim.dim_param]
        return model

    def _rewrite(
        self, graph: Graph, own_outputs: Mapping[Graph, int], stop_after: int | None, is_plain: bool
    ) -> None:
        context, ledger = self._options.rule_context("to_onnx"), graph.ledger
        weights = Weights(graph)
        quantizes = any("QuantizeLinear" in x.op_type for x in walk(self._source.graph.nodes))
        target = Target(self.opset, self.runtime, weights, self.precision, quantizes)
        rules, selection = ExportRules(target, weights), self._options.rules
        with _all_as_written(graph):
            driver.apply(graph, rules.passes(selection, context), context, stop_after)
            self.lacks_fused_ops = rules.lacks_fused_ops
            may_absorb = selection.built_in and stop_after != 0
            count = len(ledger.applications)
            translate(graph, target, FUSED, may_absorb)
            if len(ledger.applications) > count:  # the fused ops have their own layouts
                tidying = [rule for rule in TIDYING if rule.name not in selection.disable]
                driver.apply(graph, [list(map(rules.guarded, tidying))], context)
            translate(graph, target, may_absorb=may_absorb)
            driver.apply(
                graph, [[rules.guarded(cleanup.common_subexpression)] * may_absorb], context
            )
            for each in _graphs(graph):
                write_sizes(each, target, own_outputs.get(each, len(each.outputs)))
            if self.runtime:
                fuse_quantized_products(graph, target)
            part_quantized_products_in_bodies(graph, target)
            del ledger.applications[count:]
            peepholes = self._peepholes if selection.built_in else ()
            driver.apply(graph, [list(map(rules.guarded, peepholes))], context, stop_after)
            self.applications = [*ledger.applications]
            if self.precision in HALF_TYPES and not is_plain:
                keeps = functools.partial(is_kept, context=context)
                to_half(graph, target, context.half_type, keeps)

    def _written(self, graph: Graph, model: onnx.ModelProto) -> WrittenModel:
        source = self._source
        ledger = whole_ledger(source, graph)
        own = [*source.producers(), *source.graph.constants]
        writer = Writer(self.opset, ledger.origins, interface_names(source), own, lists_types=False)
        self._write_graph(writer, graph, model.graph)
        nodes = list(node_protos(model.graph))
        notes = {node.id: node.notes for node in walk(source.graph.nodes) if node.notes}
        for node in nodes:
            node.MergeFromString(notes.get(node.name, b""))
        write_short_ledger(model, ledger)
        self._write_opsets(model, writer.opsets, nodes)
        model.functions.extend(source.functions)
        # Only what no runtime could infer keeps its `value_info`.
        foreign = {x for node in nodes if _is_foreign(node, writer.opsets) for x in node.output}
        infos = [each for each in model.graph.value_info if each.name in foreign]
        del model.graph.value_info[:]
        model.graph.value_info.extend(infos)
        read = {*source.graph.outputs, *(name for node in nodes for name in node.input)}
        writer.constants = {x: name for x, name in writer.constants.items() if name in read}
        weights = set_small_aside(model, writer, self._defaults)
        if self.opset < opset_versions(source.header.opset_import).get("", 0):
            require_valid(model, weights, types_only=True)  # an older opset may lack a type
        return WrittenModel(model, weights)

    def _write_graph(self, writer: Writer, graph: Graph, into: onnx.GraphProto) -> None:
        writer.names.update(zip(graph.inputs, (each.name for each in into.input), strict=True))
        results = dict(zip(self._source.graph.outputs, graph.outputs, strict=True))
        for name, value in results.items():
            if value.constant is not None:
                writer.constants.setdefault(value.constant, name)
            elif value.producer is not None:
                writer.names.setdefault(value, name)
        writer.write(graph, into)
        producers = self._source.producers()
        for name, value in results.items():
            if writer.names[value] != name:
                symbols = [producers[name]] if name in producers else []
                writer.add(into, "Identity", [writer.names[value]], [name], symbols)
        for info in into.output if self.sizes or self.shapes else ():
            dims, shape = info.type.tensor_type.shape.dim, results[info.name].shape
            for dim, size in zip(dims, shape, strict=True) if len(dims) == len(shape) else ():
                if not is_open(size):
                    dim.dim_value = int(size)

    def _write_opsets(
        self, model: onnx.ModelProto, used: Mapping[str, int], nodes: list[onnx.NodeProto]
    ) -> None:
        missing = {node.domain for node in nodes}
        for entry in model.opset_import:
            missing.discard(domain := domain_name(entry.domain))
            if not domain and entry.version != self.opset:
                entry.version = self.opset
                needed = helper.find_min_ir_version_for([helper.make_opsetid("", self.opset)])
                model.ir_version = max(model.ir_version, needed)
        model.opset_import.extend(helper.make_opsetid(each, used[each]) for each in sorted(missing))
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)


def _graphs(graph: Graph) -> list[Graph]:
    return [graph, *(body for node in graph.walk() for body in node.bodies)]


@contextlib.contextmanager
def _all_as_written(graph: Graph) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in _graphs(graph):
            stack.enter_context(sizes_as_written(each))
        yield


def node_protos(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from node_protos(attribute.g)


def _is_foreign(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    return find_schema(node.domain, node.op_type, opsets[node.domain]) is None
