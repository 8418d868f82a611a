"""Finds where a model magnifies a difference, when each of its nodes is right by itself.

Our tensors are held against those of the reference's own run, from a wrong output backwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.converters.reading.source import Declared, SourceNode
from jaxgraph.debug.interpreter.trials import Trial
from jaxgraph.debug.tolerance import Tolerance, compare
from jaxgraph.debug.verify import excerpts
from jaxgraph.debug.verify.references import Reference, is_foreign
from jaxgraph.ir.types import is_float

_ROUNDING = 1e-5  # errors up to this are alike: the gain from one to another means nothing
_LEAP = 10  # the least gain that singles a node out
_STEP_FUNCTIONS = frozenset(  # with a float result. Any op with another result is one as well.
    {"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink", "Binarizer"}
)


@dataclass(frozen=True)
class Step:
    """`nodes` make `tensor` from the nearest tensors that both runs show, which are in `reads`."""

    nodes: list[SourceNode]
    reads: dict[str, float]  # each with its error
    tensor: str
    after: float  # the error of `tensor`
    is_discrete: bool

    @property
    def node(self) -> SourceNode:
        return self.nodes[-1]

    @property
    def before(self) -> float:
        return max(self.reads.values(), default=0)

    @property
    def leaps(self) -> bool:
        return self.after >= _LEAP * max(self.before, _ROUNDING)

    @property
    def threshold(self) -> SourceNode | None:
        """The node whose result jumps, however little its input moves."""
        jumping = (node for node in self.nodes if node.op_type in _STEP_FUNCTIONS)
        return next(jumping, self.node if self.is_discrete else None)


def tensors_of(
    reference: Reference, trial: Trial, inputs: Mapping[str, Any], names: Sequence[str] = ()
) -> dict[str, Any]:
    """From one run of the whole model. By default all that the trial shows outside of bodies."""
    graph = trial.def_use.graph
    made = (name for node in graph.nodes for name in node.outputs if trial.observation(name, ()))
    names = names or [name for name in made if not is_foreign(trial.value(name, ()))]
    shown = dataclasses.replace(
        graph, outputs=tuple(names), output_types=(Declared(),) * len(names)
    )
    return reference.run(shown, inputs)


def distance(actual: Any, expected: Any) -> float:
    """The relative error, up to 1. One integer that differs counts in full."""
    error = compare("", actual, expected, Tolerance(0), is_exact_bound=True).error
    return min(error, 1.0) if _is_continuous(expected) else float(error > 0)


def amplifier(trial: Trial, expected: Mapping[str, Any], outputs: Sequence[str]) -> Step | None:
    """The first step at which the error leaps to about the size that it has in `outputs`."""
    errors = {name: distance(trial.value(name, ()), data) for name, data in expected.items()}
    def_use = trial.def_use

    def step_to(name: str) -> Step:
        nodes = def_use.behind(def_use.producers[name], errors.__contains__)
        reads = {each: errors.get(each, 0) for each in excerpts.free_names(nodes)}
        return Step(nodes, reads, name, errors[name], not _is_continuous(expected[name]))

    # Only an error that stays large all the way to an output counts.
    pending = [name for name in outputs if errors.get(name)]
    large = min((errors[name] for name in pending), default=0) / _LEAP
    entries, seen = [], set(pending)
    while pending:
        step = step_to(pending.pop())
        if step.before < large:
            entries.append(step)
        pending += [name for name in step.reads if step.reads[name] >= large and name not in seen]
        seen.update(pending)
    if not entries:
        return None
    entry = step = min(entries, key=lambda each: def_use.positions[each.node])
    while not step.leaps and step.before > _ROUNDING:  # it may only add to an earlier leap
        step = step_to(max(step.reads, key=step.reads.__getitem__))
    return step if step.leaps else entry


def _is_continuous(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return is_float(data.dtype) or data.dtype.kind == "c"
    return all(map(_is_continuous, data)) if isinstance(data, list) else True
