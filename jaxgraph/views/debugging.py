"""The tables of `dump` and `verify`."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from jaxgraph.debug.findings import Verification
from jaxgraph.debug.records import Dump, TensorRecord
from jaxgraph.ir.types import TensorType
from jaxgraph.views.tables import _table


def dump(result: Dump) -> RenderableType:
    def rows() -> Iterator[tuple[str, ...]]:
        for node in result.nodes:
            title = f"{node.id} ({node.op_type}){list(node.iteration) or ''}"
            for role, records in (("in", node.inputs), ("out", node.outputs)):
                for record in records:
                    yield title, role, record.name, *_cells(record)

    figures = (">min", ">max", ">mean", ">NaN", ">Inf")
    return _table(("ONNX node", "role", "tensor", "type", "device", *figures, "note"), rows())


def _cells(record: TensorRecord) -> tuple[str, ...]:
    type = "" if record.dtype is None else str(TensorType(record.dtype, record.shape or ()))
    figures = [""] * 5
    if record.status == "measured":
        figures = ["" if x is None else f"{x:.6g}" for x in (record.min, record.max, record.mean)]
        figures += [str(record.nans), str(record.infs)]
        note = ""
    elif record.status == "removed":
        note = f"removed by {record.rule}"
    else:
        note = record.status + (f", copied from {record.copied_from}" if record.copied_from else "")
    return type, record.device or "", *figures, note


def verification(result: Verification) -> RenderableType:
    rows = (
        (
            each.name,
            *(f"{x:.3g}" for x in (each.error, each.tolerance, each.largest_difference)),
            "ok" if each.ok else f"differs{': ' if each.remark else ''}{each.remark}",
        )
        for each in result.outputs
    )
    return _table(("output", ">error", ">tolerance", ">largest difference", "verdict"), rows)
