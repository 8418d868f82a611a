"""What a source map is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from jaxgraph.errors import harmless
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.util.display import Displayed, Rows, shortened, tally

FATES = ("computed", "host", "unknown", "view", "folded", "removed", "dead")


@dataclass(frozen=True)
class Kernel:
    """An instruction of the optimized HLO that does work."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    inferred: tuple[str, ...]  # those of `nodes` that XLA did not record
    flops: int
    bytes: int
    within: str | None  # the while, conditional or call that runs it


@dataclass(frozen=True)
class Explanation(Displayed):
    """What became of one ONNX node. It prints as a sentence."""

    id: str
    op_type: str
    fate: str
    reason: str
    kernels: tuple[str, ...]
    inferred: tuple[str, ...]  # those of `kernels` in which XLA did not record it
    rules: tuple[str, ...]
    module: str
    parent: str | None  # the call or control-flow node that it lies in

    def __str__(self) -> str:
        where = [f"{name} (inferred)" if name in self.inferred else name for name in self.kernels]
        fate = "of unknown fate" if self.fate == "unknown" else _PHRASES.get(self.fate, self.fate)
        sentence = f"{printable(self.id)} ({printable(self.op_type)}) is {fate}"
        if where:
            sentence += (
                f"{' in' if self.fate == 'computed' else ', and is served by'} {', '.join(where)}"
            )
        if self.reason:
            sentence += f": {printable(self.reason)}"
        rules = f" Rules: {', '.join(self.rules)}." if self.rules else ""
        return harmless(f"{sentence}.{rules}")

    def __repr__(self) -> str:
        return f"<Explanation: {shortened(printable(str(self)), 300)}>"


_PHRASES = {"view": "a view", "host": "run on the host"}


class Kernels(Rows[Kernel]):
    def __repr__(self) -> str:
        return f"<{tally('kernel', [kernel.kind for kernel in self])}>"


class Explanations(Rows[Explanation]):
    def __repr__(self) -> str:
        return f"<{tally('node', [node.fate for node in self])}>"


@dataclass(frozen=True)
class StageMap:
    """One XLA module. `scopes` gives the nodes whose work each scope token stands for."""

    module: str
    kernels: tuple[Kernel, ...]
    scopes: Mapping[str, tuple[str, ...]]
    output_nodes: Mapping[str, tuple[str, ...]]
    plan: Plan = dataclasses.field(compare=False, repr=False)


def stage_prefix(index: int) -> str:
    """What stands before the names of a stage's kernels."""
    return f"stage{index}/" if index else ""
