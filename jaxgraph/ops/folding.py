"""Evaluates constants before a run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.constants import Constant, Initializer, Literal, Recipe
from jaxgraph.ir.graph import Node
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
