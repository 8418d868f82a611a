"""The options of `Model.compile`, checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgraph.compiler.ladders import Capacities, checked_capacities
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Purpose, Rule, RuleContext
from jaxgraph.rewrites.pipeline import Selection
from jaxgraph.runtime import targets
from jaxgraph.runtime.executable import Dump
from jaxgraph.runtime.partitioning import Partitioning, Patterns, checked_patterns
from jaxgraph.util import processor
from jaxgraph.util.atomic import PathLike, make_folder

_PRECISIONS = ("highest", *HALF_TYPES)
_TUNING_SECONDS = 60.0


@dataclass(frozen=True)
class Options:
    target: targets.Target
    rules: Selection
    precision: str | None
    keep_float32: tuple[str, ...]
    symbols: bool
    strict: bool
    seed: int | None
    dump: Dump | None
    partitioning: Partitioning | None
    buckets: Capacities | None  # None if every signature is compiled for its exact sizes
    tune: float | None = None  # seconds
    xla: tuple[tuple[str, Any], ...] = ()
    cpu: processor.Processor = field(default_factory=lambda: processor.host())

    @classmethod
    def of(
        cls,
        partition: Callable[[Mesh, Patterns], Partitioning],
        *,
        target: str | None = None,
        precision: str | None = None,
        keep_float32: Iterable[str] = (),
        optimize: bool = True,
        disable: Iterable[str] = (),
        rules: Iterable[Rule] = (),
        symbols: bool = True,
        strict: bool = False,
        seed: int | None = None,
        dump_to: PathLike | None = None,
        dump_passes: bool = False,
        mesh: Mesh | AbstractMesh | None = None,
        shardings: Mapping[str, PartitionSpec] | None = None,
        buckets: Mapping[str, Iterable[int]] | bool | None = None,
        tune: bool | float = False,
    ) -> Options:
        """`partition` finds the model's tensors that the patterns match."""
        if not (precision is None or (isinstance(precision, str) and precision in _PRECISIONS)):
            choices, near = ", ".join(map(repr, _PRECISIONS)), did_you_mean(precision, _PRECISIONS)
            raise Error(f"the precision {precision!r} is not one of {choices}.{near}")
        keep = checked_names(keep_float32, "keep_float32")
        if not isinstance(seed, int | None):
            raise Error(f"the seed must be an integer, not {seed!r}")
        patterns = () if shardings is None else checked_patterns(shardings)
        if mesh is not None:
            resolved, mesh = targets.resolve_mesh(target, mesh)
            partitioning = partition(mesh, patterns)
        elif patterns:
            raise Error("shardings need a mesh: give mesh=jax.make_mesh(...)")
        else:
            resolved, partitioning = targets.resolve(target), None
        selection = Selection(
            bool(optimize),
            checked_names(disable, "disable", "the names of rules"),
            tuple(rules) if isinstance(rules, Iterable) else (rules,),
        )
        if dump_passes and dump_to is None:
            raise Error("dump_passes needs a folder to write to: give dump_to")
        dump = None if dump_to is None else Dump(make_folder(dump_to), dump_passes)
        if not (isinstance(tune, int | float) and 0 <= tune < math.inf):
            raise Error(f"tune must be True, False or a number of seconds, not {tune!r}")
        capacities = checked_capacities(buckets)
        if capacities and partitioning:
            raise Error("buckets cannot be combined with a mesh")
        return cls(
            resolved,
            selection,
            precision,
            keep,
            symbols,
            strict,
            seed,
            dump,
            partitioning,
            None if partitioning else capacities,
            _TUNING_SECONDS if tune is True else tune or None,
        )

    def rule_context(self, purpose: Purpose) -> RuleContext:
        return RuleContext(
            self.target.platform,
            self.precision,
            self.keep_float32,
            purpose,
            self.partitioning.weight_split if self.partitioning else None,
            lambda: self.target.fused_attention.obstacle,
            processor=self.cpu,
        )

    @property
    def spans_processes(self) -> bool:
        return self.partitioning is not None and self.partitioning.mesh.is_multi_process


def checked_names(
    given: Iterable[str], option: str, what: str = "node ids or globs"
) -> tuple[str, ...]:
    patterns = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"{option} takes {what}, not {given!r}")
    return patterns
