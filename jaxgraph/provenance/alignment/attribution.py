"""From matched ops to the ONNX nodes of each instruction and each kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxgraph.provenance.alignment import sharing
from jaxgraph.provenance.alignment.matching import Matches, align
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.hlo.dataflow import Op, flatten, innermost, unique
from jaxgraph.provenance.hlo.opcodes import COLLECTIVES, HEAVY, MOVES, SUMMING, VIEWS
from jaxgraph.provenance.hlo.parser import Instruction, Module


class Link(NamedTuple):
    nodes: tuple[str, ...]
    inferred: tuple[str, ...]  # those of `nodes` whose name XLA did not record here


class Attribution:
    """`ids` gives the nodes whose work a scope stands for. With no plan, only names count."""

    def __init__(
        self,
        module: Module,
        plan: Plan | None,
        ids: Callable[[str], Sequence[str]],
        output_nodes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.flow, self._plan, self._ids = flatten(module), plan, ids
        self._output_nodes = output_nodes or {}
        ops = self.flow.ops
        self._matches = align(ops, plan, module.is_share) if plan else _by_name_alone(ops)
        self._bystanders = sharing.bystanders(ops, self._matches, self._nodes)
        self._repeats = sharing.repeats(ops, self._matches)
        self._heavy = set(
            self._nodes(op for op in (plan.ops if plan else ops) if op.opcode in HEAVY)
        )
        self.ops_in: dict[Instruction, list[Op]] = defaultdict(list)
        for op in ops:
            for kernel in op.kernels:
                self.ops_in[kernel].append(op)

    def kernel(self, instruction: Instruction) -> Link:
        ops = self.ops_in[instruction]
        matched = [
            (op, each) for op in ops if op not in self._repeats for each in self._matches[op]
        ]
        # The dot's own name first. A dot that is only prepared or finished here is not in here.
        dots = self._nodes(p for op in ops if op.opcode in HEAVY for p in self._matches[op])
        matched.sort(key=lambda pair: pair[1].opcode in MOVES)
        others = unique(id for op, planned in matched for id in self._worked_for(op, [planned]))
        if dots and instruction.opcode != "call":
            others = tuple(id for id in others if id not in self._heavy)
        nodes = unique((*dots, *others, *self._expansions(ops), *self._exchanged_for(ops)))
        nodes = nodes or self._served(ops)
        named = [op for op in ops if not (op.is_constant and op.opcode in VIEWS) or len(ops) < 3]
        labelled = [instruction, *(op.instruction for op in named if op.instruction)]
        recorded = {id for each in labelled for id in self._named_by(each)}
        return Link(nodes, tuple(id for id in nodes if id not in recorded))

    def instructions(self) -> dict[Instruction, Link]:
        """The nodes of each kernel and of each instruction in one, unless nodes share its code."""
        found: dict[Instruction, set[Link]] = defaultdict(set)
        for op in self.flow.ops:
            if op.instruction and not (op.is_constant and op.opcode in VIEWS):
                recorded = self._nodes([op])
                nodes = self._worked_for(op, self._matches[op] or [op])
                found[op.instruction].add(Link(nodes, tuple(n for n in nodes if n not in recorded)))
        links = {each: found[each].pop() for each in found if len(found[each]) == 1}
        is_shared = {each for each in found if each not in links}
        links |= {each: self.kernel(each) for each in self.flow.kernels if each not in is_shared}
        return {instruction: link for instruction, link in links.items() if link.nodes}

    def _nodes(self, ops: Iterable[Op]) -> tuple[str, ...]:
        return unique(id for op in ops for id in op.nodes or self._in_scopes(op.tokens))

    def _worked_for(self, op: Op, planned: Iterable[Op]) -> tuple[str, ...]:
        return tuple(id for id in self._nodes(planned) if id not in self._bystanders[op])

    def _in_scopes(self, tokens: Iterable[str]) -> list[str]:
        return [id for token in tokens for id in self._ids(token)]

    def _named_by(self, instruction: Instruction) -> list[str]:
        return self._in_scopes(innermost(instruction.op_name)[0])

    def _views_named_on(self, ops: Iterable[Op]) -> list[str]:
        fates = self._plan.idle_fates if self._plan else {}
        tokens = (token for op in ops for token in op.tokens if fates.get(token) == "view")
        return [id for id in self._in_scopes(tokens) if id not in self._heavy]

    def _expansions(self, ops: list[Op]) -> list[str]:
        """The nodes, such as an Expand, whose whole work is one of these broadcasts."""
        return self._views_named_on(op for op in ops if op.opcode == "broadcast" and op.sources)

    def _exchanged_for(self, ops: list[Op]) -> Iterator[str]:
        """The nodes of collectives: for a sum its operand's, and for any other its readers'."""
        for op in (op for op in ops if op.opcode in COLLECTIVES):
            ends = op.sources if op.opcode in SUMMING else op.consumers
            yield from self._done_by(ends) or self._served([op])

    def _served(self, ops: list[Op]) -> tuple[str, ...]:
        """The nodes of a kernel that does no planned work: a copy, a layout change, a fill."""
        if not ops:
            return ()
        working = [op for op in ops if op.computes]
        if own := self._nodes(working) or unique(self._views_named_on(ops)):
            return own
        if working and not self._output_nodes:
            return ()  # the module holds more than the model, and this may be the user's own work
        consumers = unique(each for op in ops for each in op.consumers)
        sources = unique(each for op in ops for each in op.sources)
        outputs = [op.primitive for op in consumers if op.opcode == "output"]
        return (
            self._done_by(consumers)
            or unique(id for output in outputs for id in self._output_nodes.get(output, ()))
            or self._done_by(sources)
            or self._nodes(ops)
            or self._done_by(op.owner for op in ops if op.owner)
            or self._further_on(consumers)
        )

    def _done_by(self, ops: Iterable[Op]) -> tuple[str, ...]:
        """The nodes of each op's main work: a library call's dot, not its epilogue."""
        return self._nodes(planned for op in ops for planned in self._matches[op][:1])

    def _further_on(self, ops: tuple[Op, ...]) -> tuple[str, ...]:
        while ops and self._output_nodes:
            ops = unique(each for op in ops for each in op.consumers)
            outputs = [op.primitive for op in ops if op.opcode == "output"]
            ends = [id for output in outputs for id in self._output_nodes.get(output, ())]
            if nodes := self._done_by(ops) or unique(ends):
                return nodes
        return ()


def _by_name_alone(ops: list[Op]) -> Matches:
    """Matches without a plan: each op matches itself, unless its name must be a neighbour's."""

    def is_own(op: Op) -> bool:
        if op.opcode in MOVES:
            return op.primitive not in ("dot_general", "conv_general_dilated")
        return op.computes

    return {op: (op,) if op.tokens and is_own(op) else () for op in ops}
