"""`max_error`: which weights stay wide.

A model with a switch at each weight is compiled once. It tells what each alone does to the outputs,
and then how few bytes must stay wide. The real model has the last word.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import IO, Any

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.errors import Error
from jaxgraph.ir.types import is_float
from jaxgraph.model import Model
from jaxgraph.quantize.calibration import loaded, run_on
from jaxgraph.quantize.plan import Plan
from jaxgraph.quantize.rewriting import quantized, switchable
from jaxgraph.quantize.samples import Samples
from jaxgraph.quantize.sites import Weight
from jaxgraph.util import progress

_BAR = 20  # steps
_MOST_RECONSIDERED = 32  # weights


class Judge:
    """Measures a model's outputs against the float model's, which wait in `spool`."""

    def __init__(self, compiler: Compiler, samples: Samples, spool: IO[bytes]) -> None:
        self._samples, self._spool, model = samples, spool, Model(compiler)
        for label, feed in samples:
            outputs = run_on(model, label, feed).items()
            floats = {k: x for k, x in outputs if isinstance(x, np.ndarray) and is_float(x.dtype)}
            if not floats:
                raise Error("max_error needs a model with a float output")
            pickle.dump(floats, spool, pickle.HIGHEST_PROTOCOL)

    def error(
        self, model: Model, more: Mapping[str, Any] = {}, most_samples: float = math.inf
    ) -> float:
        """The largest among the outputs', each as a norm over all samples."""
        squares: dict[str, np.ndarray] = {}
        self._spool.seek(0)
        for number, (label, feed) in enumerate(self._samples):
            if number >= most_samples:
                break
            outputs = run_on(model, label, {**feed, **more})
            for name, expected in pickle.load(self._spool).items():
                if outputs[name].shape != expected.shape:
                    return math.inf
                counts = np.isfinite(expected)
                actual, wanted = (x[counts].astype(np.float64) for x in (outputs[name], expected))
                own = np.array([np.square(actual - wanted).sum(), np.square(wanted).sum()])
                squares[name] = squares.get(name, 0) + own
        errors = [math.sqrt(a / b) if b else math.inf if a else 0 for a, b in squares.values()]
        return max(math.inf if math.isnan(each) else each for each in errors)


@dataclasses.dataclass
class Search:
    base: WrittenModel
    compiler: Compiler
    constants: Mapping[str, np.ndarray]
    judge: Judge
    bound: float

    def run(self, plans: list[Plan]) -> tuple[Plan, float]:
        """`plans` go from narrow to wide. The result, and its error."""
        in_float = Plan(plans[0].activations, grids=plans[0].grids)
        if (error := self._error(plans[0])) <= self.bound:
            return plans[0], error
        if len(plans) > 1 and self._error(plans[1]) <= self.bound:
            return self._mixed(*plans)
        return self._mixed(plans[-1], in_float)

    def _error(self, plan: Plan) -> float:
        return self.judge.error(
            Model(loaded(quantized(self.base, self.constants, plan), self.compiler))
        )

    def _mixed(self, narrow: Plan, wide: Plan) -> tuple[Plan, float]:
        weights = list(narrow.codes)
        written, flags = switchable(self.base, self.constants, narrow, wide)
        probe = Model(loaded(written, self.compiler))

        def estimate(widened: Collection[Weight], most_samples: float = math.inf) -> float:
            is_narrow = np.array([weight not in widened for weight in weights])
            return self.judge.error(probe, {flags: is_narrow}, most_samples)

        def cost(weight: Weight) -> int:
            size = wide.codes[weight].nbytes if weight in wide.codes else weight.stored_bytes
            return max(size - narrow.codes[weight].nbytes, 1)

        def plan_for(widened: Collection[Weight]) -> Plan:
            chosen = {x: (wide if x in widened else narrow).codes.get(x) for x in weights}
            return dataclasses.replace(narrow, codes={k: x for k, x in chosen.items() if x})

        harms, floor = {}, estimate(weights, 2) ** 2
        with progress.counting("measuring each node's effect", _BAR) as show:
            for number, weight in enumerate(weights):
                show(_BAR * number // len(weights), "")
                harms[weight] = estimate(set(weights) - {weight}, 2) ** 2 - floor
        ranked = sorted(weights, key=lambda weight: -harms[weight] / cost(weight))
        widened = _fewest(ranked, cost, lambda some: estimate(some) <= self.bound)
        waiting = [weight for weight in ranked if weight not in widened]
        step = 1
        while (plan := plan_for(widened)).codes:
            if (error := self._error(plan)) <= self.bound:
                return plan, error
            step = min(step, max(len(waiting) - 1, 1))
            widened, waiting, step = {*widened, *waiting[:step]}, waiting[step:], 2 * step
        least = self._error(plan_for(set(weights) - {min(weights, key=harms.__getitem__)}))
        raise Error(
            f"max_error={self.bound:g} leaves nothing to quantize. The least error is {least:.2g}, "
            f"with one weight quantized, and with all of them it is {self._error(narrow):.2g}."
        )


def _fewest(
    ranked: list[Weight], cost: Callable[[Weight], int], suffices: Callable[[set[Weight]], bool]
) -> set[Weight]:
    """The shortest start of the ranking that suffices, less the costly ones that it can spare."""
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(set(ranked[:n])))
    chosen = set(ranked[:count])
    for weight in sorted(ranked[:count], key=cost, reverse=True)[:_MOST_RECONSIDERED]:
        if suffices(chosen - {weight}):
            chosen.remove(weight)
    return chosen
