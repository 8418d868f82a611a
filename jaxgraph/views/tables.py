"""The table of each kind of result."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.debug.diagnose import Diagnosis
from jaxgraph.debug.dump.records import Dump, NodeRecord, TensorRecord
from jaxgraph.debug.tolerance import Comparison
from jaxgraph.debug.verify.findings import Verification
from jaxgraph.ir.types import TensorType
from jaxgraph.provenance.comparison import Diff
from jaxgraph.provenance.profile import Profile, Shares, TimedKernel
from jaxgraph.provenance.source_map import FATES, Explanation, Kernel
from jaxgraph.quantize.records import Quantization
from jaxgraph.util.display import counted
from jaxgraph.views.tabular import Column, Table, unseen

_KERNEL_NAME = Column("name", "kernel")
_KERNEL_NODES = Column("nodes", "ONNX nodes", marks_inferred=True)
_KERNEL_DETAILS = unseen("inferred", "flops", "bytes", "within")


def kernels(items: Sequence[Kernel]) -> Table:
    columns = [_KERNEL_NAME, Column("kind", "kind"), _KERNEL_NODES, *_KERNEL_DETAILS]
    return Table(columns, items, counted(len(items), "kernel"))


def nodes(items: Sequence[Explanation]) -> Table:
    columns = [
        Column("id", "ONNX node"),
        Column("op_type"),
        Column("fate", "fate"),
        Column("kernels", "kernels", marks_inferred=True),
        Column("rules", "rules"),
        *unseen("inferred", "reason", "module", "parent"),
    ]
    fates = collections.Counter(each.fate for each in items)
    return Table(columns, items, ", ".join(f"{fates[f]} {f}" for f in FATES if fates[f]))


def outputs(arrays: Mapping[str, Any]) -> Table:
    def row(name: str, array: Any) -> tuple[Any, ...]:
        figures: list[float | None] = [None] * 3
        if not isinstance(array, np.ndarray):
            kind = "none" if array is None else f"{type(array).__name__} of {len(array)}"
            return name, kind, *figures
        if array.size and array.dtype.kind not in "Oc":
            wide = array.astype(np.float64)
            with np.errstate(all="ignore"):
                figures = [wide.min(), wide.max(), wide.mean()]
        return name, TensorType.of(array), *figures

    formats = {"output": None, "type": None, "min": ".6g", "max": ".6g", "mean": ".6g"}
    columns = [Column(x, x, itemgetter(i), formats[x]) for i, x in enumerate(formats)]
    return Table(columns, [row(*each) for each in arrays.items()])


def timed_kernels(items: Sequence[TimedKernel], total_seconds: float | None = None) -> Table:
    """A kernel's share of the time is shown if the whole is known."""

    def rate(kernel: TimedKernel, amount: int) -> float | None:
        return amount * kernel.calls / kernel.seconds / 1e9 if kernel.seconds and amount else None

    share = Column(None, "share", lambda each: each.seconds / (total_seconds or 1), ".1%")
    columns = [
        _KERNEL_NAME,
        *unseen("kind", "seconds", "calls"),
        Column(None, "ms", lambda each: each.seconds * 1e3, ".3f"),
        *([] if total_seconds is None else [share]),
        Column(None, "GFLOP/s", lambda each: rate(each, each.flops), ".1f"),
        Column(None, "GB/s", lambda each: rate(each, each.bytes), ".1f"),
        _KERNEL_NODES,
        *_KERNEL_DETAILS,
    ]
    return Table(columns, items)


def shares(groups: Shares) -> Table:
    columns = [
        Column(groups._grouping, groups._grouping.replace("_", "-"), itemgetter(0)),
        Column("own_seconds", read=lambda row: row[1].own_seconds),
        Column("shared_seconds", read=lambda row: row[1].shared_seconds),
        Column(None, "own ms", lambda row: row[1].own_seconds * 1e3, ".3f"),
        Column(None, "shared ms", lambda row: row[1].shared_seconds * 1e3, ".3f"),
    ]
    return Table(columns, list(groups.items()))


def profile(measured: Profile, by: str = "kernel", top: int | None = None) -> Table:
    if by == "kernel":
        table = timed_kernels(measured.kernels, measured.total_seconds)
    else:
        table = shares(getattr(measured, f"by_{by.replace('-', '_')}"))
    summary = (
        f"kernel time {measured.total_seconds * 1e3:.3f} ms ({measured.named_fraction:.1%} named), "
        f"wall time {measured.wall_seconds * 1e3:.3f} ms, mean of {counted(measured.runs, 'run')}"
    )
    return dataclasses.replace(table, rows=table.rows[:top], summary=summary)


def diff(comparison: Diff) -> Table:
    a, b = f"A ({comparison._targets[0]})", f"B ({comparison._targets[1]})"
    columns = [
        Column("id", "ONNX node"),
        Column("op_type"),
        Column(None, a, attrgetter("a")),
        Column(None, b, attrgetter("b")),
        *(
            Column(f"{part}_{side}", read=attrgetter(f"{side}.{part}"))
            for part in ("fate", "kernels", "fused_with")
            for side in "ab"
        ),
    ]
    return Table(columns, comparison._folded(), comparison.summary, unfolded=comparison.changes)


def rules(entries: Iterable[Sequence[str]]) -> Table:
    titles = "rule", "pass", "applies", "result", "what it does"
    return Table([Column(x, x, itemgetter(i)) for i, x in enumerate(titles)], list(entries))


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
    return Table(columns, result._folded(), is_alarming=lambda x: not x.ok, unfolded=result.outputs)


def errors(result: ModelComparison, top: int | None = None) -> Table:
    """In the network's order, or with `top` the tensors at which most error arises."""
    columns = [
        Column("node", "ONNX node"),
        Column("op_type", "op type"),
        *unseen("module", "name", "name_b"),
        Column("local_error", "arises here", format=".2e"),
        Column("local_snr_db", "dB", format=".1f"),
        Column("error", "accumulated", format=".2e"),
        Column("snr_db", "dB", format=".1f"),
    ]
    ranked = sorted(result.tensors, key=lambda each: -each.local_error)[:top]
    first = result.first_divergence
    rows = result.tensors if top is None else ranked
    return Table(columns, rows, is_alarming=lambda each: each.node == first)


def quantization(result: Quantization) -> Table:
    columns = [
        Column("id", "ONNX node"),
        Column("op_type", "op type"),
        *(Column(key, key) for key in ("weights", "activations", "method")),
        Column("error", "error", format=".1e"),
        Column("bytes_before", "bytes", format=","),
        Column("bytes_after", "after", format=","),
    ]
    return Table(columns, result.nodes, result.summary)


def diagnosis(result: Diagnosis) -> Table:
    titles = {"id": "outside XLA", "op_type": "op type", "place": "place", "reason": "reason"}
    columns = [Column(key, title) for key, title in titles.items()]
    return Table(columns, result.outside, is_alarming=lambda node: node.place == "unsupported")
