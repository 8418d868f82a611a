"""A rule is a pattern and a function that builds the replacement. It never edits the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Value
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.util.processor import Processor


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
    takes_context: bool

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def rule(*patterns: Op, exact: bool = True) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule, tried wherever one of the patterns matches.

    The function gets a builder, and by name whichever it asks for of: the pattern's names, `root`
    (the matched node), `memo` (a dict that lasts for one pass), and `context` (with the `platform`,
    `precision` and `purpose` of the compilation). `exact=False` says that the rule may change
    rounding.
    """
    if not patterns or not all(isinstance(pattern, Op) for pattern in patterns):
        raise Error("a rule needs one or more patterns, each with an Op at its root")

    def make(function: Callable[..., Any]) -> Rule:
        parameters = inspect.signature(function).parameters
        # One with a default is the rule's own.
        takes_context = (
            "context" in parameters and parameters["context"].default is inspect.Parameter.empty
        )
        return Rule(
            function.__name__, patterns, function, tuple(parameters)[1:], exact, takes_context
        )

    return make


Purpose = Literal["run", "to_jax", "export", "to_onnx"]

HALF_TYPES = {"bfloat16": np.dtype(jnp.bfloat16), "float16": np.dtype(np.float16)}


@dataclass(frozen=True)
class RuleContext:
    """The driver gives it to each rule that has a parameter named `context`."""

    platform: str = "cpu"
    precision: str | None = None
    keep_float32: tuple[str, ...] = ()
    purpose: Purpose = "run"
    # On a mesh: which of a weight's axes lie over which of the mesh's.
    weight_split: Callable[[Constant], Mapping[int, tuple[str, ...]]] | None = None
    why_no_cudnn: Callable[[], str | None] = lambda: "there is no GPU to compile for"
    # For each input that is a state, the output that feeds it, both by position.
    held: Mapping[int, int | None] = field(default_factory=dict)
    processor: Processor = field(default_factory=Processor)

    @property
    def is_faithful(self) -> bool:
        """Whether a rule must keep the model's NaNs, infinities and cancellations too."""
        return self.precision == "highest"

    @property
    def half_type(self) -> np.dtype:
        return HALF_TYPES[self.precision or ""]

    def split_of(self, weight: Constant | None) -> Mapping[int, tuple[str, ...]]:
        return self.weight_split(weight) if self.weight_split and weight else {}
