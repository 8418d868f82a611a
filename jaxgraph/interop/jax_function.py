"""A model as a pure JAX function, for the user's own `jit`, `grad` and `vmap`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler import examples
from jaxgraph.compiler.build import build
from jaxgraph.compiler.inputs import Interface, detached
from jaxgraph.compiler.options import Options
from jaxgraph.converters.dialect import NO_LOWERING, Dialect
from jaxgraph.converters.importing.frontier import (
    DataType,
    Frontier,
    ImportedStage,
    gather,
    import_stage,
    select,
    types_of,
)
from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.interop import trainable, widths
from jaxgraph.ir.constants import Initializer
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import onnx_semantics
from jaxgraph.runtime.lowering import has_float64
from jaxgraph.runtime.processes import ProcessLocal, require_own_runtime
from jaxgraph.runtime.traceable import Traceable
from jaxgraph.util.cache import Cache

_SIGNATURES_KEPT = 32


class PureFunction(ProcessLocal):
    """`fn(params, inputs, key=None)`. Folded weights are traced from `params` on each call."""

    def __init__(self, graph: SourceGraph, dialect: Dialect, options: Options) -> None:
        self._dialect, self._options = dialect, options
        self._interface = Interface(graph, dialect.limits)
        self._graph, self._weights = trainable.separate(graph)
        self._signatures: Cache[tuple[ImportedStage, Traceable, bool]] = Cache(_SIGNATURES_KEPT)
        self.__name__ = "onnx_model"
        self._refuse_early()

    def params(self) -> dict[str, jax.Array]:
        # Copies, so that donating them, or deleting them, leaves the model's own arrays alone.
        return {name: jax.device_put(array.copy()) for name, array in self._weights.items()}

    def __call__(
        self, params: Mapping[str, Any], inputs: Mapping[str, Any], key: jax.Array | None = None
    ) -> dict[str, Any]:
        require_own_runtime()
        self._check(params)
        _require_fixed_shapes(inputs)
        is_64_bit = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        is_highest = self._options.precision == "highest"
        precision = jax.default_matmul_precision("highest") if is_highest else None
        with onnx_semantics(), precision or contextlib.nullcontext():
            values = self._interface.accept(inputs)
            types = types_of(values)
            with jax.core.eval_context():  # what import evaluates is no part of the caller's trace
                stage, function, uses_float64 = self._signatures.get(
                    tuple(types.items()), lambda: self._build(types)
                )
            _check_key(key, function.random_nodes)
            given = {**params, **values}
            operands = [detached(select(given.__getitem__, slot)) for slot in stage.inputs]
            is_traced = any(isinstance(x, jax.core.Tracer) for x in operands)
            is_wide = is_64_bit or any(
                widths.needs_64_bits(name, inputs.get(name), x, is_traced)
                for name, x in values.items()
            )
            outputs = function(operands, detached(key), is_wide or not uses_float64)
            outputs = outputs if is_wide else tuple(map(widths.narrowed, outputs))
        return {name: gather(stage.results[name], outputs) for name in self._graph.outputs}

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self._interface.required), ", ".join(self._graph.outputs)
        return f"<function of {len(self._weights)} weights ({inputs}) -> {outputs}>"

    def _check(self, params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping):
            raise Error(
                f"params must be a mapping from names to arrays, not {type(params).__name__}"
            )
        for name in (name for name in params if name not in self._weights):
            hint = did_you_mean(str(name), self._weights)
            raise Error(f"the model has no trainable weight {name!r}.{hint}")
        for name, weight in self._weights.items():
            given = params.get(name)
            is_array = isinstance(given, jax.Array | np.ndarray)
            if not (is_array and given.shape == weight.shape and is_float(given.dtype)):  # type: ignore[union-attr]
                found = TensorType.of(given) if is_array else type(given).__name__
                raise Error(
                    f"params must have the weight {name!r}, as {TensorType.of(weight)}"
                    + (f", not {found}" if name in params else "")
                )

    def _refuse_early(self) -> None:
        """For what no shapes can mend. Other errors may come from the made-up sizes."""
        try:
            inputs, _ = examples.complete(self._interface, {}, is_blank=True)
            stage = import_stage(*self._start(types_of(inputs)), {}, self._dialect)
        except Error:  # this much can be told without shapes
            refuse(_without_lowering(self._graph.nodes, self._dialect))
        else:
            require_one_stage(stage, self._graph.outputs, self._dialect)

    def _start(self, types: Mapping[str, DataType]) -> tuple[Frontier, dict[str, DataType]]:
        """The weights are inputs here, so that the importer decides nothing by their values."""
        types = {**types_of(self._weights), **types}
        return Frontier.of(self._graph, overridden=types), types

    def _build(self, types: Mapping[str, DataType]) -> tuple[ImportedStage, Traceable, bool]:
        """The last says whether the graph has float64 values."""
        options, trained = self._options, dict[str, int]()

        def bind_weights(stage: ImportedStage) -> None:
            """As constants they can be folded and merged, into recipes that are traced."""
            require_one_stage(stage, self._graph.outputs, self._dialect)
            trained.update(
                {name: i for i, (name, _) in enumerate(stage.inputs) if name not in types}
            )
            if not has_float64(stage.graph):  # which the lowering must see, and a recipe would hide
                b = Builder(stage.graph)
                weights = {i: Initializer(name, self._weights[name]) for name, i in trained.items()}
                replace(b, {b.graph.inputs[i]: b.constant(each) for i, each in weights.items()})

        stage = build(
            *self._start(types), self._dialect, options, "to_jax", after_import=bind_weights
        )
        function = Traceable(stage.graph, trained, options.target.platform, options.symbols)
        return stage, function, has_float64(stage.graph)


def _require_fixed_shapes(inputs: Any) -> None:
    for name, value in inputs.items() if isinstance(inputs, Mapping) else ():
        for x in value if isinstance(value, list) else [value]:
            if isinstance(x, jax.Array) and any(map(jax.export.is_symbolic_dim, x.shape)):
                raise Error(
                    f"input {name!r} has the symbolic shape {list(x.shape)}, but the model is "
                    "imported for fixed sizes. For a symbolic batch, vmap the function."
                )


def _check_key(key: Any, random_nodes: list[Node]) -> None:
    if not random_nodes:
        return
    if isinstance(key, jax.Array | np.ndarray):
        is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if is_typed else key.ndim == 1 and key.dtype == np.uint32:
            return
    ids = dict.fromkeys(id for node in random_nodes for id in node.symbols.working)
    names = ", ".join(map(repr, list(ids)[:5]))
    raise Error(f"the model has random ops, such as {names}: pass key=jax.random.key(...)")


def require_one_stage(stage: ImportedStage, outputs: Iterable[str], dialect: Dialect) -> None:
    """Names every node at which the first stage ends, and the later ones that have no lowering."""
    causes = [f"{node.source}: {node.reason}" for node in stage.host_nodes]
    causes += [f"node {id!r}: a shape depends on data" for id in dict(list(stage.questions))]
    causes += _without_lowering(stage.rest.nodes if stage.rest else (), dialect)
    refuse(causes or [f"output {x!r} holds strings" for x in outputs if x not in stage.results])


def refuse(causes: list[str]) -> None:
    if causes:
        raise Error(f"the model is not one JAX function: {'; '.join(causes)}")


def _without_lowering(nodes: Iterable[SourceNode], dialect: Dialect) -> list[str]:
    return [f"{node}: {NO_LOWERING}" for node in nodes if dialect.place(node) == "host"]
