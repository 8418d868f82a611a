"""A rule is a pattern and a function that builds the replacement. It never edits the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value
from jaxgraph.rewrites.pattern import Op


@dataclass(frozen=True)
class Declined:
    """The pattern matched, but the rule would be wrong or useless here. `diagnose` shows why."""

    reason: str


# For the root's result, for each of its results, or for any values at once. None is "no match".
Outcome = Value | Sequence[Value] | Mapping[Value, Value] | Declined | None


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    patterns: tuple[Op, ...]
    function: Callable[..., Outcome]
    parameters: tuple[str, ...]
    exact: bool

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def rule(*patterns: Op, exact: bool = True) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule, tried wherever one of the patterns matches.

    The function gets a builder, and by name whichever it asks for of: the pattern's names, `root`
    (the matched node), and `memo` (a dict that lasts for one pass). `exact=False` says that the
    rule may change rounding.
    """
    if not patterns or not all(isinstance(pattern, Op) for pattern in patterns):
        raise Error("a rule needs one or more patterns, each with an Op at its root")

    def make(function: Callable[..., Any]) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)[1:]
        return Rule(function.__name__, patterns, function, parameters, exact)

    return make
