"""Two models side by side, tensor for tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from jaxgraph.converters.reading.files import Source
from jaxgraph.debug.compare import measuring
from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.errors import Error
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.model import Model, load


@exhaustion_as_error
def compare(
    a: Model | Source,
    b: Model | Source,
    inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    options_a: Mapping[str, Any] | None = None,
    options_b: Mapping[str, Any] | None = None,
    tolerance: float = 1e-5,
) -> ModelComparison:
    """How far each tensor of `b` is from that of `a`, and at which nodes the error arises.

    Args:
        a: the reference: a model, or what `load` takes.
        b: the same. It may be `a` itself, with other options.
        inputs: one set of inputs, or any number of them.
        options_a: those of `Model.compile`, for `a`.
        options_b: the same for `b`.
        tolerance: the relative error at one node beyond which it is the `first_divergence`.
    """
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise Error(f"the tolerance must be a number from 0 up, not {tolerance!r}")
    sides = []
    for subject, options in ((a, options_a or {}), (b, options_b or {})):
        if not isinstance(options, Mapping):
            raise Error(f"the options must be a mapping, not {options!r:.80}")
        compiler = (subject if isinstance(subject, Model) else load(subject))._compiler
        sides.append((compiler, compiler.options(options)))
    is_one = isinstance(inputs, Mapping) or not isinstance(inputs, Iterable)
    input_sets: Any = [inputs] if is_one else inputs
    return measuring.compare(sides[0], sides[1], input_sets, tolerance)
