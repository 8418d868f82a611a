"""One graph as a function that JAX can transform, in its caller's 64-bit mode and on its mesh."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir import scopes
from jaxgraph.ir.constants import Constant, Initializer
from jaxgraph.ir.graph import Graph
from jaxgraph.ops.folding import trace
from jaxgraph.ops.registry import Array, is_random
from jaxgraph.runtime.lowering import Lowering, has_float64, without_float64, xla_options


class Traceable:
    """`trained` has the position among the inputs of each initializer that the caller supplies."""

    def __init__(
        self, graph: Graph, trained: Mapping[str, int], platform: str, symbols: bool
    ) -> None:
        self._graph, self._trained, self._platform = graph, trained, platform
        self._symbols, self._scopes = symbols, scopes.assign(graph) if symbols else {}
        self._has_float64 = has_float64(graph)
        self.random_nodes = [node for node in graph.walk() if not node.bodies and is_random(node)]
        options = xla_options("cpu")  # wherever the arrays lie: a GPU ignores the CPU's options
        self._jitted = jax.jit(self._on_mesh, static_argnums=2, compiler_options=options)

    def __call__(self, operands: list[Array], key: Array, is_64_bit: bool) -> tuple[Array, ...]:
        # Outside any transformation, one program is far faster than one for each op.
        evaluate = self._on_mesh if _is_tracing() else self._jitted
        return evaluate(operands, key if self.random_nodes else None, is_64_bit)

    def _on_mesh(self, operands: list[Array], key: Array, is_64_bit: bool) -> tuple[Array, ...]:
        """Evaluates with Auto axes: on Explicit ones JAX wants every ambiguous sharding given."""
        evaluate = functools.partial(self._evaluate, is_64_bit=is_64_bit)
        meshes = (jax.typeof(x).sharding.mesh for x in operands)
        if mesh := next((each for each in meshes if each.explicit_axes), None):
            replicated = jax.NamedSharding(mesh, jax.P())
            evaluate = jax.sharding.auto_axes(
                evaluate, axes=mesh.explicit_axes, out_sharding=replicated
            )
        return evaluate(operands, key)

    def _evaluate(self, operands: list[Array], key: Array, is_64_bit: bool) -> tuple[Array, ...]:
        graph, narrows = self._graph, self._has_float64 and not is_64_bit
        inputs = [
            without_float64(jnp.asarray(x))
            if narrows and value.dtype == np.float64
            else jnp.asarray(x, value.dtype)
            for x, value in zip(operands, graph.inputs, strict=True)
        ]
        lowering = Lowering(
            self._weights(inputs),
            self._scopes,
            self._platform,
            is_embedded=True,
            avoids_float64=narrows,
        )
        outputs = lowering.evaluate(graph, inputs, None if key is None else jax.random.split(key))
        # With 64-bit mode off, the caller can do nothing with a 64-bit result.
        with jax.enable_x64(is_64_bit):
            dtypes = [jax.dtypes.canonicalize_dtype(value.dtype) for value in graph.outputs]
        return tuple(map(jnp.asarray, outputs, dtypes))

    def _weights(self, inputs: list[Array]) -> dict[Constant, Array]:
        """Traces each weight's recipe, so that gradients reach the initializers."""

        def read(weight: Initializer) -> Array:
            position = self._trained.get(weight.name)
            return jnp.asarray(weight.array) if position is None else inputs[position]

        weights = {}
        for node in (node for node in self._graph.walk() if node.op == "weight"):
            is_named = self._symbols and node.symbols
            scope = jax.named_scope(scopes.encode(list(node.symbols))) if is_named else None
            with scope or contextlib.nullcontext():
                weights[node.attrs["value"]] = trace(node.attrs["value"], read)
        return weights


def _is_tracing() -> bool:
    from jax.extend.core import get_opaque_trace_state

    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()
