"""Evaluates constants before a run, and small parts of a graph on the host."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.constants import Constant, Initializer, Literal, Recipe
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import OPS, Array, as_tuple, onnx_semantics


def recipes_for(node: Node, operands: Sequence[Constant]) -> list[Recipe]:
    """The node's results as constants, given its operands as constants."""
    return [
        Recipe(node.op, node.attrs, operands, value.type, index)
        for index, value in enumerate(node.outputs)
    ]


def evaluate(constant: Constant) -> np.ndarray:
    """The constant's content."""
    return _compute(constant, lambda weight: weight.array, _apply)


def trace(constant: Constant, read: Callable[[Initializer], Array]) -> Array:
    """The constant as JAX computes it from what `read` gives, so that gradients reach that."""

    def apply(recipe: Recipe, operands: list[Array]) -> Array:
        results = OPS[recipe.op].lower(*map(jnp.asarray, operands), **recipe.attrs)
        return as_tuple(results)[recipe.index]

    return _compute(constant, read, apply)


class HostFunction(NamedTuple):
    """A value of a graph, as NumPy computes it from some of the graph's inputs."""

    inputs: tuple[int, ...]
    literals: tuple[np.ndarray, ...]
    steps: tuple[tuple[Callable[..., Any], tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, result: Value) -> HostFunction | None:
        """None if it needs a weight, or an op that is not portable."""
        needed, nodes = {result: None}, list[Node]()
        for node in reversed(list(result.graph)):
            if not needed.keys().isdisjoint(node.outputs) and node.op != "literal":
                if len(node.outputs) > 1 or node.op not in OPS or OPS[node.op].fold is None:
                    return None
                needed |= dict.fromkeys(node.inputs)
                nodes.insert(0, node)
        inputs = [value for value in needed if value.producer is None]
        literals = {value: value.literal for value in needed if value.literal is not None}
        position = [*inputs, *literals, *(node.output for node in nodes)].index
        steps = (
            (
                functools.partial(OPS[node.op].fold, **node.attrs),  # type: ignore[arg-type, misc]
                tuple(map(position, node.inputs)),
                node.output.dtype,
            )
            for node in nodes
        )
        return cls(tuple(map(result.graph.inputs.index, inputs)), (*literals.values(),), (*steps,))

    def __call__(self, operands: Sequence[Array]) -> np.ndarray:
        arrays = [*map(np.asarray, map(operands.__getitem__, self.inputs)), *self.literals]
        with np.errstate(all="ignore"):
            for function, positions, dtype in self.steps:
                arrays.append(np.asarray(function(*map(arrays.__getitem__, positions)), dtype))
        return arrays[-1]


def _compute(
    constant: Constant,
    read: Callable[[Initializer], Array],
    apply: Callable[[Recipe, list[Array]], Array],
) -> Array:
    """Intermediate results are freed after their last use."""
    order = _operands_first(constant)
    uses_left = collections.Counter(
        operand for step in order if isinstance(step, Recipe) for operand in step.operands
    )
    arrays: dict[Constant, Array] = {}
    for step in order:
        if isinstance(step, Literal):
            arrays[step] = step.array
        elif isinstance(step, Initializer):
            arrays[step] = read(step)
        elif isinstance(step, Recipe):
            arrays[step] = apply(step, [arrays[operand] for operand in step.operands])
            for operand in step.operands:
                uses_left[operand] -= 1
                if not uses_left[operand]:
                    del arrays[operand]
    return arrays[constant]


def _operands_first(root: Constant) -> list[Constant]:
    order, seen, stack = [], set(), [(root, False)]
    while stack:
        constant, is_ready = stack.pop()
        if is_ready:
            order.append(constant)
        elif constant not in seen:
            seen.add(constant)
            stack.append((constant, True))
            if isinstance(constant, Recipe):
                stack.extend((operand, False) for operand in constant.operands)
    return order


def _apply(recipe: Recipe, operands: list[np.ndarray]) -> np.ndarray:
    definition = OPS[recipe.op]
    if definition.fold is not None:
        with np.errstate(all="ignore"):  # the model's infinities and NaNs are its own business
            results = definition.fold(*operands, **recipe.attrs)
    else:  # costs a compilation, which is why only portable ops are folded by choice
        with onnx_semantics(), jax.default_matmul_precision("highest"):
            results = jax.jit(functools.partial(definition.lower, **recipe.attrs))(*operands)
    return np.asarray(as_tuple(results)[recipe.index]).astype(recipe.type.dtype, copy=False)
