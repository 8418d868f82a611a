"""Finds the node that makes a NaN or an Inf out of inputs that have none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration, Key
from jaxgraph.debug.interpreter.statistics import Statistics
from jaxgraph.debug.interpreter.stepping import Observation

_WRITTEN_OUT = ("Constant", "ConstantOfShape")
_APPLIES_A_MASK = ("Add", "Cast", "CastLike", "Div", "Mul", "Sub", "Sum")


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
