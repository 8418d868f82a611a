"""An op that the user wrote as a JAX function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxgraph.ops.registry import Array, op


@dataclass(frozen=True, eq=False)
class BoundFunction:
    """The user's function with one node's attributes, which need not be hashable."""

    function: Callable[..., Any]
    attrs: Mapping[str, Any]
    present: tuple[bool, ...]  # for each of the node's inputs

    def __str__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def __repr__(self) -> str:
        # A recipe's digest holds this, so it must tell any two apart.
        return f"{self}@{id(self)}"


@op(product=True)
def custom(*operands: Array, function: BoundFunction) -> Any:
    given = iter(operands)
    inputs = [next(given) if is_present else None for is_present in function.present]
    with jax.disable_jit(False):  # or the function's loops would unroll
        return function.function(*inputs, **function.attrs)
