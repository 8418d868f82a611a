"""What a program, a session or a conversation runs its calls with, and shows of itself."""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.buckets import Request
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.inputs import detached
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.plan import Call
from jaxgraph.compiler.plan_table import key_of, tensors_of
from jaxgraph.compiler.report import log
from jaxgraph.compiler.signature import Signature
from jaxgraph.compiler.stages import Manner, Stage
from jaxgraph.converters.importing.frontier import Data, DataType, Frontier, types_of
from jaxgraph.converters.importing.importer import NodeError
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Graph
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance.build import CompiledStage, build
from jaxgraph.provenance.dumps import SOURCE_MAP_NAME, map_beside
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.runtime import host_arrays
from jaxgraph.runtime.processes import ProcessLocal, require_own_runtime
from jaxgraph.runtime.sharded import readable
from jaxgraph.serving.run import Caller, RegionalCaller, Run, Stopwatch
from jaxgraph.serving.warm_up import compile_in_parallel
from jaxgraph.util.cache import Cache

Types = dict[str, DataType]


def _is_logged() -> bool:
    """The log reports on whole programs, each as soon as it is compiled."""
    return log.isEnabledFor(logging.INFO)


class Runner(ProcessLocal):
    """Runners share a `Compilation`. What ran last is each one's own, and so is its dump.

    `expected` are the inputs to compile for ahead of a call. If `is_strict`, it takes no others.
    """

    def __init__(
        self,
        compiler: Compiler,
        options: Options,
        compilation: Compilation | None = None,
        expected: Signature | None = None,
        is_strict: bool = False,
    ) -> None:
        self.compiler, self.source, self.interface = compiler, compiler.source, compiler.interface
        self.options, self.expected, self._is_strict = options, expected, is_strict
        self.compilation = compilation or compiler.compilation(options)
        self._has_one_signature = bool(is_strict and expected and not expected.ladders)
        self._is_exact = options.buckets is None or self._has_one_signature
        # What a user reads of a program or of a dump is what runs, so those have no regions.
        self._caller = Caller() if is_strict or options.dump else RegionalCaller()
        self._latest: dict[Hashable, Call] = {}
        self._begun: tuple[Frontier, Call] | None = None
        self._maps: Cache[SourceMap] = Cache(2)
        self._dumped: dict[str, list[str]] = {}  # each map's file, and the modules that it covers

    @classmethod
    def of_program(
        cls, compiler: Compiler, options: Options, signature: Signature, is_lazy: bool = False
    ) -> Runner:
        compilation = compiler.compilation(options, signature.ladders, is_lazy=is_lazy)
        runner = cls(compiler, options, compilation, signature, is_strict=True)
        stage = runner.prepare().plan.stage
        if stage.regional:  # `Model.run` has met these sizes before
            stage.executable.compile()
        return runner

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        """The outputs on the host."""
        with exhaustion_as_error:
            start, call = self.begin(values := self.accept(inputs))
            outputs = self.finish(self.start_run(Run), start, call, values)
            return host_arrays.to_numpy(
                outputs, call.plan.stage.is_last and not self.options.partitioning
            )

    def launch(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        """The outputs on the device, without waiting for them."""
        with exhaustion_as_error:
            start, call = self.begin(values := self.accept(inputs))
            values = dict(zip(values, map(detached, values.values()), strict=True))
            outputs = self.finish(self.start_run(Run, reads_checks=False), start, call, values)
            if call.plan.stage.is_last and not call.crops:
                return outputs
            return {k: host_arrays.map_tensors(self._to_device, x) for k, x in outputs.items()}

    def execute(self, inputs: Mapping[str, Any], caller: Caller | None = None) -> dict[str, Data]:
        """The outputs where they lie, once they are ready."""
        with exhaustion_as_error:
            start, call = self.begin(values := self.accept(inputs))
            return self.finish(self.start_run(Run, caller), start, call, values)

    def accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        require_own_runtime()
        if not (target := self.options.target).can_run:
            raise Error(f'the target {target.name!r} only compiles: to run, use "gpu" or "cpu"')
        if self._is_strict and self.expected and (values := self.expected.unchanged(inputs)):
            return values
        values = self.interface.accept(inputs, sizes_change=not self._is_exact, is_traced=False)
        if self._is_strict and self.expected:
            self.expected.require(values)
        return values

    def begin(self, values: Mapping[str, Any]) -> tuple[Frontier, Call]:
        """The first stage for these inputs, or for these types. It is compiled if need be."""
        if self._begun and self._has_one_signature:  # it keeps its plan, whatever the model drops
            return self._begun
        self._begun = _, call = begun = self._first(values)
        self._latest[call.plan.point] = call
        if self.options.dump:
            self._dump()
        return begun

    def start_run(
        self, kind: Callable[..., Any], caller: Caller | None = None, reads_checks: bool = True
    ) -> Any:
        caller = caller or (Stopwatch() if log.isEnabledFor(logging.INFO) else self._caller)
        settings = self._is_exact, reads_checks, self._latest, self.options.dump
        return kind(self.compilation, caller, *settings)

    def finish(
        self, run: Run, start: Frontier, call: Call, values: dict[str, Any]
    ) -> dict[str, Data]:
        if self.options.partitioning and not call.plan.stage.is_last:  # the host may read any
            values = {name: host_arrays.map_tensors(readable, x) for name, x in values.items()}
        try:
            results = run.through(start, values, call)
        finally:  # a run that is refused has dumped its stages too
            if self.options.dump:
                self._dump()
        return dict(zip(start.outputs, results, strict=True))

    def _first(
        self, values: Mapping[str, Any], manner: Manner | None = None
    ) -> tuple[Frontier, Call]:
        start = self.compilation.start(values)
        key = key_of(start, values, {})
        if call := self.compilation.plans.find(key, self._is_exact):
            return start, call
        types, opened = types_of(values), self.expected.ladders if self.expected else ()
        conflicts = self.interface.conflicts(types)
        in_regions = self._caller.takes_regions and not _is_logged()
        manner = manner or Manner(self.options.dump, in_regions)
        request = Request(start, types, {}, opened=opened, manner=manner)
        try:
            call = self.compilation.plan(key, request, self._is_exact)
        except NodeError as error:
            raise type(error)(f"{conflicts} {error}".strip()) from error.__cause__
        if conflicts:
            warnings.warn(conflicts, stacklevel=5)
        return start, call

    def _to_device(self, tensor: Any) -> Any:
        if tensor.dtype == np.object_:
            return tensor
        place = self.options.target.device
        if partitioning := self.options.partitioning:
            place = jax.NamedSharding(partitioning.given_mesh, jax.P())
        with jax.enable_x64(True):
            return jax.device_put(tensor, place)

    def prepare(self, adapt: Callable[[Types], Types] = dict) -> Call:
        """Compiles for the example among the expected inputs. `adapt` may change its types."""
        expected = self._expected()
        try:
            return self.begin(adapt(expected.types))[1]
        except Error:  # the model may take only the lower part of a range
            others = map(adapt, expected.corners({}, 2)) if expected.ladders else ()
            if (found := next(filter(self._if_taken, others), None)) is None:
                raise
            expected.types = found
            return self.begin(expected.types)[1]

    def warm_up(self, adapt: Callable[[Types], Types] = dict) -> list[tuple[Types, Call]]:
        """Compiles the first stage for all expected inputs, and goes on showing what it showed."""
        whole, dump = self.copy(), self.options.dump
        whole._caller = Caller()
        ties = self.compilation.buckets.ties(whole.prepare(adapt))
        manner = Manner(dump, is_only_lowered=not (dump or _is_logged()))
        signatures = [*map(adapt, self._expected().corners(ties))]
        calls, refused = compile_in_parallel(signatures, lambda x: self._if_taken(x, manner))
        for plan in refused:  # planned anew, its sizes may get exact programs
            self.compilation.plans.discard(plan)
        again = ((x, whole._if_taken(x) if call.plan in refused else call) for x, call in calls)
        compiled = [(types, call) for types, call in again if call]
        if not self._begun:
            self.prepare(adapt)
        if dump:
            self._dump({call.plan.stage: None for _, call in compiled})
        return compiled

    def _expected(self) -> Signature:
        """Without `dims`, a model must leave no size open."""
        return self.expected or self.compiler.signature_for({}, {}, self.options)

    def _if_taken(self, types: Types, manner: Manner | None = None) -> Call | None:
        """A model need not take every combination of sizes."""
        try:
            return self._first(types, manner)[1]
        except Error:
            return None

    def exact(self, inputs: Mapping[str, Any] | None = None) -> Runner:
        """A program without padding: this one, or else one for the types of `inputs`."""
        if self._has_one_signature:
            return self
        if inputs is None:
            raise Error(
                "this takes a program for fixed sizes: compile it without ranges or buckets"
            )
        signature = Signature(self.interface, types_of(self.accept(inputs)), {})
        options = dataclasses.replace(self.options, dump=None)
        return Runner.of_program(self.compiler, options, signature, is_lazy=True)

    def copy(self) -> Runner:
        twin = object.__new__(Runner)
        vars(twin).update(vars(self), _latest=dict(self._latest), _dumped=dict(self._dumped))
        return twin

    @property
    def types(self) -> Types:
        """A program's inputs, or an example of them."""
        return self._expected().types

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    @property
    def first(self) -> Stage:
        """That of the last call."""
        assert self._begun is not None
        return self._begun[1].plan.stage

    @property
    def calls(self) -> list[Call]:
        """For each point of the model at which a stage begins, the last call that reached it."""
        return list(self._latest.values())

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(call.plan.stage for call in self.calls)

    def compiled_stages(self, among: Sequence[Stage] = ()) -> list[Stage]:
        """Those with an XLA program."""
        return [stage for stage in among or self.stages if not stage.is_empty] or [self.first]

    def signature(self) -> dict[str, str]:
        """A program's own, or else that of the last call."""
        if self._is_strict and self.expected:
            return self.expected.spelled()
        assert self._begun is not None
        start, call = self._begun
        return {name: str(type) for name, type in tensors_of(start, call.key).items()}

    def source_map(self, stages: tuple[Stage, ...] = ()) -> SourceMap:
        """By default of the stages that ran last."""
        stages = stages or self.stages  # read once: other threads' runs change it

        @exhaustion_as_error
        def make() -> SourceMap:
            executables = (stage.executable for stage in self.compiled_stages(stages))
            return build(
                [CompiledStage(e.graph, e.scopes, e.unoptimized_hlo, e.hlo) for e in executables],
                [Graph(self.source.history), *(stage.imported.graph for stage in stages)],
                self.source.origins(),
                self.source.producers(),
                self.options.target.name,
                self.source.files,
            )

        return self._maps.get(stages, make)

    def _dump(self, others: Iterable[Stage] = ()) -> None:
        """Each module gets its own source map, and the folder that of what ran last."""
        dump, stages = self.options.dump, self.stages
        assert dump is not None

        def save(path: str, covered: tuple[Stage, ...]) -> None:
            modules = [stage.executable.dump(dump) for stage in self.compiled_stages(covered)]
            if self._dumped.get(path) != modules or not os.path.exists(path):
                self.source_map(covered).save(path)
                self._dumped[path] = modules

        for stage in (*(x for x in others if not x.is_empty), *self.compiled_stages(stages)):
            save(map_beside(stage.executable.dump(dump)), (stage,))
        save(os.path.join(dump.folder, SOURCE_MAP_NAME), stages)
