"""Runs a model from buckets, as `Model.run` does, and finds the node at which padding leaks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jaxgraph.compiler.buckets import Buckets, Served
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.run import Caller, Run
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.importing.frontier import Frontier, types_of
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.stepping import on_host
from jaxgraph.debug.interpreter.trials import first_true

Outputs = dict[str, Any]


class PaddedRun(Caller):
    """`outputs` is None if `Model.run` pads nothing for these inputs."""

    def __init__(self, compiler: Compiler, inputs: Mapping[str, Any], options: Options) -> None:
        self._compiler, self._inputs, self._options = compiler, inputs, options
        self.is_random = self._is_padded = False
        self._compilation, buckets = compiler.serving(inputs, options)
        outputs = {}
        if buckets and (self._compilation.buckets or not self._compilation.first.is_last):
            outputs = self._compilation.execute(inputs, self, buckets)
        self.outputs = (
            {name: on_host(x) for name, x in outputs.items()} if self._is_padded else None
        )

    def in_xla(self, stage: Stage, arrays: list[Any], keys: Any) -> tuple[Any, ...]:
        self.is_random |= keys is not None
        self._is_padded |= stage.is_padded
        return super().in_xla(stage, arrays, keys)

    def first_leak(
        self, agree: Callable[[Outputs, Outputs], bool], progress: Callable[[str], None]
    ) -> SourceNode | None:
        """The node that ends the shortest part of the model whose results the padding changes."""
        whole, types = self._compilation.start, types_of(self._inputs)
        buckets, stages = (
            self._compilation.buckets,
            self._compiler.stages(self._options, is_lazy=True),
        )
        served = buckets and buckets.serve(whole, types, {})
        if not (buckets and served and served.padding):
            return None
        opens = served.padding.opens

        def differs(count: int) -> bool:
            progress(f"Padding the first {count} of {len(whole.nodes)} nodes.")
            later = {*whole.outputs, *(name for node in whole.nodes[count:] for name in node.reads)}
            names = [name for node in whole.nodes[:count] for name in node.outputs if name in later]
            head = Frontier(whole.nodes[:count], tuple(names), whole.constants)
            own = Buckets(stages, buckets.interface, buckets.ladders)
            if (padded := own.serve(head, types, {}, opens=opens)) is None:
                return False
            actual = Run(stages, Caller(), buckets=own).through(padded, head, dict(self._inputs))
            exact = Served(stages.get(head, types, {}))
            expected = Run(stages, Caller()).through(exact, head, dict(self._inputs))
            return not agree(
                *(dict(zip(names, on_host(x), strict=True)) for x in (actual, expected))
            )

        return whole.nodes[first_true(len(whole.nodes), differs) - 1]
