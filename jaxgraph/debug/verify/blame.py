"""Bisections: over rule applications, over the nodes that XLA fuses, and over half precision."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxgraph.compiler.options import Options
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter import statistics
from jaxgraph.debug.interpreter.def_use import Iteration, known_id
from jaxgraph.debug.interpreter.statistics import nonfinite_origins
from jaxgraph.debug.interpreter.stepping import Keys, on_host
from jaxgraph.debug.interpreter.trials import Bench, Trial, first_true
from jaxgraph.debug.tolerance import Tolerance, compare
from jaxgraph.debug.verify import causes
from jaxgraph.debug.verify.audit import Check, audit, check
from jaxgraph.debug.verify.findings import Rewrite
from jaxgraph.debug.verify.references import Reference
from jaxgraph.ir.graph import Graph
from jaxgraph.rewrites.targets import precision

_SINGLED_OUT = 4  # nodes that get a bisection each. Further ones are taken in order of suspicion.


def rule_or_import(
    bench: Bench, options: Options, reference: Reference, floor: Tolerance, fault: Check, total: int
) -> tuple[Check, Rewrite | None]:
    """The first failing node, and the rule application that breaks it: None if the import does."""
    suspects = set(fault.nodes)

    def fails(trial: Trial) -> bool:
        result = check(trial, reference, floor, fault.node, fault.iteration, suspects)
        return result is not None and result.failed

    def narrowed(trial: Trial) -> Check:
        return next(
            (each for each in audit(trial, reference, floor, suspects) if each.failed), fault
        )

    def after(count: int) -> Trial:
        bench.progress(f"Trying {count} of {total} rule applications.")
        return bench.step(options, stop_after=count)

    if fails(trial := after(0)) or not total:
        return narrowed(trial), None
    number = first_true(total, lambda count: fails(after(count)))
    earlier, later = after(number - 1).graphs, after(number)
    graph, application = later.applications[number - 1]
    before = earlier[later.graphs.index(graph)]
    listings = (_listing(each, set(application.ids)) for each in (before, graph))
    return narrowed(later), Rewrite(application.rule, number, total, application.ids, *listings)


def _listing(graph: Graph, ids: set[str]) -> str:
    """The lines of the nodes that do these ONNX nodes' work, and of their constants."""
    nodes = list(graph.walk())
    shown = {node for node in nodes if not ids.isdisjoint(node.symbols.working)}
    shown |= {each for node in shown for each in node.producers if each.is_constant}
    lines = (line.strip() for line in str(graph).splitlines()[1:])
    own = [line for line in lines if not line.startswith(("body(", "return"))]
    chosen = (line for node, line in zip(nodes, own, strict=True) if node in shown)
    return "\n".join(f"  {line}" for line in chosen) or "  nothing"


def fused(bench: Bench, options: Options, floor: Tolerance) -> tuple[SourceNode | None, list[str]]:
    """The first node that differs once it is compiled with all before it, and the reasons."""
    calls: list[tuple[Stage, list[Any], Keys]] = []

    def note(stage: Stage, arrays: list[Any], keys: Keys, results: tuple[Any, ...]) -> None:
        if not calls and not _agree(stage.executable(arrays, keys), results, floor):
            calls.append((stage, arrays, keys))

    bench.step(options, measure=lambda *_: None, after_stage=note)
    if not calls:
        return None, []
    ((stage, arrays, keys),) = calls
    whole = stage.imported.graph

    def first(count: int) -> Graph:
        graph = whole.copy()
        head = dict.fromkeys(itertools.islice(graph, count))
        values = (value for node in head if not node.is_constant for value in node.outputs)
        graph.outputs = [v for v in values if any(user not in head for user in v.users)]
        return graph

    def is_right(graph: Graph) -> bool:
        stepped = bench.stepper(options, measure=lambda *_: None).evaluate(graph, arrays, keys)
        return _agree(bench.kernels.executable(graph, options)(arrays, keys), stepped, floor)

    def differs(count: int) -> bool:
        bench.progress(f"Compiling the first {count} of {len(whole)} nodes.")
        return not is_right(first(count))

    count = first_true(len(whole), differs)
    ids = list(whole)[count - 1].symbols.working
    node = next((node for node in reversed(bench.def_use.positions) if node.id in ids), None)
    return node, causes.of_fused(first(count), is_right)


def _agree(actual: Sequence[Any], expected: Sequence[Any], floor: Tolerance) -> bool:
    return compare("", on_host(list(actual)), on_host(list(expected)), floor).ok


def least_precise(trial: Trial, checks: Sequence[Check]) -> tuple[SourceNode | None, Iteration]:
    """The first node that is wrong, else that overflows, else the one that rounds most."""
    for each in checks:
        if each.failed:
            return each.node, each.iteration
    measured = {
        key: dataclasses.replace(each, content=statistics.measure(each.content))
        for key, each in trial.observations.items()
    }
    for origin in nonfinite_origins(trial.def_use, measured, "infs"):
        return origin.node, origin.iteration
    worst = max(checks, key=lambda x: x.error, default=None)
    return (worst.node, worst.iteration) if worst else (None, ())


def halved(trial: Trial, checks: Sequence[Check]) -> list[str]:
    """The ids of the nodes that run in half precision, the one with the largest error first."""
    errors: dict[str, float] = collections.defaultdict(float)
    for each in checks:
        for node in each.nodes:
            errors[node.id] = max(errors[node.id], each.error)
    rules = {rule.name for rule in precision.RULES}
    groups = [each.ids for _, each in trial.applications if each.rule in rules]
    ids = dict.fromkeys(known_id(id, trial.def_use.ids) for group in groups for id in group)
    return sorted(filter(None, ids), key=lambda id: -errors[id])


def fewest(ranked: list[str], suffices: Callable[[list[str]], bool]) -> list[str]:
    """A short sublist that suffices, given that `ranked` does and the empty list does not."""
    needed: list[str] = []
    for _ in range(_SINGLED_OUT):
        count = first_true(len(ranked), lambda n: suffices(needed + ranked[:n]))  # noqa: B023
        needed, ranked = [ranked[count - 1], *needed], ranked[: count - 1]
        if not ranked or suffices(needed):
            return needed
    return ranked + needed
