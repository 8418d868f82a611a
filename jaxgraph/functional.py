"""A model as a pure JAX function, for the user's own `jit`, `grad` and `vmap`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxgraph import examples
from jaxgraph.cache import Cache
from jaxgraph.converters import trainable
from jaxgraph.converters.source import SourceGraph, SourceNode
from jaxgraph.converters.staging import (
    DataType,
    Frontier,
    ImportedStage,
    import_stage,
    select,
    types_of,
)
from jaxgraph.converters.support import NO_LOWERING, Dialect
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.inputs import Interface
from jaxgraph.ir import scopes
from jaxgraph.ir.constants import Initializer
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import trace
from jaxgraph.ops.registry import Array, is_random, onnx_semantics
from jaxgraph.options import Options
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.gpu_attention import attention_to_cudnn
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Outcome, rule
from jaxgraph.runtime.executable import xla_options
from jaxgraph.runtime.lowering import Lowering
from jaxgraph.runtime.narrowing import NarrowLowering, without_float64
from jaxgraph.stages import gather

_SIGNATURES_KEPT = 32
# Reverse mode stores something for every iteration that may run. Exporters write a huge limit for
# a loop that has none.
_MOST_ITERATIONS = 4096


class PureFunction:
    """`fn(params, inputs, key=None)`. Folded weights are traced from `params` on each call."""

    def __init__(self, graph: SourceGraph, dialect: Dialect, options: Options) -> None:
        self._dialect, self._options = dialect, options
        self._interface = Interface(graph)
        self._graph, self._weights = trainable.separate(graph)
        self._signatures: Cache[_Signature] = Cache(_SIGNATURES_KEPT)
        self.__name__ = "onnx_model"
        self._refuse_early()

    def params(self) -> dict[str, jax.Array]:
        # Copies, so that donating them, or deleting them, leaves the model's own arrays alone.
        return {name: jax.device_put(np.array(array)) for name, array in self._weights.items()}

    def __call__(
        self, params: Mapping[str, Any], inputs: Mapping[str, Any], key: jax.Array | None = None
    ) -> dict[str, Any]:
        self._check(params)
        is_64_bit = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        is_highest = self._options.precision == "highest"
        precision = jax.default_matmul_precision("highest") if is_highest else None
        with onnx_semantics(), precision or contextlib.nullcontext():
            values = self._interface.accept(inputs)
            types = types_of(values)
            with jax.core.eval_context():  # what import evaluates is no part of the caller's trace
                signature = self._signatures.get(tuple(types.items()), lambda: self._build(types))
            _check_key(key, signature.random_nodes)
            given = {**params, **values}
            operands = [select(given.__getitem__, slot) for slot in signature.stage.inputs]
            # Outside any transformation, one program is far faster than one for each op.
            evaluate = signature.evaluate if _is_tracing() else signature.jitted
            outputs = evaluate(operands, key if signature.random_nodes else None, is_64_bit)
        return {
            name: gather(signature.stage.results[name], outputs) for name in self._graph.outputs
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> PureFunction:
        return self  # it never changes, and Flax copies modules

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
            stage = self._import(types_of(examples.complete(self._interface, {})[0]))
        except Error:
            _refuse(self._without_lowering(self._graph.nodes))
        else:
            self._require_one_stage(stage)

    def _import(self, types: Mapping[str, DataType]) -> ImportedStage:
        """The weights are inputs here, so that the importer decides nothing by their values."""
        types = {**types_of(self._weights), **types}
        return import_stage(Frontier.of(self._graph, overridden=types), types, {}, self._dialect)

    def _require_one_stage(self, stage: ImportedStage) -> None:
        causes = [f"{node.source}: {node.reason}" for node in stage.host_nodes]
        causes += [f"node {id!r}: a shape depends on data" for id in dict(list(stage.questions))]
        causes += self._without_lowering(stage.rest.nodes if stage.rest else ())
        causes += [
            f"output {name!r} holds strings"
            for name in self._graph.outputs
            if not causes and name not in stage.results
        ]
        _refuse(causes)

    def _without_lowering(self, nodes: Iterable[SourceNode]) -> list[str]:
        return [f"{node}: {NO_LOWERING}" for node in nodes if self._dialect.place(node) == "host"]

    def _build(self, types: Mapping[str, DataType]) -> _Signature:
        stage = self._import(types)
        self._require_one_stage(stage)
        graph = stage.graph
        if not _has_float64(graph):  # which `NarrowLowering` must see, and a recipe would hide
            # As constants the weights can be folded and merged, into recipes that are traced.
            builder = Builder(graph)
            weights = {
                value: builder.constant(Initializer(name, self._weights[name]))
                for value, (name, _) in zip(graph.inputs, stage.inputs, strict=True)
                if name not in types
            }
            replace(builder, weights)
        # cuDNN's call has no forward derivative, and neither runs nor exports without that GPU.
        passes = self._options.passes.without(attention_to_cudnn)
        pipeline.optimize(graph, [*passes, (bound_loop,)])
        return _Signature(stage, self._weights.keys() - types.keys(), self._options.symbols)


class _Signature:
    """The optimized graph for one set of input types."""

    def __init__(self, stage: ImportedStage, trained: set[str], symbols: bool) -> None:
        self.stage, self._trained, self._symbols = stage, trained, symbols
        graph = stage.graph
        self._scopes = scopes.assign(graph) if symbols else {}
        self._has_float64 = _has_float64(graph)
        self.random_nodes = [n for n in graph.walk() if not n.bodies and is_random(n)]
        options = xla_options("cpu")  # wherever the arrays lie: a GPU ignores the CPU's options
        self.jitted = jax.jit(self.evaluate, static_argnums=2, compiler_options=options)

    def evaluate(self, operands: list[Array], key: Array, is_64_bit: bool) -> tuple[Array, ...]:
        graph, narrows = self.stage.graph, self._has_float64 and not is_64_bit
        inputs = [
            without_float64(jnp.asarray(x))
            if narrows and value.dtype == np.float64
            else jnp.asarray(x, value.dtype)
            for x, value in zip(operands, graph.inputs, strict=True)
        ]
        named = {name: x for (name, _), x in zip(self.stage.inputs, inputs, strict=True)}

        def read(weight: Initializer) -> Array:
            return named[weight.name] if weight.name in self._trained else jnp.asarray(weight.array)

        weights = {}
        for node in (node for node in graph.walk() if node.op == "weight"):
            is_named = self._symbols and node.symbols
            scope = jax.named_scope(scopes.encode(list(node.symbols))) if is_named else None
            with scope or contextlib.nullcontext():
                weights[node.attrs["value"]] = trace(node.attrs["value"], read)
        lowering = (NarrowLowering if narrows else Lowering)(weights, self._scopes)
        outputs = lowering.evaluate(graph, inputs, None if key is None else jax.random.split(key))
        # With 64-bit mode off, the caller can do nothing with a 64-bit result.
        with jax.enable_x64(is_64_bit):
            dtypes = [jax.dtypes.canonicalize_dtype(value.dtype) for value in graph.outputs]
        return tuple(map(jnp.asarray, outputs, dtypes))


@rule(Op("while"))
def bound_loop(b: Builder, root: Node) -> Outcome:
    """Give a loop with a known limit a fixed length, which reverse mode needs."""
    limit, *operands = root.inputs
    if limit.literal is None or limit.literal > _MOST_ITERATIONS:
        return None
    attrs = {**root.attrs, "length": max(int(limit.literal), 0)}
    types = [value.type for value in root.outputs]
    return b.node("while_as_scan", operands, attrs, types, bodies=root.bodies, like=root).outputs


def _is_tracing() -> bool:
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def _has_float64(graph: Graph) -> bool:
    values = (value for node in graph.walk() if not node.is_constant for value in node.outputs)
    return any(value.dtype == np.float64 for value in (*graph.inputs, *values))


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


def _refuse(causes: list[str]) -> None:
    if causes:
        raise Error(f"the model is not one JAX function: {'; '.join(causes)}")
