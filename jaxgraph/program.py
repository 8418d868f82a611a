"""A model compiled for one target, and for one input signature or ranges of sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import onnx

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.errors import Error
from jaxgraph.inspectable import Inspectable
from jaxgraph.interop import jax_export, onnx_export
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.printer import printable
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance.profile import Profile
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.search import tuned
from jaxgraph.tuning.trial import Trial
from jaxgraph.util import display
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.display import shortened

if TYPE_CHECKING:
    from jaxgraph.debug.dump.records import Dump


class Program(Inspectable):
    """Made by `Model.compile`.

    Where shapes depend on data, the later stages are compiled as a run reaches them. What a
    program shows of itself covers the stages compiled so far. Of several buckets, it shows the one
    that was used last.
    """

    def __init__(self, runner: Runner, trials: tuple[Trial, ...] = ()) -> None:
        self._runner, self._trials = runner, trials

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`jax.Array`s by output name, without a copy to the host and without waiting."""
        return self._runner.launch(inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """NumPy arrays by output name."""
        return self._runner.run(inputs)

    def warm_up(self) -> None:
        """Compile every bucket now. A stage that waits for data still compiles in a run."""
        self._runner.warm_up()

    @property
    def graph(self) -> Graph:
        """The optimized IR. Several stages are the bodies of one `stage` node each."""
        stages = self._runner.compiled_stages()
        graph = stages[0].imported.graph
        if len(stages) > 1:
            builder = NodeBuilder(graph := Graph())
            for index, stage in enumerate(stages):
                builder.node("stage", (), {"index": index}, (), bodies=[stage.imported.graph])
        graph._source_map = self.source_map
        return graph

    def stablehlo(self) -> str:
        """What JAX handed to XLA, with the ONNX names in its locations."""
        lowered = (stage.executable.lower() for stage in self._runner.compiled_stages())
        return "\n".join(each.as_text(debug_info=True) for each in lowered)

    @property
    def tuning(self) -> tuple[Trial, ...]:
        """Each alternative that `tune` had: its `name`, `gain`, `noise`, `note` and `is_kept`."""
        return self._trials

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """The mean time of each kernel over `runs` runs, after one that warms up.

        On a mesh, the times are those of one device, not a sum over all.
        """
        return self._profile(functools.partial(self._runner.execute, inputs), runs)

    def to_onnx(self, path: PathLike | None = None) -> onnx.ModelProto:
        """The graph for the compiled shapes, after the rules that suit any target.

        Its metadata names the original nodes, and `load` restores them. Given a `path`, it is also
        written there, with its weights in a second file if it would pass 2 GB.
        """
        runner = self._runner.exact()
        return onnx_export.export(
            runner.source, runner.compiler.dialect, runner.types, runner.options, path
        )

    @exhaustion_as_error
    def export(self) -> jax.export.Exported:
        """An artifact that holds the weights and the names, and runs without jaxgraph.

        Its `call(inputs)` gives the outputs by name. With random ops, it also takes `key=`.
        """
        return jax_export.export(self._runner.exact())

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

        if self._runner.options.spans_processes:
            raise Error("dump runs in one process: compile for a mesh of this process's devices")
        return dump(self._runner.exact(inputs), inputs, pattern, op_type, save)

    def _repr_html_(self) -> str:
        return display.viewer().to_html(self._runner)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type}" for name, type in self._runner.signature().items())
        partitioning = self._runner.options.partitioning
        count = f"{partitioning.mesh.size} x " if partitioning else ""
        target = self._runner.options.target.name
        return f"<Program for {count}{target} ({shortened(printable(inputs))})>"

    def _shown(self) -> Runner:
        return self._runner


def compile_program(
    compiler: Compiler,
    inputs: Mapping[str, Any],
    dims: Mapping[str, int | range],
    options: Options,
    is_lazy: bool = False,
) -> tuple[Runner, tuple[Trial, ...]]:
    """What a `Program` is made of."""
    signature = compiler.signature_for(inputs, dims, options)
    options, trials = tuned(compiler, options, inputs, signature)
    return Runner.of_program(compiler, options, signature, is_lazy), trials
