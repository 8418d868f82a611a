"""What `Model.verify` returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxgraph.debug.interpreter.def_use import Iteration, describe
from jaxgraph.debug.tolerance import Comparison
from jaxgraph.errors import Error, harmless
from jaxgraph.util import repeats
from jaxgraph.util.atomic import ModelFiles, PathLike, as_path
from jaxgraph.util.display import Tabular, shortened

_CAUSES = {
    "import": "the import: it is wrong before any rule has run",
    "precision": "precision: a type has too few digits or too little range",
    "xla": "XLA: each node is right by itself, but not once they are compiled together",
    "padding": "the padding to a bucket: with buckets=False the outputs agree",
    "subnormals": "XLA's CPU code, which flushes subnormal numbers to zero",
    "conditioning": "the model: the node is ill-conditioned here, and magnifies rounding errors",
    "threshold": "the model: a value lies so near a threshold that rounding takes it across",
}


@dataclass(frozen=True)
class Rewrite:
    """One application of a rule: the `number`th of `total`, with its IR nodes as a listing."""

    rule: str
    number: int
    total: int
    ids: tuple[str, ...]
    before: str
    after: str


@dataclass(frozen=True, repr=False)
class Verification(Tabular):
    """`culprit` is a rule's name, "import", "precision", "xla", "subnormals", "conditioning" or
    "threshold". It is None if the outputs agree, or if the saved outputs are at fault.
    """

    ok: bool
    reference: str
    outputs: tuple[Comparison, ...]
    first_divergence: str | None = None
    iteration: Iteration = ()
    culprit: str | None = None
    rewrite: Rewrite | None = None
    keep_float32: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _reproduce: Callable[[PathLike], Path] | None = None
    _model_files: ModelFiles = field(default_factory=ModelFiles, compare=False)

    def reproduce(self, folder: PathLike) -> Path:
        """Write the guilty nodes as `model.onnx`, whose path it returns, and `test_data_set_0`.

        The file is checked to fail with the same options.
        """
        if self._reproduce is None:
            raise Error("there is nothing to reproduce: no node was found to diverge")
        if self._model_files.is_model(path := as_path(folder) / "model.onnx"):
            raise Error(f"{path} is the model, which was verified: choose an empty folder")
        return self._reproduce(folder)

    @property
    def summary(self) -> str:
        if self.ok:
            return f"The outputs agree with {self.reference}."
        sentences = [f"The outputs differ from {self.reference}."]
        if self.first_divergence is not None:
            sentences.append(
                f"The error arises at {describe(self.first_divergence, self.iteration)}."
            )
        if each := self.rewrite:
            place = f"application {each.number} of {each.total}"
            sentences.append(f"The culprit is the rule {each.rule}, in {place}.")
        elif self.culprit:
            sentences.append(f"The culprit is {_CAUSES[self.culprit]}.")
        return " ".join(sentences)

    @property
    def explanation(self) -> str:
        lines = [self.summary, *self.notes]
        if self.keep_float32:
            lines.append(f"They agree with keep_float32={list(self.keep_float32)}.")
        if self.rewrite:
            lines += ["", "Before:", self.rewrite.before, "After:", self.rewrite.after]
        return harmless("\n".join(lines))

    def to_dict(self) -> dict[str, Any]:
        """The result as data for JSON, in which an infinite error is None."""
        outputs = [
            {k: None if v == math.inf else v for k, v in vars(each).items()} | {"ok": each.ok}
            for each in self.outputs
        ]
        fields = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return fields | {
            "outputs": outputs,
            "rewrite": self.rewrite and dataclasses.asdict(self.rewrite),
        }

    def __str__(self) -> str:
        return "\n".join([*(f"{x.name!r}: {x}" for x in self._folded()), self.explanation])

    def _folded(self) -> list[Comparison]:
        """Of the outputs that repeat across layers and have one verdict, the worst."""
        groups = repeats.grouped(self.outputs, lambda x: (repeats.pattern(x.name), x.ok, x.remark))
        return [
            dataclasses.replace(
                max(group, key=lambda x: x.error), name=repeats.label([x.name for x in group])
            )
            for group in groups
        ]

    def __repr__(self) -> str:
        return f"<Verification: {shortened(self.summary, 300)}>"
