"""JAX's loops for ops, which are traced with `jit` disabled. There `lax`'s would unroll."""

# ruff: noqa: TID251

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def _with_jit(control: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        plain = [jax.disable_jit()(each) if callable(each) else each for each in arguments]
        with jax.disable_jit(False):
            return control(*plain, **keywords)

    return call


fori_loop = _with_jit(lax.fori_loop)
map = _with_jit(lax.map)
scan = _with_jit(lax.scan)
while_loop = _with_jit(lax.while_loop)
switch = _with_jit(lambda index, *branches: lax.switch(index, branches))
