"""Open sizes and their guards as straight-line arithmetic, which a warm call evaluates in one go.

The values begin as the sizes of a call, and each step appends one. For `total == past + new`:

    values = [past, new, total]
    step 3:  values[2] - values[0] - values[1], which must be 0
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxgraph.ir import dims, polynomials

Positions = tuple[int, ...]  # in the values


class _Step(NamedTuple):
    function: Callable[..., Any] | None
    operands: tuple[Any, ...]  # the function's positions, or else a polynomial over positions
    low: float = -math.inf
    high: float = math.inf


class Formulas(NamedTuple):
    steps: tuple[_Step, ...]

    def at(self, sizes: Sequence[int]) -> list[int] | None:
        """All values, or None if a guard fails."""
        values = list(sizes)
        for function, operands, low, high in self.steps:
            if function:
                value = function(*map(values.__getitem__, operands))
            else:
                value = 0
                for factors, term in operands:
                    for position in factors:
                        term *= values[position]
                    value += term
            if not low <= value <= high:
                return None
            values.append(value)
        return values


class FormulaWriter:
    """A call has `count` sizes, among which the variables of `dimensions` stand at `variables`."""

    def __init__(
        self, count: int, dimensions: dims.Dimensions | None = None, variables: Positions = ()
    ) -> None:
        self._count, self._variables = count, variables
        self._dimensions = dimensions or dims.Dimensions(())
        self._steps: list[_Step] = []
        self._written: dict[Hashable, int] = {}

    def finish(self) -> Formulas:
        return Formulas(tuple(self._steps))

    def positions(self, sizes: Iterable[Any]) -> Positions:
        """Where the values will hold these ints, Dims or polynomials."""
        return tuple(self._write(self._step(size)) for size in sizes)

    def require(self, size: Any, low: float, high: float) -> None:
        self._write(self._step(size)._replace(low=low, high=high))

    def guard(self, guards: dims.Guards) -> None:
        """In the order of their making, so that a divisor is seen to be positive first."""
        for size, low, high in guards.ranges:
            self.require(size, low, high)
        for pair in guards.excluded:
            self._write(_Step(operator.ne, self.positions(pair), True, True))
        if guards.decisions:
            decided, at = guards._replace(ranges=(), excluded=()), self._dimensions.at
            self._write(_Step(lambda *sizes: decided.hold(at(sizes)), self._variables, True, True))

    def _step(self, size: Any) -> _Step:
        if not isinstance(size, tuple):
            size = dims.open_polynomial(size) or polynomials.of_int(dims.value_of(size))
        return _Step(None, tuple((tuple(map(self._atom, atoms)), n) for atoms, n in size))

    def _atom(self, index: int) -> int:
        if (atom := self._dimensions.atom(index)) is None:
            return self._variables[index]
        return self._write(_Step(atom.function, self.positions(atom.operands)))

    def _write(self, step: _Step) -> int:
        if step not in self._written:
            self._written[step] = self._count + len(self._steps)
            self._steps.append(step)
        return self._written[step]
