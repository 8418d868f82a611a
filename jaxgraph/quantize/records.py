"""What quantization did to each node, and why."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxgraph.ir.printer import printable
from jaxgraph.util import display
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.display import Tabular, counted, shortened


@dataclasses.dataclass(frozen=True)
class QuantizedNode:
    """`error` is the relative error that arises at the node. The bytes are its weight's."""

    id: str
    op_type: str
    weights: str
    activations: str
    method: str  # or why it stayed float
    error: float | None
    bytes_before: int
    bytes_after: int


@dataclasses.dataclass(frozen=True, repr=False)
class Quantization(Tabular):
    """`error` is that of the outputs on unseen samples, which only `max_error` measures."""

    nodes: tuple[QuantizedNode, ...]
    bytes_before: int
    bytes_after: int
    error: float | None
    _compile: Callable[[], Any] = dataclasses.field(compare=False)

    def __iter__(self) -> Iterator[QuantizedNode]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def summary(self) -> str:
        counts = collections.Counter(node.weights for node in self.nodes).most_common()
        types = ", ".join(f"{count:,} {type}" for type, count in counts)
        sizes = f"{self.bytes_before / 1e6:,.2f} MB became {self.bytes_after / 1e6:,.2f} MB."
        error = "" if self.error is None else f" The outputs' error is {self.error:.2g}."
        return f"{counted(len(self), 'node')} with weights: {types}. {sizes}{error}"

    def report(self, path: PathLike | None = None) -> Any:
        """The explorer, with each node's types, method and error in its graph."""
        return display.viewer().report_quantization(self, path)

    def __str__(self) -> str:
        rows = [("node", "op", "weights", "activations", "method", "error", "bytes", "after")]
        rows += [
            (
                *(printable(x.id), x.op_type, x.weights, x.activations, x.method),
                "" if x.error is None else f"{x.error:.1e}",
                *(f"{x.bytes_before:,}", f"{x.bytes_after:,}"),
            )
            for x in self.nodes
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, self.summary])

    def __repr__(self) -> str:
        return f"<Quantization: {shortened(self.summary, 300)}>"
