"""Runs an exported model and its original on the same inputs, and blames a mismatch on a rule."""

from __future__ import annotations

import bisect
import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.reading.source import walk
from jaxgraph.debug import tolerance
from jaxgraph.debug.exported import ort_process
from jaxgraph.debug.exported.ort_process import Outcome
from jaxgraph.debug.verify import excerpts
from jaxgraph.errors import Error
from jaxgraph.interop.open_export import OpenExport
from jaxgraph.model import Model
from jaxgraph.util import progress
from jaxgraph.util.atomic import ModelFiles

Feeds = Sequence[Mapping[str, Any]]
Runtime = Callable[[Path, Feeds, bool], list[Outcome] | str]

# A whole model may amplify the rounding that a fusion changes, and a half type's far more.
_FLOOR = tolerance.Tolerance(1e-3)
_FLOORS = {
    "float16": tolerance.Tolerance(5e-2, "norm"),
    "bfloat16": tolerance.QUANTIZED,
}
_LACKS = ("NOT_IMPLEMENTED", "Unsupported model IR version", "under development")


def _in_jaxgraph(path: Path, feeds: Feeds, is_random: bool) -> list[Outcome] | str:
    def outcome(seed: int, feed: Mapping[str, Any]) -> Outcome:
        try:
            return model.run(feed, optimize=False, buckets=False, precision="highest", seed=seed)
        except Error as error:
            return str(error)

    try:
        (compiler := Compiler(path)).require_support()
    except Error as error:
        return " ".join(str(error).split())
    model = Model(compiler)
    return [outcome(*each) for each in enumerate(feeds)]


def check(
    compiler: Compiler, export: OpenExport, written: WrittenModel, feeds: Feeds, beside: Path
) -> list[str]:
    """Says what it could and could not check. On a mismatch it raises."""
    runtimes: dict[str, Runtime] = {"jaxgraph": _in_jaxgraph}
    if importlib.util.find_spec("onnxruntime") is not None:
        runtimes = {"ONNX Runtime": ort_process.run, **runtimes}
    obstacles: list[str] = []
    with (
        tempfile.TemporaryDirectory(prefix=".jaxgraph-", dir=beside.resolve().parent) as folder,
        progress.counting("checking", len(runtimes)) as show,
    ):
        for number, (name, runtime) in enumerate(runtimes.items()):
            show(number, f"in {name}")
            try:
                trial = _Trial(compiler, export, name, runtime, feeds, Path(folder))
                return [*obstacles, trial.verdict(written)]
            except _Unable as obstacle:
                obstacles.append(f"{name} {obstacle}")
    return ["Not checked.", *obstacles]


def _saved(compiler: Compiler, folder: Path) -> Path:
    """For a model that was read from a text form."""
    model = excerpts.to_model(compiler.source.graph, numpy_helper.from_array)
    onnx.save(model, path := folder / "original.onnx")
    return path


class _Unable(Exception):
    pass


class _Trial:
    def __init__(
        self,
        compiler: Compiler,
        export: OpenExport,
        name: str,
        runtime: Runtime,
        feeds: Feeds,
        folder: Path,
    ) -> None:
        nodes = list(walk(compiler.source.graph.nodes))
        ops = {node.op_type for node in nodes}
        is_random = any(ort_process.is_drawing(x.op_type, len(x.inputs)) for x in nodes)
        # A rounding error can move a quantized activation by a whole step.
        is_quantized = any("Quantize" in op or "NBits" in op for op in ops)
        self.floor = (
            tolerance.QUANTIZED if is_quantized else _FLOORS.get(export.precision or "", _FLOOR)
        )
        self.export, self.name, self.scratch = export, name, folder / "optimized.onnx"
        self.run = lambda path: runtime(path, feeds, is_random)
        outcomes = self.run(compiler.source.path or _saved(compiler, folder))
        if isinstance(outcomes, str):
            raise _Unable(f"cannot load the original: {outcomes}")
        self.cases = {i: (feeds[i], x) for i, x in enumerate(outcomes) if isinstance(x, dict)}
        if not self.cases:
            raise _Unable(f"cannot run the original on any input that was tried: {outcomes[0]}")
        self.largest_error = 0.0

    def verdict(self, written: WrittenModel) -> str:
        if mismatch := self._mismatch(written):
            raise Error(f"nothing was written, because {mismatch}. {self._culprit()}")
        count = len({tuple(_shapes(feed).values()) for feed, _ in self.cases.values()})
        return (
            f"Checked in {self.name} at {count} size{'s' * (count != 1)}: "
            f"the largest relative error is {self.largest_error:.1g}."
        )

    def _mismatch(self, written: WrittenModel) -> str | None:
        written.save(self.scratch, ModelFiles())
        outcomes = self.run(self.scratch)
        if isinstance(outcomes, str):
            if any(words in outcomes for words in _LACKS):
                raise _Unable(f"cannot load the result: {outcomes}")
            return f"{self.name} cannot load the result: {outcomes}"
        for index, (feed, expected) in self.cases.items():
            if difference := self._difference(outcomes[index], expected):
                shapes = ", ".join(f"{k} {list(x)}" for k, x in list(_shapes(feed).items())[:4])
                return f"in {self.name}, for {shapes or 'its inputs'}, {difference}"
        return None

    def _difference(self, outcome: Outcome, expected: Mapping[str, Any]) -> str | None:
        if isinstance(outcome, str):
            return f"the result fails: {outcome}"
        for name, wanted in expected.items():
            if not (found := tolerance.compare(name, outcome[name], wanted, self.floor)).ok:
                return f"the output {name!r} differs: {found}"
            self.largest_error = max(self.largest_error, found.error)
        return None

    def _culprit(self) -> str:
        """By bisection over the applications of rules."""
        export, applications = self.export, self.export.applications
        if export.precision in ("float16", "bfloat16") and not self._mismatch(
            export.write(is_plain=True)
        ):
            return f"The cause is {export.precision}: leave some nodes out with --keep-float32."
        first = bisect.bisect_left(
            range(len(applications) + 1),
            True,
            key=lambda count: bool(self._mismatch(export.write(count, is_plain=True))),
        )
        if not 0 < first <= len(applications):
            return "No rule is the cause, but the shape arithmetic or the change of opset."
        rule, ids = applications[first - 1].rule, list(applications[first - 1].ids[:4])
        return f"The cause is the rule {rule}, at the nodes {ids}: try --disable {rule}."


def _shapes(feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: data.shape for name, data in feed.items() if hasattr(data, "shape")}
