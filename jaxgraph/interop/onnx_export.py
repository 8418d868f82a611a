"""From a loaded model and an input signature to an exported one. `open_export.py` needs none."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Container, Mapping

import numpy as np
import onnx
from onnx import helper

from jaxgraph.compiler.build import build
from jaxgraph.compiler.options import Options
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.export import saving
from jaxgraph.converters.export.interface import write_main_graph
from jaxgraph.converters.export.opaque import OpaqueDialect
from jaxgraph.converters.export.opsets import choose_opset, value_info
from jaxgraph.converters.export.registry import Target, translate
from jaxgraph.converters.export.writer import Writer, utf8
from jaxgraph.converters.importing.frontier import DataType, Frontier, ImportedStage, type_of
from jaxgraph.converters.reading.lineage import write_ledger
from jaxgraph.converters.reading.source import SourceModel
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.edit import sweep
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.ledger import Ledger, Origin
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.ops.folding import evaluate
from jaxgraph.rewrites.engine.rules import HALF_TYPES
from jaxgraph.util.atomic import PathLike

FIRST_IR_WITH_DEFAULTS = 4


@exhaustion_as_error
def export(
    source: SourceModel,
    dialect: Dialect,
    types: Mapping[str, DataType],
    options: Options,
    path: PathLike | None = None,
) -> onnx.ModelProto:
    if options.precision in HALF_TYPES:
        raise Error(
            f"a program cannot be exported in the precision {options.precision!r}: "
            "give that, and its sizes as dims, to the model's to_onnx"
        )
    target = None if path is None else saving.checked_path(path, source.files)
    interface = interface_names(source)
    types, defaults = _inputs(source, types)
    start = Frontier.of(source.graph, types)
    check = functools.partial(_require_whole, defaults=defaults)
    stage = build(start, types, OpaqueDialect(dialect), options, "to_onnx", after_import=check)
    graph = stage.graph
    rule_count = len(graph.ledger.applications)
    for node in reversed(list(graph.walk())):
        sweep([node], "dead", "export")
    opset = choose_opset(graph)
    translate(graph, Target(opset))
    del graph.ledger.applications[rule_count:]

    ledger = whole_ledger(source, graph)
    writer = Writer(
        opset, ledger.origins, interface, [*source.producers(), *source.graph.constants]
    )
    model = onnx.ModelProto(producer_name="jaxgraph", graph=onnx.GraphProto(name="optimized"))
    write_main_graph(writer, source, stage, types, model.graph)
    model.opset_import.extend(helper.make_opsetid(*each) for each in writer.opsets.items())
    model.ir_version = helper.find_min_ir_version_for(model.opset_import[:1])
    model.metadata_props.extend(source.header.metadata_props)
    write_ledger(model, ledger)

    weights = set_small_aside(model, writer, defaults | stage.strings)
    require_valid(model, weights)
    return saving.WrittenModel(model, weights).finish(target, source.files)


def interface_names(source: SourceModel) -> list[str]:
    names = [*source.graph.inputs, *source.graph.outputs]
    for name in names:
        if name != utf8(name):
            raise Error(f"cannot export the name {name!r}, which is not UTF-8")
    return names


def set_small_aside(
    model: onnx.ModelProto, writer: Writer, others: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Makes initializers of the small constants, and returns the large ones."""
    arrays = {name: evaluate(constant) for constant, name in writer.constants.items()}
    return dict(saving.WrittenModel.of(model, arrays | dict(others)).weights)


def defaults_of(source: SourceModel, fed: Container[str] = ()) -> dict[str, np.ndarray]:
    """Of the inputs that have an initializer, and that stay inputs."""
    version, graph = source.header.ir_version, source.graph
    given = {name: graph.constants[name] for name in graph.inputs if name in graph.constants}
    if frozen := [name for name in given if version < FIRST_IR_WITH_DEFAULTS and name not in fed]:
        warnings.warn(
            f"IR version {version} lists every initializer as an input. "
            f"{len(frozen)} of them, such as {frozen[0]!r}, become constants.",
            stacklevel=6,
        )
    kept = {k: x for k, x in given.items() if version >= FIRST_IR_WITH_DEFAULTS or k in fed}
    return {name: evaluate(x) if isinstance(x, Constant) else x for name, x in kept.items()}


def _inputs(
    source: SourceModel, compiled: Mapping[str, DataType]
) -> tuple[dict[str, DataType], dict[str, np.ndarray]]:
    """The types of all inputs, and the defaults of those that have an initializer."""
    types, defaults = {}, defaults_of(source, compiled)
    for name in source.graph.inputs:
        if name not in source.graph.constants:
            types[name] = compiled[name]
        elif name in defaults:
            types[name] = type_of(defaults[name])
            if compiled.get(name, types[name]) != types[name]:
                raise Error(
                    f"cannot export the input {name!r} as {compiled[name]}, "
                    f"since its default is {types[name]}"
                )
    return types, defaults


def _require_whole(stage: ImportedStage, defaults: Mapping[str, np.ndarray]) -> None:
    causes = [f"  {node.source} runs on the host: {node.reason}" for node in stage.host_nodes]
    causes += [f"  the shapes at node {id!r} depend on data" for id, _ in stage.questions]
    if stage.questions and defaults:
        causes.append(f"  (an input with a default counts as data: {list(defaults)[:5]})")
    if causes:
        heading = "the model's to_onnx takes any model, but a program's only one of a single stage:"
        raise Error("\n".join([heading, *causes]))


def whole_ledger(source: SourceModel, graph: Graph) -> Ledger:
    """What became of every original node, in this export and in any before it."""
    ledger = source.history.copy()
    ledger.origins = source.origins()
    ledger.adopt(graph.ledger)
    ledger.applications += graph.ledger.applications
    ledger.depart(source.calls, "inlined", "import")
    for node in graph.walk():
        for id in node.symbols:
            ledger.origins.setdefault(id, Origin(""))  # a symbol that was added by hand
        if node.is_constant:  # an initializer has no symbols of its own
            ledger.depart(node.symbols.working, "folded", "import")
    ledger.origins = _parents_first(ledger.origins)
    return ledger


def _parents_first(origins: Mapping[str, Origin]) -> dict[str, Origin]:
    ordered: dict[str, Origin] = {}

    def add(id: str) -> None:
        origin = origins[id]
        if origin.parent not in origins:
            origin = Origin(origin.op_type, None, origin.module)
        elif origin.parent is not None and origin.parent not in ordered:
            add(origin.parent)
        ordered[id] = origin

    for id in origins:
        add(id)
    return ordered


def require_valid(
    model: onnx.ModelProto, weights: Mapping[str, np.ndarray], types_only: bool = False
) -> None:
    """With inputs in place of the weights, whose content the checker would only copy.

    The whole check also refuses what runtimes take, such as an output of unknown rank.
    """
    inputs, count = model.graph.input, len(model.graph.input)
    listed = {each.name for each in inputs}
    inputs.extend(value_info(k, TensorType.of(v)) for k, v in weights.items() if k not in listed)
    try:
        if types_only:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        else:
            onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"cannot export the model, as ONNX's checker refuses it: {error}") from None
    del inputs[count:]
