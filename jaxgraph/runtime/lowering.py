"""Evaluates a graph on JAX values, each node under the scope that names its symbols."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.registry import OPS, Array, as_tuple
from jaxgraph.runtime import ynnpack

_LONGEST_WHOLE = 3000  # IR nodes. Nothing fuses across a cut, so shorter graphs have none.
_SECTION = 1000
_FLOAT32 = np.dtype(np.float32)


def xla_options(platform: str) -> dict[str, Any]:
    """The XLA options that every compilation needs for a right result."""
    # Otherwise XLA deletes a round trip through a narrower type that the model asked for.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    return options | ynnpack.ONLY_DOTS if ynnpack.is_faulty(platform) else options


@dataclass(frozen=True)
class Lowering:
    weights: Mapping[Constant, Array]
    scopes: Mapping[Node, str]
    platform: str
    # The user transforms and compiles the result, without `xla_options`.
    is_embedded: bool = False
    # The user's 64-bit mode is off. JAX transposes and batches in that mode, after our trace has
    # ended, and its rules cope with int64 there but not with float64. So whatever a gradient can
    # flow through is float32, and float64 is left to arithmetic on integers and constants.
    avoids_float64: bool = False
    # XLA's CPU compiler takes more than linear time in the kernels of one computation, so a long
    # graph becomes a series of calls that it may not inline.
    in_sections: bool = False

    def evaluate(
        self, graph: Graph, inputs: Sequence[Array], keys: Array | None
    ) -> tuple[Array, ...]:
        """`keys` are two random keys: for ops without a seed of their own, and for those with."""
        values, nodes = dict(zip(graph.inputs, inputs, strict=True)), list(graph)
        if self.in_sections and len(nodes) > _LONGEST_WHOLE:
            for start in range(0, len(nodes), _SECTION):
                self._run_apart(nodes[start : start + _SECTION], values, keys)
        else:
            self._run(nodes, values, keys)
        return tuple(values[value] for value in graph.outputs)

    def _run(self, nodes: Sequence[Node], values: dict[Value, Array], keys: Array | None) -> None:
        for node in nodes:
            scope = self.scopes.get(node)
            with jax.named_scope(scope) if scope else contextlib.nullcontext():
                results = self._lower(node, [values[value] for value in node.inputs], keys)
            values.update(zip(node.outputs, as_tuple(results), strict=True))

    def _run_apart(self, nodes: list[Node], values: dict[Value, Array], keys: Array | None) -> None:
        from jax.experimental.xla_metadata import set_xla_metadata

        # A constant is the same array inside and outside.
        results = (value for node in nodes if not node.is_constant for value in node.outputs)
        inside = set(nodes)
        leaving = [value for value in results if not inside.issuperset(value.users)]

        @jax.jit
        def section() -> list[Array]:
            self._run(nodes, values, keys)
            return [values[value] for value in leaving]

        values.update(zip(leaving, set_xla_metadata(section(), inlineable="false"), strict=True))

    def _lower(self, node: Node, operands: list[Array], keys: Array | None) -> Any:
        if node.is_constant:
            constant = node.attrs["value"]
            return constant.array if isinstance(constant, Literal) else self.weights[constant]
        definition, attrs = OPS[node.op], dict(node.attrs)
        if self.avoids_float64:
            operands, attrs = _narrowed(node, operands, attrs)
        if self.is_embedded and not any(jnp.issubdtype(v.dtype, jnp.inexact) for v in node.outputs):
            # JAX would still differentiate the op's inside, which may be in float64.
            operands = lax.stop_gradient(operands)
        if definition.random:
            assert keys is not None
            attrs["key"] = jax.random.fold_in(keys[int(attrs.pop("seeded"))], attrs.pop("stream"))
        if node.bodies:
            attrs["bodies"] = [functools.partial(self._call, body, keys) for body in node.bodies]
        arrays = [jnp.asarray(operand) for operand in operands]
        # Most of `jax.numpy` is jitted, and JAX would keep each trace of it for good.
        with jax.disable_jit(not node.bodies):
            if self.is_embedded and ynnpack.is_faulty(self.platform):
                return ynnpack.lower_fenced(node.op, *arrays, **attrs)
            if ynnpack.needs_float32(node.op, self.platform, arrays):
                return ynnpack.lower_in_float32(node.op, *arrays, **attrs)
            return definition.lower(*arrays, **attrs)

    def _call(
        self, body: Graph, keys: Array | None, *inputs: Array, iteration: Array | None = None
    ) -> tuple[Array, ...]:
        if keys is not None and iteration is not None:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, iteration)
        results = self.evaluate(body, inputs, keys)
        return tuple(map(without_float64, results)) if self.avoids_float64 else results


def has_float64(graph: Graph) -> bool:
    values = (value for node in graph.walk() if not node.is_constant for value in node.outputs)
    return any(value.dtype == np.float64 for value in (*graph.inputs, *values))


def without_float64(x: Array) -> Array:
    return x.astype(_FLOAT32) if x.dtype == np.float64 else x


def _narrowed(
    node: Node, operands: list[Array], attrs: dict[str, Any]
) -> tuple[list[Array], dict[str, Any]]:
    """The operands and attributes with float32 for float64, if a gradient can flow through."""
    if node.op == "bitcast":
        return [jnp.asarray(operands[0], node.inputs[0].dtype)], attrs
    is_narrow = any(x.dtype.name in ("float32", "float16", "bfloat16") for x in operands)
    if not (is_narrow or node.bodies or OPS[node.op].random):
        return operands, attrs
    wide = [k for k, value in attrs.items() if isinstance(value, np.dtype) and value == np.float64]
    return list(map(without_float64, operands)), attrs | dict.fromkeys(wide, _FLOAT32)
