"""What `Program.dump` returns."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxgraph.debug.interpreter.def_use import Iteration, describe
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.util.display import Tabular, shortened


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """One tensor, in its ONNX layout. `min`, `max` and `mean` are over its finite elements.

    One that is "removed" has no figures, and `rule` says what removed it. One that is the "same as
    input" was passed on, or `copied_from` another device, and has the figures of its source.
    """

    name: str
    status: Literal["measured", "same as input", "removed", "not a tensor"]
    device: str | None = None
    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int | None = None
    infs: int | None = None
    negative_infs: int | None = None
    rule: str | None = None
    copied_from: str | None = None
    saved_as: str | None = None  # its key in the .npz file

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"dtype": None if self.dtype is None else self.dtype.name}


@dataclass(frozen=True, slots=True)
class NodeRecord:
    """One run of one ONNX node. `iteration` has a number, from 0, for each loop around it."""

    id: str
    op_type: str
    iteration: Iteration
    device: str | None
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "inputs": [each.to_dict() for each in self.inputs],
            "outputs": [each.to_dict() for each in self.outputs],
        }


@dataclass(frozen=True, repr=False)
class Dump(Tabular):
    """`nodes` are those that the filters chose. `first_nan` and `first_inf` consider all nodes."""

    nodes: tuple[NodeRecord, ...]
    first_nan: str | None
    first_nan_iteration: Iteration
    first_inf: str | None
    first_inf_iteration: Iteration
    probing_changed_outputs: bool
    notes: tuple[str, ...]

    def tensor(self, name: str, *iteration: int) -> TensorRecord:
        """One tensor's record: as its producer made it, or else as it was first read."""
        nodes = [node for node in self.nodes if node.iteration == iteration]
        records = [*(x for n in nodes for x in n.outputs), *(x for n in nodes for x in n.inputs)]
        for record in records:
            if record.name == name:
                return record
        hint = did_you_mean(name, {record.name: None for record in records})
        raise Error(f"the dump has no tensor {describe(name, iteration)}.{hint}")

    @property
    def summary(self) -> str:
        def sentence(kind: str, id: str | None, iteration: Iteration) -> str:
            if id is None:
                return f"No node makes {kind}."
            return f"The first {kind} is made by {describe(id, iteration)}."

        nan = sentence("NaN", self.first_nan, self.first_nan_iteration)
        return f"{nan} {sentence('unintended Inf', self.first_inf, self.first_inf_iteration)}"

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"nodes": [node.to_dict() for node in self.nodes]}

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.notes])

    def __repr__(self) -> str:
        return f"<Dump of {len(self.nodes)} nodes: {shortened(self.summary, 300)}>"
