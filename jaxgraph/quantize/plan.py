"""Calibrates and solves a few layers at a time. The plan is plain data for each weight."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.quantize import solvers
from jaxgraph.quantize.calibration import observe
from jaxgraph.quantize.codes import Codes, solved
from jaxgraph.quantize.samples import Samples
from jaxgraph.quantize.sites import Weight
from jaxgraph.quantize.static import Grid, static_tensors
from jaxgraph.quantize.statistics import Channels, Distribution
from jaxgraph.util import progress

BYTES_AT_A_TIME = 1 << 29  # of Hessians, and of the activations of one sample
_BAR = 20  # steps
_WORTH_SMOOTHING = 0.85  # of the error without


@dataclasses.dataclass
class Plan:
    activations: str | None
    codes: dict[Weight, Codes] = dataclasses.field(default_factory=dict)  # the others stay float
    grids: dict[str, Grid] = dataclasses.field(default_factory=dict)  # of tensors with one scale

    def activations_of(self, weight: Weight, kind: str, data: str) -> str | None:
        """The type of what one of its nodes multiplies it with, unless that stays float."""
        is_served = kind == "product" or (kind == "conv" and data in self.grids)
        return self.activations if is_served and weight.matrix.dtype == np.float32 else None


def make_plans(
    base: WrittenModel,
    compiler: Compiler,
    constants: Mapping[str, np.ndarray],
    weights: Sequence[Weight],
    types: Sequence[str],
    activations: str | None,
    samples: Samples | None,
) -> list[Plan]:
    """One for each of the weights' `types`."""
    grids: dict[str, Grid] = {}
    plans = [Plan(activations, grids=grids) for _ in types]
    wants_hessian = "int4" in types
    groups = list(_groups(weights, wants_hessian, samples.most_tokens if samples else 0))
    with progress.counting("quantizing", _BAR) as show:
        for number, group in enumerate(groups):

            def report(share: float, step: str, number: int = number) -> None:
                show(int(_BAR * (number + share) / len(groups)), step)

            seen = {
                data: Channels(each[0].matrix.shape[1], wants_hessian)
                for data, each in group.items()
                if data and samples
            }
            static = static_tensors(base.model.graph, weights) if activations and not number else {}
            spread = {name: Distribution() for name in static} if samples else {}
            observers: dict[Any, Any] = {
                (k, type(x)): x for k, x in (*seen.items(), *spread.items())
            }
            if samples and observers:
                observe(
                    compiler,
                    observers,
                    samples,
                    lambda i: report(i / len(samples) / 2, "calibrating"),
                )
            grids |= {name: Grid.of(each, activations) for name, each in spread.items()}
            for done, (data, siblings) in enumerate(group.items()):
                report((1 + done / len(group)) / 2, "solving")
                for plan, name in zip(plans, types, strict=True):
                    _solve(plan, name, siblings, seen.get(data), constants)
                seen.pop(data, None)
    return plans


def _groups(
    weights: Sequence[Weight], wants_hessian: bool, tokens: int
) -> Iterator[dict[str, list[Weight]]]:
    """The weights of one pass over the samples, by their input. Those without one come first."""
    by_data = collections.defaultdict[str, list[Weight]](list, {"": []})
    for weight in weights:
        by_data[(weight.only_data or "") if weight.kind == "product" else ""].append(weight)
    group, size = dict[str, list[Weight]](), 0
    for data, siblings in by_data.items():
        width = siblings[0].matrix.shape[1] if data else 0
        own = 4 * width * (width * wants_hessian + 2 * tokens)
        if size and size + own > BYTES_AT_A_TIME:
            yield group
            group, size = {}, 0
        group[data], size = siblings, size + own
    yield group


def _solve(
    plan: Plan,
    type: str,
    siblings: list[Weight],
    seen: Channels | None,
    constants: Mapping[str, np.ndarray],
) -> None:
    """The siblings share their input, and so its smoothing and its quantization."""
    smoothing = None
    if seen and plan.activations == "int8" and siblings[0].matrix.dtype == np.float32:
        smoothing = _smoothing(siblings, seen)
    for weight in siblings:
        served = [x for x in weight.sites if plan.activations_of(weight, x.kind, x.data)]
        activations = plan.activations if served else None
        static = [(x, plan.grids[x.data]) for x in served if x.kind == "conv"]
        biases = (np.abs(constants.get(x.bias, 0)) / grid.scale for x, grid in static)
        steps = functools.reduce(np.maximum, biases, np.zeros(len(weight.matrix), np.float32))
        plan.codes[weight] = codes = solved(weight, type, activations, seen, smoothing, steps)
        codes.least_peak = _least_peak(weight, seen) if smoothing is None else None
        codes.error = math.hypot(codes.error, max((grid.error for _, grid in static), default=0))


def _smoothing(siblings: list[Weight], seen: Channels) -> np.ndarray | None:
    """None if it gains little. It costs a pass in each run, and moves error into the weights."""
    factors = solvers.smoothing(seen.peaks, [each.matrix for each in siblings])
    plain, smoothed = (
        math.hypot(*(solved(each, "int8", "int8", seen, choice).error for each in siblings))
        for choice in (None, factors)
    )
    return factors if smoothed < _WORTH_SMOOTHING * plain else None


def _least_peak(weight: Weight, seen: Channels | None) -> float | None:
    """After a Relu or a Gelu a row's maximum is its peak, which saves a pass for the sizes."""
    least = weight.sites[0].least_input if weight.only_data else None
    if least is None or (least and not (seen and (seen.rows.max(1) >= -least).all())):
        return None  # a row of small elements would get steps that are too coarse
    return abs(least)
