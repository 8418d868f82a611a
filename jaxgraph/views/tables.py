"""Tables for the terminal. Cells are plain text, so a name can carry no markup or escape code."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType
from jaxgraph.provenance.comparison import Diff
from jaxgraph.provenance.profile import Profile, Share
from jaxgraph.provenance.source_map import FATES, Explanation, Kernel

INFERRED_NOTE = "~ inferred from dataflow; XLA did not record it"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A header that begins with `>` is that of a column of numbers."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold")
        for name in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return table


def _links(names: Sequence[str], inferred: Sequence[str]) -> Text:
    return Text("\n").join(
        Text(f"~{printable(name)}", "italic") if name in inferred else Text(printable(name))
        for name in names
    )


def _noted(table: Table, items: Iterable[Kernel | Explanation], summary: str) -> RenderableType:
    note = f"; {INFERRED_NOTE}" if any(item.inferred for item in items) else ""
    return Group(table, Text(summary + note, "dim"))


def kernels(items: Sequence[Kernel]) -> RenderableType:
    rows = ((each.name, each.kind, _links(each.nodes, each.inferred)) for each in items)
    return _noted(_table(("kernel", "kind", "ONNX nodes"), rows), items, f"{len(items)} kernels")


def nodes(items: Sequence[Explanation]) -> RenderableType:
    rows = (
        (each.id, each.fate, _links(each.kernels, each.inferred), Text("\n".join(each.rules)))
        for each in items
    )
    fates = collections.Counter(each.fate for each in items)
    summary = ", ".join(f"{fates[fate]} {fate}" for fate in FATES if fates[fate])
    return _noted(_table(("ONNX node", "fate", "kernels", "rules"), rows), items, summary)


def outputs(arrays: Mapping[str, Any]) -> RenderableType:
    def row(name: str, array: Any) -> tuple[str, ...]:
        if not isinstance(array, np.ndarray):
            return name, "none" if array is None else f"{type(array).__name__} of {len(array)}"
        if not array.size or array.dtype.kind in "Oc":
            return name, str(TensorType.of(array))
        wide = array.astype(np.float64)
        with np.errstate(all="ignore"):
            figures = [f"{x:.6g}" for x in (wide.min(), wide.max(), wide.mean())]
        return name, str(TensorType.of(array)), *figures

    return _table(("output", "type", ">min", ">max", ">mean"), map(row, arrays, arrays.values()))


def profile(measured: Profile, by: str, top: int) -> RenderableType:
    total = measured.total_seconds or 1

    def milliseconds(seconds: float) -> str:
        return f"{seconds * 1e3:.3f}"

    def rate(amount: float, seconds: float) -> str:
        return f"{amount / seconds / 1e9:.1f}" if seconds and amount else ""

    if by == "kernel":
        table = _table(
            ("kernel", ">ms", ">share", ">GFLOP/s", ">GB/s", "ONNX nodes"),
            (
                (
                    each.name,
                    milliseconds(each.seconds),
                    f"{each.seconds / total:.1%}",
                    rate(each.flops * each.calls, each.seconds),
                    rate(each.bytes * each.calls, each.seconds),
                    _links(each.nodes, each.inferred),
                )
                for each in measured.kernels[:top]
            ),
        )
    else:
        shares: dict[str, Share] = getattr(measured, f"by_{by.replace('-', '_')}")
        table = _table(
            (by, ">own ms", ">shared ms"),
            (
                (name, milliseconds(share.own_seconds), milliseconds(share.shared_seconds))
                for name, share in list(shares.items())[:top]
            ),
        )
    summary = (
        f"kernel time {milliseconds(measured.total_seconds)} ms "
        f"({measured.named_fraction:.1%} named), "
        f"wall time {milliseconds(measured.wall_seconds)} ms, mean of {measured.runs} runs"
    )
    return _noted(table, measured.kernels[:top] if by == "kernel" else (), summary)


def diff(comparison: Diff, titles: tuple[str, str]) -> RenderableType:
    rows = ((change.id, str(change.a), str(change.b)) for change in comparison.changes)
    summary = Text(comparison.summary, "dim")
    return Group(_table(("ONNX node", *titles), rows), summary) if comparison else summary


def rules(entries: Iterable[Sequence[str]]) -> RenderableType:
    return _table(("rule", "applies", "result", "what it does"), entries)
