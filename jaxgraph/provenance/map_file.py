"""A source map as JSON. docs/source-map.md has the format."""

from __future__ import annotations

import functools
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jaxgraph.errors import Error
from jaxgraph.ir import scopes
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.records import Explanation, Kernel, StageMap
from jaxgraph.util import atomic

_FORMAT = "jaxgraph-source-map"
VERSION = 1

_Record = TypeVar("_Record")
_Parts = tuple[str, str, dict[str, Explanation], tuple[StageMap, ...]]


def write(
    path: atomic.PathLike,
    target: str,
    jax_version: str,
    nodes: Mapping[str, Explanation],
    stages: Sequence[StageMap],
) -> None:
    document = {
        "format": _FORMAT,
        "version": VERSION,
        "target": target,
        "jax_version": jax_version,
        "nodes": [vars(node) for node in nodes.values()],
        "stages": [_stage_to_json(stage) for stage in stages],
    }
    atomic.write_text(path, json.dumps(document, separators=(",", ":")) + "\n")


def read(path: atomic.PathLike) -> _Parts:
    """The target, JAX version, nodes and stages that `write` saved."""
    try:
        document = json.loads(atomic.as_path(path).read_bytes())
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
        return _parts(document)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Error(f"the source map {path} is damaged: {error!r}") from None


def _parts(document: dict[str, Any]) -> _Parts:
    nodes = {row["id"]: _record(Explanation, row) for row in document["nodes"]}
    stages = tuple(map(_stage_from_json, document["stages"]))
    kernels = [kernel for stage in stages for kernel in stage.kernels]
    dangling = {id for kernel in kernels for id in kernel.nodes} - nodes.keys()
    named = {name for node in nodes.values() for name in node.kernels}
    dangling |= named - {kernel.name for kernel in kernels}
    if dangling:
        raise ValueError(f"it refers to {min(dangling)!r}, which it does not have")
    return str(document["target"]), str(document["jax_version"]), nodes, stages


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
    """A record from its JSON row. Unknown keys are ignored, so a later release may add some."""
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
