"""Statistics of every ONNX tensor in one run, and the node that first makes a NaN or an Inf."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxgraph.atomic import PathLike
from jaxgraph.converters.source import SourceNode
from jaxgraph.debug import archive, statistics, tolerance
from jaxgraph.debug.births import Birth, births
from jaxgraph.debug.recorder import Recorder
from jaxgraph.debug.records import Dump
from jaxgraph.debug.stepping import Kernels, Keys, Layouts, Sighting, on_host
from jaxgraph.debug.trials import Bench, without_rules
from jaxgraph.debug.wiring import Key, Wiring, describe
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.stages import Stage

if TYPE_CHECKING:
    from jaxgraph.program import Program


def dump(
    program: Program,
    inputs: Mapping[str, Any],
    pattern: str | None,
    op_type: str | None,
    save: PathLike | None,
) -> Dump:
    wiring, options, stages = Wiring(program._source.graph), program._options, program._stages
    chosen = _choose(wiring, pattern, op_type)
    wanted = {name for node in chosen for name in (*node.inputs, *node.outputs)}
    values = program._interface.accept(inputs)
    bench = Bench(wiring, stages._dialect, values, Kernels(stages._store))
    saved: dict[Key, str] = {}
    drift: list[tolerance.Comparison] = []

    def measure(data: Any, layouts: Layouts) -> statistics.Statistics | None:
        for key, perm in layouts.items():
            if write and key[0] in wanted and hasattr(data, "dtype"):
                saved[key] = archive.safe_key(*key)
                write(saved[key], on_host(data, perm))
        return statistics.measure(data)

    def check(stage: Stage, arrays: list[Any], keys: Keys, results: tuple[Any, ...]) -> None:
        graph = stage.imported.graph
        floor = max(tolerance.of_options(options), tolerance.of_graphs([graph]))
        real = stage.executable(arrays, keys)
        for value, probed, fused in zip(graph.outputs, results, real, strict=True):
            name = next(reversed(value.tensors), "a stage's result")
            comparison = tolerance.compare(name, on_host(probed), on_host(fused), floor)
            if not comparison.ok:
                drift.append(comparison)

    with archive.writing(save) if save is not None else contextlib.nullcontext() as write:
        stepper = bench.stepper(options, measure=measure, after_stage=check)
        outputs = program._execute(values, stepper)
        stepper.see_all(outputs, outputs.values())

    sightings, notes = stepper.sightings, list[str]()
    if drift:
        worst = max(drift, key=lambda each: each.error)
        notes.append(
            "Probing keeps XLA from fusing, and that changed the results: "
            f"{worst.name!r} differs from the real program's ({worst})."
        )
        warnings.warn(notes[0], stacklevel=3)

    @functools.cache
    def second_look() -> Mapping[Key, Sighting]:
        return bench.step(
            without_rules(options), measure=lambda x, _: statistics.measure(x)
        ).sightings

    nan, inf = (_first(wiring, sightings, second_look, kind, notes) for kind in ("nans", "infs"))
    if nan and not inf and second_look.cache_info().currsize:
        # An overflow inside a fused op shows only as the NaN that it leads to.
        inf = next(births(wiring, second_look(), "infs"), None)
    notes += _brought_in(wiring, sightings)
    ledgers = [stage.imported.graph.ledger for stage in stages.latest.values()]
    recorder = Recorder(wiring, sightings, saved, ledgers)
    nodes = [recorder.node(*each) for each in wiring.executed(sightings) if each[0] in chosen]
    return Dump(
        tuple(nodes),
        nan.node.id if nan else None,
        nan.iteration if nan else (),
        inf.node.id if inf else None,
        inf.iteration if inf else (),
        bool(drift),
        tuple(notes),
    )


def _choose(wiring: Wiring, pattern: str | None, op_type: str | None) -> set[SourceNode]:
    nodes = list(wiring.positions)
    if op_type is not None:
        types = dict.fromkeys(node.op_type for node in nodes)
        if not isinstance(op_type, str) or op_type not in types:
            raise Error(f"the model has no {op_type!r} node.{did_you_mean(op_type, types)}")
        nodes = [node for node in nodes if node.op_type == op_type]
    if pattern is None:
        return set(nodes)
    if not isinstance(pattern, str):
        raise Error(f"the pattern must be a string, not {pattern!r}")
    names = [(name, node) for node in nodes for name in (node.id, *node.outputs) if name]
    chosen = {node for name, node in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
    if not chosen:
        hint = did_you_mean(pattern.strip("*"), dict(names))
        raise Error(f"no {op_type or 'ONNX'} node or result matches {pattern!r}.{hint}")
    return chosen


def _first(
    wiring: Wiring,
    sightings: Mapping[Key, Sighting],
    second_look: Callable[[], Mapping[Key, Sighting]],
    kind: str,
    notes: list[str],
) -> Birth | None:
    """Where a rewrite has hidden the tensors before a birth, a run without rules shows them."""
    for birth in births(wiring, sightings, kind):
        if len(birth.suspects) == 1:
            return birth
        plain = second_look()
        for other in births(wiring, plain, kind):
            is_same_time = other.iteration == birth.iteration[: len(other.iteration)]
            if other.node in birth.suspects and is_same_time:
                return other
        results = (plain.get((name, birth.iteration)) for name in birth.node.outputs)
        if not any(each and getattr(each.content, kind, 0) for each in results):
            place = describe(birth.node.id, birth.iteration)
            notes.append(f"Without rewrites, {place} has no {kind[:-1]}: verify names the rule.")
            return birth
    return None


def _brought_in(wiring: Wiring, sightings: Mapping[Key, Sighting]) -> Iterator[str]:
    for name in dict.fromkeys((*wiring.graph.inputs, *wiring.constants)):
        sighting = sightings.get((name, ()))
        if sighting and sighting.content and sighting.content.nans:
            role = "initializer" if name in wiring.constants else "input"
            yield f"The {role} {name!r} already holds NaN."
