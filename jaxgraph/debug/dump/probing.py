"""Statistics of every ONNX tensor in one run, and the node that first makes a NaN or an Inf."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug import archive, tolerance
from jaxgraph.debug.dump.recorder import Recorder
from jaxgraph.debug.dump.records import Dump
from jaxgraph.debug.interpreter import statistics
from jaxgraph.debug.interpreter.def_use import DefUse, Key, describe
from jaxgraph.debug.interpreter.statistics import NonFiniteOrigin, nonfinite_origins
from jaxgraph.debug.interpreter.stepping import Kernels, Keys, Layouts, Observation, on_host
from jaxgraph.debug.interpreter.trials import Bench, without_rules
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.serving.runner import Runner
from jaxgraph.util.atomic import PathLike


def dump(
    runner: Runner,
    inputs: Mapping[str, Any],
    pattern: str | None,
    op_type: str | None,
    save: PathLike | None,
) -> Dump:
    options, compiler = runner.options, runner.compiler
    def_use = DefUse(runner.source.graph)
    runner.source.files.spare(save)
    chosen = _choose(def_use, pattern, op_type)
    wanted = {name for node in chosen for name in (*node.inputs, *node.outputs)}
    values = runner.interface.accept(inputs)
    bench = Bench(def_use, compiler.dialect, values, Kernels(compiler.weights))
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
        outputs = runner.execute(values, stepper)
        stepper.see_all(outputs, outputs.values())

    observations, notes = stepper.observations, list[str]()
    if drift:
        worst = max(drift, key=lambda each: each.error)
        notes.append(
            "Probing keeps XLA from fusing, and that changed the results: "
            f"{worst.name!r} differs from the real program's ({worst})."
        )
        warnings.warn(notes[0], stacklevel=3)

    @functools.cache
    def unoptimized() -> Mapping[Key, Observation]:
        return bench.step(
            without_rules(options), measure=lambda x, _: statistics.measure(x)
        ).observations

    nan, inf = (
        _first(def_use, observations, unoptimized, kind, notes) for kind in ("nans", "infs")
    )
    if nan and not inf and unoptimized.cache_info().currsize:
        # An overflow inside a fused op shows only as the NaN that it leads to.
        inf = next(nonfinite_origins(def_use, unoptimized(), "infs"), None)
    notes += _nans_in_inputs(def_use, observations)
    ledgers = [stage.imported.graph.ledger for stage in runner.stages]
    recorder = Recorder(def_use, observations, saved, ledgers)
    nodes = [recorder.node(*each) for each in def_use.executed(observations) if each[0] in chosen]
    return Dump(
        tuple(nodes),
        nan.node.id if nan else None,
        nan.iteration if nan else (),
        inf.node.id if inf else None,
        inf.iteration if inf else (),
        bool(drift),
        tuple(notes),
    )


def _choose(def_use: DefUse, pattern: str | None, op_type: str | None) -> set[SourceNode]:
    nodes = list(def_use.positions)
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
    def_use: DefUse,
    observations: Mapping[Key, Observation],
    unoptimized: Callable[[], Mapping[Key, Observation]],
    kind: str,
    notes: list[str],
) -> NonFiniteOrigin | None:
    """The first origin of a NaN or an Inf. Inside a fused op, a run without rules finds it."""
    for origin in nonfinite_origins(def_use, observations, kind):
        if len(origin.suspects) == 1:
            return origin
        plain = unoptimized()
        for other in nonfinite_origins(def_use, plain, kind):
            is_same_time = other.iteration == origin.iteration[: len(other.iteration)]
            if other.node in origin.suspects and is_same_time:
                return other
        results = (plain.get((name, origin.iteration)) for name in origin.node.outputs)
        if not any(each and getattr(each.content, kind, 0) for each in results):
            place = describe(origin.node.id, origin.iteration)
            notes.append(f"Without rewrites, {place} has no {kind[:-1]}: verify names the rule.")
            return origin
    return None


def _nans_in_inputs(def_use: DefUse, observations: Mapping[Key, Observation]) -> Iterator[str]:
    for name in dict.fromkeys((*def_use.graph.inputs, *def_use.constants)):
        observation = observations.get((name, ()))
        if observation and observation.content and observation.content.nans:
            role = "initializer" if name in def_use.constants else "input"
            yield f"The {role} {name!r} already holds NaN."
