"""A loaded model with its compilations: what a `Model` is to the rest of jaxgraph."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from jax.sharding import Mesh

from jaxgraph.compiler import examples
from jaxgraph.compiler.buckets import Buckets, OpenDimension
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.inputs import Interface
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.open_compilation import OpenCompilation, RangedCompilation
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.stages import Stages
from jaxgraph.compiler.tuning import tune
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Data, DataType, types_of
from jaxgraph.converters.importing.importer import NodeError
from jaxgraph.converters.reading.files import Source, read_model
from jaxgraph.converters.reading.source import SourceGraph, pruned, walk, with_subgraphs
from jaxgraph.converters.reading.tensors import as_constant
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.constants import Initializer
from jaxgraph.ir.scopes import is_product
from jaxgraph.limits import DEFAULT_LIMITS, Limits
from jaxgraph.rewrites.targets.precision import require_matches
from jaxgraph.runtime.executable import KeySequence
from jaxgraph.runtime.partitioning import Partitioning, Patterns, Tensors
from jaxgraph.runtime.processes import ProcessLocal, require_own_runtime
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util.atomic import PathLike, make_folder
from jaxgraph.util.cache import Cache
from jaxgraph.util.cache_folder import CacheFolder

_Open = TypeVar("_Open", bound=OpenCompilation)
_PROGRAMS_KEPT = 32
OPTION_NAMES = list(inspect.signature(Options.of).parameters)[1:]


class Compiler(ProcessLocal):
    def __init__(
        self,
        source: Source,
        custom_ops: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
        limits: Limits | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        limits = DEFAULT_LIMITS if limits is None else limits
        if not isinstance(limits, Limits):
            raise Error(f"limits must be a jaxgraph.Limits, not {limits!r}")
        ops = {}
        for key, function in (custom_ops or {}).items():
            if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
                raise Error(
                    f"custom_ops maps (domain, op type) to a function, which {key!r} does not"
                )
            ops["" if key[0] == "ai.onnx" else key[0], key[1]] = function
        self.source, self.dialect = read_model(source, ops, limits), Dialect(ops, limits)
        self.interface = Interface(self.source.graph, limits)
        self.weights = WeightStore(limits)
        self.cache = None
        if cache_dir is not None:
            self.cache = CacheFolder(Path(make_folder(cache_dir)), limits.cache_bytes)
        self._forget_programs()

    def _forget_programs(self) -> None:
        self._compilations: Cache[Compilation] = Cache(_PROGRAMS_KEPT)
        self._open: Cache[OpenCompilation] = Cache(_PROGRAMS_KEPT)  # those that `run` uses
        self._tuned: Cache[Options] = Cache(_PROGRAMS_KEPT)
        self._partitionings: Cache[Partitioning] = Cache(_PROGRAMS_KEPT)
        self._keys: dict[int | None, KeySequence] = {}  # a seed's series outlives its programs
        self._is_supported = False

    def options(self, given: Mapping[str, Any]) -> Options:
        require_own_runtime()
        for name in given.keys() - OPTION_NAMES:
            raise Error(f"there is no option {name!r}.{did_you_mean(name, OPTION_NAMES)}")
        options = Options.of(self._partition, **given)
        return dataclasses.replace(options, cache=self.cache) if self.cache else options

    def for_outputs(self, names: Collection[str]) -> Compiler:
        """The model with only these outputs and the nodes that they need. It shares the weights."""
        part = object.__new__(Compiler)
        vars(part).update(vars(self))
        part.source = dataclasses.replace(self.source, graph=pruned(self.source.graph, names))
        part._forget_programs()
        return part

    def require_support(self, options: Options | None = None) -> None:
        """That every node can run, and that those which the options name exist."""
        if not self._is_supported:
            self.dialect.require_support(self.source.graph.nodes)
            self._is_supported = True
        if options and options.keep_float32:
            nodes = [*walk(self.source.graph.nodes), *self.source.calls.values()]
            require_matches(options.keep_float32, (node.id for node in nodes))

    def signature(
        self, inputs: Mapping[str, Any], dims: Mapping[str, int] | None = None
    ) -> dict[str, DataType]:
        self.require_support()
        return self.interface.signature(inputs, dims or {})

    def stages(self, options: Options, is_lazy: bool = False) -> Stages:
        self.require_support(options)
        keys = self._keys.setdefault(options.seed, KeySequence(options.seed))
        return Stages(self.dialect, options, self.weights, keys, is_lazy)

    def compile(
        self, types: dict[str, DataType], options: Options, is_lazy: bool = False
    ) -> Compilation:
        """For exactly these sizes."""

        def make() -> Compilation:
            stages, conflicts = self.stages(options, is_lazy), self.interface.conflicts(types)
            try:
                compilation = Compilation(self.source, self.interface, types, stages)
            except NodeError as error:
                raise type(error)(f"{conflicts} {error}".strip()) from error.__cause__
            if conflicts:
                warnings.warn(conflicts, stacklevel=6)
            return compilation

        return self._compilations.get(_exact_key(types, options, is_lazy), make)

    def program(
        self,
        inputs: Mapping[str, Any],
        dims: Mapping[str, int | range],
        options: Options,
        is_lazy: bool = False,
    ) -> Compilation:
        """As `Model.compile`: exact, unless `dims` has a range or the options have buckets."""
        types = self.signature(inputs, sizes := self.example_sizes(inputs, dims, options))
        options = self.tuned(options, inputs, sizes, key=tuple(types.items()))
        if not (ladders := self.ladders(dims, options)):
            return self.compile(types, options, is_lazy)

        def make() -> Compilation:
            buckets = Buckets(self.stages(options, is_lazy), self.interface, ladders)
            return RangedCompilation(self.source, self.interface, types, buckets)

        return self._compilations.get((*types.items(), options, is_lazy, *ladders.items()), make)

    def tuned(
        self,
        options: Options,
        inputs: Mapping[str, Any],
        sizes: Mapping[str, int],
        key: Hashable = None,
    ) -> Options:
        """With the tuner's choices, if they ask for it. It runs once for the options and a key."""
        if options.tune is None:
            return options

        def choose() -> Options:
            shapes = self.interface.shapes_among(inputs)
            feed = self.interface.accept(
                examples.complete(self.interface, {**inputs, **shapes}, sizes)[0]
            )

            def make(options: Options, is_lazy: bool) -> Compilation:
                # All draw the same random numbers, and none of the user's series.
                stages = Stages(self.dialect, options, self.weights, KeySequence(0), is_lazy)
                return Compilation(self.source, self.interface, types_of(feed), stages)

            self.require_support(options)
            return tune(options, make, feed)

        return self._tuned.get((options, key), choose)

    def ladders(self, dims: Mapping[str, int | range], options: Options) -> dict[str, Ladder]:
        """For the dimensions that the user has opened."""
        if not isinstance(dims, Mapping):
            raise Error(f"dims must be a mapping from names to sizes, not {type(dims).__name__}")
        ladders, capacities = {}, dict(options.buckets or ())
        for name in {**capacities, **dims}:
            self.interface.require_dimension(name)
            if isinstance(sizes := dims.get(name), range | None):
                if sizes is not None and not (sizes and sizes.step > 0 and sizes[0] >= 0):
                    raise Error(
                        f"the dimension {name!r} needs a rising range of sizes, not {sizes}"
                    )
                ladders[name] = Ladder(capacities.get(name, ()), sizes)
        return ladders

    def example_sizes(
        self, inputs: Mapping[str, Any], dims: Mapping[str, int | range], options: Options
    ) -> dict[str, int]:
        """`dims` with one size for each open dimension: that of the inputs, or else the largest."""
        ladders = self.ladders(dims, options)
        fixed = {name: size for name, size in dims.items() if not isinstance(size, range)}
        found = self.interface.named_sizes(inputs, fixed)
        missing = ((name, ladder) for name, ladder in ladders.items() if name not in found)
        return fixed | {name: (each.sizes or each.capacities)[-1] for name, each in missing}

    def serving(
        self, values: Mapping[str, Data], options: Options
    ) -> tuple[Compilation, Buckets | None]:
        """What `Model.run` runs these inputs with, and where its later stages come from."""
        types, options = types_of(values), self.tuned(options, values, {})
        if options.buckets is None:
            return self.compile(types, options), None
        opened = self.opened(types, options, OpenCompilation)
        # A program that the user has compiled for these sizes is better, but a signature keeps
        # the one that it has.
        is_compiled = not options.buckets and _exact_key(types, options) in self._compilations
        is_exact = is_compiled and not opened.buckets.has_served(opened.start, types)
        if not is_exact and opened.buckets.serve(opened.start, types, {}):
            if conflicts := self.interface.conflicts(types):
                warnings.warn(conflicts, stacklevel=3)
            return opened, opened.buckets
        return self.compile(types, options), opened.buckets

    def opened(self, types: dict[str, DataType], options: Options, kind: type[_Open]) -> _Open:
        """The one for the inputs of these names, whatever their sizes are."""

        def make() -> _Open:
            buckets = Buckets(self.stages(options), self.interface, self.ladders({}, options))
            return kind(self.source, self.interface, types, buckets)

        return cast(_Open, self._open.get((*types, options), make))

    def open_dimensions(self, options: Options) -> list[OpenDimension]:
        """Those that `Model.run` has met with these options."""
        used = (each for each in self._open.values() if each.options == options)
        return [dimension for each in used for dimension in each.buckets.dimensions()]

    def _partition(self, mesh: Mesh, patterns: Patterns) -> Partitioning:
        return self._partitionings.get(
            (mesh, patterns), lambda: Partitioning(mesh, patterns, _shardable(self.source.graph))
        )


def _exact_key(types: Mapping[str, DataType], options: Options, is_lazy: bool = False) -> Hashable:
    plain = options if options.buckets == () else dataclasses.replace(options, buckets=())
    return *types.items(), plain, is_lazy


def _shardable(graph: SourceGraph) -> Tensors:
    """The tensors that the globs of `shardings` choose from."""
    nodes = list(walk(graph.nodes))
    graphs = with_subgraphs(graph)
    constants = [constant for each in graphs for constant in each.constants.values()]
    constants += [
        as_constant(name, node.attrs["value"], is_initializer=False)
        for node in nodes
        if node.op_type == "Constant" and isinstance(node.attrs.get("value"), np.ndarray)
        for name in node.outputs
    ]
    weights = {each.name: each.type.shape for each in constants if isinstance(each, Initializer)}
    products = (node for node in nodes if is_product(node.op_type))
    of_node = {node.id: name for node in products for name in node.inputs[:2] if name in weights}
    inputs = [
        name
        for name, declared in graph.inputs.items()
        if declared.kind == "tensor" and declared.dtype != np.object_
    ]
    return Tensors(inputs, weights, of_node)
