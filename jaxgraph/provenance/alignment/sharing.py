"""Which names are evidence, where XLA copies a shared computation into many kernels.

A constant or a common subexpression bears the name of the first node that asked for it, or of all.
XLA fuses a copy of it into each reader, and the names come along into unrelated kernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from jaxgraph.provenance.alignment.matching import Matches
from jaxgraph.provenance.hlo.dataflow import Op
from jaxgraph.provenance.hlo.opcodes import HEAVY

_FEW_COPIES = 8
_SMALL = 1 / 4  # of the elements of a kernel's largest op

_NodesOf = Callable[[Iterable[Op]], tuple[str, ...]]


def bystanders(ops: list[Op], matches: Matches, nodes_of: _NodesOf) -> dict[Op, set[str]]:
    """For each op, the nodes among those of its match for which this copy of it does no work."""
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in ops:
        for input in op.inputs:
            users[input].append(op)
    variable = [op for op in ops if not op.is_constant]
    busy = {op.kernels[-1:] for op in variable}
    has_real_work = set(nodes_of(planned for op in variable for planned in matches[op]))

    idle: dict[Op, set[str]] = {}
    served: dict[Op, set[str]] = {}  # the nodes of an op, and of what follows it in its kernel
    for op in reversed(ops):
        nodes, kernel = set(nodes_of(matches[op])), op.kernels[-1:]
        inside = [user for user in users[op] if user.kernels[-1:] == kernel]
        readers = set[str]().union(*(served[user] for user in inside)) if kernel else set()
        if op.is_constant and kernel in busy:
            idle[op] = nodes & has_real_work
        elif len(inside) == len(users[op]) and nodes & readers and op.opcode not in HEAVY:
            # A first step of several nodes, of which this kernel goes on with only some.
            following = (each for planned in matches[op] for each in planned.consumers)
            others = nodes - readers
            idle[op] = others and others.intersection(nodes_of(following))
        else:
            idle[op] = set()
        served[op] = readers | (nodes - idle[op])
    return idle


def repeats(ops: list[Op], matches: Matches) -> set[Op]:
    """The copies, after the first, of a small op that many kernels compute again for themselves."""
    largest: dict[Hashable, int] = defaultdict(int)
    for op in ops:
        largest[op.kernels[-1:]] = max(largest[op.kernels[-1:]], op.size)
    copies: dict[Hashable, list[Op]] = defaultdict(list)
    for op in ops:
        if op.kernels and matches[op]:
            copies[matches[op], op.opcode, op.size].append(op)
    return {
        op
        for same in copies.values()
        if len({op.kernels for op in same}) > _FEW_COPIES
        for op in same[1:]
        if op.size <= _SMALL * largest[op.kernels[-1:]]
    }
