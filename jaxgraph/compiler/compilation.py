"""A model compiled for one input signature: what a `Program` is to the rest of jaxgraph."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.buckets import Buckets, Served
from jaxgraph.compiler.inputs import Interface, detached
from jaxgraph.compiler.report import log
from jaxgraph.compiler.run import Caller, Run, Stopwatch
from jaxgraph.compiler.stages import Stage, Stages
from jaxgraph.converters.importing.frontier import Data, DataType, Frontier, type_of
from jaxgraph.converters.reading.source import SourceModel
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance.build import CompiledStage, build
from jaxgraph.provenance.dumps import SOURCE_MAP_NAME
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.runtime import host_arrays
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.processes import ProcessLocal, require_own_runtime
from jaxgraph.runtime.sharded import readable
from jaxgraph.util.cache import Cache

_ARRAYS = (np.ndarray, jax.Array)


class Compilation(ProcessLocal):
    buckets: Buckets | None = None
    _run_loop = Run

    def __init__(
        self, source: SourceModel, interface: Interface, types: dict[str, DataType], stages: Stages
    ) -> None:
        self.source, self.interface, self.types = source, interface, types
        self.stages, self.options = stages, stages.options
        self.start = Frontier.of(source.graph, overridden=types)
        self._maps: Cache[SourceMap] = Cache(2)
        self._is_plain = False
        self._compile()

    def _compile(self) -> None:
        self.first = self.stages.get(self.start, self.types, {})
        results = self.first.imported.results
        self._positions = {name: i for name, i in results.items() if isinstance(i, int)}
        returns_only_tensors = self._positions.keys() == set(self.start.outputs)
        # One executable from tensors to tensors, which a call can reach without the run loop.
        self._is_plain = (
            self.options.target.can_run
            and self.first.is_last
            and not self.first.executable.is_random
            and returns_only_tensors
        )
        if self.options.dump:
            self.source_map().save(os.path.join(self.options.dump.folder, SOURCE_MAP_NAME))

    @exhaustion_as_error
    def launch(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        """The outputs on the device, without waiting for them."""
        require_own_runtime()
        if self._is_plain and self._fit_as_they_are(inputs) and not log.isEnabledFor(logging.INFO):
            imported = self.first.imported
            arrays = [detached(inputs[name]) for name, _ in imported.inputs]
            results = self.first.executable(arrays, None)
            return {name: results[index] for name, index in self._positions.items()}
        outputs, served = self._execute(inputs, is_awaited=False)
        if served.stage.is_last and not served.padding:
            return outputs
        return {
            name: host_arrays.map_tensors(self._to_device, value) for name, value in outputs.items()
        }

    def run(self, inputs: Mapping[str, Any], buckets: Buckets | None = None) -> dict[str, Data]:
        """The outputs on the host. The later stages come from `buckets`, where those have one."""
        with exhaustion_as_error:
            outputs, served = self._execute(inputs, buckets=buckets)
            wait_for(outputs.values())
            to_numpy = host_arrays.ZeroCopyReader() if served.stage.is_last else host_arrays.copied
            return {name: host_arrays.map_tensors(to_numpy, x) for name, x in outputs.items()}

    def execute(
        self,
        inputs: Mapping[str, Any],
        caller: Caller | None = None,
        buckets: Buckets | None = None,
    ) -> dict[str, Data]:
        return self._execute(inputs, caller, buckets)[0]

    def _execute(
        self,
        inputs: Mapping[str, Any],
        caller: Caller | None = None,
        buckets: Buckets | None = None,
        is_awaited: bool = True,
    ) -> tuple[dict[str, Data], Served]:
        require_own_runtime()
        target = self.options.target
        if not target.can_run:
            raise Error(f'the target {target.name!r} only compiles: to run, use "gpu" or "cpu"')
        served = self._serve(values := self._accept(inputs))
        if not is_awaited:
            values = {name: detached(value) for name, value in values.items()}
        if not served.stage.is_last:  # the host may have to read any of them
            values = {
                name: host_arrays.map_tensors(readable, value) for name, value in values.items()
            }
        caller = caller or (Stopwatch() if log.isEnabledFor(logging.INFO) else Caller())
        run = self._run_loop(self.stages, caller, is_awaited, buckets or self.buckets)
        results = run.through(served, self.start, values)
        return dict(zip(self.start.outputs, results, strict=True)), served

    def _serve(self, values: Mapping[str, Data]) -> Served:
        return Served(self.first)

    def warm_up(self) -> None:
        """Its one signature is compiled already."""

    def exact(self, inputs: Mapping[str, Any] | None = None) -> Compilation:
        """A compilation without padding: for the types of `inputs`, or else this one's own."""
        return self

    def signature(self) -> dict[str, str]:
        return {name: str(type) for name, type in self.types.items()}

    def compiled_stages(self, among: tuple[Stage, ...] = ()) -> list[Stage]:
        """Those with an XLA program that the last runs have reached."""
        stages = among or tuple(self.stages.latest.values())
        return [stage for stage in stages if not stage.is_empty] or [self.first]

    def source_map(self, executables: tuple[Executable, ...] = ()) -> SourceMap:
        """By default of the executables that `compiled_stages` have."""
        stages = tuple(self.stages.latest.values())  # read once: other threads' runs change it
        executables = executables or tuple(s.executable for s in self.compiled_stages(stages))

        @exhaustion_as_error
        def make() -> SourceMap:
            return build(
                [CompiledStage(e.graph, e.scopes, e.unoptimized_hlo, e.hlo) for e in executables],
                [Graph(self.source.history), *(stage.imported.graph for stage in stages)],
                self.source.origins(),
                self.source.producers(),
                self.options.target.name,
                self.source.files,
            )

        return self._maps.get((stages, executables), make)

    def _fit_as_they_are(self, inputs: Mapping[str, Any]) -> bool:
        """The usual case, checked in a few microseconds."""
        if type(inputs) is not dict or len(inputs) != len(self.types):
            return False
        for name, expected in self.types.items():
            array: Any = inputs.get(name)
            is_array = isinstance(array, _ARRAYS) and not isinstance(array, jax.core.Tracer)
            if not is_array or type(expected) is not TensorType:
                return False
            if array.shape != expected.shape or array.dtype != expected.dtype:
                return False
        return True

    def _accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        values = self._values(inputs)
        for name in {**self.types, **values}:
            if isinstance(values.get(name), jax.core.Tracer):
                raise Error("a compiled program cannot be traced: use model.to_jax() inside JAX")
            given = type_of(values[name]) if name in values else "its default"
            if not self._takes(name, given):
                expected = self.signature().get(name, "its default")
                raise Error(
                    f"input {name!r} is {given}, but this program was compiled for {expected}. "
                    "Model.run compiles for whatever it is given."
                )
        return values

    def _values(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        return self.interface.accept(inputs)

    def _takes(self, name: str, given: DataType | str) -> bool:
        return given == self.types.get(name, "its default")

    def _to_device(self, tensor: Any) -> Any:
        if tensor.dtype == np.object_:
            return tensor
        place = self.options.target.device
        if partitioning := self.options.partitioning:
            place = jax.NamedSharding(partitioning.given_mesh, jax.P())
        with jax.enable_x64(True):
            return jax.device_put(tensor, place)
