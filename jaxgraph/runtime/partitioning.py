"""Which axes of a model's inputs and weights are split over which axes of a mesh.

That is all that jaxgraph decides. XLA works out the rest, and inserts the collectives.
"""

from __future__ import annotations

import fnmatch
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.constants import Constant, Recipe, weight_name

Shape = tuple[int, ...]
Split = dict[int, tuple[str, ...]]  # a tensor's axis -> the mesh's axes that it is split over
Patterns = tuple[tuple[str, PartitionSpec], ...]


@dataclass(frozen=True)
class Tensors:
    """The names in one model that a sharding's glob can match."""

    inputs: Sequence[str]
    weights: Mapping[str, Shape]
    weight_of_node: Mapping[str, str]  # exporters give a MatMul a telling name, but not its weight

    def matching(self, pattern: str) -> list[str]:
        names = dict.fromkeys((*self.inputs, *self.weights))
        found = _matching(names, pattern) or [
            self.weight_of_node[id] for id in _matching(self.weight_of_node, pattern)
        ]
        if not found:
            hint = did_you_mean(pattern.strip("*"), [*names, *self.weight_of_node])
            raise Error(f"shardings: no input or weight matches {pattern!r}.{hint}")
        return found


def _matching(names: Mapping[str, Any], pattern: str) -> list[str]:
    """The names that match a glob. A name that exists matches only itself."""
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def checked_patterns(shardings: Any) -> Patterns:
    if not isinstance(shardings, Mapping):
        raise Error(f"shardings must map globs to PartitionSpecs, not be {shardings!r}")
    for pattern, spec in shardings.items():
        if not (isinstance(pattern, str) and isinstance(spec, PartitionSpec)):
            raise Error(f"shardings must map globs to PartitionSpecs, not {pattern!r} to {spec!r}")
    return tuple(shardings.items())


class Partitioning:
    """A tensor takes the spec of the first pattern that matches it. The others are replicated."""

    def __init__(self, mesh: Mesh, patterns: Patterns, tensors: Tensors) -> None:
        self.given_mesh = mesh
        # On Explicit axes JAX wants to be told the sharding of every ambiguous result.
        self.mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self._specs: dict[str, tuple[str, PartitionSpec]] = {}
        for pattern, spec in patterns:
            self._check_axes(pattern, spec)
            for name in tensors.matching(pattern):
                self._specs.setdefault(name, (pattern, spec))
        for name, shape in tensors.weights.items():
            self._split(name, shape)
        self._weight_splits: dict[Constant, Split] = {}

    def __str__(self) -> str:
        return ", ".join(f"{axis}: {size}" for axis, size in self.mesh.shape.items())

    def of_input(self, name: str, shape: Shape) -> NamedSharding:
        return self._sharding(self._split(name, shape))

    def of_weight(self, weight: Constant) -> NamedSharding:
        return self._sharding(self.weight_split(weight))

    def _sharding(self, split: Split) -> NamedSharding:
        entries = map(split.get, range(max(split, default=-1) + 1))
        return NamedSharding(self.mesh, PartitionSpec(*entries))

    def _parts(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _check_axes(self, pattern: str, spec: PartitionSpec) -> None:
        subject, known = f"shardings: {spec} for {pattern!r}", self.mesh.axis_names
        if spec.reduced or spec.unreduced or PartitionSpec.UNCONSTRAINED in tuple(spec):
            raise Error(f"{subject} may hold only None and the mesh's axes")
        used = [axis for entry in spec for axis in _axes(entry)]
        for axis in used:
            if axis not in known:
                raise Error(f"{subject} has the axis {axis!r}, but the mesh has only {known}")
            if used.count(axis) > 1:
                raise Error(f"{subject} has the axis {axis!r} twice")

    def _split(self, name: str, shape: Shape) -> Split:
        if name not in self._specs:
            return {}
        pattern, spec = self._specs[name]
        subject = f"shardings: {spec} for {pattern!r} does not fit {name!r}, of shape {list(shape)}"
        if len(spec) > len(shape):
            raise Error(f"{subject}: it has more entries than the tensor has axes")
        split = {}
        for axis, axes in enumerate(map(_axes, spec)):
            parts = self._parts(axes)
            if shape[axis] % parts:
                raise Error(f"{subject}: {shape[axis]} is not a multiple of {parts} devices")
            if parts > 1:
                split[axis] = axes
        return split

    def weight_split(self, weight: Constant) -> Split:
        """A recipe's axes are split as those of the initializers that they come from."""
        splits, pending = self._weight_splits, [weight]
        while weight not in splits:
            step = pending[-1]
            if not isinstance(step, Recipe):
                splits[pending.pop()] = self._split(weight_name(step), step.type.shape)
            elif unknown := [operand for operand in step.operands if operand not in splits]:
                pending += unknown
            else:
                splits[pending.pop()] = self._recipe_split(step)
        return splits[weight]

    def _recipe_split(self, recipe: Recipe) -> Split:
        """Where its operands disagree, the largest decides: a kernel rather than its scale."""
        split: Split = {}
        for operand in sorted(recipe.operands, key=lambda each: -each.type.size):
            for axis, axes in _carried(recipe, operand.type.shape, self._weight_splits[operand]):
                is_free = set(axes).isdisjoint(itertools.chain(*split.values()))
                if is_free and recipe.type.shape[axis] % self._parts(axes) == 0:
                    split.setdefault(axis, axes)
        return split


def _axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _carried(recipe: Recipe, shape: Shape, split: Split) -> Iterator[tuple[int, tuple[str, ...]]]:
    """One operand's split, on the recipe's axes. A poor choice costs time, but is not wrong."""
    result = recipe.type.shape
    for axis, axes in split.items():
        if recipe.op == "transpose":
            yield recipe.attrs["perm"].index(axis), axes
        elif recipe.op == "reshape":  # the axis in which this one begins
            before, ends = math.prod(shape[:axis]), itertools.accumulate(result, operator.mul)
            yield next((i for i, end in enumerate(ends) if end > before), 0), axes
        elif len(shape) == len(result):
            yield axis, axes
        elif (aligned := axis + len(result) - len(shape)) >= 0 and result[aligned] == shape[axis]:
            yield aligned, axes  # as in broadcasting
