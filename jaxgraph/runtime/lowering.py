"""Evaluates a graph on JAX values, each node under the scope that names its symbols."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.registry import OPS, Array, as_tuple


@dataclass(frozen=True)
class Lowering:
    weights: Mapping[Constant, Array]
    scopes: Mapping[Node, str]

    def evaluate(
        self, graph: Graph, inputs: Sequence[Array], keys: Array | None
    ) -> tuple[Array, ...]:
        """`keys` are two random keys: for ops without a seed of their own, and for those with."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        self._run(list(graph), values, keys)
        return tuple(values[value] for value in graph.outputs)

    def _run(self, nodes: Sequence[Node], values: dict[Value, Array], keys: Array | None) -> None:
        for node in nodes:
            scope = self.scopes.get(node)
            with jax.named_scope(scope) if scope else contextlib.nullcontext():
                results = self._lower(node, [values[value] for value in node.inputs], keys)
            values.update(zip(node.outputs, as_tuple(results), strict=True))

    def _lower(self, node: Node, operands: list[Array], keys: Array | None) -> Any:
        if node.is_constant:
            constant = node.attrs["value"]
            return constant.array if isinstance(constant, Literal) else self.weights[constant]
        definition, attrs = OPS[node.op], dict(node.attrs)
        if definition.random:
            assert keys is not None
            attrs["key"] = jax.random.fold_in(keys[int(attrs.pop("seeded"))], attrs.pop("stream"))
        if node.bodies:
            attrs["bodies"] = [functools.partial(self._call, body, keys) for body in node.bodies]
        arrays = [jnp.asarray(operand) for operand in operands]
        # Most of `jax.numpy` is jitted, and JAX would keep each trace of it for good.
        with jax.disable_jit(not node.bodies):
            return definition.lower(*arrays, **attrs)

    def _call(
        self, body: Graph, keys: Array | None, *inputs: Array, iteration: Array | None = None
    ) -> tuple[Array, ...]:
        if keys is not None and iteration is not None:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, iteration)
        return self.evaluate(body, inputs, keys)
