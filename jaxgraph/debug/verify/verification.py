"""Compares a program with a reference, and on a mismatch finds the node and the cause."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.report import log
from jaxgraph.compiler.signature import Signature
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug import tolerance
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration
from jaxgraph.debug.interpreter.stepping import Kernels, Replayer, on_host
from jaxgraph.debug.interpreter.trials import Bench, Trial
from jaxgraph.debug.tolerance import Comparison, Tolerance, compare
from jaxgraph.debug.verify import blame, causes, saved
from jaxgraph.debug.verify.audit import Check, audit, quantizes, random_outputs
from jaxgraph.debug.verify.findings import Rewrite, Verification
from jaxgraph.debug.verify.padded import PaddedRun
from jaxgraph.debug.verify.references import (
    OnnxRuntime,
    Reference,
    ReferenceFailed,
    Unoptimized,
    may_round,
)
from jaxgraph.debug.verify.reproduction import reproducer
from jaxgraph.errors import Error
from jaxgraph.serving.runner import Runner
from jaxgraph.util.display import counted

_LIVE = (None, "onnxruntime", "unoptimized")
_NUMBERS = (int, float, np.integer, np.floating)
_NOISE_RATIO = 10  # how much further from the reference one right result may be than another


def verify(
    compiler: Compiler,
    inputs: Mapping[str, Any] | None,
    reference: Any,
    bound: float | None,
    progress: Callable[[str], None] | None,
    options: dict[str, Any],
) -> Verification:
    if bound is not None and not (isinstance(bound, _NUMBERS) and 0 <= bound < math.inf):
        raise Error(f"the tolerance must be a number from 0 up, not {bound!r}")
    if not (progress is None or callable(progress)):
        raise Error(f"progress must be a function, such as print, not {progress!r}")
    graph = compiler.source.graph
    is_live = isinstance(reference, str | None) and reference in _LIVE
    stored = None if is_live else saved.read_outputs(reference, graph)
    if inputs is None and isinstance(reference, str | os.PathLike) and os.path.isdir(reference):
        slots = list(compiler.interface.required.items())
        inputs = saved.read_data_set(Path(reference), "input", slots)
    accepted = compiler.interface.accept({} if inputs is None else inputs)
    values = {name: on_host(data) for name, data in accepted.items()}
    report = progress or functools.partial(log.info, "%s")
    bench = Bench(DefUse(graph), compiler.dialect, values, Kernels(compiler.weights), report)
    inquiry = _Inquiry(compiler, bench, reference if is_live else None, stored, bound, options)
    return inquiry.judge_as_run(options)


class _Inquiry:
    def __init__(
        self,
        compiler: Compiler,
        bench: Bench,
        wanted: str | None,
        stored: dict[str, Any] | None,
        bound: float | None,
        options: dict[str, Any],
    ) -> None:
        self._compiler, self._bench, self._wanted = compiler, bench, wanted
        self._stored, self._bound, self._target = stored, bound, options.get("target")
        self._notes: list[str] = []
        self._rounding = sum(map(may_round, bench.def_use.positions))
        # Whatever made the saved outputs may have rounded where the model allows it.
        is_rounded = bool(stored and self._rounding)
        self._is_quantized = is_rounded or any(map(quantizes, bench.def_use.positions))

    @functools.cached_property
    def _live(self) -> tuple[Reference, dict[str, Any]]:
        """The reference that can run nodes, and its outputs."""
        graph, inputs = self._bench.def_use.graph, self._bench.inputs
        if self._wanted != "unoptimized":
            try:
                runtime = OnnxRuntime(self._compiler.source.functions)
                outputs = runtime.run(graph, inputs)
                if self._rounding:
                    self._notes.append(
                        f"accuracy_level lets {counted(self._rounding, 'node')} round. "
                        "We compute in full precision, so ONNX Runtime was asked to as well."
                    )
                return runtime, outputs
            except ReferenceFailed as failure:
                if self._wanted:
                    raise
                self._notes.append(f"{failure} The unoptimized graph stands in for it.")
        plain = {"target": self._target, "precision": "highest", "optimize": False}
        own = Unoptimized(self._bench, self._compiler.options(plain))
        return own, own.run(graph, inputs)

    def _flushing(self, options: Options) -> Reference | None:
        """The reference with subnormals taken for zeros, if the program does so and it does not."""
        if options.target.platform == "cpu" and isinstance(self._live[0], OnnxRuntime):
            return OnnxRuntime(self._compiler.source.functions, flushes=True)
        return None

    def judge_as_run(self, given: dict[str, Any]) -> Verification:
        """With the buckets that `Model.run` would use. All other searches take exact sizes."""
        options = self._compiler.options(given)
        run = PaddedRun(self._compiler, self._bench.inputs, options)
        if (actual := run.outputs) is None:
            return self.judge(given)
        expected = saved.fitted(self._stored, actual) if self._stored else self._live[1]
        floor = tolerance.of_options(options)
        if _all_ok(outputs := self._compare(actual, expected, floor)):
            return self._verdict(outputs)
        self._bench.progress("The outputs differ. Trying exact sizes.")
        if not (exact := self.judge(given)).ok:
            return exact
        if run.is_random:
            note = "Padding changes the random draws, so only exact sizes were checked."
            return dataclasses.replace(exact, notes=(*exact.notes, note))
        # Padding changes the order of sums, so it may be as far off as an exact program's noise.
        noise = max(_NOISE_RATIO * each.error for each in exact.outputs)
        allowed = self._loosened(floor, Tolerance(min(noise, tolerance.AMPLIFIED.bound), "largest"))
        if _all_ok(outputs := self._compare(actual, expected, allowed)):
            return self._verdict(outputs)
        node = run.first_leak(
            lambda a, b: _all_ok(self._compare(a, b, allowed)), self._bench.progress
        )
        return self._verdict(outputs, "padding", node=node)

    def judge(self, given: dict[str, Any]) -> Verification:
        runner = self._compile(given)
        options, actual = runner.options, self._run(given)
        expected = saved.fitted(self._stored, actual) if self._stored else self._live[1]
        own = tolerance.of_graphs([stage.imported.graph for stage in runner.compiled_stages()])
        floor = max(own, tolerance.of_options(options))
        outputs = self._compare(actual, expected, floor)
        if _all_ok(outputs):
            return self._verdict(outputs)

        self._bench.progress("The outputs differ. Checking each node by itself.")
        trial = self._bench.step(options)
        if random := random_outputs(trial) & expected.keys():
            self._notes.append(f"{sorted(random)} are random, so they were checked node by node.")
        if tolerance.of_options(options).bound:
            exact = given | {"precision": "highest", "keep_float32": ()}
            if not (verdict := self.judge(exact)).ok:
                return dataclasses.replace(verdict, outputs=outputs)
            expected = expected | {k: v for k, v in self._run(exact).items() if k in random}
            return self._judge_half(given, trial, actual, expected, floor)

        checks: list[Check] = []
        reference, flushing = self._live[0], self._flushing(options)
        for each in audit(trial, reference, Tolerance(0)):
            if each.failed and not causes.is_excused(each, trial, reference, flushing):
                return self._blame_node(options, outputs, each, len(trial.applications))
            checks.append(each)
        if unchecked := sum(each.comparison is None for each in checks):
            self._notes.append(f"The reference could not check {unchecked} nodes by themselves.")
        drawn = {name: trial.outputs[name] for name in random}
        return self._judge_rounding(options, trial, checks, actual, expected | drawn, drawn, floor)

    def _blame_node(
        self, options: Options, outputs: tuple[Comparison, ...], fault: Check, total: int
    ) -> Verification:
        fault, rewrite = blame.rule_or_import(
            self._bench, options, self._live[0], Tolerance(0), fault, total
        )
        self._notes.append(f"On the same inputs, its result differs: {fault.comparison}.")
        culprit = rewrite.rule if rewrite else "import"
        return self._verdict(outputs, culprit, options, fault.node, fault.iteration, rewrite)

    def _judge_rounding(
        self,
        options: Options,
        trial: Trial,
        checks: list[Check],
        actual: dict[str, Any],
        expected: dict[str, Any],
        drawn: dict[str, Any],
        floor: Tolerance,
    ) -> Verification:
        """The verdict when each node is right: the stepped run shows how rounding is amplified."""
        live = {name: data for name, data in (self._live[1] | drawn).items() if name in expected}
        stepped = self._compare(trial.outputs, live, self._loosened(floor, tolerance.AMPLIFIED))
        noise = _NOISE_RATIO * max(each.error for each in stepped)
        allowed = self._loosened(floor, Tolerance(min(noise, tolerance.AMPLIFIED.bound), "largest"))
        outputs = self._compare(actual, expected, allowed)
        if _all_ok(outputs):
            note = "Each node is right by itself. The rest is the model's own noise."
            verdict = self._verdict(outputs)
            return dataclasses.replace(verdict, notes=(*verdict.notes, note))
        if _all_ok(self._compare(actual, live, allowed)):
            self._notes.append(f"The saved outputs differ from {self._live[0].name} as well.")
            return self._verdict(
                outputs, "import" if isinstance(self._live[0], Unoptimized) else None
            )
        if _all_ok(stepped):
            node, reasons = blame.fused(self._bench, options, floor)
            if node:
                self._notes += reasons
                return self._verdict(outputs, "xla", options, node)
        wrong = [each.name for each in self._compare(trial.outputs, live, allowed) if not each.ok]
        references = self._live[0], self._flushing(options)
        if cause := causes.of_amplified(trial, self._bench.inputs, wrong, *references):
            self._notes.append(cause.note)
            return self._verdict(outputs, cause.culprit, options, cause.node)
        return self._verdict(outputs, "precision", options, *blame.least_precise(trial, checks))

    def _judge_half(
        self,
        given: dict[str, Any],
        trial: Trial,
        actual: dict[str, Any],
        expected: dict[str, Any],
        floor: Tolerance,
    ) -> Verification:
        """The verdict for a model that is right in the highest precision, but not in this one."""
        options, allowed = self._compiler.options(given), self._loosened(floor, floor)
        if _all_ok(outputs := self._compare(actual, expected, allowed)):
            return self._verdict(outputs)

        def with_float32(ids: list[str]) -> dict[str, Any]:
            return given | {"keep_float32": (*options.keep_float32, *ids)}

        def suffices(ids: list[str]) -> bool:
            self._bench.progress(f"Trying {len(ids)} more nodes in float32.")
            run = self._bench.step(
                self._compiler.options(with_float32(ids)), measure=lambda *_: None
            )
            return _all_ok(self._compare(run.outputs, expected, allowed))

        def is_confirmed(ids: list[str]) -> bool:
            return _all_ok(self._compare(self._run(with_float32(ids)), expected, allowed))

        checks = list(audit(trial, self._live[0], floor))
        ranked, keep = blame.halved(trial, checks), list[str]()
        if ranked:
            keep = next(filter(is_confirmed, (blame.fewest(ranked, suffices), ranked)), [])
        node, iteration = blame.least_precise(trial, checks)
        # Where nodes are fused, the one whose precision matters need not be the last.
        group = next((each.nodes for each in checks if each.node is node), [])
        node = next((each for each in group if each.id in keep), node)
        verdict = self._verdict(outputs, "precision", options, node, iteration)
        return dataclasses.replace(
            verdict, keep_float32=(*options.keep_float32, *keep) if keep else ()
        )

    def _compile(self, given: dict[str, Any]) -> Runner:
        compiler = self._compiler
        signature = Signature(compiler.interface, compiler.signature(self._bench.inputs), {})
        return Runner.of_program(compiler, compiler.options(given), signature)

    def _run(self, given: dict[str, Any]) -> dict[str, Any]:
        outputs = self._compile(given).execute(self._bench.inputs, Replayer(self._bench.draws))
        return {name: on_host(data) for name, data in outputs.items()}

    def _loosened(self, floor: Tolerance, to: Tolerance) -> Tolerance:
        return tolerance.QUANTIZED if self._is_quantized else max(floor, to)

    def _compare(
        self, actual: Mapping[str, Any], expected: Mapping[str, Any], floor: Tolerance
    ) -> tuple[Comparison, ...]:
        is_given = self._bound is not None
        floor = floor if self._bound is None else Tolerance(float(self._bound), floor.scale)
        return tuple(
            compare(name, actual[name], data, floor, is_exact_bound=is_given)
            for name, data in expected.items()
        )

    def _verdict(
        self,
        outputs: tuple[Comparison, ...],
        culprit: str | None = None,
        options: Options | None = None,
        node: SourceNode | None = None,
        iteration: Iteration = (),
        rewrite: Rewrite | None = None,
    ) -> Verification:
        reproduce = None
        if options and node:
            floor, ids = tolerance.of_options(options), rewrite.ids if rewrite else ()

            def agree(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
                # A tolerance that was given counts where it is the stricter one.
                own = (compare(name, actual[name], data, floor) for name, data in expected.items())
                return _all_ok([*own, *self._compare(actual, expected, floor)])

            reproduce = reproducer(self._bench, options, self._live[0], agree, node, iteration, ids)
        return Verification(
            _all_ok(outputs),
            "the saved outputs" if self._stored else self._live[0].name,
            outputs,
            node.id if node else None,
            iteration,
            culprit,
            rewrite,
            notes=tuple(dict.fromkeys(self._notes)),
            _reproduce=reproduce,
            _model_files=self._compiler.source.files,
        )


def _all_ok(comparisons: Sequence[Comparison]) -> bool:
    return all(each.ok for each in comparisons)
