"""A loaded model with its compilations: what a `Model` is to the rest of jaxgraph."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.inputs import Interface
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.signature import Growth, Signature
from jaxgraph.compiler.stages import Stages
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import DataType
from jaxgraph.converters.reading.files import OverridesOf, Source, read_model
from jaxgraph.converters.reading.source import (
    SourceGraph,
    SourceModel,
    pruned,
    walk,
    with_subgraphs,
)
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

_COMPILATIONS_KEPT = 32
OPTION_NAMES = list(inspect.signature(Options.of).parameters)[1:]


class Compiler(ProcessLocal):
    def __init__(
        self,
        source: Source,
        custom_ops: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
        limits: Limits | None = None,
        cache_dir: PathLike | None = None,
        overrides: OverridesOf | None = None,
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
        self.source, self.dialect = read_model(source, ops, limits, overrides), Dialect(ops, limits)
        self.interface = Interface(self.source.graph, limits)
        self.weights = WeightStore(limits)
        self.cache = None
        if cache_dir is not None:
            self.cache = CacheFolder(Path(make_folder(cache_dir)), limits.cache_bytes)
        self._forget_programs()

    def _forget_programs(self) -> None:
        self._compilations: Cache[Compilation] = Cache(_COMPILATIONS_KEPT)
        self.tunings: Cache[Any] = Cache(_COMPILATIONS_KEPT)
        self._partitionings: Cache[Partitioning] = Cache(_COMPILATIONS_KEPT)
        self._keys: dict[int | None, KeySequence] = {}  # a seed's series outlives its programs
        self._is_supported = False

    def options(self, given: Mapping[str, Any]) -> Options:
        require_own_runtime()
        for name in given.keys() - OPTION_NAMES:
            raise Error(f"there is no option {name!r}.{did_you_mean(name, OPTION_NAMES)}")
        return Options.of(self._partition, **given)

    def for_outputs(self, names: Collection[str]) -> Compiler:
        """The model with only these outputs and the nodes that they need. It shares the weights."""
        return self.for_graph(pruned(self.source.graph, names))

    def for_graph(self, graph: SourceGraph) -> Compiler:
        """For a graph that is derived from this one, and shares its weights."""
        part = object.__new__(Compiler)
        vars(part).update(vars(self))
        part.source = dataclasses.replace(self.source, graph=graph)
        if graph.inputs is not self.source.graph.inputs:
            part.interface = Interface(graph, self.interface.limits)
        part._forget_programs()
        return part

    def for_model(self, source: SourceModel) -> Compiler:
        """For a model that is made from this one. It has the same custom ops, limits and cache."""
        other = self.for_graph(source.graph)
        other.source, other.weights = source, WeightStore(self.dialect.limits)
        return other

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

    def signature_for(
        self, inputs: Mapping[str, Any], dims: Mapping[str, int | range], options: Options
    ) -> Signature:
        """As `Model.compile` takes it: exact, unless `dims` has a range or the options buckets."""
        types = self.signature(inputs, self.example_sizes(inputs, dims, options))
        return Signature(self.interface, types, self.ladders(dims, options))

    def expected(self, dims: Mapping[str, int | range], options: Options) -> Signature:
        """For a decoder, `dims` may leave out one of the past and the total length."""
        self.example_sizes({}, dims, options)  # which checks them
        growth = Growth.of(self.source.graph)
        return self.signature_for({}, growth.completed(dims) if growth else dims, options)

    def compilation(
        self,
        options: Options,
        ladders: Mapping[str, Ladder] | None = None,
        state: tuple[Pair, ...] = (),
        is_lazy: bool = False,
    ) -> Compilation:
        """The one that all share whose programs would be the same."""
        self.require_support(options)
        ladders = self.ladders({}, options) if ladders is None else ladders
        buckets = options.buckets and () if state else ()  # without any, a state has no padding
        options = dataclasses.replace(options, dump=None, tune=None, buckets=buckets)

        def make() -> Compilation:
            keys = self._keys.setdefault(options.seed, KeySequence(options.seed))
            stages = self.stages(options, keys, state=state, cache=self.cache, is_lazy=is_lazy)
            return Compilation(stages, self.interface, ladders)

        return self._compilations.get((options, state, is_lazy, *ladders.items()), make)

    def stages(self, options: Options, keys: KeySequence, **settings: Any) -> Stages:
        return Stages(self.source.graph, self.dialect, options, self.weights, keys, **settings)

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
        """`dims` with one size for each open dimension: the inputs', or the largest that fits."""
        ladders = self.ladders(dims, options)
        fixed = {name: size for name, size in dims.items() if not isinstance(size, range)}
        found = self.interface.named_sizes(inputs, fixed)
        missing = {name: ladder for name, ladder in ladders.items() if name not in found}
        sizes = {name: (each.sizes or each.capacities)[-1] for name, each in missing.items()}
        if missing and (growth := Growth.of(self.source.graph)):
            sizes = {k: n for k, n in growth.fitted(found | sizes, missing).items() if k in missing}
        return fixed | sizes

    def _partition(self, mesh: Mesh, patterns: Patterns) -> Partitioning:
        return self._partitionings.get(
            (mesh, patterns), lambda: Partitioning(mesh, patterns, _shardable(self.source.graph))
        )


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
