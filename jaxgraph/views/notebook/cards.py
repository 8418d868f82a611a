"""Each object's card, cut to a screenful of HTML. None compiles, runs, or builds a source map."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from rich.filesize import decimal

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.reading.source import walk
from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.debug.diagnose import Diagnosis, weight_bytes
from jaxgraph.debug.dump.records import Dump
from jaxgraph.debug.verify.findings import Verification
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.comparison import Diff
from jaxgraph.provenance.profile import Profile, Shares, TimedKernels
from jaxgraph.provenance.source_map import Explanation, Explanations, Kernels, SourceMap
from jaxgraph.quantize.records import Quantization
from jaxgraph.serving.runner import Runner
from jaxgraph.util.display import counted, shortened, tally
from jaxgraph.views import tables
from jaxgraph.views.tabular import Table

_LIMITS = {"rows": 30, "entries": 8, "lines": 60, "listings": 6, "notes": 8}
_ROWS_BEFORE_AN_ALARM = 8
_COMMENT = re.compile(r"(.*? -> [^#]*)(# .*)")


@dataclass(frozen=True)
class Card:
    """All of it is plain text. A fact that is empty is left out."""

    title: str = ""
    headline: str = ""
    is_alarming: bool = False
    facts: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    table: Table | None = None
    listings: Mapping[str, str] = field(default_factory=dict)  # by caption


def render(card: Card) -> str:
    return _template().render(card=card, limits=_LIMITS)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": _short, "window": _window, "commented": _commented}
    return environment.get_template("card.html")


def _short(text: str, length: int = 160) -> str:
    return shortened(printable(text), length)


def _window(table: Table) -> tuple[int, Sequence[Any]]:
    """The first row to show, and the rows. They include the first that is alarming."""
    size = _LIMITS["rows"]
    alarm = next((i for i, row in enumerate(table.rows) if table.is_alarming(row)), 0)
    start = 0 if alarm < size - _ROWS_BEFORE_AN_ALARM else alarm - _ROWS_BEFORE_AN_ALARM
    start = max(min(start, len(table.rows) - size), 0)
    return start, table.rows[start : start + size]


def _commented(line: str) -> tuple[str, str]:
    """A line of the IR's listing, and apart from it the symbols at its end."""
    line = _short(line, 400)
    match = _COMMENT.fullmatch(line)
    return (match[1], match[2]) if match else (line, "")


@functools.singledispatch
def table_of(subject: object) -> Table:
    raise TypeError(f"{type(subject).__name__} has no table")


table_of.register(Kernels, tables.kernels)
table_of.register(Explanations, tables.nodes)
table_of.register(SourceMap, lambda source_map: tables.nodes(source_map.nodes()))
table_of.register(TimedKernels, tables.timed_kernels)
table_of.register(Shares, tables.shares)
table_of.register(Profile, tables.profile)
table_of.register(Diff, tables.diff)
table_of.register(Dump, tables.dump)
table_of.register(Verification, tables.verification)
table_of.register(ModelComparison, tables.errors)
table_of.register(Quantization, tables.quantization)
table_of.register(Diagnosis, tables.diagnosis)


@functools.singledispatch
def card_of(subject: object) -> Card:
    return Card(table=table_of(subject))


@card_of.register
def _model(compiler: Compiler) -> Card:
    source, graph = compiler.source, compiler.source.graph
    nodes = list(walk(graph.nodes))
    opsets = {f"{node.domain or 'ai.onnx'} {node.opset}": None for node in nodes}
    facts = {
        "inputs": _typed(compiler.interface.required.items()),
        "outputs": _typed(zip(graph.outputs, graph.output_types, strict=True)),
        "graph": tally("node", [node.op_type for node in nodes], 12),
        "weights": decimal(weight_bytes(graph)),
        "opsets": ", ".join(opsets),
    }
    return Card("Model", source.path.name if source.path else "", facts=facts)


