"""A model compiled for one input signature and one target."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import onnx

from jaxgraph import jax_export
from jaxgraph.atomic import PathLike
from jaxgraph.cache import Cache
from jaxgraph.converters.export import export
from jaxgraph.converters.source import SourceModel
from jaxgraph.converters.staging import DataType, Frontier, type_of
from jaxgraph.display import Displayed, shortened
from jaxgraph.errors import Error
from jaxgraph.inputs import Interface
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.options import Options
from jaxgraph.provenance import trace
from jaxgraph.provenance.build import CompiledStage, build
from jaxgraph.provenance.dumps import SOURCE_MAP_NAME
from jaxgraph.provenance.profile import Profile
from jaxgraph.provenance.source_map import Explanation, Kernels, SourceMap
from jaxgraph.rewrites.driver import optimize
from jaxgraph.runtime import host_arrays
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.sharded import readable
from jaxgraph.stage import Caller, Stage, Stopwatch
from jaxgraph.stage_report import log
from jaxgraph.stages import Stages

if TYPE_CHECKING:
    from jaxgraph.debug.records import Dump
    from jaxgraph.views.explorer import Report

_ARRAYS = (np.ndarray, jax.Array)


class Program(Displayed):
    """Made by `Model.compile`.

    Where shapes depend on data, the later stages are compiled as a run reaches them. What a
    program shows of itself covers the stages compiled so far.
    """

    def __init__(
        self,
        source: SourceModel,
        interface: Interface,
        types: dict[str, DataType],
        options: Options,
        stages: Stages,
    ) -> None:
        self._source, self._interface, self._types = source, interface, types
        self._options, self._stages = options, stages
        self._start = Frontier.of(source.graph, overridden=types)
        self._first = stages.get(self._start, types, {})
        # One executable from tensors to tensors, which a call can reach without the runner.
        self._is_plain = (
            options.target.can_run
            and self._first.is_whole_model
            and not self._first.executable.is_random
            and [type(index) for index in self._first.imported.results.values()]
            == [int] * len(set(self._start.outputs))
        )
        self._maps: Cache[SourceMap] = Cache(2)
        if options.dump:
            self.source_map().save(os.path.join(options.dump.folder, SOURCE_MAP_NAME))

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`jax.Array`s by output name, without a copy to the host and without waiting."""
        if self._is_plain and self._fit_as_they_are(inputs) and not log.isEnabledFor(logging.INFO):
            imported = self._first.imported
            results = self._first.executable([inputs[name] for name, _ in imported.inputs], None)
            return {name: results[index] for name, index in imported.results.items()}
        outputs = self._execute(inputs)
        if self._first.is_whole_model:
            return outputs
        return {name: _map_tensors(self._to_device, value) for name, value in outputs.items()}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """NumPy arrays by output name."""
        to_numpy = host_arrays.Taker() if self._first.is_whole_model else host_arrays.copied
        with exhaustion_as_error:
            outputs = self._execute(inputs)
            wait_for(outputs.values())
            return {name: _map_tensors(to_numpy, x) for name, x in outputs.items()}

    @property
    def graph(self) -> Graph:
        """The optimized IR. Several stages are the bodies of one `stage` node each."""
        stages = self._compiled_stages()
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
        stages = tuple(self._stages.latest.values())  # read once: other threads' runs change it
        return self._source_map(tuple(s.executable for s in self._compiled_stages(stages)), stages)

    def kernels(self, pattern: str | None = None) -> Kernels:
        """The instructions that do work, or those whose name or whose node fits a glob."""
        return self.source_map().kernels(pattern)

    def explain(self, node_id: str) -> Explanation:
        """What became of one ONNX node."""
        return self.source_map().explain(node_id)

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """The mean time of each kernel over `runs` runs, after one that warms up.

        On a mesh, the times are those of one device, not a sum over all.
        """
        if not isinstance(runs, int) or runs < 1:
            raise Error(f"runs must be 1 or more, not {runs!r}")

        def run() -> None:
            wait_for(self._execute(inputs, _ProfilingCaller()).values())

        run()
        events, wall_seconds = trace.record(run, runs)
        executables = tuple(stage.executable.for_profiling() for stage in self._compiled_stages())
        return Profile(self._source_map(executables), events, wall_seconds, runs)

    def report(self, path: PathLike | None = None, *, profile: Profile | None = None) -> Report:
        """The explorer, which links the ONNX nodes, the IR, StableHLO and XLA's HLO.

        A notebook shows it inline. Given a `path`, it is also written there as one HTML file.
        """
        from jaxgraph.views.explorer import report

        return report(self, path, profile)

    @exhaustion_as_error
    def to_onnx(self, path: PathLike | None = None) -> onnx.ModelProto:
        """The graph for the compiled shapes, after the rules that suit any target.

        Its metadata names the original nodes, and `load` restores them. Given a `path`, it is also
        written there, with its weights in a second file if it would pass 2 GB.
        """

        def rewrite(graph: Graph) -> None:
            optimize(graph, self._options.passes.portable)

        return export(self._source, self._stages._dialect, self._types, rewrite, path)

    @exhaustion_as_error
    def export(self) -> jax.export.Exported:
        """An artifact that holds the weights and the names, and runs without jaxgraph.

        Its `call(inputs)` gives the outputs by name. With random ops, it also takes `key=`.
        """
        return jax_export.export(self._stages, self._first, self._start, self._types)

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
        from jaxgraph.debug.dump import dump

        if self._options.spans_processes:
            raise Error("dump runs in one process: compile for a mesh of this process's devices")
        return dump(self, inputs, pattern, op_type, save)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type}" for name, type in self._types.items())
        partitioning = self._options.partitioning
        count = f"{partitioning.mesh.size} x " if partitioning else ""
        return f"<Program for {count}{self._options.target.name} ({shortened(printable(inputs))})>"

    def _compiled_stages(self, among: tuple[Stage, ...] = ()) -> list[Stage]:
        stages = among or tuple(self._stages.latest.values())
        return [stage for stage in stages if not stage.is_empty] or [self._first]

    def _source_map(
        self, executables: tuple[Executable, ...], stages: tuple[Stage, ...] = ()
    ) -> SourceMap:
        stages = stages or tuple(self._stages.latest.values())

        @exhaustion_as_error
        def make() -> SourceMap:
            return build(
                [CompiledStage(e.graph, e.scopes, e.unoptimized_hlo, e.hlo) for e in executables],
                [Graph(self._source.history), *(stage.imported.graph for stage in stages)],
                self._source.origins(),
                self._source.producers(),
                self._options.target.name,
            )

        return self._maps.get((stages, executables), make)

    def _text(self, text_of: Callable[[Stage], str]) -> str:
        return "\n".join(map(text_of, self._compiled_stages()))

    def _execute(self, inputs: Mapping[str, Any], caller: Caller | None = None) -> dict[str, Any]:
        target = self._options.target
        if not target.can_run:
            raise Error(f'the target {target.name!r} only compiles: to run, use "gpu" or "cpu"')
        values = self._accept(inputs)
        if not self._first.is_whole_model:  # the host may have to read any of them
            values = {name: _map_tensors(readable, value) for name, value in values.items()}
        caller = caller or (Stopwatch() if log.isEnabledFor(logging.INFO) else Caller())
        results = self._stages.run(self._first, self._start, values, caller)
        return dict(zip(self._start.outputs, results, strict=True))

    def _fit_as_they_are(self, inputs: Mapping[str, Any]) -> bool:
        """The usual case, checked in a few microseconds."""
        if type(inputs) is not dict or len(inputs) != len(self._types):
            return False
        for name, expected in self._types.items():
            array: Any = inputs.get(name)
            is_array = isinstance(array, _ARRAYS) and not isinstance(array, jax.core.Tracer)
            if not is_array or type(expected) is not TensorType:
                return False
            if array.shape != expected.shape or array.dtype != expected.dtype:
                return False
        return True

    def _accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        values = self._interface.accept(inputs)
        for name in {**self._types, **values}:
            if isinstance(values.get(name), jax.core.Tracer):
                raise Error("a compiled program cannot be traced: use model.to_jax() inside JAX")
            given = type_of(values[name]) if name in values else "its default"
            if given != (expected := self._types.get(name, "its default")):
                raise Error(
                    f"input {name!r} is {given}, but this program was compiled for {expected}. "
                    "Model.run compiles for whatever it is given."
                )
        return values

    def _to_device(self, tensor: Any) -> Any:
        if tensor.dtype == np.object_:
            return tensor
        place = self._options.target.device
        if partitioning := self._options.partitioning:
            place = jax.NamedSharding(partitioning.given_mesh, jax.P())
        with jax.enable_x64(True):
            return jax.device_put(tensor, place)


class _ProfilingCaller(Caller):
    def in_xla(self, stage: Stage, arrays: list[Any], keys: np.ndarray | None) -> tuple[Any, ...]:
        return stage.executable.for_profiling()(arrays, keys)


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if hasattr(value, "dtype") else value
