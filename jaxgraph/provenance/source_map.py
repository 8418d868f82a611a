"""The nodes of each kernel and the fate of each node. docs/source-map.md has the format."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jaxgraph import atomic
from jaxgraph.display import Displayed, Rows, Tabular, shortened, tally
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir import scopes
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.plan import Plan

_FORMAT = "jaxgraph-source-map"
VERSION = 1
FATES = ("computed", "host", "unknown", "view", "folded", "removed", "dead")

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Kernel:
    """An instruction of the optimized HLO that does work."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    inferred: tuple[str, ...]  # those of `nodes` that XLA did not record
    flops: int
    bytes: int
    within: str | None  # the while, conditional or call that runs it


@dataclass(frozen=True)
class Explanation(Displayed):
    """What became of one ONNX node. It prints as a sentence."""

    id: str
    op_type: str
    fate: str
    reason: str
    kernels: tuple[str, ...]
    inferred: tuple[str, ...]  # those of `kernels` in which XLA did not record it
    rules: tuple[str, ...]
    module: str
    parent: str | None  # the call or control-flow node that it lies in

    def __str__(self) -> str:
        where = [f"{name} (inferred)" if name in self.inferred else name for name in self.kernels]
        fate = "of unknown fate" if self.fate == "unknown" else _PHRASES.get(self.fate, self.fate)
        sentence = f"{printable(self.id)} ({printable(self.op_type)}) is {fate}"
        if where:
            sentence += (
                f"{' in' if self.fate == 'computed' else ', and is served by'} {', '.join(where)}"
            )
        if self.reason:
            sentence += f": {printable(self.reason)}"
        return sentence + (f". Rules: {', '.join(self.rules)}." if self.rules else ".")

    def __repr__(self) -> str:
        return f"<Explanation: {shortened(printable(str(self)), 300)}>"


_PHRASES = {"view": "a view", "host": "run on the host"}


class Kernels(Rows[Kernel]):
    def __repr__(self) -> str:
        return f"<{tally('kernel', [kernel.kind for kernel in self])}>"


class Explanations(Rows[Explanation]):
    def __repr__(self) -> str:
        return f"<{tally('node', [node.fate for node in self])}>"


@dataclass(frozen=True)
class StageMap:
    """One XLA module. `scopes` gives the nodes whose work each scope token stands for."""

    module: str
    kernels: tuple[Kernel, ...]
    scopes: Mapping[str, tuple[str, ...]]
    output_nodes: Mapping[str, tuple[str, ...]]
    plan: Plan = dataclasses.field(compare=False, repr=False)


