"""Two source maps side by side, by ONNX node: kernel names differ between programs, ids do not."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from jaxgraph.errors import Error
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.util import repeats
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.display import Tabular

_MOST_NAMED = 2


class _HasSourceMap(Protocol):
    def source_map(self) -> SourceMap: ...


@dataclass(frozen=True)
class Placement:
    """Where one node is in one program. Its fate is "absent" if the model does not have it."""

    fate: str
    kernels: tuple[str, ...] = ()
    fused_with: tuple[str, ...] = ()  # the other nodes in those kernels

    def __str__(self) -> str:
        if not self.kernels:
            return self.fate
        count = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) > 1)}"
        others = ", ".join(map(printable, self.fused_with[:_MOST_NAMED]))
        if len(self.fused_with) > _MOST_NAMED:
            others += f" and {len(self.fused_with) - _MOST_NAMED} more"
        return f"{count}, with {others}" if others else f"{count}, alone"


@dataclass(frozen=True)
class Change:
    id: str
    op_type: str
    a: Placement
    b: Placement

    def __str__(self) -> str:
        return f"{printable(self.id)} ({printable(self.op_type)}): {self.a} -> {self.b}"


@dataclass(frozen=True)
class Diff(Tabular):
    """True if any node differs in its fate, its number of kernels, or what it is fused with."""

    changes: tuple[Change, ...]
    kernel_counts: tuple[int, int]
    _targets: tuple[str, str] = field(default=("", ""), compare=False)

    def __bool__(self) -> bool:
        return bool(self.changes)

    @property
    def summary(self) -> str:
        a, b = self.kernel_counts
        return f"{len(self.changes)} nodes differ; {a} kernels -> {b}"

    def __str__(self) -> str:
        return "\n".join([self.summary, *map(str, self._folded())])

    def _folded(self) -> list[Change]:
        """One for all layers in which a node changes in the same way."""

        def kind(change: Change) -> Hashable:
            sides = [
                (
                    x.fate,
                    len(x.kernels),
                    len(x.fused_with),
                    *map(repeats.pattern, x.fused_with[:_MOST_NAMED]),
                )
                for x in (change.a, change.b)
            ]
            return repeats.pattern(change.id), change.op_type, *sides

        def placement(ids: list[str], alike: list[Placement]) -> Placement:
            named = zip(*(each.fused_with[:_MOST_NAMED] for each in alike), strict=True)
            beside = (_relative(repeats.merged(each), repeats.merged(ids)) for each in named)
            fused_with = (*beside, *alike[0].fused_with[_MOST_NAMED:])
            return Placement(alike[0].fate, alike[0].kernels, fused_with)

        return [
            Change(
                repeats.label([each.id for each in group]),
                group[0].op_type,
                placement([each.id for each in group], [each.a for each in group]),
                placement([each.id for each in group], [each.b for each in group]),
            )
            for group in repeats.grouped(self.changes, kind)
        ]

    def __repr__(self) -> str:
        return f"<Diff: {self.summary}>"


def diff(a: _HasSourceMap | SourceMap | PathLike, b: _HasSourceMap | SourceMap | PathLike) -> Diff:
    """Compare two programs, source maps, or saved source maps."""
    maps = _as_map(a), _as_map(b)
    left, right = map(_placements, maps)
    if left and right and left.keys().isdisjoint(right):
        raise Error("the two programs have no ONNX node in common: they are of different models")
    op_types = {node.id: node.op_type for each in maps for node in each.nodes()}
    absent = Placement("absent")
    changes = [
        Change(id, op, left.get(id, absent), right.get(id, absent)) for id, op in op_types.items()
    ]
    different = tuple(change for change in changes if _essence(change.a) != _essence(change.b))
    counts = len(maps[0].kernels()), len(maps[1].kernels())
    return Diff(different, counts, (maps[0].target, maps[1].target))


def _as_map(subject: _HasSourceMap | SourceMap | PathLike) -> SourceMap:
    if isinstance(subject, SourceMap):
        return subject
    if hasattr(subject, "source_map"):
        return subject.source_map()
    if isinstance(subject, str) or hasattr(subject, "__fspath__"):
        return SourceMap.load(subject)
    raise Error(f"expected a program, a source map or a path, not {type(subject).__name__}")


def _placements(source_map: SourceMap) -> dict[str, Placement]:
    members = {kernel.name: kernel.nodes for kernel in source_map.kernels()}
    placements = {}
    for node in source_map.nodes():
        others = dict.fromkeys(id for name in node.kernels for id in members[name] if id != node.id)
        placements[node.id] = Placement(node.fate, node.kernels, tuple(others))
    return placements


def _essence(placement: Placement) -> tuple[object, ...]:
    return placement.fate, len(placement.kernels), set(placement.fused_with)


def _relative(id: str, beside: str) -> str:
    """Without the modules that both lie in, if those are many."""
    parts = id.split("/")
    pairs = zip(parts[:-1], beside.split("/"), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return "/".join(["...", *parts[shared:]]) if shared > 2 else id
