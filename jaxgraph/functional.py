"""A model as a pure JAX function, for the user's own `jit`, `grad` and `vmap`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph import examples
from jaxgraph.cache import Cache
from jaxgraph.converters.source import SourceGraph, walk
from jaxgraph.converters.staging import (
    DataType,
    Frontier,
    ImportedStage,
    import_stage,
    select,
    types_of,
)
from jaxgraph.converters.support import Dialect
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.inputs import Interface
from jaxgraph.ir import scopes
from jaxgraph.ir.constants import Initializer
from jaxgraph.ops.folding import trace
from jaxgraph.ops.registry import is_random, onnx_semantics
from jaxgraph.options import Options
from jaxgraph.rewrites.gpu_attention import attention_to_cudnn
from jaxgraph.rewrites.pipeline import optimize
from jaxgraph.runtime.lowering import Lowering
from jaxgraph.stages import gather

_SIGNATURES_KEPT = 32
_MASKED_OUT = -1e4  # what an additive mask holds, at most


class PureFunction:
    """`fn(params, inputs, key=None)`. Folded weights are traced from `params` on each call."""

    def __init__(self, graph: SourceGraph, dialect: Dialect, options: Options) -> None:
        self._graph, self._dialect, self._options = graph, dialect, options
        self._interface = Interface(graph)
        self._stages: Cache[ImportedStage] = Cache(_SIGNATURES_KEPT)
        self._trainable = _trainable_weights(graph)
        self.__name__ = "onnx_model"
        # Refuse now what no shapes can mend. Other errors may come from the made-up sizes.
        stage = None
        with contextlib.suppress(Error):
            stage = self._import(types_of(examples.complete(self._interface, {})[0]))
        if stage is not None:
            _require_one_stage(stage)

    def params(self) -> dict[str, jax.Array]:
        return {name: jnp.asarray(weight.array) for name, weight in self._trainable.items()}

    def __call__(
        self, params: Mapping[str, Any], inputs: Mapping[str, Any], key: jax.Array | None = None
    ) -> dict[str, Any]:
        self._check(params)
        with onnx_semantics(), self._precision():
            values = self._interface.accept(inputs)
            types = types_of(values)
            stage = self._stages.get(tuple(types.items()), lambda: self._optimized(types))
            graph = stage.graph
            if key is None and any(map(is_random, graph)):
                raise Error("the model has random ops: pass key=jax.random.key(...)")

            def read(weight: Initializer) -> Any:
                given = params[weight.name] if weight.name in self._trainable else weight.array
                return jnp.asarray(given, weight.type.dtype)

            weights = {}
            for node in (node for node in graph.walk() if node.op == "weight"):
                token = scopes.encode(list(node.symbols)) if self._options.symbols else ""
                with jax.named_scope(token) if token and node.symbols else contextlib.nullcontext():
                    weights[node.attrs["value"]] = trace(node.attrs["value"], read)
            lowering = Lowering(weights, scopes.assign(graph) if self._options.symbols else {})
            arrays = [select(values.__getitem__, slot) for slot in stage.inputs]
            outputs = lowering.evaluate(
                graph, arrays, None if key is None else jax.random.split(key)
            )
            outputs = tuple(map(jnp.asarray, outputs))
        # With 64-bit mode off, the caller can do nothing with a 64-bit result.
        outputs = tuple(_narrowed(output) for output in outputs)
        return {name: gather(stage.results[name], outputs) for name in self._graph.outputs}

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        is_highest = self._options.precision == "highest"
        return jax.default_matmul_precision("highest") if is_highest else contextlib.nullcontext()

    def _check(self, params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping):
            raise Error(
                f"params must be a mapping from names to arrays, not {type(params).__name__}"
            )
        for name in params.keys() - self._trainable.keys():
            raise Error(f"the model has no weight {name!r}.{did_you_mean(name, self._trainable)}")
        for name, weight in self._trainable.items():
            if name not in params or jnp.shape(params[name]) != weight.type.shape:
                raise Error(f"params must have the weight {name!r}, as {weight.type}")

    def _import(self, types: Mapping[str, DataType]) -> ImportedStage:
        return import_stage(Frontier.of(self._graph, overridden=types), types, {}, self._dialect)

    def _optimized(self, types: Mapping[str, DataType]) -> ImportedStage:
        stage = self._import(types)
        _require_one_stage(stage)
        # cuDNN's call has no forward derivative, and neither runs nor exports without that GPU.
        optimize(stage.graph, self._options.passes.without(attention_to_cudnn))
        return stage


def _narrowed(array: jax.Array) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    with jax.enable_x64(True):
        return array.astype(dtype)


def _require_one_stage(stage: ImportedStage) -> None:
    causes = [f"{node.source}: {node.reason}" for node in stage.host_nodes]
    causes += [f"node {id!r}: a shape depends on data" for id in dict(list(stage.questions))]
    if causes or stage.strings:
        raise Error(f"the model is not one JAX function: {'; '.join(causes) or 'it has strings'}")


def _trainable_weights(graph: SourceGraph) -> dict[str, Initializer]:
    """The floating-point initializers, but for scalars, BatchNorm's statistics, and masks."""
    nodes = list(walk(graph.nodes))
    aliases = {node.outputs[0]: node.inputs[0] for node in nodes if node.op_type == "Identity"}
    statistics = set()
    for name in (
        n for node in nodes if node.op_type == "BatchNormalization" for n in node.inputs[3:]
    ):
        while name in aliases:
            name = aliases[name]
        statistics.add(name)
    return {
        name: weight
        for each in (graph, *(subgraph for node in nodes for subgraph in node.subgraphs))
        for name, weight in each.constants.items()
        if isinstance(weight, Initializer) and weight.type.is_float
        if name not in statistics and not _is_mask(weight.array)
    }


def _is_mask(array: np.ndarray) -> bool:
    """A matrix of zeros and ones, or of zeros and one hugely negative number."""
    first = array.flat[0]  # settles it for a learnt weight, without reading the rest
    if array.ndim < 2 or not (first in (0, 1) or first <= _MASKED_OUT):
        return False
    others = array[array != 0]
    is_two_valued = 0 < others.size < array.size and (others == others[0]).all()
    return bool(is_two_valued and (others[0] == 1 or others[0] <= _MASKED_OUT))