@card_of.register
def _program(runner: Runner) -> Card:
    options, stages = runner.options, runner.compiled_stages()
    nodes = [node for stage in stages for node in stage.imported.graph.walk()]
    seconds = sum((Counter(stage.seconds) for stage in stages), Counter[str]())
    rules = [each.rule for stage in stages for each in stage.imported.graph.ledger.applications]
    on_host = [node.source.id for stage in stages for node in stage.imported.host_nodes]
    facts = {
        "inputs": _typed(runner.signature().items()),
        "outputs": _outputs(runner),
        "mesh": str(options.partitioning or ""),
        "precision": options.precision or "",
        "IR": tally("op", [node.op for node in nodes if not node.is_constant], 12),
        "rules": tally("application", rules, 5),
        "stages": "" if runner.first.is_last else f"{len(stages)} compiled so far",
        "on the host": on_host,
        "compile time": ", ".join(f"{phase} {time:.2f} s" for phase, time in seconds.items()),
    }
    limit = "" if options.target.can_run else ", compiled only"
    return Card("Program", f"for {options.target.name}{limit}", facts=facts)


def _outputs(runner: Runner) -> list[str]:
    """The outputs' names, with the types that the first stage decides."""
    imported = runner.first.imported
    values = imported.graph.outputs
    types = {name: values[i].type for name, i in imported.results.items() if isinstance(i, int)}
    names = runner.source.graph.outputs
    return [f"{name}: {types[name]}" if name in types else name for name in names]


def _typed(pairs: Iterable[tuple[str, object]]) -> list[str]:
    return [f"{name}: {type}" for name, type in pairs]


@card_of.register
def _graph(graph: Graph) -> Card:
    return Card("Graph", counted(len(graph), "node"), listings={"": str(graph)})


@card_of.register
def _explanation(node: Explanation) -> Card:
    facts = {
        "fate": ": ".join(filter(None, (node.fate, node.reason))),
        "kernels": [
            f"{name} (inferred)" if name in node.inferred else name for name in node.kernels
        ],
        "rules": node.rules,
        "inside": node.parent or "",
    }
    return Card("ONNX node", f"{node.id} ({node.op_type})", facts=facts)


@card_of.register
def _source_map(source_map: SourceMap) -> Card:
    table = table_of(source_map)
    size = f"{counted(len(table.rows), 'node')} in {counted(len(source_map.kernels()), 'kernel')}"
    headline = f"{size}, for {source_map.target} by JAX {source_map.jax_version}"
    return Card("Source map", headline, table=table)


@card_of.register
def _summarized(subject: Profile | Diff | Quantization) -> Card:
    table = table_of(subject)
    return Card(type(subject).__name__, table.summary, table=dataclasses.replace(table, summary=""))


@card_of.register
def _dump(dump: Dump) -> Card:
    has_nonfinite = dump.first_nan is not None or dump.first_inf is not None
    return Card("Dump", dump.summary, has_nonfinite, notes=dump.notes, table=table_of(dump))


@card_of.register
def _verification(result: Verification) -> Card:
    rewrite = result.rewrite
    return Card(
        "Verification",
        result.summary,
        not result.ok,
        {"cured by keep_float32": result.keep_float32},
        result.notes,
        table_of(result),
        {"Before the rule": rewrite.before, "After it": rewrite.after} if rewrite else {},
    )


@card_of.register
def _model_comparison(result: ModelComparison) -> Card:
    facts = {
        "outputs": [f"{x.name}: {x.error:.2e}, {x.snr_db:.1f} dB" for x in result.outputs],
        "modules": [f"{path}: {error:.2e}" for path, error in result.by_module.items() if error],
        "unpaired in A": result.unpaired_a,
        "unpaired in B": result.unpaired_b,
    }
    diverges = result.first_divergence is not None
    return Card("Comparison", result.summary, diverges, facts, table=tables.errors(result, 15))


@card_of.register
def _diagnosis(result: Diagnosis) -> Card:
    return Card(
        "Diagnosis",
        f"{result.summary}.",
        result.error is not None,
        {
            "weights": decimal(result.weight_bytes),
            "taken to be 1": ", ".join(result.assumed),
            "open dimensions": list(map(str, result.dimensions)),
        },
        f"It cannot run: {result.error}".split("\n") if result.error else (),
        table_of(result),
        {f"Stage {index}": "\n".join(stage.lines()) for index, stage in enumerate(result.stages)},
    )