@dataclass(frozen=True, repr=False)
class SourceMap(Tabular):
    """Stands alone: reading one needs neither the model nor the device."""

    target: str
    jax_version: str
    _nodes: Mapping[str, Explanation]
    _stages: tuple[StageMap, ...]

    def kernels(self, pattern: str | None = None) -> Kernels:
        """All kernels in XLA's order, or those whose name, or one of whose nodes, fits a glob."""
        kernels = Kernels(kernel for stage in self._stages for kernel in stage.kernels)
        if pattern is None:
            return kernels
        names, ids = self._find(pattern)
        names |= {name for id in ids for name in self._nodes[id].kernels}
        return Kernels(kernel for kernel in kernels if kernel.name in names)

    def nodes(self, pattern: str | None = None) -> Explanations:
        """All nodes in the model's order, or those whose id or whose kernel fits a glob."""
        if pattern is None:
            return Explanations(self._nodes.values())
        names, ids = self._find(pattern)
        ids |= {id for name in names for id in self._kernels[name].nodes}
        return Explanations(node for node in self._nodes.values() if node.id in ids)

    def explain(self, node_id: str) -> Explanation:
        if node_id in self._nodes:
            return self._nodes[node_id]
        if node_id in self._kernels:
            raise Error(f"{node_id!r} is a kernel, with the nodes {self._kernels[node_id].nodes}")
        raise Error(f"there is no node {node_id!r}.{did_you_mean(str(node_id), self._nodes)}")

    @functools.cached_property
    def _kernels(self) -> dict[str, Kernel]:
        return {kernel.name: kernel for kernel in self.kernels()}

    def _find(self, pattern: str) -> tuple[set[str], set[str]]:
        """Kernel names and node ids. A name that exists is never read as a glob."""
        bare = pattern.removeprefix("%")
        if pattern in self._nodes:
            return set(), {pattern}
        if bare in self._kernels:
            return {bare}, set()
        names, ids = _matching(self._kernels, bare), _matching(self._nodes, pattern)
        if not names and not ids:
            hint = did_you_mean(pattern, [*self._nodes, *self._kernels])
            raise Error(f"no node or kernel matches {pattern!r}.{hint}")
        return names, ids

    def save(self, path: atomic.PathLike) -> None:
        document = {
            "format": _FORMAT,
            "version": VERSION,
            "target": self.target,
            "jax_version": self.jax_version,
            "nodes": [vars(node) for node in self._nodes.values()],
            "stages": [_stage_to_json(stage) for stage in self._stages],
        }
        atomic.write_text(path, json.dumps(document, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: atomic.PathLike) -> SourceMap:
        try:
            document = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise Error(f"{path} is not a source map, or is cut off: {error}") from None
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise Error(f"{path} is not a jaxgraph source map")
        version = document.get("version")
        if version != VERSION:
            age = "a newer" if isinstance(version, int) and version > VERSION else "an unknown"
            raise Error(
                f"{path} is a source map of {age} version, {version!r}. "
                f"This jaxgraph reads version {VERSION}: upgrade it."
            )
        try:
            return cls._from_json(document)
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            raise Error(f"the source map {path} is damaged: {error!r}") from None

    @classmethod
    def _from_json(cls, document: dict[str, Any]) -> SourceMap:
        nodes = {row["id"]: _record(Explanation, row) for row in document["nodes"]}
        stages = tuple(map(_stage_from_json, document["stages"]))
        loaded = cls(str(document["target"]), str(document["jax_version"]), nodes, stages)
        dangling = {id for kernel in loaded.kernels() for id in kernel.nodes} - nodes.keys()
        dangling |= {name for node in nodes.values() for name in node.kernels} - {*loaded._kernels}
        if dangling:
            raise ValueError(f"it refers to {min(dangling)!r}, which it does not have")
        return loaded

    def __repr__(self) -> str:
        return (
            f"<SourceMap of {len(self._nodes)} nodes in {len(self._kernels)} {self.target} kernels>"
        )


def _matching(names: Iterable[str], pattern: str) -> set[str]:
    return {name for name in names if fnmatch.fnmatchcase(name, pattern)}


def _stage_to_json(stage: StageMap) -> dict[str, Any]:
    fates = stage.plan.idle_fates
    return {
        "module": stage.module,
        "kernels": [vars(kernel) for kernel in stage.kernels],
        "scopes": dict(stage.scopes),
        "output_nodes": dict(stage.output_nodes),
        "plan": {
            "scopes": list(fates.items()),
            "ops": stage.plan.to_json({token: index for index, token in enumerate(fates)}),
        },
    }


def _stage_from_json(stage: dict[str, Any]) -> StageMap:
    idle_fates = dict(stage["plan"]["scopes"])
    for token in idle_fates:
        if [scope.token for scope in scopes.decode(token)] != [token]:
            raise ValueError(f"{token!r} is no scope")
    return StageMap(
        str(stage["module"]),
        tuple(_record(Kernel, row) for row in stage["kernels"]),
        {token: _strings(ids) for token, ids in stage["scopes"].items()},
        {output: _strings(ids) for output, ids in stage["output_nodes"].items()},
        Plan.from_json(stage["plan"]["ops"], idle_fates),
    )


def _record(kind: type[_Record], row: Mapping[str, Any]) -> _Record:
    """Keys that it does not know are passed over, so that a later release may add some."""
    values = {}
    for name, type in _field_types(kind).items():
        if typing.get_origin(type) is tuple:
            values[name] = _strings(row[name])
        elif isinstance(row[name], type):
            values[name] = row[name]
        else:
            raise TypeError(f"{name} is {row[name]!r}")
    return kind(**values)


_field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _strings(items: Any) -> tuple[str, ...]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{items!r} is not a list of names")
    return tuple(items)
