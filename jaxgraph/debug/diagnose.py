"""`Model.diagnose`: which nodes run outside XLA, and why."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxgraph.compiler import examples
from jaxgraph.compiler.buckets import OpenDimension, Request
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.inputs import dimension_name
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.plan_table import key_of
from jaxgraph.compiler.report import StageReport, log
from jaxgraph.converters.dialect import NO_LOWERING
from jaxgraph.converters.reading.source import SourceGraph, SourceNode, walk, with_subgraphs
from jaxgraph.debug.interpreter.def_use import known_id
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir.constants import Initializer
from jaxgraph.ir.ledger import Decline
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType
from jaxgraph.program import compile_program
from jaxgraph.serving.run import Stopwatch
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.trial import Trial
from jaxgraph.util import repeats
from jaxgraph.util.display import Tabular

_TRIAL_SIZE = 8  # for a dimension that was taken to be 1, which is never open


@dataclass(frozen=True)
class OutsideNode:
    """A node that XLA does not run. `place` is "host", or "unsupported" if nothing can run it."""

    id: str
    op_type: str
    place: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.id} ({self.op_type}), {self.place}: {self.reason}")


@dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    """`error` says why the model did not compile or run, and then `xla_flop_fraction` is None."""

    node_count: int
    outside: tuple[OutsideNode, ...]
    xla_flop_fraction: float | None
    weight_bytes: int
    stages: tuple[StageReport, ...]
    assumed: tuple[str, ...]  # the dimensions that were taken to be 1
    error: str | None
    dimensions: tuple[OpenDimension, ...] = ()  # those that the model leaves open
    tuning: tuple[Trial, ...] = ()

    @property
    def xla_fraction(self) -> float:
        """The share of ONNX nodes that need nothing but XLA."""
        return 1 - len(self.outside) / max(self.node_count, 1)

    @property
    def declines(self) -> tuple[Decline, ...]:
        return tuple(decline for stage in self.stages for decline in stage.declines)

    @property
    def summary(self) -> str:
        inside, flops = self.node_count - len(self.outside), self.xla_flop_fraction
        share = "" if flops is None else f" and {flops:.1%} of the FLOPs"
        return f"XLA runs {inside} of {self.node_count} nodes ({self.xla_fraction:.1%}){share}"

    def __str__(self) -> str:
        lines = [f"{self.summary}.", f"The model has {self.weight_bytes:,} bytes of weights."]
        if self.assumed:
            lines.append(f"Taken to be 1: {', '.join(map(printable, self.assumed))}.")
        if self.dimensions:
            lines += ["", "Open dimensions:", *(f"  {each}" for each in self.dimensions)]
        if self.tuning:
            lines += ["", "Tuning:", *(f"  {each}" for each in self.tuning)]
        if self.outside:
            rows = repeats.folded((x.id, (x.op_type, x.place, x.reason)) for x in self.outside)
            lines += ["", "Outside XLA:", *(f"  {OutsideNode(id, *rest)}" for id, rest in rows)]
        for index, stage in enumerate(self.stages):
            lines += ["", f"Stage {index}:", *(f"  {line}" for line in stage.lines())]
        return "\n".join([*lines, "", f"It cannot run: {self.error}"] if self.error else lines)

    def __repr__(self) -> str:
        return f"<Diagnosis: {self.summary}{'; it cannot run' if self.error else ''}>"


class _Meter(Stopwatch):
    """A stopwatch that counts the elements of host nodes too, as a stand-in for their FLOPs."""

    def __init__(self) -> None:
        super().__init__()
        self.host_elements = 0

    def on_host(self, node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
        results = super().on_host(node, inputs)
        leaves = map(jax.tree.leaves, (inputs, results))  # a `HostSequence` is one, and is not read
        self.host_elements += max(sum(getattr(x, "size", 1) for x in each) for each in leaves)
        return results


def diagnose(
    compiler: Compiler,
    inputs: Mapping[str, Any] | None,
    dims: Mapping[str, int | range],
    options: dict[str, Any],
) -> Diagnosis:
    graph, dialect = compiler.source.graph, compiler.dialect
    nodes = {node.id: node for node in walk(graph.nodes)}
    outside = {}
    for id, node in nodes.items():
        if complaint := dialect.complaint(node):
            outside[id] = OutsideNode(id, node.op_type, "unsupported", complaint)
        elif dialect.place(node) == "host":
            outside[id] = OutsideNode(id, node.op_type, "host", NO_LOWERING)

    # What the user got wrong is raised. What the model does is reported.
    can_run = (checked := compiler.options(options)).target.can_run
    sizes = compiler.example_sizes({} if inputs is None else inputs, dims, checked)
    dimensions: list[OpenDimension] = []
    trials: tuple[Trial, ...] = ()
    runner, meter, assumed, error = None, _Meter(), list[str](), None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)
        try:
            feed, assumed = examples.complete(
                compiler.interface,
                inputs or {},
                sizes,
                abs(checked.seed or 0),
                model=(graph, dialect),
            )
            known = compiler.interface.named_sizes(inputs or {}, sizes)
            runner, trials = compile_program(compiler, feed, dims, checked)
            if can_run:
                runner.run(feed)  # compiles the later stages, and puts the weights in place
                runner.execute(feed, meter)
            dimensions = _open_dimensions(compiler, runner, checked, known, assumed)
        except Error as failure:
            error = str(failure)

    for stage in runner.stages if runner else ():
        for each in stage.imported.host_nodes:
            if id := known_id(each.source.id, nodes):
                outside[id] = OutsideNode(id, nodes[id].op_type, "host", each.reason)
    diagnosis = Diagnosis(
        len(nodes),
        tuple(outside.values()),
        _flop_fraction(runner, meter)
        if runner and not error and (can_run or not outside)
        else None,
        weight_bytes(graph),
        _stage_reports(runner, meter) if runner else (),
        tuple(assumed),
        error,
        tuple(dimensions),
        trials,
    )
    for line in (diagnosis.summary, *diagnosis.outside):
        log.info("%s", line)
    return diagnosis


def _open_dimensions(
    compiler: Compiler,
    runner: Runner,
    options: Options,
    known: dict[str, int],
    assumed: list[str],
) -> list[OpenDimension]:
    """For an exact program, what buckets would make of its sizes, and what `run` has made."""
    if runner.expected and runner.expected.ladders:
        return runner.compilation.buckets.dimensions(runner.calls)
    declared, types, ladders = compiler.interface.declared, dict(runner.types), {}
    sizes = dict.fromkeys(assumed, _TRIAL_SIZE)
    sizes |= examples.implied_sizes(compiler.interface, known | sizes)
    for name, type in runner.types.items():
        if isinstance(type, TensorType):
            shape, given = list(type.shape), declared[name].shape or (None,) * type.rank
            for axis, dim in enumerate(given):
                if not isinstance(dim, int):
                    ladders[dimension := dimension_name(name, axis, dim)] = Ladder()
                    shape[axis] = sizes.get(dimension, shape[axis])
            types[name] = TensorType(type.dtype, shape)
    shared = runner.compilation
    stages, start = compiler.stages(options, shared.stages.keys, is_lazy=True), shared.start(types)
    trial = Compilation(stages, compiler.interface, ladders).buckets
    if options.buckets is not None:
        trial.plan(key_of(start, types, {}), Request(start, types, {}))
    found = {each.name: each for each in trial.dimensions()}
    for each in shared.buckets.dimensions():
        own = each if each.name in assumed else found.get(each.name, each)
        buckets = () if own.reason else tuple(sorted({*own.buckets, *each.buckets}))
        found[each.name] = dataclasses.replace(own, buckets=buckets)
    return list(found.values())


def _stage_reports(runner: Runner, meter: _Meter) -> tuple[StageReport, ...]:
    return tuple(
        dataclasses.replace(stage.report(), run_seconds=meter.seconds.get(stage))
        for stage in runner.compiled_stages()
    )


def _flop_fraction(runner: Runner, meter: _Meter) -> float:
    if not meter.host_elements:
        return 1.0
    pairs = zip(runner.compiled_stages(), runner.source_map()._stages, strict=True)
    in_xla = sum(
        meter.calls[stage] * kernel.flops for stage, each in pairs for kernel in each.kernels
    )
    return in_xla / (in_xla + meter.host_elements)


def weight_bytes(graph: SourceGraph) -> int:
    graphs = with_subgraphs(graph)
    constants = (constant for each in graphs for constant in each.constants.values())
    return sum(constant.type.nbytes for constant in constants if isinstance(constant, Initializer))
