"""A model compiled for one target, and for one input signature or ranges of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import onnx

from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.options import Trial
from jaxgraph.compiler.run import Caller
from jaxgraph.compiler.stages import Stage
from jaxgraph.errors import Error
from jaxgraph.interop import jax_export, onnx_export
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.printer import printable
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance import trace
from jaxgraph.provenance.profile import Profile
from jaxgraph.provenance.source_map import Explanation, Kernels, SourceMap
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.util import display
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.display import shortened

if TYPE_CHECKING:
    from jaxgraph.debug.dump.records import Dump
    from jaxgraph.views.explorer import Report


class Program:
    """Made by `Model.compile`.

    Where shapes depend on data, the later stages are compiled as a run reaches them. What a
    program shows of itself covers the stages compiled so far. Of several buckets, it shows the one
    that was used last.
    """

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`jax.Array`s by output name, without a copy to the host and without waiting."""
        return self._compilation.launch(inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """NumPy arrays by output name."""
        return self._compilation.run(inputs)

    def warm_up(self) -> None:
        """Compile every bucket now. A stage that waits for data still compiles in a run."""
        self._compilation.warm_up()

    @property
    def graph(self) -> Graph:
        """The optimized IR. Several stages are the bodies of one `stage` node each."""
        stages = self._compilation.compiled_stages()
        graph = stages[0].imported.graph
        if len(stages) > 1:
            builder = NodeBuilder(graph := Graph())
            for index, stage in enumerate(stages):
                builder.node("stage", (), {"index": index}, (), bodies=[stage.imported.graph])
        graph._source_map = self.source_map
        return graph

    def stablehlo(self) -> str:
        """What JAX handed to XLA, with the ONNX names in its locations."""
        return self._text(lambda stage: stage.executable.lower().as_text(debug_info=True))

    def hlo(self) -> str:
        """XLA's optimized module, as XLA prints it."""
        return self._text(lambda stage: stage.executable.hlo)

    def source_map(self) -> SourceMap:
        """Each kernel's ONNX nodes and each node's fate, in a form that can be saved."""
        return self._compilation.source_map()

    def kernels(self, pattern: str | None = None) -> Kernels:
        """The instructions that do work, or those whose name or whose node fits a glob."""
        return self.source_map().kernels(pattern)

    def explain(self, node_id: str) -> Explanation:
        """What became of one ONNX node, and what the tuner changed in its program."""
        explanation = self.source_map().explain(node_id)
        kept = tuple(trial for trial in self.tuning if trial.is_kept)
        return _TunedExplanation(**vars(explanation), tuning=kept) if kept else explanation

    @property
    def tuning(self) -> tuple[Trial, ...]:
        """Each alternative that `tune` had: its `name`, `gain`, `noise`, `note` and `is_kept`."""
        return self._compilation.options.trials

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """The mean time of each kernel over `runs` runs, after one that warms up.

        On a mesh, the times are those of one device, not a sum over all.
        """
        execute = functools.partial(self._compilation.execute, inputs)
        return profile(self._compilation, execute, runs)

    def report(self, path: PathLike | None = None, *, profile: Profile | None = None) -> Report:
        """The explorer, which links the ONNX nodes, the IR, StableHLO and XLA's HLO.

        A notebook shows it inline. Given a `path`, it is also written there as one HTML file.
        """
        from jaxgraph.views.explorer import report

        return report(self._compilation, path, profile)

    def to_onnx(self, path: PathLike | None = None) -> onnx.ModelProto:
        """The graph for the compiled shapes, after the rules that suit any target.

        Its metadata names the original nodes, and `load` restores them. Given a `path`, it is also
        written there, with its weights in a second file if it would pass 2 GB.
        """
        compilation = self._compilation.exact()
        return onnx_export.export(
            compilation.source,
            compilation.stages.dialect,
            compilation.types,
            compilation.options,
            path,
        )

    @exhaustion_as_error
    def export(self) -> jax.export.Exported:
        """An artifact that holds the weights and the names, and runs without jaxgraph.

        Its `call(inputs)` gives the outputs by name. With random ops, it also takes `key=`.
        """
        return jax_export.export(self._compilation.exact())

    @exhaustion_as_error
    def dump(
        self,
        inputs: Mapping[str, Any],
        pattern: str | None = None,
        *,
        op_type: str | None = None,
        save: PathLike | None = None,
    ) -> Dump:
        """Statistics of each ONNX node's tensors in one run, and the node that first makes a NaN.

        `pattern`, a glob for a node's or its result's name, and `op_type` choose the nodes.
        `save` is an .npz file for the whole of their tensors.
        """
        from jaxgraph.debug.dump.probing import dump

        if self._compilation.options.spans_processes:
            raise Error("dump runs in one process: compile for a mesh of this process's devices")
        return dump(self._compilation.exact(inputs), inputs, pattern, op_type, save)

    def _repr_html_(self) -> str:
        return display.viewer().to_html(self._compilation)

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{name}: {type}" for name, type in self._compilation.signature().items()
        )
        partitioning = self._compilation.options.partitioning
        count = f"{partitioning.mesh.size} x " if partitioning else ""
        target = self._compilation.options.target.name
        return f"<Program for {count}{target} ({shortened(printable(inputs))})>"

    def _text(self, text_of: Callable[[Stage], str]) -> str:
        return "\n".join(map(text_of, self._compilation.compiled_stages()))


@dataclass(frozen=True, repr=False)
class _TunedExplanation(Explanation):
    tuning: tuple[Trial, ...]

    def __str__(self) -> str:
        return f"{super().__str__()} Tuning: {'; '.join(map(str, self.tuning))}."


def profile(
    compilation: Compilation, execute: Callable[[Caller], Mapping[str, Any]], runs: int
) -> Profile:
    if not isinstance(runs, int) or runs < 1:
        raise Error(f"runs must be 1 or more, not {runs!r}")

    def run() -> None:
        wait_for(execute(Caller()).values())

    run()
    events, wall_seconds = trace.record(run, runs)
    return Profile(compilation.source_map(), events, wall_seconds, runs)
