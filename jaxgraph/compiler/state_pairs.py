"""Which outputs of a model feed which inputs, and what those inputs are before the first step."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgraph.compiler.empty_branches import EmptyBranches
from jaxgraph.compiler.inputs import require_shape
from jaxgraph.converters.importing.frontier import DataType
from jaxgraph.converters.reading.source import Declared, Dim, SourceGraph
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.dims import value_of
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Shape

# The names that exporters give to KV caches.
_USUAL_PATTERNS = (("past_key_values*", "present*"), ("past*", "present*"))


class Pair(NamedTuple):
    input: str
    output: str | None  # None for an input that is set once
    declared: Declared
    result: Declared
    empties: frozenset[Shape]  # the empty constants that a branch returns for it
    placeholders: frozenset[Shape]  # those among them that stand for "unchanged"
    batch_axis: int | None = None
    cache_axis: int | None = None  # the one that each step appends to

    @property
    def is_set_once(self) -> bool:
        """As an encoder's keys are."""
        return self.output is None or bool(self.placeholders)

    def is_fed_by(self, result: DataType) -> bool:
        """False for a placeholder. A result that the input cannot take is refused."""
        shape = tuple(map(value_of, getattr(result, "shape", ())))
        if isinstance(result, TensorType) and shape in self.placeholders:
            return False
        try:
            dtype = self.declared.dtype
            if not isinstance(result, TensorType) or result.dtype != (dtype or result.dtype):
                raise Error(f"input {self.input!r} must be {self.declared}")
            require_shape(self.input, shape, self.declared)
        except Error as error:
            raise Error(f"the output {self.output!r} cannot feed the state: {error}") from None
        return True

    def grows(self, axis: int, size: int | None) -> bool:
        """Whether the names say that an axis is a cache's. `size` is the input's, if it is read."""
        old, new = (
            each.shape[axis] if each.shape else None for each in (self.declared, self.result)
        )
        if size is None:
            return isinstance(old, str) and isinstance(new, str) and old != new
        return size == 0 and (old != new or old is None)

    def first_types(self, sizes: Mapping[str, int], batch: int) -> tuple[TensorType, TensorType]:
        """Two guesses, given the other inputs' sizes. An axis that those leave open is empty.

        If they decide none, the batch axis may be unnamed. It is then the first of several open
        axes, and in the second guess the first in any case.
        """
        if self.declared.shape is None or self.declared.dtype is None or self.output is None:
            raise Error(f"the state {self.input!r} ({self.declared}) must be given once")
        results = self.result.shape or self.declared.shape
        shape: list[int | None] = []
        for dim, after in zip(self.declared.shape, results, strict=True):
            grows = isinstance(after, str) and after != dim and after not in sizes and bool(shape)
            shape.append(dim if isinstance(dim, int) else None if grows else sizes.get(dim or ""))
        empty = TensorType(self.declared.dtype, (size or 0 for size in shape))
        if None not in shape or any(dim in sizes for dim in self.declared.shape):
            return empty, empty
        first = shape.index(None)
        batched = TensorType(empty.dtype, (*empty.shape[:first], batch, *empty.shape[first + 1 :]))
        return batched if shape.count(None) > 1 else empty, batched


def pairs_of(graph: SourceGraph, patterns: Mapping[str, str | None] | None) -> tuple[Pair, ...]:
    """Without `patterns`, the KV caches that have the usual names."""
    patterns = _usual_patterns(graph) if patterns is None else patterns
    if not isinstance(patterns, Mapping) or not patterns:
        raise Error(f"the state must map names of inputs to those of outputs, not {patterns!r}")
    results = dict(zip(graph.outputs, graph.output_types, strict=True))
    found: dict[str, str | None] = {}
    for pattern, template in patterns.items():
        for input, output in _matches(graph, pattern, template):
            if input in found or (output and output in found.values()):
                raise Error(f"the state's patterns pair {input!r} or {output!r} twice")
            found[input] = output
    branches = EmptyBranches(graph, found)
    pairs = [
        Pair(
            input,
            output,
            graph.inputs[input],
            results.get(output or "", Declared()),
            branches.shapes(output),
            branches.placeholders(input, output),
        )
        for input, output in found.items()
    ]
    for pair in pairs:
        _require_fit(pair)
    others = [each.shape or () for name, each in graph.inputs.items() if name not in found]
    return tuple(_with_axes(pair, others) for pair in pairs)


