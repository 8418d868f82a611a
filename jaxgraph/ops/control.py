"""Ops that call something: control flow, and a JAX function of the user's.

A body arrives as a function from its inputs to a tuple of its outputs. It is told the iteration,
so that random ops in it draw afresh. The last `captures` operands are what it reads from outside.
"""

# These ops are traced with `jit` enabled. `ops.loops` would cost Python's frames at each nesting.
# ruff: noqa: TID251

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.registry import Array, op

Bodies = Sequence[Callable[..., tuple[Array, ...]]]


@op()
def call(*operands: Array, captures: int, bodies: Bodies) -> tuple[Array, ...]:
    """A subgraph that runs once, in the middle of the op that owns it."""
    return bodies[0](*operands)


@op()
def if_(condition: Array, *captured: Array, captures: int, bodies: Bodies) -> tuple[Array, ...]:
    return tuple(lax.cond(condition, *bodies, *captured))


@op()
def while_(
    limit: Array, condition: Array, *operands: Array, captures: int, bodies: Bodies
) -> tuple[Array, ...]:
    """The body maps (iteration, *state, *captured) to (condition, *state)."""
    state, captured = _split(operands, len(operands) - captures)

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        iteration, _, *state = carry
        return (iteration + 1, *bodies[0](iteration, *state, *captured, iteration=iteration))

    start = (jnp.zeros_like(limit), condition, *state)
    return lax.while_loop(lambda carry: (carry[0] < limit) & carry[1], step, start)[2:]


@op()
def while_as_scan(
    condition: Array, *operands: Array, length: int, captures: int, bodies: Bodies
) -> tuple[Array, ...]:
    """A `while` of at most `length` iterations. It idles through the rest, and has a gradient."""
    state, captured = _split(operands, len(operands) - captures)

    def step(carry: tuple[Array, ...], iteration: Array) -> tuple[tuple[Array, ...], None]:
        def run(_: Array, *state: Array) -> tuple[Array, ...]:
            return bodies[0](iteration, *state, *captured, iteration=iteration)

        return lax.cond(carry[0], run, lambda *carry: carry, *carry), None

    return lax.scan(step, (condition, *state), jnp.arange(length))[0][1:]


@op()
def scan(
    *operands: Array, length: int, carried: int, captures: int, bodies: Bodies
) -> tuple[Array, ...]:
    """The body maps (iteration, *state, *rows, *captured) to (*state, *rows to stack)."""
    state, rest = _split(operands, carried)
    scanned, captured = _split(rest, len(rest) - captures)

    def step(state: tuple[Array, ...], item: tuple[Array, ...]) -> tuple[Array, Array]:
        iteration, *rows = item
        return _split(bodies[0](iteration, *state, *rows, *captured, iteration=iteration), carried)

    state, stacked = lax.scan(step, state, (jnp.arange(length), *scanned))
    return (*state, *stacked)


@op()
def partial_scan(
    steps: Array, *operands: Array, length: int, carried: int, captures: int, bodies: Bodies
) -> tuple[Array, ...]:
    """A `scan` that runs only its first `steps` iterations. The other rows are zeros."""

    def body(i: Array, *inputs: Array, iteration: Array) -> tuple[Array, ...]:
        def run() -> tuple[Array, ...]:
            return bodies[0](i, *inputs, iteration=iteration)

        rows = [jnp.zeros(row.shape, row.dtype) for row in jax.eval_shape(run)[carried:]]
        return lax.cond(i < steps, run, lambda: (*inputs[:carried], *rows))

    return scan(*operands, length=length, carried=carried, captures=captures, bodies=[body])


def _split(values: tuple[Array, ...], count: int) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    return values[:count], values[count:]


@dataclass(frozen=True, eq=False)
class BoundFunction:
    """The user's function with one node's attributes, which need not be hashable."""

    function: Callable[..., Any]
    attrs: Mapping[str, Any]
    present: tuple[bool, ...]  # for each of the node's inputs

    @property
    def content(self) -> Hashable:
        """Equal for nodes that call one function alike. They stay two calls, for its effects."""
        return id(self.function), self.present, _exactly(tuple(self.attrs.items()))

    def __str__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def __repr__(self) -> str:
        # A recipe's digest holds this, so it must tell any two apart.
        return f"{self}@{id(self)}"


def _exactly(attribute: Any) -> Hashable:
    if isinstance(attribute, tuple):
        return tuple(map(_exactly, attribute))
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return repr(attribute) if isinstance(attribute, int | float | str) else id(attribute)


@op(product=True)
def custom(*operands: Array, function: BoundFunction) -> Any:
    given = iter(operands)
    inputs = [next(given) if is_present else None for is_present in function.present]
    with jax.disable_jit(False):  # or the function's loops would unroll
        return function.function(*inputs, **function.attrs)
