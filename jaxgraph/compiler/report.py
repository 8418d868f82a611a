"""The facts about one compiled stage, for `diagnose` and for the log."""

from __future__ import annotations

import collections
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

from jaxgraph.converters.importing.frontier import ImportedStage
from jaxgraph.ir.graph import Value
from jaxgraph.ir.ledger import Decline
from jaxgraph.ir.printer import printable
from jaxgraph.runtime.buffers import plan_of
from jaxgraph.runtime.executable import Executable
from jaxgraph.util import repeats

log = logging.getLogger("jaxgraph.diagnose")
if "diagnose" in os.environ.get("JAXGRAPH_LOG", "").split(","):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)


@dataclass(frozen=True)
class StageReport:
    inputs: Mapping[str, str]  # name -> type
    outputs: Mapping[str, str]
    values: int
    operations: Mapping[str, int]
    waiting: tuple[str, ...]  # the nodes that need a result of this stage to know their shapes
    declines: tuple[Decline, ...]
    weight_bytes: int
    buffer_bytes: int  # what XLA planned for the results, the stage's outputs among them
    intermediate_bytes: int  # what the results would take if none were fused away or reused
    compile_seconds: Mapping[str, float]
    run_seconds: float | None = None

    @classmethod
    def of(
        cls, imported: ImportedStage, executable: Executable, seconds: Mapping[str, float]
    ) -> StageReport:
        graph = imported.graph
        nodes = [node for node in graph.walk() if not node.is_constant]
        results = [value for node in nodes for value in node.outputs]
        outputs = [(i, value) for i, value in enumerate(graph.outputs) if i not in imported.checks]
        memory = plan_of(executable.compile())
        return cls(
            {name: str(value.type) for name, value in executable.inputs.items()},
            {_name(value, index): str(value.type) for index, value in outputs},
            len(results),
            dict(collections.Counter(node.op for node in nodes).most_common()),
            tuple(dict.fromkeys(id for id, _ in imported.questions)),
            tuple(graph.ledger.declines),
            sum(weight.type.nbytes for weight in executable.weights.values()),
            memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0,
            sum(value.type.nbytes for value in results),
            dict(seconds),
        )

    def lines(self) -> list[str]:
        def tensors(types: Mapping[str, str]) -> str:
            return (
                ", ".join(
                    f"{printable(name)} {type}" for name, type in repeats.folded(types.items())
                )
                or "none"
            )

        operations = ", ".join(f"{count} {op}" for op, count in self.operations.items())
        phases = ", ".join(f"{phase} {time:.3f} s" for phase, time in self.compile_seconds.items())
        lines = [
            f"inputs: {tensors(self.inputs)}",
            f"outputs: {tensors(self.outputs)}",
            f"{self.values} values from {sum(self.operations.values())} operations: {operations}",
            f"weights: {self.weight_bytes:,} bytes",
            f"buffers: {self.buffer_bytes:,} bytes planned, "
            f"for intermediate tensors of {self.intermediate_bytes:,}",
            f"compile time: {phases}",
        ]
        if self.run_seconds is not None:
            lines.append(f"run time: {self.run_seconds * 1e3:.3f} ms")
        if self.waiting:
            lines.append(f"ends for the shapes of: {', '.join(map(printable, self.waiting))}")
        declines = (
            (", ".join(map(printable, x.ids)) or "a layout change", (x.rule, x.reason))
            for x in self.declines
        )
        for place, (rule, reason) in repeats.folded(declines):
            lines.append(f"the rule {rule} declined at {place}: {reason}")
        return lines


def _name(value: Value, index: int) -> str:
    return next(reversed(value.tensors), f"result {index}")