def _usual_patterns(graph: SourceGraph) -> dict[str, str | None]:
    for pattern, template in _USUAL_PATTERNS:
        with contextlib.suppress(Error):
            _matches(graph, pattern, template)
            return {pattern: template}
    usual = ", and for ".join(f"{a!r} fed by {b!r}" for a, b in _USUAL_PATTERNS)
    raise Error(
        f"the model has no KV cache under a usual name: with_state looked for inputs {usual}. "
        'Export it with its cache, or give the names, as in with_state({"cache.*": "new_cache.*"})'
    )


def _with_axes(pair: Pair, others: Sequence[tuple[Dim, ...]]) -> Pair:
    """Reads the axes' roles from their names. `others` are the shapes of the inputs of a step."""
    old = pair.declared.shape or ()
    new = pair.result.shape or (None,) * len(old)
    free = [axis for axis, dim in enumerate(old) if not isinstance(dim, int)]
    kept = [axis for axis in free if old[axis] and old[axis] == new[axis]]
    shared = [axis for axis in free if old[axis] and any(old[axis] in shape for shape in others)]
    is_batched = any(shape and not isinstance(shape[0], int) for shape in others)
    batch = next(iter([axis for axis in shared if axis in kept] or free[:is_batched]), None)
    lengths = [axis for axis in free if axis != batch and axis not in kept]
    usual = len(old) - 2  # as in [batch, heads, length, size]
    length = usual if usual in lengths else next(iter(lengths), None)
    return pair._replace(batch_axis=batch, cache_axis=None if pair.is_set_once else length)


def _matches(
    graph: SourceGraph, pattern: str, template: str | None
) -> list[tuple[str, str | None]]:
    """Each `*` of the template stands for what the same one of the pattern has matched."""
    if not (isinstance(pattern, str) and isinstance(template, str | None)):
        raise Error(f"the state maps names to names, not {pattern!r} to {template!r}")
    if template is not None and template.count("*") != pattern.count("*"):
        raise Error(f"the state's patterns {pattern!r} and {template!r} need as many * each")
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    matches = [match for name in graph.inputs if (match := expression.fullmatch(name))]
    if not matches:
        hint = did_you_mean(pattern, graph.inputs)
        raise Error(f"the state's pattern {pattern!r} matches no input.{hint}")
    if template is None:
        return [(match[0], None) for match in matches]
    pieces = template.split("*")
    names = ["".join(map(str.__add__, pieces, [*match.groups(), ""])) for match in matches]
    if set(names).isdisjoint(graph.outputs):
        raise Error(
            f"the state's pattern {template!r} matches no output: the input {matches[0][0]!r} "
            f"would be fed by {names[0]!r}.{did_you_mean(names[0], graph.outputs)}"
        )
    pairs = zip(matches, names, strict=True)
    return [(match[0], name if name in graph.outputs else None) for match, name in pairs]


def _require_fit(pair: Pair) -> None:
    a, b = pair.declared, pair.result
    if a.kind != "tensor" or a.dtype == np.object_:
        raise Error(f"the input {pair.input!r} is {a}, and only a numeric tensor can be a state")
    fits = b.kind == "tensor" and (a.dtype is None or b.dtype is None or a.dtype == b.dtype)
    if fits and a.shape is not None and b.shape is not None:
        sizes = zip(a.shape, b.shape, strict=False)
        differ = any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in sizes)
        fits = len(a.shape) == len(b.shape) and not differ
    if not fits:
        raise Error(f"the output {pair.output!r} is {b}, and cannot feed {pair.input!r}, a {a}")
