"""A tensor's statistics, and by them the node that makes a NaN or an Inf out of finite inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration, Key
from jaxgraph.debug.interpreter.stepping import Observation
from jaxgraph.ir.types import is_float
from jaxgraph.ops.registry import Array, onnx_semantics

_WRITTEN_OUT = ("Constant", "ConstantOfShape")
_APPLIES_A_MASK = ("Add", "Cast", "CastLike", "Div", "Mul", "Sub", "Sum")


@dataclass(frozen=True, slots=True)
class Statistics:
    """`min`, `max` and `mean` are over the finite elements, and None if there are none."""

    dtype: np.dtype
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int = 0
    infs: int = 0
    negative_infs: int = 0


def measure(data: Any) -> Statistics | None:
    """None for what is not a tensor. A complex tensor is measured by its magnitudes."""
    if not hasattr(data, "dtype"):
        return None
    if data.dtype == np.object_ or not data.size:
        return Statistics(data.dtype, data.shape)
    with onnx_semantics():
        figures = jax.block_until_ready(_reduce(data))
    low, high, mean, nans, above, below = (np.asarray(figure).item() for figure in figures)
    finite = data.size - nans - above - below
    low, high, mean = (low, high, mean * (data.size / finite)) if finite else (None, None, None)
    return Statistics(data.dtype, data.shape, low, high, mean, nans, above + below, below)


@jax.jit
def _reduce(x: Array) -> Any:
    """In one pass, without a temporary of the tensor's size."""
    x = (abs(x) if x.dtype.kind == "c" else x).reshape(-1)
    lowest: Any
    highest: Any
    if is_float(x.dtype):
        x, lowest, highest = x.astype(np.float64), -np.inf, np.inf
    else:
        x = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
        lowest, highest = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    lowest, highest = (np.array(each, x.dtype) for each in (lowest, highest))
    finite = jnp.isfinite(x)
    counted = (jnp.isnan(x), ~finite & (x > 0), ~finite & (x < 0))
    operands = (
        jnp.where(finite, x, highest),
        jnp.where(finite, x, lowest),
        jnp.where(finite, x, 0).astype(np.float64) / x.size,
        *(each.astype(np.int64) for each in counted),
    )

    def combine(a: Any, b: Any) -> Any:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    return lax.reduce(operands, (highest, lowest, np.float64(0), *[np.int64(0)] * 3), combine, [0])


@dataclass(frozen=True)
class NonFiniteOrigin:
    """`suspects` are the node and those before it whose results a rewrite has hidden."""

    node: SourceNode
    iteration: Iteration
    suspects: list[SourceNode]


def nonfinite_origins(
    def_use: DefUse, observations: Mapping[Key, Observation], kind: str
) -> Iterator[NonFiniteOrigin]:
    """The nodes that make "nans" or "infs" (`kind`), in run order, from observed statistics."""
    inherited: set[Key] = set()  # hidden tensors that follow an affected one

    def figures(names: tuple[str, ...], iteration: Iteration) -> list[Statistics]:
        found = (observations.get(def_use.key(name, iteration)) for name in names)
        return [each.content for each in found if each and each.content]

    def is_seen_in(iteration: Iteration) -> Callable[[str], bool]:
        return lambda name: def_use.key(name, iteration) in observations

    for node, iteration in def_use.executed(observations):
        inputs, is_seen = figures(node.reads, iteration), is_seen_in(iteration)
        made = [each for each in figures(node.outputs, iteration) if getattr(each, kind)]
        if any(getattr(each, kind) for each in inputs) or any(
            def_use.key(name, iteration) in inherited for name in node.reads
        ):
            inherited.update((name, iteration) for name in node.outputs if not is_seen(name))
        elif made and not (kind == "infs" and all(_is_intended(node, inputs, x) for x in made)):
            yield NonFiniteOrigin(node, iteration, def_use.behind(node, is_seen))


def _is_intended(node: SourceNode, inputs: list[Statistics], output: Statistics) -> bool:
    if node.op_type in _WRITTEN_OUT or node.subgraphs:  # a body's nodes answer for themselves
        return True
    if output.negative_infs < output.infs:
        return False
    if output.min == output.max == 0:  # nothing but 0 and -Inf
        return True
    # Exporters write a mask as the lowest number, which overflows when it is added or narrowed.
    lowest = float(jnp.finfo(output.dtype).min)
    return node.op_type in _APPLIES_A_MASK and any(
        each.min is not None and each.min <= lowest / 2 and each.max in (0, each.min)
        for each in inputs
    )
