"""Runs a model from buckets, as `Model.run` does, and finds the node at which padding leaks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jaxgraph.compiler.buckets import Request
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.plan_table import key_of
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.importing.frontier import Frontier, types_of
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.stepping import on_host
from jaxgraph.debug.interpreter.trials import first_true
from jaxgraph.serving.run import Caller, Run
from jaxgraph.serving.runner import Runner

Outputs = dict[str, Any]


class PaddedRun(Caller):
    """`outputs` is None if `Model.run` pads nothing for these inputs."""

    def __init__(self, compiler: Compiler, inputs: Mapping[str, Any], options: Options) -> None:
        self._runner, self._inputs = Runner(compiler, options), inputs
        self.is_random = self._is_padded = False
        self._start, self._call = self._runner.begin(inputs)
        first, outputs = self._call.plan.stage, {}
        if options.buckets is not None and (first.bucket or not first.is_last):
            outputs = self._runner.execute(inputs, self)
        self.outputs = (
            {name: on_host(x) for name, x in outputs.items()} if self._is_padded else None
        )

    def in_xla(self, stage: Stage, arrays: list[Any], keys: Any) -> tuple[Any, ...]:
        self.is_random |= keys is not None
        self._is_padded |= stage.bucket is not None
        return super().in_xla(stage, arrays, keys)

    def first_leak(
        self, agree: Callable[[Outputs, Outputs], bool], progress: Callable[[str], None]
    ) -> SourceNode | None:
        """The node that ends the shortest part of the model whose results the padding changes."""
        if self._call.plan.stage.bucket is None:
            return None
        runner, whole, types = self._runner, self._start, types_of(self._inputs)
        shared = runner.compilation
        stages = runner.compiler.stages(runner.options, shared.stages.keys, is_lazy=True)

        def differs(count: int) -> bool:
            progress(f"Padding the first {count} of {len(whole.nodes)} nodes.")
            later = {*whole.outputs, *(name for node in whole.nodes[count:] for name in node.reads)}
            names = [name for node in whole.nodes[:count] for name in node.outputs if name in later]
            head = Frontier(whole.nodes[:count], tuple(names), whole.constants)
            own = Compilation(stages, runner.interface, shared.buckets.ladders)
            request = Request(head, types, {}, opens=self._call.plan.opens)
            if (padded := own.buckets.plan(key_of(head, types, {}), request)) is None:
                return False
            actual = Run(own, Caller(), is_exact=False).through(head, dict(self._inputs), padded)
            expected = Run(own, Caller()).through(head, dict(self._inputs))
            return not agree(
                *(dict(zip(names, on_host(x), strict=True)) for x in (actual, expected))
            )

        return whole.nodes[first_true(len(whole.nodes), differs) - 1]
