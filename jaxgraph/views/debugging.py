"""The tables of `dump`, `verify` and `diagnose`."""

from __future__ import annotations

from operator import attrgetter
from typing import NamedTuple

from jaxgraph.debug.diagnose import Diagnosis
from jaxgraph.debug.dump.records import Dump, NodeRecord, TensorRecord
from jaxgraph.debug.tolerance import Comparison
from jaxgraph.debug.verify.findings import Verification
from jaxgraph.ir.types import TensorType
from jaxgraph.views.tabular import Column, Table, unseen


class _Use(NamedTuple):
    """One tensor, as one node read or made it."""

    node: NodeRecord
    role: str
    tensor: TensorRecord

    @property
    def place(self) -> str:
        return f"{self.node.id} ({self.node.op_type}){list(self.node.iteration) or ''}"

    @property
    def type(self) -> TensorType | None:
        dtype, shape = self.tensor.dtype, self.tensor.shape
        return None if dtype is None else TensorType(dtype, shape or ())

    @property
    def note(self) -> str:
        status, source = self.tensor.status, self.tensor.copied_from
        if status == "removed":
            return f"removed by {self.tensor.rule}"
        return (
            "" if status == "measured" else status + (f", copied from {source}" if source else "")
        )


def dump(result: Dump) -> Table:
    def of_tensor(name: str, title: str | None = None, format: str | None = None) -> Column:
        return Column(name, title, attrgetter(f"tensor.{name}"), format)

    columns = [
        Column(None, "ONNX node", attrgetter("place")),
        *(Column(x, read=attrgetter(f"node.{x}")) for x in ("id", "op_type", "iteration")),
        Column("role", "role"),
        Column("tensor", "tensor", attrgetter("tensor.name")),
        Column(None, "type", attrgetter("type")),
        *map(of_tensor, ("dtype", "shape")),
        of_tensor("device", "device"),
        *(of_tensor(name, name, ".6g") for name in ("min", "max", "mean")),
        of_tensor("nans", "NaN", "d"),
        of_tensor("infs", "Inf", "d"),
        Column(None, "note", attrgetter("note")),
        *map(of_tensor, ("status", "rule")),
    ]
    uses = [
        _Use(node, role, record)
        for node in result.nodes
        for role, records in (("in", node.inputs), ("out", node.outputs))
        for record in records
    ]
    origins = {
        (result.first_nan, result.first_nan_iteration),
        (result.first_inf, result.first_inf_iteration),
    }
    return Table(columns, uses, is_alarming=lambda x: (x.node.id, x.node.iteration) in origins)


def verification(result: Verification) -> Table:
    def verdict(each: Comparison) -> str:
        return "ok" if each.ok else f"differs{': ' if each.remark else ''}{each.remark}"

    columns = [
        Column("name", "output"),
        Column("error", "error", format=".3g"),
        Column("tolerance", "tolerance", format=".3g"),
        Column("largest_difference", "largest difference", format=".3g"),
        Column(None, "verdict", verdict),
        *unseen("ok", "remark"),
    ]
    return Table(columns, result.outputs, is_alarming=lambda each: not each.ok)


def diagnosis(result: Diagnosis) -> Table:
    titles = {"id": "outside XLA", "op_type": "op type", "place": "place", "reason": "reason"}
    columns = [Column(key, title) for key, title in titles.items()]
    return Table(columns, result.outside, is_alarming=lambda node: node.place == "unsupported")
