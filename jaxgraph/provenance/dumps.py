"""`annotate`, for text, a file, or the folder that `--xla_dump_to` filled."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from pathlib import Path

from jaxgraph.errors import Error
from jaxgraph.ir import scopes
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.annotation import Annotator, dropped_names_comment
from jaxgraph.provenance.hlo import parser as reader
from jaxgraph.provenance.hlo import pasted
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.util.atomic import PathLike

SOURCE_MAP_NAME = "source_map.json"

_MODULE_START = re.compile(r"\s*+(HloModule |#loc|module )")
_MODULE_PREFIX = re.compile(r"module_\d+\.[^.]*")
_PASS = re.compile(r"\.(\d{4,})\.[^.]*+\.after_([^.]*+)")


def annotate(
    hlo: str | PathLike, source_map: SourceMap | PathLike | None = None
) -> str | dict[str, str]:
    """HLO or StableHLO with the ONNX names as a comment on each instruction. Writes nothing.

    Text or a file gives text. A dump folder gives each of its modules' texts by file name, and in
    a dump of every pass a comment at the top says which names that pass dropped.
    """
    if source_map is not None and not isinstance(source_map, SourceMap):
        source_map = SourceMap.load(source_map)
    if not isinstance(hlo, str | os.PathLike):
        raise Error(f"expected HLO text or a path, not {type(hlo).__name__}")
    result: str | dict[str, str]
    if (
        isinstance(hlo, str)
        and not os.path.exists(hlo)
        and ("\n" in hlo or " = " in hlo or not hlo)
    ):
        annotator = Annotator(source_map)
        result = annotator.annotate(pasted.tidy(hlo))
    elif os.path.isdir(hlo):
        annotator = Annotator(source_map or _saved(Path(hlo, SOURCE_MAP_NAME)))
        result = _annotate_folder(Path(hlo), annotator, prefers_own=source_map is None)
    else:
        annotator = Annotator(source_map)
        result = _annotate_file(Path(hlo), _read(Path(hlo)), annotator, None)
    if annotator.doubts:
        reasons = "; ".join(annotator.doubts)
        warnings.warn(
            f"the dump and the source map do not belong together: {reasons}", stacklevel=2
        )
    elif not annotator.found_names:
        warnings.warn("the text has no ONNX names: it lacks jaxgraph's scopes", stacklevel=2)
    return result


def map_beside(file: PathLike) -> str:
    """Where the source map of a dumped file's module is. One folder may hold many buckets."""
    path = Path(file)
    prefix = _MODULE_PREFIX.match(path.name)
    return str(path.with_name(f"{prefix[0] if prefix else path.name}.{SOURCE_MAP_NAME}"))


def _saved(path: PathLike) -> SourceMap | None:
    return SourceMap.load(path) if os.path.exists(path) else None


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"{str(path)[:200]!r} is not HLO text, nor a file to read: {reason}") from None
    return pasted.tidy(pasted.decode(data, str(path)))


def _annotate_file(path: Path, text: str, annotator: Annotator, plan: Plan | None) -> str:
    try:
        return annotator.annotate(text, plan)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _annotate_folder(folder: Path, annotator: Annotator, prefers_own: bool) -> dict[str, str]:
    series: dict[str, list[Path]] = defaultdict(list)
    for path in _listing(folder):
        if path.is_file() and path.name.removesuffix(".gz").endswith((".txt", ".hlo", ".mlir")):
            prefix = _MODULE_PREFIX.match(path.name)
            series[prefix[0] if prefix else path.name].append(path)
    annotated: dict[str, str] = {}
    for paths in series.values():
        texts = {path: _read(path) for path in sorted(paths, key=_place_in_pipeline)}
        texts = {path: text for path, text in texts.items() if _is_module(path, text)}
        own_map = _saved(map_beside(paths[0])) if prefers_own and texts else None
        annotated |= _annotate_series(texts, own := Annotator(own_map) if own_map else annotator)
        annotator.doubts |= own.doubts
        annotator.found_names |= own.found_names
    if not annotated:
        raise Error(
            f"{folder} holds no HLO text. On a hit in JAX's compilation cache, XLA dumps none"
        )
    return annotated


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}") from None


def _is_module(path: Path, text: str) -> bool:
    """XLA also dumps buffer assignments, options, and its code generators' own MLIR."""
    return bool(_MODULE_START.match(text)) and (".mlir" not in path.name or "stablehlo." in text)


def _place_in_pipeline(path: Path) -> tuple[int, int]:
    if step := _PASS.search(path.name):
        return 1, int(step[1])
    return (0 if "before_optimizations" in path.name else 2), 0


def _annotate_series(texts: dict[Path, str], annotator: Annotator) -> dict[str, str]:
    """The dumps of one module, in the order in which XLA wrote them."""
    plan, annotated = None, {}
    last_seen: dict[str, int] = {}
    for step, (path, text) in enumerate(texts.items()):
        annotated[path.name] = _annotate_file(path, text, annotator, plan)
        if "before_optimizations" in path.name:
            plan = Plan.of(reader.read(text)[0])
        # XLA's other snapshots do not say where in the pipeline they were taken.
        is_in_order = _PASS.search(path.name) or "_optimizations" in path.name
        for scope in dict.fromkeys(scopes.decode(text)) if is_in_order else ():
            last_seen |= dict.fromkeys(annotator.ids(scope.token), step)

    names, dropped = list(annotated), defaultdict(list)
    for id, step in last_seen.items():
        dropped[step + 1].append(id)
    summary: dict[str, list[str]] = defaultdict(list)
    for step, name in enumerate(names):
        if (found := _PASS.search(name)) and dropped[step]:
            annotated[name] = dropped_names_comment({found[2]: dropped[step]}) + annotated[name]
            summary[found[2]] += dropped[step]
        elif "after_optimizations" in name:
            annotated[name] = dropped_names_comment(summary) + annotated[name]
    return annotated
